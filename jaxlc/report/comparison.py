"""Several learners on common noise, with paired confidence intervals."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax import Array

from jaxlc.analysis.presentation import aligned, require_level
from jaxlc.learning.course import course_of
from jaxlc.learning.learner import Learner
from jaxlc.model import validation as check
from jaxlc.model.problem import Problem
from jaxlc.report.measures import quantiles
from jaxlc.studies.result import StudyResult
from jaxlc.studies.runner import study

if TYPE_CHECKING:
    from jaxlc.report.canvas import Picture


class Interval(NamedTuple):
    """An estimate and its confidence interval, which is unbounded if a run failed or there is only one."""

    estimate: float
    low: float
    high: float

    def __repr__(self) -> str:
        return f"{self.estimate:.3g} [{self.low:.3g}, {self.high:.3g}]"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Results by name, in which run i of every learner met the same noise. The first is the baseline.

    The intervals are Student's, over the runs in pairs. A few huge regrets make them too narrow, so read the
    medians and the share of runs won beside them.

    Attributes:
        results: each learner's, with equal numbers of runs and episodes. `comparison[name]` gives one.
        level: of the intervals.
    """

    results: Mapping[str, StudyResult]
    level: float = 0.95

    def __post_init__(self) -> None:
        require_level(self.level)
        if len(sizes := {(result.runs, int(result.episodes[-1])) for result in self.results.values()}) != 1:
            raise ValueError(f"results must share their runs and episodes, but these are {sorted(sizes)}")

    def __getitem__(self, name: str) -> StudyResult:
        return self.results[check.choice("name", name, tuple(self.results))]

    @property
    def baseline(self) -> str:
        """The learner that the others are compared with, unless another is named."""
        return next(iter(self.results))

    def difference(self, name: str, baseline: str | None = None, episodes: int | None = None) -> Interval:
        """The mean regret of `name` less the baseline's, after `episodes` (by default all)."""
        own, other = self._regrets(name, baseline, episodes)
        with np.errstate(invalid="ignore"):
            mean, margin = float(own.mean() - other.mean()), self._margin(own - other)
        return Interval(mean, mean - margin, mean + margin) if margin < math.inf else Interval(mean, -margin, margin)

    def ratio(self, name: str, baseline: str | None = None, episodes: int | None = None) -> Interval:
        """The mean regret of `name` over the baseline's. The interval is the delta method's, for its logarithm."""
        own, other = self._regrets(name, baseline, episodes)
        with np.errstate(all="ignore"):
            ratio, factor = own.mean() / other.mean(), np.exp(self._margin(own / own.mean() - other / other.mean()))
        ends = (ratio / factor, ratio * factor) if factor < math.inf else (0.0, math.inf)
        return Interval(float(ratio), *map(float, ends))

    def figure(self) -> Picture:
        """The regrets, the gaps and the ratios, against the number of episodes."""
        from jaxlc.report.curves import comparison_figure

        return comparison_figure(self)

    def _regrets(self, name: str, baseline: str | None, episodes: int | None) -> list[np.ndarray]:
        pair = self[name], self[self.baseline if baseline is None else baseline]
        count = pair[0].episodes[-1] if episodes is None else check.count("episodes", episodes)
        return [np.asarray(result.regret_at(count), float) for result in pair]

    def _margin(self, terms: np.ndarray) -> float:
        """The half-width of the interval for the mean of `terms`."""
        from scipy.special import stdtrit

        if len(terms) < 2 or not np.isfinite(terms).all():
            return math.inf
        with np.errstate(over="ignore"):
            return float(stdtrit(len(terms) - 1, (1 + self.level) / 2) * terms.std(ddof=1) / len(terms) ** 0.5)

    def __repr__(self) -> str:
        rows = [["learner", "mean", "median", "99%", "failed", "stalled", "difference", "ratio", "runs won"]]
        for name, result in self.results.items():
            own, other = self._regrets(name, None, None)
            figures = (f"{figure:.4g}" for figure in (own.mean(), np.median(own), *quantiles(own, [0.99])))
            counts = (f"{np.sum(flags):,}" for flags in (~result.ok, result.stalled))
            paired = repr(self.difference(name)), repr(self.ratio(name)), f"{np.mean(own < other):.0%}"
            rows.append([name, *figures, *counts, *(("", "", "") if name == self.baseline else paired)])
        title = f"Regret after {result.episodes[-1]:,} episodes, over {result.runs:,} runs on common noise"
        return "\n".join([f"{title}, with {100 * self.level:g}% intervals against {self.baseline}", "", *aligned(rows)])


def compare(
    problem: Problem,
    learners: Mapping[str, Learner] | Sequence[Learner],
    *,
    episodes: int,
    runs: int = 100,
    key: Array | None = None,
    level: float = 0.95,
    **options: Any,
) -> Comparison:
    """A `study` of each learner with the same key, and so the same noise in each phase.

    Args:
        problem: the true system.
        learners: by name, or a list, whose names are "learner 0", "learner 1" and so on. The first is the baseline.
        episodes: how many each run plays.
        runs: how many each learner makes.
        key: seeds them all.
        level: of the confidence intervals.
        options: the other arguments of `study`. Under `out`, each learner has a folder named by its position.
    """
    if isinstance(learners, list | tuple):
        learners = {f"learner {index}": learner for index, learner in enumerate(learners)}
    if not isinstance(learners, Mapping) or len(learners) < 2 or not all(isinstance(name, str) for name in learners):
        raise TypeError(f"learners must be a list or a dict by name, of at least two, but got {learners!r:.60}")
    require_level(level)
    for learner in learners.values():
        course_of(problem, learner, episodes)
    out, results = options.pop("out", None), {}
    for index, (name, learner) in enumerate(learners.items()):
        folder = None if out is None else Path(out, str(index))
        results[name] = study(problem, learner, episodes=episodes, runs=runs, key=key, out=folder, **options)
    return Comparison(results, level)
