"""The figures of the measurements draw what was measured."""

import numpy as np
from numpy.testing import assert_allclose

import jaxlc as lc
from jaxlc import report
from tests.analysis.test_theory import BATCHES, noisy_regret, result_with


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_stability_shows_both_exponents():
    sizes = np.array([0.01, 0.1])
    figure = report.stability_figure(lc.analysis.Stability(sizes, np.outer([1, 3], sizes**2), np.outer([1, 3], sizes)))
    assert [legend(ax)[-1] for ax in figure.axes] == ["exponent 2.00", "exponent 1.00"]
    assert_allclose(figure.axes[0].lines[-1].get_ydata(), 2 * sizes**2)
    assert figure.png().startswith(b"\x89PNG")


def test_self_exploration_shows_the_verdict_and_the_direction():
    measured = lc.analysis.SelfExploration(
        0.0, 0.0, np.array([0.0, 2.0]), np.ones((2, 2)), np.array([1.0, 0.5]), 1, None
    )
    spectrum, weakest = report.self_exploration_figure(measured).axes
    assert spectrum.get_title() == "does not explore by itself"
    assert [bar.get_height() for bar in weakest.patches] == [1.0, 0.5]


def test_concentration_keeps_names_as_text_and_counts_overflows():
    errors = np.array([[1.0, 0.5], [2.0, 1.0], [np.inf, np.inf]])
    figure = report.concentration_figure({r"$\nu$": lc.analysis.Concentration(np.array([4, 16]), errors)})
    assert legend(figure.axes[1]) == [r"\$\nu\$ (1 runs overflowed)"]
    assert_allclose(figure.axes[0].lines[0].get_ydata(), [2.0, 1.0])


def test_the_slope_names_failed_runs():
    regret = noisy_regret(64)
    regret[5, 3:] = np.inf
    (ax,) = report.regret_slope_figure(lc.analysis.regret_slope(result_with(regret, BATCHES))).axes
    assert "1 of 64 runs failed" in ax.get_title() and legend(ax)[0] == "mean of 63 runs that finished"
