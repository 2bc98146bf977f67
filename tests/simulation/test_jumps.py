"""Jumps under the exact scheme, and the derivatives of simulated jumps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.linalg import expm

import jaxlc as lc
from jaxlc.simulation.ladder import carried, ladder_of

POLICY = lc.AffinePolicy(-0.5)


def problem_of(jumps, A=-1.0, horizon=1.0, steps=10):
    return lc.Problem(lc.Dynamics(A, 1.0, 0.5, jumps=jumps), lc.Cost(1.0, 1.0), horizon, steps=steps, scheme="exact")


def simulated(problem):
    return lc.simulate(problem, POLICY, episodes=8).cost.mean()


def stepped(problem):
    environment = lc.Environment(problem)
    return environment.step(environment.reset(jax.random.key(0))[0], 0.0).observation[0]


def sampled(problem):
    return lc.evaluate(problem, lambda t, x: -x, episodes=64).mean


@jax.jit
def carry(F, step, left, marks):
    return carried(ladder_of(F), step, left, marks)


def test_a_jump_is_carried_by_the_matrix_exponential(precision):
    step, left, marks = np.array([0, 1, 1, 0]), np.array([1.0, 0.75, 2.0**-20, 0.3125]), np.ones((2, 4))
    for size in 0.0, 0.1, 7.0, 1e6:
        F = size * np.array([[[-1.0, 1.0], [-0.5, -0.2]], [[-1.0, 0.0], [0.3, -1e-6]]])
        wanted = np.stack([expm(F[i] * part) @ np.ones(2) for i, part in zip(step, left)], axis=1)
        np.testing.assert_allclose(carry(F, step, left, marks), wanted, atol=3e-6 if precision == "float32" else 1e-10)


def test_frequent_normal_jumps_have_their_mean_and_variance():
    dynamics = lc.Dynamics(-5.0, jumps=lc.CompoundPoisson(1e6, lc.marks.Normal(1e-3, 1e-6)))
    x = lc.simulate(lc.Problem(dynamics, steps=2, scheme="exact"), lambda t, x: 0.0, episodes=40_000).x[:, -1]
    assert abs(x.mean()) < 4 * (0.2 / 40_000) ** 0.5
    assert x.var() == pytest.approx(0.2, rel=0.04)


def test_a_few_jumps_in_a_long_step_each_have_their_own_time():
    dynamics = lc.Dynamics(-2.0, b=3.0, jumps=lc.CompoundPoisson(3.0, lc.marks.Normal(1.0, 0.0)))
    x = lc.simulate(lc.Problem(dynamics, steps=1, scheme="exact"), lambda t, x: 0.0, episodes=5000).x[:, -1, 0]
    rng = np.random.default_rng(0)
    wanted = np.array([np.exp(-2 * rng.uniform(size=count)).sum() for count in rng.poisson(3, 5000)])
    assert stats.ks_2samp(np.asarray(x, float).round(4), wanted.round(4)).pvalue > 0.005


def test_normal_jumps_have_both_kinds_of_derivative_under_the_exact_scheme(x64):
    def cost(numbers, rate):
        return simulated(problem_of(lc.CompoundPoisson(rate, lc.marks.Normal(*numbers[:2])), A=numbers[2]))

    numbers, nudges = jnp.array([0.3, 0.2, -9.0]), 1e-6 * np.eye(3)
    costs = jax.jit(jax.vmap(cost, (0, None)))
    derivatives = [jax.jit(derivative(cost)) for derivative in (jax.jacfwd, jax.grad)]
    for rate in 3.0, 300.0:
        expected = (costs(numbers[None] + nudges, rate) - costs(numbers[None] - nudges, rate)) / 2e-6
        for derivative in derivatives:
            np.testing.assert_allclose(derivative(numbers, rate), expected, rtol=1e-6)


@pytest.mark.parametrize("use", [simulated, stepped, sampled])
@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("rate", lambda rate: problem_of(lc.CompoundPoisson(rate, lc.marks.Normal(0.3, 0.1)))),
        ("nu", lambda nu: problem_of(lc.VarianceGamma(nu, 1.0, 0.3))),
        ("probs", lambda p: problem_of(lc.CompoundPoisson(1.0, lc.marks.Discrete([0, 1], jnp.stack([p, 1 - p]))))),
        ("horizon", lambda horizon: problem_of(lc.CompoundPoisson(1.0, lc.marks.Laplace()), horizon=horizon)),
    ],
)
def test_a_derivative_in_the_odds_of_jumps_is_refused(use, name, build):
    with pytest.raises(ValueError, match=f"cannot be differentiated in {name}"):
        jax.eval_shape(jax.grad(lambda number: use(build(number))), 0.5)


def test_a_whole_problem_has_no_gradient_but_its_other_parts_do(x64):
    def build(size, rate):
        return problem_of(lc.CompoundPoisson(rate, lc.marks.Discrete(jnp.stack([size, -1.0]), [0.3, 0.7])))

    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(simulated)(build(0.5, 2.0))

    @jax.jit
    def cost(size, rate):
        return jax.jit(simulated)(jax.jit(build)(size, rate))

    expected = (cost(0.501, 2.0) - cost(0.499, 2.0)) / 0.002
    np.testing.assert_allclose(jax.grad(cost)(0.5, 2.0), expected, rtol=1e-6)
    held = jax.grad(lambda *numbers: cost(numbers[0], jax.lax.stop_gradient(numbers[1])), (0, 1))
    np.testing.assert_allclose(held(0.5, 2.0), [expected, 0.0], rtol=1e-6)
