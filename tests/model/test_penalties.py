"""Penalties' values and checks, and what planning refuses."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxlc as lc
from jaxlc.model import penalties as P
from jaxlc.model.convexity import require_convex

A, Q = np.array([0.2, 0.8]), np.array([0.6, 0.4])
OWN_SQUARE = P.Custom(lambda a: jnp.sum(a**2), lambda v, step: v / (1 + 2 * step))
OWN_L1 = P.Custom(lambda a: jnp.abs(a).sum(), lambda v, step: v - jnp.clip(v, -step, step))


def problem(**cost):
    return lc.Problem(lc.Dynamics(B=np.eye(2)), lc.Cost(**cost))


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        (P.L1([1, 2]) + P.L2(2), 1.8 + 2 * np.hypot(*A)),
        (P.SquaredL1(3) + P.Simplex(), 3),
        (P.Entropy(2), 2 * A @ np.log(A)),
        (P.RelativeEntropy(2), 2 * A @ np.log(2 * A)),
        (P.SquaredHellinger(2, Q), 2 * np.sum((A**0.5 - Q**0.5) ** 2)),
        (P.ReverseRelativeEntropy(2, Q), 2 * Q @ np.log(Q / A)),
        (P.NeymanChiSquared(2, Q), 2 * np.sum((A - Q) ** 2 / A)),
        (P.Box(0, [np.inf, 0.8]), 0),
        (P.Box(high=0.799), np.inf),
        (P.Ball(0.8), np.inf),
        (P.ConvexSet(lambda a: jnp.minimum(a, 0.5)), np.inf),
    ],
)
def test_values(penalty, expected):
    np.testing.assert_allclose(penalty(A), expected, rtol=1e-5)


def test_rounding_does_not_put_an_action_outside_a_custom_domain():
    disc = P.Custom(lambda a: jnp.where(a @ a <= 1, 0, jnp.inf), lambda v, _: v / jnp.maximum(jnp.linalg.norm(v), 1))
    edge = np.column_stack([np.cos(np.arange(200)), np.sin(np.arange(200))])
    assert np.all(disc(np.stack([edge * (1 + 2e-7), edge * 1.001])) == np.array([[0], [np.inf]]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: P.Box(1, -1), "low must not exceed high"),
        (lambda: P.Box(np.nan, 1), "low must be a number"),
        (lambda: P.L1(-1), "L1 weight must be at least 0"),
        (lambda: P.Ball(0), "radius must be positive"),
        (lambda: P.Entropy(0), "Entropy weight must be positive"),
        (lambda: P.RelativeEntropy(1, [0.5, 0.6]), "reference must sum to 1"),
        (lambda: P.L1([1, 2]) + P.Box([0, 0, 0], 1), "one length"),
        (lambda: P.Box(0, 1) + P.Box(2, 3), "allows no action"),
        (lambda: problem(penalty=P.L1([1, 2, 3])), r"L1 weight must have shape \(2,\)"),
        (lambda: problem(penalty=P.Box(1, 2) + P.Ball(1.2)), "allows no action.*radius 1.2"),
        (lambda: problem(penalty=P.Entropy(1) + P.Box(0, 0.4)), "allows no action.*sum to 1"),
        (lambda: problem(penalty=P.Simplex() + P.Ball(0.7)), "allows no action.*0.707"),
        (lambda: problem(penalty=P.NeymanChiSquared(1) + P.Box(0, [0, 1])), "allows no action"),
        (lambda: problem(penalty=P.ConvexSet(lambda a: a[0])), r"project\(a\) must return an action"),
    ],
)
def test_bad_penalties_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        ({"R": 1, "G": -1}, "G must be positive semidefinite"),
        ({"Q": 1, "R": 1, "N": 2}, "N is too large"),
        ({"R": np.diag([1, 0]), "penalty": P.L1(1) + P.Box(-1, 1)}, "R must be positive definite"),
        ({"penalty": P.SquaredL1(1)}, "R must be positive definite"),
        ({"penalty": OWN_L1}, "R must be positive definite"),
        ({"running": lambda t, x, a: x @ a}, "R must be positive definite"),
        ({"running": lambda t, x, a: jnp.sum(a**4)}, "R must be positive definite"),
        ({"R": 1, "running": lambda t, x, a: -a @ a}, "running in the action must be positive semidefinite"),
        ({"R": 1, "penalty": P.ConvexSet(lambda a: jnp.maximum(a, 2)) + P.Box(-1, 1)}, "allows no action"),
    ],
)
def test_costs_that_cannot_be_planned_for_are_refused(cost, message):
    with pytest.raises(ValueError, match=message):
        require_convex(problem(**cost))


@pytest.mark.parametrize(
    "cost", [{"penalty": P.Entropy(1e-6)}, {"penalty": OWN_SQUARE}, {"running": lambda t, x, a: jnp.cosh(a - x).sum()}]
)
def test_strong_convexity_may_come_from_elsewhere(cost):
    assert require_convex(problem(**cost)) is None
