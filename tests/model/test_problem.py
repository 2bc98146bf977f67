import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlc as lc

SCALAR = lc.Dynamics(0.0, 1.0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lc.Dynamics([[0, np.nan], [0, 0]], [0, 1]), r"A must be finite.*\(0, 1\)"),
        (lambda: lc.Dynamics([[0, 1], [0]], [0, 1]), "A must be a rectangular"),
        (lambda: lc.Dynamics(np.ones((2, 3)), [0, 1]), r"A must have shape \(2, 2\)"),
        (lambda: lc.Dynamics(np.eye(2), np.ones((3, 1))), "B must have shape"),
        (lambda: lc.Dynamics(np.eye(2), [0, 1], sigma=np.ones((3, 3))), "sigma must have shape"),
        (lambda: lc.Dynamics(1j, 1), "A must hold real"),
        (lambda: lc.Dynamics(lambda t: np.sin(t), 1), "A cannot be traced"),
        (lambda: lc.Problem(lc.Dynamics(lambda t: jnp.log(t), 1)), r"A\(t\) on the time grid must be finite"),
        (lambda: lc.CompoundPoisson(-1.0, lc.marks.Normal()), "rate must be at least 0"),
        (lambda: lc.marks.Uniform(1, -1), "low must not exceed high"),
        (lambda: lc.marks.Normal(0, [[1, 2], [2, 1]]), "cov must be positive semidefinite"),
        (lambda: lc.marks.Discrete([1, 2], [0.5, 0.6]), "probs must sum to 1"),
        (lambda: lc.Dynamics(np.eye(2), 1, jumps=lc.VarianceGamma(1, np.eye(3))), "jumps must move all 2"),
        (lambda: lc.Problem(SCALAR, horizon=0), "horizon must be positive"),
        (lambda: lc.Problem(SCALAR, steps=2.5), "steps must be a whole number"),
        (lambda: lc.Problem(SCALAR, scheme="rk4"), "scheme must be one of"),
        (lambda: lc.Problem(SCALAR, x0=[1, 2]), "x0 must have shape"),
        (lambda: lc.Cost(Q=[[1, 1], [0, 1]]), "Q must be symmetric"),
        (lambda: lc.plan(lc.Problem(SCALAR, lc.Cost(R=1, G=-1))), "blows up at t = 0, "),
        (lambda: lc.plan(lc.Problem(SCALAR, lc.Cost(Q=1))), "R must be positive definite"),
        (lambda: lc.plan(lc.Problem(SCALAR, lc.Cost(Q=1, R=1, N=2, penalty=lc.penalties.L1(1)))), "N is too large"),
        (lambda: lc.simulate(lc.Problem(SCALAR), lambda t, x: x, key=0), "key must be a JAX key"),
        (lambda: lc.simulate(lc.Problem(SCALAR), lambda t, x: jnp.ones(2)), r"must return an action of shape \(1,\)"),
        (lambda: lc.simulate(lc.Problem(SCALAR), lambda t, x: x, episodes=10**10), "the limit is"),
        (lambda: lc.simulate(lc.Problem(SCALAR), lc.AffinePolicy(np.ones((100, 1, 1)))), "101 rows"),
    ],
)
def test_bad_input_is_refused_by_name(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize("Q", [np.outer([-30, 0.7], [-30, 0.7]), [[2, 1], [1 + 4e-16, 2]]])
def test_tolerances_are_relative(Q):
    problem = lc.Problem(lc.Dynamics(np.zeros((2, 2)), [0, 1]), lc.Cost(Q, 1), x0=1)
    assert lc.plan(problem).value > 0


def test_lists_and_scalars_take_their_natural_shapes():
    problem = lc.Problem(lc.Dynamics([[0, 1], [0, 0]], [0, 1]), lc.Cost(Q=3, R=2), x0=1)
    np.testing.assert_array_equal(problem.dynamics.B, [[0.0], [1.0]])
    np.testing.assert_array_equal(problem.cost.Q, 3 * np.eye(2))
    assert problem.x0.tolist() == [1.0, 1.0]
    assert lc.Dynamics([[0]], [1, 2, 3]).B.shape == (1, 3)


def test_problems_are_built_under_jit_vmap_and_grad():
    def variance(rate):
        jumps = lc.CompoundPoisson(rate, lc.marks.Uniform(-rate, rate))
        problem = lc.Problem(lc.Dynamics([[rate]], 1, rate, jumps=jumps), lc.Cost(rate, rate), rate, [rate])
        return problem.dynamics.covariance(0.0)[0, 0]

    rates = np.array([1.0, 2.0])
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(variance)))(rates), 2 * rates + rates**2, rtol=1e-6)


def test_import_is_light_and_changes_no_setting():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxlc as lc
lc.Problem, lc.plan, lc.simulate, lc.learn, lc.study
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"matplotlib", "xarray", "dask", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_one_problem_serves_both_precisions():
    problem = lc.Problem(lc.Dynamics(1, 1, 1), lc.Cost(1, 1), steps=4)
    cost = jax.jit(lambda: lc.simulate(problem, lc.plan(problem)).cost)
    with jax.enable_x64(True):
        double = cost()
    assert (double.dtype, cost().dtype) == ("float64", "float32")
    np.testing.assert_allclose(cost(), np.asarray(double), rtol=1e-5)
