"""Sampled costs and certificates follow whatever changes in time, in any units, or say that they cannot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.linalg import expm

import jaxlc as lc
from jaxlc.evaluation.certificate import duality

KEY = jax.random.key(0)
USUAL = {"A": -1.0, "B": 1.0, "b": 0.0, "sigma": 0.1, "Q": 1.0, "target": 0.0}


def feedback(gain, t, x):
    return gain @ x


def pulse(usual, height, t):
    return jnp.where((t > 3.013) & (t < 3.014), height, usual)


def scalar(horizon=10.0, running=None, **changed):
    A, B, b, sigma, Q, target = (USUAL | changed).values()
    cost = lc.Cost(Q, 1.0, target=target, running=running)
    return lc.Problem(lc.Dynamics(A, B, sigma, b=b), cost, horizon, steps=100)


def assert_agrees(found, wanted):
    assert found.stderr < 3e-3 * wanted.mean
    assert abs(found.mean - wanted.mean) < 4 * found.stderr + 5e-4 * wanted.mean  # float32 rounds a pulse's ends


@pytest.mark.parametrize(
    ("name", "height"),
    [("b", 1e3), ("sigma", 30.0), ("Q", 1e4), ("target", 30.0)]
    + [pytest.param(name, height, marks=pytest.mark.slow) for name, height in (("A", 2e3), ("B", -2e3))],
)
def test_a_pulse_in_a_coefficient(name, height):
    heights = USUAL | {name: height}
    problem = scalar(**{key: Partial(pulse, np.array(USUAL[key]), np.array(heights[key])) for key in USUAL})
    assert_agrees(lc.evaluate(problem, lambda t, x: -x), lc.evaluate(problem, lc.AffinePolicy(-1.0)))


@pytest.mark.parametrize(
    "where", ["policy", *(pytest.param(each, marks=pytest.mark.slow) for each in ("host", "running"))]
)
def test_a_pulse_in_a_function_of_the_state(where):
    if where == "running":
        found = lc.evaluate(scalar(Q=0.0, running=lambda t, x, a: pulse(1.0, 1e4, t) * x @ x / 2), lambda t, x: -x)
        return assert_agrees(found, lc.evaluate(scalar(Q=lambda t: pulse(1.0, 1e4, t)), lc.AffinePolicy(-1.0)))
    policies = {
        "policy": lambda t, x: pulse(0.0, 30.0, t) - x,
        "host": lambda t, x: (30 if 3.013 < t < 3.014 else 0) - x,
    }
    wanted = lc.evaluate(scalar(), lc.AffinePolicy(-1.0, lambda t: pulse(0.0, 30.0, t)))
    assert_agrees(lc.evaluate(scalar(), policies[where], episodes=512), wanted)


def test_a_hundred_cycles():
    found = lc.evaluate(scalar(100.0, b=lambda t: jnp.cos(2 * jnp.pi * t)), lambda t, x: -x)
    assert_agrees(found, lc.Estimate(1.39778, 0.0))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["b", "policy"])
def test_a_year_of_hours(where):
    table = lc.Table(np.arange(8760.0), np.random.default_rng(0).normal(size=8760), hold=True)
    problem, offset = scalar(8760.0, A=-0.1, b=table if where == "b" else 0.0), table if where == "policy" else None
    found = lc.evaluate(problem, lambda t, x: -0.2 * x + (0.0 if offset is None else offset(t)))
    assert_agrees(found, lc.evaluate(problem, lc.AffinePolicy(-0.2, offset)))


def plane(A, jump=0.0, horizon=2.0, units=(1.0,) * 5, turn=0.0):
    """A problem and a change of state S, in other `units` of its two states, action, time and cost."""
    *states, action, time, cost = units
    S = np.diag(states) @ expm(turn * np.array([[0.0, 1.0], [-1.0, 0.0]]))
    back = np.linalg.inv(S)
    jumps = lc.CompoundPoisson(0.5 / time, lc.marks.Normal(S @ [0.0, jump], jump**2 * S @ S.T))
    dynamics = lc.Dynamics(S @ A @ back / time, S[:, 1:] / action / time, 0.3 * S[:, 1:] / time**0.5, jumps=jumps)
    weights = lc.Cost(back.T @ back * cost / time, cost / action**2 / time, back.T @ back * cost)
    return lc.Problem(dynamics, weights, horizon * time, S @ [1.0, 0.0], steps=100), action * back


def both_costs(problem, gain):
    return lc.evaluate(problem, Partial(feedback, gain)), lc.evaluate(problem, lc.AffinePolicy(gain))


@pytest.mark.parametrize(
    ("A", "jump", "horizon", "gain"),
    [
        ([[-1.0, 0.0], [0.0, -1.0]], 1.0, 300.0, -0.01),
        ([[0.0, 1.0], [0.0, 0.0]], 0.0, 2.0, -300.0),
        ([[0.0, 6 * np.pi], [-6 * np.pi, 0.0]], 0.0, 10.0, -0.02),
    ],
    ids=["jumps over 300 time constants", "a stiff gain", "a period in each first step"],
)
def test_fast_systems(A, jump, horizon, gain):
    assert_agrees(*both_costs(plane(np.array(A), jump, horizon)[0], np.array([[0.0, gain]])))


def test_what_cannot_be_followed_is_an_error():
    problem, gain = plane(np.zeros((2, 2)))[0], np.array([[0.0, -1e7]])
    with pytest.raises(ValueError, match="too fast"):
        lc.evaluate(problem, Partial(feedback, gain))


@pytest.mark.slow
def test_what_cannot_be_followed_is_nan_under_jit():
    problem = plane(np.diag([-1.0, -1e8]), jump=1.0)[0]
    assert np.isnan(jax.jit(lambda: lc.evaluate(problem, lambda t, x: -x[1]))()).all()


@pytest.mark.parametrize("seed", range(6))
def test_costs_and_certificates_do_not_depend_on_units(seed):
    rng, A, gain = np.random.default_rng(seed), np.array([[0.0, 1.0], [-1.0, 0.3]]), np.array([[-1.0, -2.0]])
    units, turn = 10.0 ** rng.choice([-4, 4], 5), rng.uniform(0, 6)
    (usual, _), (problem, back) = plane(A, 0.5), plane(A, 0.5, units=units, turn=turn)
    found, wanted = lc.evaluate(problem, Partial(feedback, gain @ back)), lc.evaluate(usual, lc.AffinePolicy(gain))
    assert_agrees(lc.Estimate(*(part / units[-1] for part in found)), wanted)

    guides = lc.plan(plane(0.7 * A, 0.5)[0]), lc.plan(plane(0.7 * A, 0.5, units=units, turn=turn)[0])
    wanted, found = (duality(each, None, guide, KEY, 1024).bound for each, guide in zip((usual, problem), guides))
    assert abs(found.mean / units[-1] - wanted.mean) < 5 * wanted.stderr


def test_a_certificate_sees_a_pulse_that_its_guide_and_its_grid_miss():
    problem = scalar(b=lambda t: pulse(0.0, 1e3, t)).with_steps(2)
    blind = lc.plan(scalar())
    gap = lc.evaluate(problem, blind).mean - lc.plan(problem).value
    bound = duality(problem, None, blind, KEY, 256).bound
    assert gap < bound.mean + 3 * bound.stderr < 2 * gap


@pytest.mark.slow
def test_a_certificate_shortens_its_steps_or_is_nan():
    problem, guide = scalar(100.0, A=-3.0), lc.plan(scalar(100.0, A=-2.0))
    gap = lc.evaluate(problem, guide).mean - lc.plan(problem).value
    bound = duality(problem, None, guide, KEY, 64).bound
    assert gap < bound.mean + 3 * bound.stderr < 3 * gap
    assert np.isnan(jax.jit(lambda: duality(problem, None, guide, KEY, 64).bound.mean)())


def test_indefinite_weights_are_certified():
    def selling(signal):
        dynamics = lc.Dynamics(np.diag([0.0, -1.0]), [-1.0, 0.0], [0.0, 0.3])
        cost = lc.Cost([[0.1, -signal], [-signal, 0.0]], 0.2, np.diag([10.0, 0.0]))
        return lc.Problem(dynamics, cost, x0=[1.0, 0.0], steps=100)

    def concave(q):
        return lc.Problem(
            lc.Dynamics(np.zeros((2, 2)), [1.0, 0.0], [0.3, 0.0]), lc.Cost(-q, 1.0, 0.0), x0=1.0, steps=100
        )

    for problem, guide in (selling(1.0), lc.plan(selling(0.3))), (concave(2.0), lc.plan(concave(1.7))):
        best = lc.plan(problem)
        gap, bound = lc.evaluate(problem, guide).mean - best.value, duality(problem, None, guide, KEY, 1024).bound
        assert gap < bound.mean + 3 * bound.stderr < 20 * gap
        assert 0 <= lc.certify(problem, best).mean < 1e-3 * abs(best.value)
