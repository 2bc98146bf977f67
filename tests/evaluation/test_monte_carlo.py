"""Simulated costs and gaps, against the exact ones of affine policies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlc as lc
from jaxlc.evaluation.gap import sampled_gap
from jaxlc.evaluation.monte_carlo import sampled_cost
from jaxlc.model.callables import as_policy
from jaxlc.numerics.loops import bounded_loop
from jaxlc.numerics.random import Stream

KEY = jax.random.key(0)


def scalar(A=1.0, sigma=0.5, rate=1.0, G=1.0, x0=0.5, box=np.inf):
    """Two steps an episode: far too few to simulate with. An infinite box keeps `evaluate` from being exact."""
    dynamics = lc.Dynamics(A, 1.0, sigma, b=0.2, jumps=lc.CompoundPoisson(rate, lc.marks.Normal(0.3, 0.16)))
    penalty = None if box is None else lc.penalties.Box(-box, box)
    return lc.Problem(dynamics, lc.Cost(1.0, 0.5, G, penalty=penalty), 1.5, x0, steps=2, scheme="exact")


def exact(gain, **numbers):
    return lc.evaluate(scalar(**numbers, box=None), lc.AffinePolicy([[gain]])).mean


@pytest.mark.parametrize(
    ("gain", "numbers"),
    [
        (-2.0, {}),
        (0.3, {}),
        (-300.0, {}),
        (-2.0, {"sigma": 0.0, "rate": 0.0}),
        (-2.0, {"A": -1e8, "sigma": 1e4, "rate": 0.0, "x0": 0.0}),
    ],
    ids=["plain", "unstable", "stiff feedback", "no noise", "stiff system"],
)
def test_the_cost_is_that_of_continuous_time(gain, numbers):
    cost = lc.evaluate(scalar(**numbers), lc.AffinePolicy([[gain]]), key=KEY)
    assert cost.mean == pytest.approx(float(exact(gain, **numbers)), rel=4e-3)
    assert cost.stderr < 1.5e-3 * cost.mean


def test_the_standard_error_is_honest():
    policy = lc.AffinePolicy([[-2.0]])
    costs = np.array([lc.evaluate(scalar(), policy, key=jax.random.key(seed)) for seed in range(30)])
    scores = (costs[:, 0] - exact(-2.0)) / costs[:, 1]
    assert abs(scores.mean()) < 0.7
    assert 0.6 < scores.std() < 1.5


@pytest.mark.parametrize(("gain", "box"), [(-2.0, 1.0), (1e3, np.inf)], ids=["not allowed", "overflows"])
def test_a_hopeless_policy_costs_infinity(gain, box):
    assert tuple(lc.evaluate(scalar(box=box), lc.AffinePolicy([[gain]]), key=KEY)) == (np.inf, 0.0)


def test_the_gradient_reaches_a_closure_and_the_problem():
    def problem(sigma):
        return lc.Problem(lc.Dynamics(1.0, 1.0, sigma), lc.Cost(1.0, 0.5), 1.0, 0.5)

    def sampled(gain, sigma):
        return lc.evaluate(problem(sigma), lambda t, x: gain * x, key=KEY, episodes=3000).mean

    def closed_form(gain, sigma):
        rate = 2 * (1 + gain)
        return (1 + gain**2 / 2) / 2 * ((0.25 + sigma**2 / rate) * jnp.expm1(rate) - sigma**2) / rate

    found, wanted = (jax.jit(jax.grad(cost, (0, 1)))(-0.5, 0.6) for cost in (sampled, closed_form))
    np.testing.assert_allclose(found, wanted, rtol=0.05)


def test_a_loop_of_traced_length_has_derivatives_under_vmap():
    def power(x, count):
        return bounded_loop(count, lambda _, total: total * x, jnp.ones(()))

    counts = np.array([0, 3, 64, 130], np.int32)
    found = jax.jit(jax.vmap(jax.grad(power), (None, 0)))(1.01, counts)
    np.testing.assert_allclose(found, counts * 1.01 ** (counts - 1.0), rtol=1e-4)


def test_the_gap_keeps_its_relative_accuracy_as_it_falls():
    problem = lc.Problem(lc.Dynamics(1.0, 1.0, 0.5), lc.Cost(1.0, 0.5, 1.0), 1.5, 0.5)
    best, gap = lc.plan(problem), jax.jit(sampled_gap)

    def shifted(error, t, x):
        return best(t, x) + error

    for error in 1e-1, 1e-4:
        policy = as_policy(jax.tree_util.Partial(shifted, jnp.asarray(error)), problem)
        assert gap(problem, best, policy, Stream.of(KEY)) == pytest.approx(1.5 * 0.5 * error**2 / 2, rel=0.01)
    dithered = lc.Dithered(best, jnp.full((1, 1), 0.1), Stream.of(KEY))
    assert gap(problem, best, dithered, Stream.of(KEY)) == pytest.approx(1.5 * 0.1**2 / (2 * 0.5), rel=0.05)


@pytest.mark.slow
def test_many_states_with_varying_coefficients_and_other_marks(x64):
    A = np.random.default_rng(0).standard_normal((14, 14)) / 4
    jumps = lc.CompoundPoisson(2.0, lc.marks.Laplace(0.1, 0.2))
    dynamics = lc.Dynamics(lambda t: A * jnp.cos(t), 1.0, lambda t: (0.3 + t) * jnp.eye(14), jumps=jumps)
    problem = lc.Problem(dynamics, lc.Cost(1.0, 1.0, 2.0), 1.0, lc.Gaussian(1.0, 0.5))
    policy = lc.plan(problem)
    assert sampled_cost(problem, policy, KEY).mean == pytest.approx(float(policy.value), rel=4e-3)
