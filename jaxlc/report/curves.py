"""Figures of learning: errors, gaps and regret against the number of episodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from jaxlc.analysis.slopes import power_law, regret_slope
from jaxlc.learning.result import Result, require_result
from jaxlc.report.canvas import Picture, canvas, heading, literal, log_axes
from jaxlc.report.measures import gap_unit, measures, quantiles, setbacks

if TYPE_CHECKING:
    from jaxlc.report.comparison import Comparison

_POINTS = 120  # a curve is drawn at no more phases than this
_NAMED = 12  # a legend names no more curves than this
_BAND = (0.025, 0.975)
_CEILING = 1e100  # matplotlib's logarithmic axes overflow well before float64 does
_MARGINS = {"left": 0.07, "right": 0.98, "bottom": 0.07, "top": 0.87, "wspace": 0.18, "hspace": 0.3}
_KEY = "solid: median, dashed: mean, band: the middle 95% of runs"


def regret_figure(results: Result | Mapping[str, Result], title: str = "") -> Picture:
    """The errors of A and B, the relative gap, and the regret with its fitted slope: of one result, or several by name.

    A failed run is infinite. It ends the line of the mean, and enough of them take the band off the top.
    """
    named: Mapping[str, Any] = results if isinstance(results, Mapping) and results else {"": results}
    figure, axes = canvas(2, 2, _MARGINS)
    _draw_measures(dict(enumerate(axes)), named)
    if len(named) == 1:
        _draw_slope(axes[3], *named.values())
    runs = sum(np.size(result.code) for result in named.values())
    heading(figure, title, f"{runs:,} runs: {setbacks(*named.values())}", _KEY)
    return figure


def comparison_figure(comparison: Comparison) -> Picture:
    """Each learner's regret and gap, and the ratio of its mean regret to the baseline's with the paired interval."""
    figure, (regret, gap, ratio) = canvas(1, 3)
    _draw_measures({3: regret, 2: gap}, comparison.results)
    ends = np.unique(np.geomspace(1, comparison[comparison.baseline].episodes[-1], 40).astype(np.int64).clip(1))
    ends = ends.clip(max=comparison[comparison.baseline].episodes[-1])
    bands = []
    for name, colour in zip(comparison.results, _colours(len(comparison.results))):
        estimate, low, high = np.transpose([comparison.ratio(name, episodes=end) for end in ends])
        ratio.plot(ends, _drawable(estimate), color=colour)
        bands.append((ends, low, high, colour))
    _finish(ratio, bands, "episodes", f"mean regret over that of {literal(comparison.baseline)}")
    heading(figure, f"{_KEY}; on the right, {100 * comparison.level:g}% paired confidence intervals")
    return figure


def sweep_figure(setting: str, series: Mapping[str, Mapping[float, Result]]) -> Picture:
    """The last phase's errors, gap and regret against a `setting`, with a curve for each named series of results."""
    figure, axes = canvas(2, 2)
    bands: list[list[Any]] = [[] for _ in axes]
    for (name, results), colour in zip(series.items(), _colours(len(series))):
        values = sorted(results)
        last = [measures(results[value]) for value in values]
        for index, ax in enumerate(axes):
            spreads = np.concatenate([_spread(list(point.values())[index]) for point in last], axis=1)
            bands[index].append(_draw_spread(ax, values, spreads, colour, _named(name, list(results.values())), "o"))
    logarithmic = min(values) > 0 and max(values) >= 10 * min(values)
    for ax, own, title in zip(axes, bands, last[0]):
        _finish(ax, own, literal(setting), f"{title}, last phase", "xy" if logarithmic else "y")
    if len(series) <= _NAMED:
        axes[3].legend(fontsize=8, frameon=False)
    heading(figure, _KEY)
    return figure


def _draw_measures(panels: Mapping[int, Axes], results: Mapping[str, Result]) -> None:
    """Draw the `measures` of these positions. The regret's panel has the legend."""
    bands: dict[int, list[Any]] = {index: [] for index in panels}
    for (name, result), colour in zip(results.items(), _colours(len(results))):
        require_result(result)
        ends = result.episodes
        spaced = np.searchsorted(ends, np.geomspace(ends[0], ends[-1], _POINTS)).clip(max=len(ends) - 1)
        phases = np.arange(len(ends)) if len(ends) <= _POINTS else np.unique(spaced)
        titles, values = zip(*measures(result, phases).items())
        label, marker = _named(name, [result]) if len(results) > 1 else None, "." if len(phases) < 16 else ""
        for index, ax in panels.items():
            bands[index].append(_draw_spread(ax, ends[phases], _spread(values[index]), colour, label, marker))
        unit = gap_unit(result)
        if (floor := np.median(result.floor / (1 if unit is None else unit[:, 0]))) > 0:
            panels[2].axhline(floor, color=colour, linestyle=":", linewidth=1.2)
            titles = (*titles[:2], f"{titles[2]} (dotted: the planner's floor)", titles[3])
    for index, ax in panels.items():
        _finish(ax, bands[index] if len(results) <= _NAMED else [], "episodes", titles[index])
    if 1 < len(results) <= _NAMED:
        panels[3].legend(fontsize=8, frameon=False)


def _named(name: str, results: Sequence[Result]) -> str:
    failed, stalled = np.sum([[np.sum(~np.asarray(result.ok)), np.sum(result.stalled)] for result in results], axis=0)
    return literal(name) + (f" ({failed:,} failed, {stalled:,} stalled)" if failed or stalled else "")


def _colours(count: int) -> list[Any]:
    return (
        [f"C{index}" for index in range(count)]
        if count <= 10
        else list(colormaps["viridis"](np.linspace(0, 0.9, count)))
    )


def _spread(values: np.ndarray) -> np.ndarray:
    """The median, the mean and the band's ends over runs, [4, points]."""
    return np.array([np.median(values, axis=0), values.mean(0), *quantiles(values, _BAND)])


def _drawable(values: np.ndarray) -> np.ndarray:
    return np.where((values > 1 / _CEILING) & (values < _CEILING), values, np.nan)


def _draw_spread(ax: Axes, x: Any, spread: np.ndarray, colour: Any, label: str | None, marker: str) -> tuple[Any, ...]:
    """Draw the median and the mean, and return the band, which waits for the axes' limits."""
    median, mean, low, high = spread
    ax.plot(x, _drawable(median), color=colour, marker=marker, markersize=5, label=label)
    ax.plot(x, _drawable(mean), color=colour, linestyle="--", linewidth=1)
    return x, low, high, colour


def _finish(ax: Axes, bands: list[tuple[Any, ...]], xlabel: str, title: str, logarithmic: str = "xy") -> None:
    """Scale and label the axes, and fill the bands, which may run off them."""
    lines = np.concatenate([np.asarray(line.get_ydata(), float) for line in ax.lines])
    lines = lines[np.isfinite(lines)] if np.isfinite(lines).any() else np.ones(1)
    edges = np.concatenate([lines, *(_drawable(edge) for band in bands for edge in band[1:3])])
    bottom, top = max(np.nanmin(edges), lines.min() / 30) / 1.2, min(np.nanmax(edges), lines.max() * 30) * 1.2
    ax.set_ylim(bottom, top)
    xs = np.concatenate([np.asarray(line.get_xdata(), float) for line in ax.lines if line.get_linestyle() == "-"])
    if "x" in logarithmic:
        ax.set_xlim(xs.min() / 1.2, xs.max() * 1.2)
    log_axes(ax, logarithmic)
    for x, low, high, colour in bands:
        ax.fill_between(x, low.clip(bottom, top), high.clip(bottom, top), color=colour, alpha=0.13, linewidth=0)
    ax.set_xlabel(xlabel)
    ax.set_title(title, fontsize=10)


def _draw_slope(ax: Axes, result: Result) -> None:
    fit = regret_slope(result)
    if np.isfinite(fit.slope) and np.isfinite(_drawable(fit.regret)).all():
        line = power_law(fit.episodes, fit.regret, fit.slope)
        interval = "" if np.isnan(fit.low) else f" [{fit.low:.2f}, {fit.high:.2f}]"
        ax.plot(fit.episodes, line, color="C3", linewidth=1, label=f"fit to the mean: slope {fit.slope:.2f}{interval}")
        ax.legend(fontsize=8, frameon=False, loc="upper left")
