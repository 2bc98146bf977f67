"""The static shape of a run: its phases, the engine that plays them, and what is recorded."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterable

import numpy as np

from jaxlc.learning.learner import Learner
from jaxlc.model import validation as check
from jaxlc.model.problem import Problem

ENGINES = ("auto", "paths", "collapsed")
MAX_EPISODES = 10**18
MAX_PHASES = 10**6
RECORDED = 64  # matrices are kept at this many phases, unless the caller says otherwise

Record = int | str | Iterable[int] | None


@dataclasses.dataclass(frozen=True)
class Course:
    """Everything that fixes the compiled loop, apart from the shapes of the problem and the learner."""

    batches: tuple[int, ...]
    recorded: tuple[int, ...]  # the phases whose A and B are kept
    engine: str


def course_of(problem: Problem, learner: Learner, episodes: int, engine: str = "auto", record: Record = None) -> Course:
    """Check a run's arguments, and lay out its phases."""
    if not isinstance(learner, Learner):
        raise TypeError(f"learner must be a jaxlc.Learner, such as jaxlc.gls(A0, B0), but got {learner!r:.60}")
    _require_built_in_update(learner)
    learner.check(problem)
    batches = _batches(learner, check.count("episodes", episodes, most=MAX_EPISODES))
    return Course(batches, _recorded(record, len(batches)), check.choice("engine", engine, ENGINES))


def _require_built_in_update(learner: Learner) -> None:
    """The loop keeps sums and no paths, so it never calls `update`. It calls every other method."""
    owner = next(kind for kind in type(learner).__mro__ if "update" in vars(kind))
    if owner is not Learner:
        raise TypeError(
            f"learner overrides update in {owner.__name__}, but learn, study and compare would never call it: they "
            "keep only the sums of each phase, not its paths. To fit in your own way, subclass "
            "jaxlc.estimators.Estimator and pass it as estimator=. Or call init, policy, simulate and update in a loop "
            "of your own"
        )


def _batches(learner: Learner, episodes: int) -> tuple[int, ...]:
    batches, left = [], episodes
    for size in learner.batches():
        batches.append(min(size if type(size) is int and size > 0 else check.count("a schedule's batch", size), left))
        left -= batches[-1]
        if not left:
            return tuple(batches)
        if len(batches) == MAX_PHASES:
            raise ValueError(
                f"schedule needs more than {MAX_PHASES:,} phases for {episodes:,} episodes: grow its batches"
            )
    raise ValueError(f"schedule ends after {episodes - left:,} episodes, but episodes={episodes:,}")


def _recorded(record: Record, phases: int) -> tuple[int, ...]:
    if isinstance(record, str):
        check.choice("record", record, ("all",))
        return tuple(range(phases))
    if record is not None and not isinstance(record, numbers.Number):
        return tuple(sorted({check.count("each phase in record", j, least=0, most=phases - 1) for j in record}))  # type: ignore[union-attr]
    most = min(RECORDED if record is None else check.count("record", record, least=0), phases)
    spaced = np.round(np.geomspace(1, phases, most)).astype(int) - 1
    return tuple(np.maximum(spaced, np.arange(most)).tolist())
