"""Schedules, estimators and exploration, each against what it should compute."""

import itertools

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlc as lc
from jaxlc.learning.course import course_of
from tests.paper import A0, B0, A, paper

schedules, estimators, exploration = lc.schedules, lc.estimators, lc.exploration
TRUTH, GUESS = np.hstack([A, np.eye(3)]), np.hstack([A0, B0])


@pytest.mark.parametrize(
    ("learner", "sizes"),
    [
        (lc.gls(A0, B0, m0=3), [3, 6, 12, 24]),
        (lc.Learner(A0, B0), [1, 1, 2, 2, 2, 3, 4, 5]),
        (lc.Learner(A0, B0, schedule=schedules.Constant(1)), [1, 1, 1]),
        (lc.Learner(A0, B0, schedule=schedules.Explicit([5, 1, 9])), [5, 1, 9]),
        (lc.pege(A0, B0), [1, 1, 1, 2, 1, 3]),
    ],
)
def test_batches(learner, sizes):
    assert list(itertools.islice(learner.batches(), len(sizes))) == sizes


@given(st.integers(1, 10**15), st.floats(1.05, 3))
def test_phases_cover_the_episodes_and_records_span_them(episodes, growth):
    course = course_of(paper(), lc.Learner(A0, B0, schedule=schedules.Geometric(1, growth)), episodes)
    assert sum(course.batches) == episodes and min(course.batches) >= 1
    assert len(set(course.recorded)) == min(64, len(course.batches))
    assert (course.recorded[0], course.recorded[-1]) == (0, len(course.batches) - 1)


def fitted(estimator, problem=None, phases=2, episodes=6):
    """The estimate after some phases under a fixed policy, with all their regressors and increments."""
    problem = problem or paper(x0=1.0)
    learner, policy = lc.Learner(A0, B0, estimator=estimator), lc.AffinePolicy(np.stack([B0, -np.eye(3), A0]))
    state, z, dx = learner.init(problem), [], []
    for key in jax.random.split(jax.random.key(0), phases):
        paths = lc.simulate(problem, policy, key=key, episodes=episodes)
        state = learner.update(state, paths)
        z.append(np.concatenate([paths.x[:, :-1], paths.a], axis=-1).reshape(-1, 6))
        dx.append(np.diff(paths.x, axis=1).reshape(-1, 3))
    return np.asarray(state.theta), np.vstack(z), np.vstack(dx)


def test_pooled_ridge_with_a_centre_and_known_entries(x64):
    known = np.hstack([np.eye(3), np.tri(3)]) > 0
    theta, z, dx = fitted(estimators.Ridge(2.0, centre=(A, np.eye(3)), known=(known[:, :3], known[:, 3:])))
    unknown = cp.Variable((3, 6))
    loss = cp.sum_squares(dx - 0.015 * z @ unknown.T) / 0.015 + 2 * cp.sum_squares(unknown - TRUTH)
    cp.Problem(cp.Minimize(loss), [unknown[known] == GUESS[known]]).solve(cp.CLARABEL)
    np.testing.assert_allclose(theta, unknown.value, atol=1e-5)
    np.testing.assert_array_equal(theta[known], GUESS[known])


def test_lasso_solves_its_convex_problem(x64):
    theta, z, dx = fitted(estimators.Lasso(0.8, adaptive=False, ridge=0.1))
    level, unknown = 0.8 * np.sqrt(2 * np.log(6) * 0.015 * (z**2).sum(0)), cp.Variable((3, 6))
    loss = cp.sum_squares(dx - 0.015 * z @ unknown.T) / 0.03 + 0.05 * cp.sum_squares(unknown)
    cp.Problem(cp.Minimize(loss + cp.sum(cp.abs(unknown) @ level))).solve(cp.CLARABEL)
    np.testing.assert_allclose(theta, unknown.value, atol=2e-4)
    assert 0 < (theta == 0).sum() == (np.abs(unknown.value) < 1e-5).sum()


def test_the_robust_fit_halves_the_error_under_lopsided_jumps():
    problem = paper(lc.CompoundPoisson(2.0, lc.marks.Normal(1.5, 0.25)), x0=1.0)
    errors = []
    for estimator in estimators.Ridge(), estimators.JumpRobust():
        learner = lc.Learner(
            A0, B0, estimator=estimator, schedule=schedules.Geometric(4), exploration=exploration.Dither()
        )
        result = lc.study(problem, learner, episodes=2044, runs=128)
        errors.append(np.concatenate([result.final_A, result.final_B], axis=-1) - TRUTH)
    plain, robust = errors
    assert np.sqrt(np.mean(robust**2) / np.mean(plain**2)) < 0.5
    assert np.abs(robust.mean(0) / robust.std(0)).max() < 4 / 128**0.5  # and it has no bias


def test_the_gap_counts_dither_and_distrust(x64):
    """The exact gap of the first phase is the cost of its policy when that is simulated, less the optimum's."""
    problem = lc.Problem(lc.Dynamics(0.5, 1, 0.5, b=0.3), lc.Cost(1, 0.5, 1, N=0.2, target=0.5), x0=1, steps=400)
    learner = lc.Learner(-0.5, 0.6, exploration=exploration.Cautious(probe=1.0))
    played, best = (
        lc.simulate(problem, policy, episodes=20_000).cost
        for policy in (learner.policy(learner.init(problem)), lc.plan(problem))
    )
    gap = lc.learn(problem, learner, episodes=1).gap[0]
    assert gap == pytest.approx(float((played - best).mean()), rel=0.01)


def test_the_default_beats_algorithm_1_on_the_paper():
    assert lc.study(paper(), lc.Learner(A0, B0), episodes=8188, runs=256).regret[:, -1].mean() < 0.3 * 223


def test_the_default_does_not_depend_on_units(x64):
    def regret(state, action, time, cost):
        x, a = np.diag(state), np.diag(action)

        def drift(A, B):
            return x @ A / state[None] / time, x @ B / action[None] / time

        dynamics = lc.Dynamics(*drift(A, np.eye(3)), x / time**0.5)
        weights = lc.Cost(0.1 * cost / time * np.linalg.inv(x @ x), cost / time * np.linalg.inv(a @ a))
        problem = lc.Problem(dynamics, weights, 1.5 * time, state)
        return lc.learn(problem, lc.Learner(*drift(A0, B0)), episodes=20, engine="paths").regret / cost

    ones = np.ones(3)
    np.testing.assert_allclose(
        regret(np.array([1e3, 1, 0.01]), np.array([5, 1e-3, 40]), 60, 1e4), regret(ones, ones, 1, 1), rtol=1e-4
    )


@pytest.mark.parametrize(
    ("learner", "least", "most"),
    [
        (lc.gls(1, [1, 0], m0=64), 0.9, 1.0),
        (lc.Learner(1, [1, 0]), 0.3, 0.6),
        (lc.Learner(1, [1, 0], exploration=exploration.Dither()), 0.3, 0.6),
        (lc.Learner(1, [1, 0], exploration=exploration.Thompson()), 0.0, 0.6),
        (lc.pege(1, [1, 0]), 0.3, 0.6),
    ],
)
def test_exploration_finds_an_actuator_that_greedy_play_never_tries(learner, least, most):
    problem = lc.Problem(lc.Dynamics([[1]], [1, 2], 1), lc.Cost(1, 1, 1), steps=24)
    early, late = np.median(lc.study(problem, learner, episodes=10**5, runs=32).regret_at([10**3, 10**5]), axis=0)
    assert least < np.log10(late / early) / 2 < most


def test_the_default_does_not_stall_under_a_fuel_cost():
    jumps = lc.CompoundPoisson(1.0, lc.marks.Normal(0.4, 0.16))
    cost = lc.Cost(0.5, 0.2, 0.5, penalty=lc.penalties.L1(0.5) + lc.penalties.Box(-1, 1))
    problem = lc.Problem(lc.Dynamics(0.8, 1, 0.4, jumps=jumps), cost, 2.0, steps=40)
    assert lc.study(problem, lc.gls(0.8, 0), episodes=60, runs=4).stalled.all()
    result = lc.study(problem, lc.Learner(0.8, 0), episodes=500, runs=32)
    assert not result.stalled.any() and result.error_B[:, -1].max() < 0.4


def test_a_users_policy_runs_in_the_same_loop():
    class Fixed(exploration.Exploration):
        def policy(self, state, plan, ridge, key):
            return lc.AffinePolicy(-jnp.eye(3), 0.5)

    run = lc.learn(paper(), lc.Learner(A0, B0, exploration=Fixed()), episodes=300, record=[0, 3])
    expected = lc.evaluate(paper(), lc.AffinePolicy(-1.0, 0.5)).mean - 0.522996
    np.testing.assert_allclose(run.gap, expected, rtol=1e-4)
    assert run.engine == "collapsed" and run.A.shape == (2, 3, 3)
