"""The measurements of the paper's theorems, against closed forms and direct integration."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import jaxlc as lc
from jaxlc.learning.course import Course

A, B, X0 = np.array([[0.2, 1.0], [-1.0, 0.1]]), np.array([[0.0], [1.0]]), np.array([1.0, -0.5])


def oscillator(units=(1.0, 1.0, 1.0), sigma=0.5, x0=X0):
    x, a = np.array(units[:2]), units[2]
    dynamics = lc.Dynamics(A * x[:, None] / x, B * x[:, None] / a, np.diag(sigma * x))
    return lc.Problem(dynamics, lc.Cost(np.diag(x**-2), 0.5 / a**2), horizon=2.0, x0=x0 * x, steps=50)


def scalar(A=0.0, x0=0.0, **options):
    return lc.Problem(lc.Dynamics(A, 1.0, 1.0, **options), lc.Cost(1.0, 1.0), x0=x0, steps=20)


def test_the_gram_matrix_matches_direct_integration():
    def riccati(t, P):
        P = P.reshape(2, 2)
        return -(A.T @ P + P @ A - 2 * P @ B @ B.T @ P + np.eye(2)).ravel()

    P = solve_ivp(riccati, (2, 0), np.zeros(4), rtol=1e-9, atol=1e-12, dense_output=True).sol

    def moments(t, y):
        S, K = y[:4].reshape(2, 2), -2 * B.T @ P(t).reshape(2, 2)
        F, E = A + B @ K, np.vstack([np.eye(2), K])
        return np.append(F @ S + S @ F.T + 0.25 * np.eye(2), E @ S @ E.T)

    gram = solve_ivp(moments, (0, 2), np.append(np.outer(X0, X0), np.zeros(9)), rtol=1e-9).y[4:, -1].reshape(3, 3)
    measured = lc.analysis.self_exploration(oscillator())
    assert_allclose(measured.gram, gram, atol=3e-4)
    assert_allclose(measured.smallest, np.linalg.eigvalsh(gram)[0], rtol=2e-3)
    assert measured.explores and measured.episodes is None


def test_the_score_has_no_units():
    plain, scaled = (lc.analysis.self_exploration(oscillator(units)) for units in [(1.0, 1.0, 1.0), (1e-3, 1e2, 1e4)])
    assert_allclose(scaled.score, plain.score, rtol=1e-3)
    assert_allclose(scaled.smallest, 1 / np.linalg.norm(np.linalg.inv(scaled.gram), 2), rtol=1e-6)


def test_a_constant_gain_does_not_explore(precision):
    measured = lc.analysis.self_exploration(scalar(1.0), lc.AffinePolicy(-2.0))
    assert (measured.smallest, measured.score, measured.explores) == (0.0, 0.0, False)
    assert_allclose(measured.direction, [1.0, 0.5], rtol=1e-6)
    assert_allclose(measured.gram[0, 0], (1 + np.exp(-2)) / 4, rtol=1e-5)
    assert "does not explore" in str(measured)


def test_a_stiff_loop_keeps_its_first_instants():
    problem = scalar(1.0, x0=3.0)
    assert_allclose(lc.analysis.self_exploration(problem, lc.AffinePolicy(-1e4)).gram[0, 0], 10 / 19998, rtol=1e-3)


def test_states_that_always_agree_do_not_explore():
    problem = lc.Problem(lc.Dynamics(-0.3 * np.eye(2), [1.0, 3.0], [[0.7], [2.1]]), lc.Cost(1.0, 1.0))
    assert not lc.analysis.self_exploration(problem).explores


def test_sampling_agrees_with_the_moments():
    problem = scalar(jumps=lc.CompoundPoisson(2.0, lc.marks.Normal(0.5, 0.25))).with_steps(200)
    exact = lc.analysis.self_exploration(problem, lc.AffinePolicy(lambda t: -3 * t, 0.5))
    sampled = lc.analysis.self_exploration(problem, lambda t, x: 0.5 - 3 * t * x, episodes=8000)
    assert_allclose(sampled.gram, exact.gram, rtol=0.04)
    assert sampled.episodes == 8000 and sampled.explores
    assert not lc.analysis.self_exploration(scalar(), lambda t, x: 0 * x, episodes=16).explores


def test_the_gap_is_quadratic_in_the_model_error_and_the_policy_linear():
    problem = scalar(0.5)
    measured = lc.analysis.stability(problem, [0.01, 0.02, 0.04], directions=2)
    assert abs(measured.gap_exponent - 2) < 0.05 and abs(measured.change_exponent - 1) < 0.03
    # With one state, a direction is a pair of signs.
    models = [problem.with_drift(np.array([[A]]), np.array([[B]])) for A in (0.48, 0.52) for B in (0.96, 1.04)]
    gaps = np.array([lc.evaluate(problem, lc.plan(model)).mean - lc.plan(problem).value for model in models])
    assert all(np.isclose(gaps, gap, rtol=0.05).any() for gap in measured.gap[:, -1])


@pytest.mark.slow
def test_the_exponents_survive_a_nonsmooth_cost():
    cost = lc.Cost(1.0, 0.5, 1.0, penalty=lc.penalties.L1(0.3) + lc.penalties.Box(-1.0, 1.0))
    measured = lc.analysis.stability(lc.Problem(lc.Dynamics(0.5, 1.0, 1.0), cost, x0=1.0, steps=50))
    assert abs(measured.gap_exponent - 2) < 0.15 and abs(measured.change_exponent - 1) < 0.1


def test_errors_concentrate_more_slowly_under_heavy_tails():
    jumps, policy = lc.CompoundPoisson(1.0, lc.marks.Normal(0.0, 4.0)), lc.AffinePolicy(lambda t: -3 * t, 1.0)
    problem = scalar(x0=20.0, jumps=jumps)
    light, heavy = lc.analysis.jump_tails(problem, policy=policy, batches=(4, 32, 256), runs=2000).values()
    assert abs(light.exponent() + 0.5) < 0.04
    light_tail, heavy_tail = (one.quantile(0.99) / one.quantile(0.5) for one in (light, heavy))
    assert heavy_tail[0] > 1.5 * light_tail[0] and heavy_tail[-1] < heavy_tail[0]
    # The central limit theorem: E |error|^2 = tr(C) tr(gram^-1) / episodes, up to the time step.
    limit = 5 * np.trace(np.linalg.inv(lc.analysis.self_exploration(problem, policy).gram)) / 256
    assert_allclose(np.mean(light.errors[:, -1] ** 2), limit, rtol=0.15)


def result_with(regret, batches):
    fields = dict.fromkeys(field.name for field in dataclasses.fields(lc.Result))
    code = np.where(np.isfinite(regret[..., -1]), 0, 1)
    return lc.Result(**fields | {"regret": regret, "code": code, "course": Course(tuple(batches), (), "paths")})


BATCHES = [4 * 2**phase for phase in range(8)]
ENDS = np.cumsum(BATCHES)


def noisy_regret(runs, seed=0):
    """Regrets whose mean is N^0.4."""
    return np.cumsum(np.diff(ENDS**0.4, prepend=0) * np.random.default_rng(seed).gamma(4, 1 / 4, (runs, 8)), axis=1)


def test_bootstrap_intervals_cover_the_slope():
    slopes = [lc.analysis.regret_slope(result_with(noisy_regret(100, i), BATCHES), resamples=400) for i in range(400)]
    assert 0.91 <= np.mean([slope.low < 0.4 < slope.high for slope in slopes]) <= 0.98


def test_grouping_many_runs_keeps_the_interval_honest():
    few, many = (lc.analysis.regret_slope(result_with(noisy_regret(runs), BATCHES)) for runs in (1000, 100_500))
    assert_allclose((few.high - few.low) / (many.high - many.low), 10, rtol=0.15)
    assert_allclose(many.regret, ENDS**0.4, rtol=0.01)


def test_a_failed_run_makes_the_slope_infinite():
    regret = noisy_regret(64)
    regret[5, 3:] = np.inf
    slope = lc.analysis.regret_slope(result_with(regret, BATCHES))
    assert slope.slope == np.inf and slope.failed == 1 and "1 of 64 runs failed" in str(slope)
    assert slope.survivors.slope == lc.analysis.regret_slope(result_with(np.delete(regret, 5, 0), BATCHES)).slope
    assert lc.analysis.regret_slope(result_with(regret[5:6], BATCHES)).survivors is None


def test_slopes_of_single_runs_long_schedules_and_late_starts():
    N = np.arange(1, 5001)
    regret = np.where(N > 1, np.maximum(N**0.5, N / 10), 0.0)
    whole, late = (lc.analysis.regret_slope(result_with(regret, [1] * 5000), start=start) for start in (1, 100))
    assert len(whole.episodes) <= 32 and whole.episodes[[0, -1]].tolist() == [2, 5000] and np.isnan(whole.low)
    assert_allclose(late.slope, 1.0)
    assert "undefined" in str(lc.analysis.regret_slope(result_with(np.ones((3, 1)), [4])))


@pytest.mark.slow
def test_the_slope_of_the_papers_study():
    drift = 1.01 * np.eye(3) + 0.01 * (np.eye(3, k=1) + np.eye(3, k=-1))
    problem = lc.Problem(lc.Dynamics(drift, np.eye(3), 1.0), lc.Cost(0.1, 1.0), horizon=1.5)
    learner = lc.gls(*np.random.RandomState(1).randn(2, 3, 3))
    result = lc.study(problem, learner, episodes=8188, runs=1000, key=jax.random.key(0))
    assert abs(lc.analysis.regret_slope(result).slope - 0.33) < 0.02


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lc.analysis.stability(scalar(), [0.1]), "at least two different errors"),
        (lambda: lc.analysis.stability(scalar(jnp.sin)), "A and B must be constant"),
        (lambda: lc.analysis.concentration(scalar(), batches=(8, 4)), "increasing numbers of episodes"),
        (lambda: lc.analysis.jump_tails(scalar()), "must have CompoundPoisson jumps"),
        (lambda: lc.analysis.regret_slope(np.ones((3, 3))), "result must come from"),
        (lambda: lc.analysis.regret_slope(result_with(noisy_regret(2), BATCHES), level=95), "level must lie"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
