"""Exploration spends nothing on the entries that an estimator is told it knows."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlc as lc

estimators, exploration = lc.estimators, lc.exploration
A, B = np.array([[0.5, 1.0], [0.0, 0.5]]), np.array([[0.3, 0.0], [1.0, 0.6]])
PROBLEM = lc.Problem(lc.Dynamics(A, B, [[0.5, 0.0], [0.2, 0.4]]), lc.Cost(1.0, 1.0, 1.0), 1.5, x0=1.0, steps=12)
ALL, NONE = np.ones((2, 2), bool), np.zeros((2, 2), bool)
FIRST_COLUMN = np.array([[True, False], [True, False]])
EXPLORATIONS = [exploration.Cautious(), exploration.Thompson(), exploration.Dither(), exploration.Phased()]


def name(part):
    return type(part).__name__


def after_some_episodes(learner):
    paths = lc.simulate(PROBLEM, lc.AffinePolicy(np.stack([-B, A, B])), episodes=3)
    return learner.update(learner.init(PROBLEM), paths)


@pytest.mark.parametrize(
    "parts",
    [
        *({"exploration": part, "estimator": estimators.Ridge(known=(ALL, ALL))} for part in EXPLORATIONS),
        {"exploration": exploration.Thompson(), "estimator": estimators.Lasso(known=(ALL, ALL))},
        {"exploration": exploration.Cautious(), "estimator": estimators.JumpRobust(estimators.Ridge(known=(ALL, ALL)))},
    ],
    ids=lambda parts: "-".join(map(name, parts.values())),
)
def test_a_learner_that_knows_everything_has_no_regret(parts):
    run = lc.learn(PROBLEM, lc.Learner(A, B, **parts), episodes=200, engine="paths")
    assert abs(run.regret[-1]) < 1e-6


def test_thompson_draws_each_row_given_its_known_entries(x64):
    known = np.array([[True, False, False, True], [False, False, True, False]])
    learner = lc.Learner(A, B, estimator=estimators.Ridge(0.5, known=(known[:, :2], known[:, 2:])))
    state, keys = after_some_episodes(learner), jax.random.split(jax.random.key(0), 40_000)
    ridge = learner.estimator.penalty(state)
    draws = np.asarray(
        jax.vmap(lambda key: exploration.Thompson().policy(state, lambda theta: theta, ridge, key))(keys)
    )
    assert (draws[:, known] == np.hstack([A, B])[known]).all()
    for row, free in enumerate(~known):
        precision = (np.asarray(state.pooled.gram) + 0.5 * np.eye(4))[np.ix_(free, free)]
        whitened = (draws - state.theta[None])[:, row, free] @ np.linalg.cholesky(precision)
        assert_allclose(np.cov(whitened.T) / state.scales.noise[row, row], np.eye(free.sum()), atol=0.03)


@pytest.mark.parametrize(
    ("part", "known_A"),
    [(exploration.Cautious(), NONE), (exploration.Dither(), ALL), (exploration.Phased(), ALL)],
    ids=["Cautious", "Dither", "Phased"],
)
def test_only_the_action_with_an_unknown_effect_is_probed(part, known_A):
    learner = lc.Learner(A, B, estimator=estimators.Ridge(known=(known_A, FIRST_COLUMN)), exploration=part)
    policy = learner.policy(learner.init(PROBLEM))
    assert_array_equal(np.abs(policy.scale).sum(1) > 0, [False, True])
    assert policy.trust is None or (policy.trust[0, 0] == 1 and policy.trust[1, 1] < 0.6)


@pytest.mark.parametrize("part", EXPLORATIONS[:2], ids=name)
def test_masks_that_mark_nothing_change_nothing(part):
    actions = []
    for known in None, (NONE, NONE):
        learner = lc.Learner(A, B, estimator=estimators.Ridge(known=known), exploration=part)
        actions.append(lc.simulate(PROBLEM, learner.policy(after_some_episodes(learner))).a)
    assert_allclose(*actions, atol=1e-4)
