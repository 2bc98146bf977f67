"""How fast regret grows: the slope of its mean on log-log axes, with a bootstrap interval over runs."""

from __future__ import annotations

import dataclasses

import numpy as np

from jaxlc.analysis.presentation import require_level
from jaxlc.learning.result import Result, require_result
from jaxlc.model import validation as check

POINTS = 32  # a schedule with more phases is read at this many, evenly spaced in log N
GROUPS = 1000  # more runs than this are resampled in this many groups, which is as valid since runs are independent


@dataclasses.dataclass(frozen=True, eq=False)
class RegretSlope:
    """The fit mean regret = c N^slope.

    Attributes:
        slope: infinite if a run failed, since the mean regret then is. NaN with fewer than two points to fit.
        low: the lower end of its interval; NaN for one run.
        high: the upper end.
        level: the interval's level.
        episodes: the N that were fitted, [points].
        regret: the mean regret at each, [points].
        runs: how many runs the mean covers.
        failed: how many of them failed.
        survivors: if some runs failed but not all, the fit to the others.
    """

    slope: float
    low: float
    high: float
    level: float
    episodes: np.ndarray
    regret: np.ndarray
    runs: int
    failed: int
    survivors: RegretSlope | None

    def __repr__(self) -> str:
        if self.failed:
            others = "" if self.survivors is None else f"; the others give {self.survivors}"
            return f"infinite, since {self.failed:,} of {self.runs:,} runs failed{others}"
        if np.isnan(self.slope):
            return "undefined, since fewer than two phases have a positive regret"
        interval = "" if np.isnan(self.low) else f" ({100 * self.level:g}% interval {self.low:.3f} to {self.high:.3f})"
        return f"{self.slope:.3f}{interval} for N from {self.episodes[0]:,} to {self.episodes[-1]:,}"


def log_log_slope(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The least-squares slope of log y [..., points] on log x [points]. NaN unless every y is positive and finite."""
    centred = np.log(x) - np.log(x).mean()
    with np.errstate(divide="ignore", invalid="ignore"):
        slope = np.log(y) @ centred / (centred @ centred)
    return np.where(np.isfinite(slope), slope, np.nan)


def power_law(x: np.ndarray, y: np.ndarray, exponent: float) -> np.ndarray:
    """c x^exponent, through the centre of the points on log-log axes."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.exp(np.log(y).mean() + exponent * (np.log(x) - np.log(x).mean()))


def regret_slope(
    result: Result, *, start: int = 1, level: float = 0.95, resamples: int = 2000, seed: int = 0
) -> RegretSlope:
    """The least-squares slope of log mean regret on log N, at the ends of the phases.

    The paper's bound has slope 1/2, up to a logarithm, and a learner that stops improving has slope 1.

    Args:
        result: from `study` or `learn`.
        start: fit only N from here on. Early phases pay for the guess, which flattens the slope.
        level: of the percentile bootstrap interval, which resamples whole runs.
        resamples: how many bootstrap samples to draw.
        seed: seeds them.
    """
    require_result(result)
    require_level(level)
    ends, resamples = result.episodes, check.count("resamples", resamples, least=2)
    phases = np.flatnonzero(ends >= check.count("start", start, most=int(ends[-1])))
    if len(phases) > POINTS:
        marks = np.geomspace(ends[phases[0]], ends[-1], POINTS)
        phases = phases[np.unique(np.searchsorted(ends[phases], marks).clip(max=len(phases) - 1))]
    regret = np.atleast_2d(np.asarray(result.regret))
    regret = regret if len(phases) == len(ends) else regret[:, phases]
    ok = np.atleast_1d(np.asarray(result.ok)) & np.isfinite(regret[:, -1])
    if ok.all():
        return _fit(ends[phases], regret, level, resamples, seed)
    survivors = _fit(ends[phases], regret[ok], level, resamples, seed) if ok.any() else None
    mean, failed = regret.mean(0, dtype=float), int(np.sum(~ok))
    return RegretSlope(np.inf, np.inf, np.inf, level, ends[phases], mean, len(ok), failed, survivors)


def _fit(episodes: np.ndarray, regret: np.ndarray, level: float, resamples: int, seed: int) -> RegretSlope:
    runs, groups = len(regret), min(len(regret), GROUPS)
    sums = np.add.reduceat(regret, np.arange(groups) * runs // groups, dtype=float)
    positive = sums.sum(0) > 0  # a learner that starts from the truth has no regret in its first phase
    episodes, sums = episodes[positive], sums[:, positive]
    slope = low = high = np.nan
    if len(episodes) > 1:
        slope = float(log_log_slope(episodes, sums.sum(0)))
    if len(episodes) > 1 and runs > 1:
        draws = np.random.default_rng(seed).integers(groups, size=(resamples, groups))
        draws += groups * np.arange(resamples)[:, None]
        counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
        slopes = log_log_slope(episodes, counts.astype(float) @ sums)
        low, high = np.nanquantile(slopes, [(1 - level) / 2, (1 + level) / 2]).tolist()
    return RegretSlope(slope, low, high, level, episodes, sums.sum(0) / runs, runs, 0, None)
