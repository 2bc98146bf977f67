import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlc as lc
from tests.paper import JUMPS, paper, reference_riccati


def random_weights(rng, n, k):
    A, B, root, end = rng.normal(size=(n, n)), rng.normal(size=(n, k)), *rng.normal(size=(2, n + k, n + k))
    joint = root @ root.T / n + 0.1 * np.eye(n + k)
    return A / n**0.5, B, joint[:n, :n], joint[n:, n:], (end @ end.T)[:n, :n] / n, joint[:n, n:]


def test_stiff_problem(precision):
    assert lc.riccati(0, 1, 1, 1e-8)[0, 0, 0] == pytest.approx(1e-4, rel=1e-5)


def test_no_control(precision):
    assert lc.riccati(1, 0, 1, 1)[0, 0, 0] == pytest.approx((np.e**2 - 1) / 2, rel=1e-6)


@pytest.mark.parametrize(
    ("A", "B", "Q", "G"),
    [
        ([[0, 1], [0, 0]], [0, 1], np.diag([1, 2]), [[2, 1], [1, 2]]),
        ([[4, 3], [-4.5, -3.5]], [1, -1], [[9, 6], [6, 4]], (1 + 2**0.5) * np.array([[9, 6], [6, 4]])),
    ],
)
def test_carex_solutions_are_stationary(A, B, Q, G, precision):
    P = lc.riccati(A, B, Q, 1, G, horizon=1.0, steps=100)
    assert P.shape == (101, 2, 2)
    np.testing.assert_allclose(P, np.broadcast_to(G, P.shape), rtol=2e-5 if precision == "float32" else 1e-11)


@pytest.mark.parametrize(("n", "k"), [(3, 2), (12, 5)])
@given(seed=st.integers(0, 10**6), cheap=st.sampled_from([1.0, 1e-4]))
def test_matches_an_implicit_solver(n, k, seed, cheap):
    A, B, Q, R, G, N = random_weights(np.random.default_rng(seed), n, k)
    R, N = cheap * R, cheap**0.5 * N
    with jax.enable_x64(True):
        P = lc.riccati(A, B, Q, R, G, N=N, horizon=2.0, steps=10)
    if n == 3 or cheap == 1:
        np.testing.assert_allclose(P, reference_riccati(A, B, Q, R, G, np.linspace(0, 2, 11), N), rtol=1e-6, atol=1e-8)
    assert np.linalg.eigvalsh(P).min() > -1e-10


def test_huge_terminal_weight_and_mixed_units_in_float32():
    assert lc.riccati(0, 1, 0, 1, 1e8)[0, 0, 0] == pytest.approx(1, rel=1e-5)
    A, B, Q, R, G, _ = random_weights(np.random.default_rng(0), 3, 2)
    u = np.array([[1e-3], [1.0], [1e3]])
    P = lc.riccati(u * A / u.T, u * B, Q / u / u.T, R, G / u / u.T)
    np.testing.assert_allclose(np.asarray(P) * u * u.T, lc.riccati(A, B, Q, R, G), rtol=1e-4, atol=1e-4)


def test_batches_equal_single_solves():
    rng = np.random.default_rng(0)
    A, (_, B, Q, R, G, _) = rng.normal(size=(600, 3, 3)), random_weights(rng, 3, 2)
    batch = lc.riccati(A, B, Q, R, G)
    np.testing.assert_allclose(batch, jax.vmap(lambda A: lc.riccati(A, B, Q, R, G))(A), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(batch[-1], lc.riccati(A[-1], B, Q, R, G), rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match="R must be positive definite"):
        lc.riccati(A[:2], B, Q, np.stack([R, -R]), G)


def test_a_large_plan_matches_the_closed_form(precision):
    """Rotated, these are 130 problems P' = P^2 - q, whose cost under unit noise is log cosh(sqrt q) / 2."""
    q, rotation = np.linspace(0.5, 2, 130), np.linalg.qr(np.random.default_rng(0).normal(size=(130, 130)))[0]
    problem = lc.Problem(lc.Dynamics(0.0, rotation, 1.0), lc.Cost(rotation * q @ rotation.T, 1.0))
    assert lc.plan(problem).value == pytest.approx(np.log(np.cosh(q**0.5)).sum() / 2, rel=1e-5)


def test_time_dependent_coefficients(x64):
    A, B, Q, R, G, _ = random_weights(np.random.default_rng(1), 2, 1)
    P = lc.riccati(lambda t: jnp.cos(4 * t) * A, B, lambda t: (1 + t) * Q, R, G, horizon=2.0, steps=20)
    expected = reference_riccati(lambda t: np.cos(4 * t) * A, B, lambda t: (1 + t) * Q, R, G, np.linspace(0, 2, 21))
    np.testing.assert_allclose(P, expected, rtol=1e-7, atol=1e-9)


def test_very_stiff_time_dependent_problem_turns_implicit(x64):
    P = lc.riccati(lambda t: -1e8 * (1 + t), 1, 1, 1, steps=4)
    np.testing.assert_allclose(P[:-1, 0, 0], 1 / (2e8 * (1 + np.arange(4) / 4)), rtol=1e-5)


def test_overflow_is_an_error():
    with pytest.raises(FloatingPointError, match="overflows float32"):
        lc.riccati(100, 0, 1, 1)


def test_optimal_costs_of_the_paper(precision):
    assert lc.plan(paper()).value == pytest.approx(0.522996, abs=1e-6)
    assert lc.plan(paper(JUMPS)).value == pytest.approx(0.784494, abs=1e-6)


@pytest.mark.parametrize("G", [1.0, 1e3, 1e7])
def test_value_resolves_the_terminal_layer(G):
    policy = lc.plan(lc.Problem(lc.Dynamics(0, 1, 1), lc.Cost(R=1, G=G)))
    assert policy.value == pytest.approx(np.log1p(G) / 2, rel=4e-5)  # the error of Boole's rule on an octave of 1/t
    assert policy(0.505, [2.0])[0] == pytest.approx(-2 / (0.495 + 1 / G), rel=2e-4)
