"""The certificate, against exact gaps and against known optimal costs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlc as lc
from benchmarks.convex_cases import CASES
from jaxlc.evaluation.certificate import duality

KEY = jax.random.key(0)
STEPS = 20


def gap_of(problem, policy):
    return float(lc.evaluate(problem, policy).mean - lc.plan(problem).value)


def scalar_problem(A=0.8, N=0.0):
    jumps = lc.CompoundPoisson(1.0, lc.marks.Normal(0.3, 0.09))
    return lc.Problem(lc.Dynamics(A, 1.0, 0.5, jumps=jumps), lc.Cost(1.0, 0.5, 1.0, N), x0=1.0, steps=STEPS)


@pytest.mark.parametrize("N", [0.0, -(0.5**0.5)], ids=["no cross term", "a singular cross term"])
@pytest.mark.parametrize("gain", [0.0, -2.0, -6.0])
def test_the_bound_holds_for_any_guide_and_is_tight_for_the_right_one(gain, N):
    problem = scalar_problem(N=N)
    policy = lc.AffinePolicy(gain).bound(problem)
    gap = gap_of(problem, policy)
    right, wrong = (
        duality(problem, policy, lc.plan(scalar_problem(A, N)), KEY, episodes=4096).bound for A in (0.8, -1.0)
    )
    assert gap <= right.mean + 3 * right.stderr
    assert right.mean - 3 * right.stderr <= gap + 0.01 * lc.plan(problem).value
    assert gap <= wrong.mean + 3 * wrong.stderr
    assert wrong.mean > right.mean


def test_a_plan_is_certified_and_bad_policies_are_not():
    case = CASES["fuel_jumps"]
    problem = case.problem()
    own = lc.certify(problem, lc.plan(problem), key=KEY)
    assert 0 < own.mean < 0.005 * case.value
    assert 0 < own.stderr < 0.2 * own.mean

    idle, reckless = (jax.tree_util.Partial(lambda gain, t, x: gain * x, jnp.array(gain)) for gain in (0.0, -5.0))
    variance, growth = 0.4**2 + 0.4**2 + 0.4**2, np.expm1(1.6 * 2) / 1.6
    gap = variance * (0.5 * growth + 0.5 * (growth - 2) / 1.6) / 2 - case.value
    bound = lc.certify(problem, idle, key=KEY)
    assert gap <= bound.mean + 3 * bound.stderr < 1.3 * gap
    assert lc.certify(problem, reckless, key=KEY).mean == np.inf


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != "controlled_diffusion"])
def test_every_case_is_certified_within_two_percent(name, precision):
    problem = CASES[name].problem()
    bound = lc.certify(problem, lc.plan(problem), key=KEY)
    assert 0 <= bound.mean + 3 * bound.stderr < 0.02 * CASES[name].value


def smooth_problem(running):
    dynamics = lc.Dynamics(A=lambda t: 0.5 * jnp.cos(3 * t), B=1.0, sigma=0.5, b=0.3)
    cost = lc.Cost(1.0, 0.5, target=jnp.sin, running=running, terminal=lambda x: jnp.sqrt(1 + x @ x))
    return lc.Problem(dynamics, cost, x0=lc.Gaussian(1.0, 0.2), steps=STEPS)


def test_smooth_costs_and_varying_coefficients_are_certified_if_convex():
    def running(sign, t, x, a):
        return sign * jnp.sqrt(1 + (x - a) @ (x - a))

    convex, concave = (smooth_problem(jax.tree_util.Partial(running, np.array(sign))) for sign in (0.2, -0.2))
    policy = lc.plan(convex)
    assert 0 < lc.certify(convex, policy).mean < 0.01 * policy.value
    with pytest.raises(ValueError, match=r"convex in \(x, a\) jointly"):
        lc.certify(concave, lc.plan(concave))


def test_problems_outside_the_bound_are_refused():
    with pytest.raises(ValueError, match="ControlledDiffusion"):
        lc.certify(CASES["controlled_diffusion"].problem(), lambda t, x: jnp.ones(3) / 3)
    coupled = lc.Problem(lc.Dynamics(B=1.0), lc.Cost(running=lambda t, x, a: (a - x) @ (a - x)))
    with pytest.raises(ValueError, match="couples the state and the action"):
        lc.certify(coupled, lambda t, x: x)
