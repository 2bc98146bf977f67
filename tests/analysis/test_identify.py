"""`identify` against known systems, NumPy's least squares and SciPy's optimiser."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import jaxlc as lc
from jaxlc.analysis.identification import irregular
from tests.analysis.sampled import SIGMA, A, B, sample, times

KINDS = ["regular", "jittered", "poisson", "dropped"]


def test_a_coarsely_sampled_decay_has_no_euler_bias():
    t = 0.5 * np.arange(11)
    assert_allclose(lc.identify(t, np.exp(-t)).A, [[-1.0]], rtol=1e-12)
    assert_allclose(lc.identify(t, np.exp(-t), scheme="euler").A, [[-0.786939]], rtol=1e-6)
    assert lc.identify(t, np.exp(-t)).B.shape == (1, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_euler_is_weighted_least_squares(kind):
    t = times(kind, 40)
    x, a = sample(t, 5)
    root = np.sqrt(np.diff(t))[:, None]
    z = (np.dstack([x[:, :-1], a, np.ones_like(a)]) * root).reshape(-1, 4)
    y = (np.diff(x, axis=1) / root).reshape(-1, 2)
    theta = np.linalg.lstsq(z, y)[0]
    fit = lc.identify(t, x, a, scheme="euler")
    assert_allclose(np.column_stack([fit.A, fit.B, fit.b]), theta.T, rtol=1e-10)
    assert_allclose(fit.covariance, (y - z @ theta).T @ (y - z @ theta) / (200 - 4), rtol=1e-10)


@pytest.mark.parametrize("h", [1e-4, 0.1, 1.5])
@pytest.mark.parametrize("kind", KINDS)
def test_noise_free_logs_are_fitted_exactly(kind, h):
    t = times(kind, 40, h)
    fit = lc.identify(t, *sample(t, 4, sigma=0.0, b=np.array([0.5, -1.0])), offset=True)
    assert_allclose(np.column_stack([fit.A, fit.B, fit.b]), np.column_stack([A, B, [0.5, -1.0]]), atol=1e-7)
    assert fit.stderr.A.max() < 1e-7 and np.abs(fit.covariance).max() < 1e-14


@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(0, 3), st.sampled_from(KINDS))
def test_random_systems_are_recovered_in_any_units(seed, n, k, kind):
    rng = np.random.default_rng(seed)
    A, B, t = rng.normal(size=(n, n)), rng.normal(size=(n, k)), times(kind, 12, 0.25, seed)
    x, a = sample(t, 8, A, B, sigma=0.0, seed=seed)
    unit_x, unit_a, unit_t = (10.0 ** rng.uniform(-6, 6, size) for size in (n, k, ()))
    fit = lc.identify(t * unit_t, x * unit_x, a * unit_a)
    assert_allclose(fit.A * unit_t * unit_x / unit_x[:, None], A, atol=1e-6)
    assert_allclose(fit.B * unit_t * unit_a / unit_x[:, None], B, atol=1e-6)


@pytest.mark.parametrize("kind", ["regular", "poisson"])
@pytest.mark.parametrize("system", [np.eye(4, k=1), np.diag([-12.0, -0.01, 0.0, 0.3])], ids=["integrators", "stiff"])
def test_singular_and_stiff_drifts(system, kind):
    t, inputs = times(kind, 15, 0.5), np.ones((4, 1))
    fit = lc.identify(t, *sample(t, 10, system, inputs, sigma=0.0))
    assert_allclose(np.hstack([fit.A, fit.B]), np.hstack([system, inputs]), atol=1e-6)


def test_irregular_times_resolve_an_oscillation_above_the_mean_sampling_rate():
    fast, t = np.array([[-0.1, 9.0], [-9.0, -0.1]]), times("poisson", 400, 0.5)
    fit = lc.identify(t, *sample(t, 2, fast, sigma=0.1 * SIGMA))
    assert_allclose(fit.A, fast, atol=0.05)


@pytest.mark.parametrize("jitter", [0.0, 1e-3])
def test_a_transition_without_a_real_logarithm_is_refused(jitter):
    t = np.arange(12) + jitter * np.sin(np.arange(12))
    with pytest.raises(ValueError, match=r"no real logarithm.*Sample more often"):
        lc.identify(t, (-0.7) ** np.arange(12))


@pytest.mark.parametrize("h", [0.05, 1.6])
def test_the_two_exact_solvers_agree_on_nearly_regular_times(h):
    t = times("regular", 100, h)
    x, a = sample(t, 10)
    closed, iterated = lc.identify(t, x, a), lc.identify(t + 1e-8 * h * np.sin(np.arange(101)), x, a)
    assert_allclose(iterated.A, closed.A, atol=1e-5)
    assert_allclose(iterated.covariance, closed.covariance, rtol=2e-3)
    assert_allclose(np.hstack(iterated.stderr[:2]), np.hstack(closed.stderr[:2]), rtol=2e-3)


@pytest.mark.parametrize("kind", ["regular", "poisson"])
@pytest.mark.parametrize("sigma", [SIGMA, np.diag([0.0, 0.5])], ids=["full", "singular"])
def test_the_noise_is_that_of_the_continuous_system(kind, sigma):
    t = times(kind, 100, 0.6)
    fit = lc.identify(t, *sample(t, 1000, sigma=sigma))
    assert_allclose(fit.covariance, sigma @ sigma.T, atol=0.006)
    assert_allclose(fit.sigma @ fit.sigma.T, fit.covariance, atol=1e-12)


def coverage(logs, kind, h, scheme, episodes=4, steps=50, **system):
    """How often the 95% interval of each entry of A and B covers the truth."""
    t, truth = times(kind, steps, h), np.hstack([A, B])
    x, a = sample(t, logs * episodes, scheme=scheme, gain=[[-0.5, -0.5]], **system)
    ends = [lc.identify(t, *log, scheme).interval() for log in zip(np.split(x, logs), np.split(a, logs))]
    return np.mean([(np.hstack(low[:2]) < truth) & (truth < np.hstack(high[:2])) for low, high in ends], 0)


@pytest.mark.parametrize(
    "case",
    [
        {"kind": "regular", "h": 0.05, "scheme": "euler", "jumps": 2.0},
        {"kind": "regular", "h": 1.0, "scheme": "exact"},
        {"kind": "poisson", "h": 0.3, "scheme": "exact", "jumps": 1.0},
        {"kind": "regular", "h": 0.1, "scheme": "exact", "sigma": lambda t: SIGMA * np.exp(-t)},
    ],
    ids=["euler-jumps", "coarse", "irregular-jumps", "fading-noise"],
)
def test_intervals_cover_the_truth(case):
    rates = coverage(1000, **case)
    assert rates.min() >= 0.93 and rates.max() <= 0.97, rates


@pytest.mark.parametrize("kind", ["regular", "jittered"])
def test_the_fit_does_not_depend_on_the_origin(kind):
    t, centre = times(kind, 100), np.array([3e7, -300.0])
    x, a = sample(t, 20)
    plain, shifted = lc.identify(t, x, a), lc.identify(t, x + centre, a)
    assert_allclose(shifted.A, plain.A, atol=1e-5)
    assert_allclose(shifted.stderr.A, plain.stderr.A, rtol=1e-4)
    assert_allclose(shifted.b + shifted.A @ centre, plain.b, atol=1e-5)
    assert lc.identify(t, x + centre, a, offset=False).b is None


def test_every_layout_gives_the_same_fit():
    t = times("jittered", 20)
    x, a = sample(t, 3)
    expected = lc.identify(t, x, a).A
    padded = np.concatenate([a, np.full((3, 1, 1), np.nan)], 1)
    flat = np.tile(t, 3), x.reshape(-1, 2), padded.reshape(-1), np.repeat(["c", "a", "b"], 21)
    order = np.random.default_rng(0).permutation(63)
    stamps = np.datetime64("2024-03-01") + np.round(t * 1e9).astype("timedelta64[ns]")
    for fit in (
        lc.identify(t, x, padded),
        lc.identify(np.tile(t, (3, 1)), x, a[..., 0]),
        lc.identify(t.tolist(), x.tolist(), a.tolist()),
        lc.identify(stamps, list(x), list(a)),
        lc.identify(pd.Series(stamps).dt.tz_localize("UTC"), list(map(pd.DataFrame, x)), a),
        lc.identify(
            [t[:8], t[7:], t, t, t[:1]], [x[0, :8], x[0, 7:], *x[1:], x[0, :1]], [a[0, :7], a[0, 7:], *a[1:], []]
        ),
        lc.identify(*flat[:3], episode=flat[3]),
        lc.identify(*(part[order] for part in flat[:3]), episode=flat[3][order].astype(object)),
    ):
        assert_allclose(fit.A, expected, atol=1e-6)
        assert fit.steps == 60


def test_a_gap_in_the_record_is_left_out_and_reported():
    t = times("regular", 50)
    x, a = sample(t, 2)
    joined = lc.identify(np.concatenate([t, t + 1e4]), x.reshape(-1, 2), np.concatenate([a[0], [[7.0]], a[1]]))
    assert_allclose(joined.A, lc.identify(t, x, a).A, rtol=1e-8)
    assert joined.gaps == 1 and "Gaps in the record, left out: 1" in repr(joined)


@pytest.mark.parametrize("kind", ["regular", "poisson"])
def test_a_drift_that_varies_in_time(kind):
    t, rng = times(kind, 20, 0.2), np.random.default_rng(0)
    drifts, a = rng.normal(size=(3, 2, 4)) / 2, rng.normal(size=(6, 20, 1))
    basis = [lambda t: 1.0, math.sin, lambda t: t / 4]
    x = [rng.normal(size=(6, 2))]
    for i in range(20):

        def field(s, state, i=i):
            z = np.column_stack([state.reshape(6, 2), a[:, i], np.ones(6)])
            return (z @ sum(f(s) * drift for f, drift in zip(basis, drifts)).T).ravel()

        x.append(solve_ivp(field, t[i : i + 2], x[-1].ravel(), rtol=1e-11, atol=1e-12).y[:, -1].reshape(6, 2))
    fits = {
        scheme: lc.identify(t, np.stack(x, 1), a, scheme, basis=basis, offset=True) for scheme in ("exact", "euler")
    }
    errors = {name: np.abs(np.dstack([fit.A, fit.B, fit.b]) - drifts).max() for name, fit in fits.items()}
    assert errors["exact"] < 1e-5 and errors["euler"] > 0.05


@pytest.mark.parametrize("scheme", ["euler", "exact"])
def test_simulated_paths_give_their_system_back(scheme):
    jumps = lc.CompoundPoisson(2.0, lc.marks.Normal(0.3, 0.04))
    problem = lc.Problem(lc.Dynamics(A, B, SIGMA, jumps=jumps), horizon=8.0, x0=1.0, steps=20, scheme=scheme)
    paths = lc.simulate(problem, lambda t, x: jnp.sin(3 * t) - x[1], key=jax.random.key(0), episodes=2000)
    fit = lc.identify(paths.t, paths.x, paths.a, scheme=scheme)
    assert (np.abs(fit.A - A) < 4 * fit.stderr.A).all() and (np.abs(fit.B - B) < 4 * fit.stderr.B).all()
    assert fit.stderr.A.max() < 0.02
    assert_allclose(fit.dynamics().covariance(0.0), problem.dynamics.covariance(0.0), atol=0.02)


def test_a_fit_with_a_basis_becomes_dynamics_that_vary():
    t = times("regular", 30)
    fit = lc.identify(t, *sample(t, 10), basis=[jnp.ones_like, jnp.cos])
    assert_allclose(fit.dynamics().A(0.7), fit.A[0] + np.cos(0.7) * fit.A[1], atol=1e-5)
    assert "A[1]" in repr(fit)


def test_a_log_with_no_step_to_spare_claims_no_accuracy():
    fit = lc.identify([0.0, 0.5], [1.0, math.exp(-0.5)], offset=False)
    assert_allclose(fit.A, [[-1.0]])
    assert np.inf == fit.interval()[1].A and np.isnan(fit.covariance).all()


T, X, U = np.arange(5.0), np.array([1.0, 0.8, 0.7, 0.5, 0.45]), np.array([0.1, -0.2, 0.3, 0.0])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((T[:4], X, U), {}, "t must have a time for each row of x, but has 4 where x has 5"),
        ((T, X, U[:2]), {}, "a must have a row for each step"),
        ((T[::-1], X, U), {}, "t must increase within an episode, but is 4.0 in row 0 and 3.0 in row 1"),
        ((T, np.where(T == 3, np.nan, X), U), {}, "x must be finite, but holds nan in row 3"),
        (([T, T], [X, X], [U, U + np.inf]), {}, "a must be finite, but holds inf in row 0 of episode 1"),
        (([T, T], [X, X], [U]), {}, "a must have an entry for each of the 2 episodes"),
        ((0.1, X), {}, "t must list the time of each row"),
        ((T, X * 1j), {}, "x must hold real numbers"),
        ((T[:1], X[:1]), {}, "two or more times"),
        (([], []), {}, "two or more times"),
        ((T, 0 * X), {}, "says nothing about A or B"),
        ((T, X), {"scheme": "rk4"}, "scheme must be one of"),
        ((T, X), {"episode": [0, 0, np.nan, 1, 1]}, "missing in row 2"),
        ((T, X, U), {"episode": [0, 0, 0, 1, 1]}, "a must have the 5 rows of x"),
        ((T, X), {"basis": np.sin}, "basis must be a list"),
        ((T, X), {"basis": [lambda t: np.full_like(t, np.nan)]}, r"basis\[0\] must be finite"),
        ((T, X), {"states": ["p", "q"]}, "states must list 1 names"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lc.identify(*arguments, **options)


def test_too_many_unknowns_for_the_iterative_fit_are_refused(monkeypatch):
    monkeypatch.setattr(irregular, "MAX_UNKNOWNS", 5)
    t = times("jittered", 20)
    with pytest.raises(ValueError, match="at most 5 coefficients, but this model has 8"):
        lc.identify(t, *sample(t))
