import numpy as np
import pytest
from scipy import stats

import jaxlc as lc
from tests.report.results import made_up
from tests.studies.small import KEY, LEARNER, assert_same_runs, problem, study


def pair(seed, runs=200):
    """Mean regrets in the ratio 0.8, with most of their spread in common."""
    common, one, other = np.random.default_rng(seed).gamma([[4], [50], [50]], [[1], [0.02], [0.02]], (3, runs))
    return lc.Comparison({"old": made_up(common * one), "new": made_up(0.8 * common * other)})


def test_the_difference_is_students_paired_interval():
    comparison = pair(0)
    expected = stats.ttest_rel(*(comparison[name].regret_at(20) for name in ("new", "old"))).confidence_interval()
    np.testing.assert_allclose(comparison.difference("new", episodes=20)[1:], expected)
    assert comparison.ratio("old", "new").low == pytest.approx(1 / comparison.ratio("new").high)


def test_the_ratios_interval_covers_the_truth():
    covered = [low < 0.8 < high for _, low, high in (pair(seed).ratio("new") for seed in range(1000))]
    assert 0.93 <= np.mean(covered) <= 0.97


def test_a_failed_run_leaves_the_comparison_open():
    comparison = lc.Comparison({"old": made_up([1.0, 2, 3]), "new": made_up([0.1, 0.2, 0.3], failed=[1])})
    assert comparison.difference("new") == (np.inf, -np.inf, np.inf) and comparison.ratio("new") == (np.inf, 0, np.inf)
    assert repr(comparison).splitlines()[-1].split()[:6] == ["new", "inf", "2.324", "inf", "1", "0"]
    assert comparison.figure().png().startswith(b"\x89PNG")


def test_learners_meet_common_noise(x64, tmp_path):
    near = lc.gls(np.zeros((2, 2)), [0.5, 0.5], ridge=0.016)
    comparison = lc.compare(problem(), [LEARNER, near], episodes=60, runs=20, key=KEY, chunk=4, out=tmp_path)
    assert_same_runs(comparison["learner 0"], study())
    assert_same_runs(comparison["learner 1"], lc.load(tmp_path / "1"))
    _, low, high = comparison.difference("learner 1")
    assert 0 < high - low < 0.2 * study().regret[:, -1].std() / 20**0.5


def test_bad_comparisons_are_refused():
    with pytest.raises(TypeError, match="at least two"):
        lc.compare(problem(), LEARNER, episodes=60)
    with pytest.raises(ValueError, match="A0 must have shape"):
        lc.compare(problem(), [LEARNER, lc.gls(np.eye(3), 0)], episodes=60)
    with pytest.raises(ValueError, match="share their runs and episodes"):
        lc.Comparison({"a": made_up([1.0]), "b": made_up([1.0, 2.0])})
    with pytest.raises(ValueError, match="name must be one of 'old', 'new'"):
        pair(0).ratio("newer")
