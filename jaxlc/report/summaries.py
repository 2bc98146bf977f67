"""A study's result in a few lines of text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from jaxlc.analysis.presentation import aligned
from jaxlc.analysis.slopes import regret_slope
from jaxlc.learning.result import Result, require_result
from jaxlc.report.measures import measures, quantiles, setbacks

_LEVELS = (0.05, 0.95, 0.99)


def summary(result: Result, beside: Mapping[str, Sequence[float | None]] | None = None) -> str:
    """The last phase's errors, gap and regret over the runs, with the failures, the floor and the regret's slope.

    Args:
        result: from `study` or `learn`.
        beside: further columns, by heading: the errors of A and B and the relative gap, as published elsewhere.
    """
    require_result(result)
    beside = beside or {}
    rows = [["last phase", "mean", "median", *(f"{level:.0%}" for level in _LEVELS), *beside]]
    for index, (name, values) in enumerate(measures(result).items()):
        others = [column[index] if index < len(column) else None for column in beside.values()]
        figures = values.mean(), np.median(values), *quantiles(values[:, 0], _LEVELS), *others
        rows.append([name, *(_figure(figure, percent=name not in ("gap", "regret")) for figure in figures)])
    runs, drawn = np.size(result.code), "mean " * bool(np.ptp(np.asarray(result.optimal_cost)) != 0)
    floor = float(np.mean(result.floor))
    return "\n".join(
        [
            f"{runs:,} run{'s' * (runs > 1)} of {result.episodes[-1]:,} episodes in {len(result.episodes):,} phases, "
            f"{result.engine} engine, {result.gap.dtype}: {setbacks(result)}",
            "",
            *aligned(rows),
            "",
            f"{drawn}J* = {np.mean(result.optimal_cost):.6g}; the planner's {drawn}floor on the gap is {floor:.3g}",
            f"regret slope: {regret_slope(result)}",
        ]
    )


def _figure(value: float | None, percent: bool) -> str:
    if value is None:
        return ""
    if percent and np.isfinite(value):
        return f"{100 * value:.{3 if value < 9.995 else 5}g}%"
    return f"{value:.4g}"
