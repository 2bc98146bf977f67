import numpy as np
import pytest

import jaxlc as lc
from jaxlc.report.measures import measures
from tests.report.results import made_up


def rows(text):
    return {line[:10].strip(): line[10:].split() for line in text.splitlines()}


def test_a_summary_gives_the_last_phases_statistics():
    text = lc.report.summary(made_up(np.arange(1.0, 101), (36, 64), floor=1e-4), {"paper": (0.027, None, 0.006)})
    assert rows(text)["regret"] == ["505", "505", "50", "950", "990"]
    assert rows(text)["error of A"] == ["505%", "505%", "50%", "950%", "990%", "2.7%"]
    assert rows(text)["gap / J*"][0::5] == ["158%", "0.6%"]  # 50.5 (10 - 6) / 64 / 2
    assert "0 failed, 0 stalled" in text and "floor on the gap is 0.0001" in text and "slope: 0.500" in text


def test_failed_runs_count_in_every_statistic():
    text = lc.report.summary(made_up(np.arange(1.0, 11), (36, 64), failed=[0, 1], stalled=[5]))
    assert rows(text)["regret"] == ["inf", "75", "30", "inf", "inf"]
    assert "2 failed (2 states overflowed), 1 stalled" in text and "nan" not in text


def test_the_gap_is_absolute_when_the_optimum_is_zero():
    assert rows(lc.report.summary(made_up([1.0], (36, 64), optimal_cost=0.0)))["gap"][0] == "0.0625"


def test_thinning_passes_over_no_costly_phase():
    result = made_up([1.0], (1, 3, 5, 7), optimal_cost=1.0)
    np.testing.assert_allclose(measures(result, np.array([0, 3]))["gap / J*"], [[1, 3 / 15]])


def test_only_results_are_summarised():
    with pytest.raises(TypeError, match="result must come from"):
        lc.report.summary({})
