import jax
import numpy as np
import pytest

import jaxlc as lc
from tests.paper import A0, B0, JUMPS, A, paper


@pytest.mark.parametrize(
    ("engine", "jumps", "optimum", "medians"),
    [
        ("collapsed", None, 0.522996, (0.0271, 0.232, 0.0064, 173)),
        ("paths", None, 0.522996, (0.0271, 0.232, 0.0064, 173)),
        ("auto", JUMPS, 0.784494, (0.0275, 0.233, 0.0063, 266)),
    ],
)
def test_the_papers_study(engine, jumps, optimum, medians, precision):
    """The medians are those of 1000 runs of an independent NumPy program."""
    result = lc.study(paper(jumps), lc.gls(A0, B0), episodes=8188, runs=256, key=jax.random.key(0), engine=engine)
    assert result.ok.all() and not result.stalled.any() and result.gap.dtype == precision
    assert result.episodes.tolist() == [4 * (2 ** (phase + 1) - 1) for phase in range(11)]
    assert result.optimal_cost == pytest.approx(optimum, abs=1e-6)
    np.testing.assert_allclose(result.gap[:, 0], 5.73227 * optimum / 0.522996, rtol=1e-5)
    found = [result.error_A[:, -1], result.error_B[:, -1], result.gap[:, -1] / optimum, result.regret[:, -1]]
    for values, median in zip(found, medians):  # the share below a median is binomial: 3.5 standard errors
        assert abs(np.mean(values < median) - 0.5) < 3.5 * 0.5 * (1 / 256 + 1 / 1000) ** 0.5


def test_the_gap_falls_like_one_over_n_to_a_trillion_episodes(precision):
    result = lc.study(paper(x0=5.0), lc.gls(A0, B0), episodes=10**12, runs=64, key=jax.random.key(0))
    assert result.episodes[-1] == 10**12 and result.episodes.dtype == np.int64
    scaled = np.median(result.gap[:, 1:] * np.diff(result.episodes, prepend=0)[:-1], axis=0)
    assert scaled[-4:].mean() == pytest.approx(scaled[14:24].mean(), rel=0.35)


@pytest.fixture(scope="module")
def one_run():
    return jax.jit(lambda problem, key: lc.learn(problem, lc.gls(A0, B0), episodes=100, key=key))


def test_one_run_is_consistent_with_itself(one_run):
    run = one_run(paper(), jax.random.key(0))
    assert run.episodes.tolist() == [4, 12, 28, 60, 100] and run.gap.shape == (5,) and run.status == "ok"
    np.testing.assert_allclose(run.B[0], B0, rtol=1e-6)
    np.testing.assert_allclose(run.error_A, np.linalg.norm(run.A - A[None], axis=(1, 2)) / np.linalg.norm(A), rtol=1e-5)
    each = np.cumsum(np.repeat(np.asarray(run.gap), [4, 8, 16, 32, 40]))
    np.testing.assert_allclose(run.regret_at(np.arange(101)), np.append(0, each), rtol=1e-5)
    played = lc.evaluate(paper(), lc.plan(paper().with_drift(run.A[3], run.B[3]))).mean
    assert run.gap[3] == pytest.approx(float(played - run.optimal_cost), rel=1e-3)
    with pytest.raises(ValueError, match="between 0 and the 100 played"):
        run.regret_at(101)


def test_numbers_do_not_recompile(one_run):
    costs = [one_run(paper(sigma=sigma), jax.random.key(0)).optimal_cost for sigma in np.linspace(0.5, 2, 20)]
    np.testing.assert_allclose(costs, 0.522996 * np.linspace(0.5, 2, 20) ** 2, rtol=1e-5)
    assert one_run._cache_size() == 1


def test_a_run_that_overflows_leaves_the_others_untouched():
    runs = jax.jit(jax.vmap(lambda A0, B0, key: lc.learn(paper(), lc.gls(A0, B0), episodes=252, key=key)))
    guesses, keys = [np.tile(guess, (64, 1, 1)) for guess in (A0, B0)], jax.random.split(jax.random.key(0), 64)
    sound = runs(*guesses, keys)
    guesses[0][5], guesses[1][5] = 20 * np.eye(3), -0.01 * np.eye(3)
    mixed = runs(*guesses, keys)
    assert np.flatnonzero(~mixed.ok).tolist() == [5] and mixed.status[5] == "policy diverged"
    assert np.isposinf(mixed.regret[5]).all() and np.isnan(mixed.final_A[5]).all() and "1 failed" in repr(mixed)
    np.testing.assert_array_equal(np.delete(mixed.regret, 5, 0), np.delete(sound.regret, 5, 0))


def test_update_is_the_papers_regression_and_never_sees_the_truth(x64):
    problem, learner = paper(), lc.gls(A0, B0)
    state = learner.init(problem)
    other = learner.init(problem.with_drift(-A, 2 * np.eye(3)))
    assert all(map(np.array_equal, jax.tree.leaves(state), jax.tree.leaves(other)))
    for key in jax.random.split(jax.random.key(0), 2):
        paths = lc.simulate(problem, learner.policy(state, key), key=key, episodes=8)
        state = learner.update(state, paths)
    z = np.concatenate([paths.x[:, :-1], paths.a], axis=-1).reshape(-1, 6)
    expected = np.linalg.solve(0.015 * z.T @ z + 0.015 * np.eye(6), z.T @ np.diff(paths.x, axis=1).reshape(-1, 3)).T
    np.testing.assert_allclose(state.theta, expected, rtol=1e-8, atol=1e-10)
    with pytest.raises(ValueError, match="must be finite"):
        learner.update(state, paths._replace(x=paths.x.at[0, 3].set(np.nan)))
    with pytest.raises(ValueError, match="must have shapes"):
        learner.update(state, paths._replace(x=paths.x[:, 1:]))


def test_the_exact_scheme_leaves_no_bias():
    problem = lc.Problem(
        lc.Dynamics([[0, 1], [-2, -0.5]], [0, 1], 1.0, b=[1, -1]), lc.Cost(1, 1, 1), 2.0, 1.0, 8, "exact"
    )
    run = lc.learn(problem, lc.gls(0.0, [0.3, 0.5]), episodes=10**10, key=jax.random.key(0))
    assert run.error_A[-1] < 2e-4 and run.error_B[-1] < 3e-4  # the left-point bias would be 0.2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"problem": paper(JUMPS), "engine": "collapsed"}, "the problem has jumps"),
        ({"problem": paper(JUMPS), "episodes": 10**12}, "plays at most"),
        ({"engine": "fast"}, "engine must be one of"),
        ({"episodes": 0}, "episodes must be at least 1"),
        ({"learner": lc.gls(A0[:2, :2], B0)}, "A0 must have shape"),
        ({"learner": lc.Learner(A0, B0, schedule=lc.schedules.Explicit([4, 8]))}, "ends after 12 episodes"),
        ({"problem": lc.Problem(lc.Dynamics(lambda t: t * A, B0), lc.Cost(1, 1))}, "must be constant"),
    ],
)
def test_bad_runs_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        lc.learn(**{"problem": paper(), "learner": lc.gls(A0, B0), "episodes": 100} | arguments)
