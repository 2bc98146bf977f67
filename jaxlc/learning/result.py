"""What learning returns, for one run or for many."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from jaxlc.learning.course import Course
from jaxlc.model import validation as check

STATUSES = ("ok", "policy diverged", "states overflowed", "estimate not finite")


class Result(eqx.Module):
    """Column l describes the estimate played in phase l, so column 0 is the guess. A study adds a leading axis of runs.

    From the phase in which a run fails, its gaps, regret and errors are infinite and its matrices NaN, so that
    no average can leave it out unnoticed.

    Attributes:
        gap: J(policy played) - J*, exploration included, [phases].
        regret: the sum of the gaps of all episodes so far, [phases].
        error_A: relative, in the Frobenius norm; absolute if the truth is 0. [phases].
        error_B: likewise.
        A: the estimates played in the `recorded` phases, [recorded, n, n].
        B: likewise, [recorded, n, k].
        final_A: the estimate after the last phase, [n, n].
        final_B: likewise, [n, k].
        optimal_cost: J*.
        floor: the gap of the planner's own policy for the true system, below which no gap can be expected to fall.
        code: the index of the run's status in `STATUSES`; the first failure is kept.
        stalled: whether the run took no action in its last quarter of episodes, though it should have.
    """

    gap: Array
    regret: Array
    error_A: Array
    error_B: Array
    A: Array
    B: Array
    final_A: Array
    final_B: Array
    optimal_cost: Array
    floor: Array
    code: Array
    stalled: Array
    course: Course = eqx.field(static=True)

    @property
    def episodes(self) -> np.ndarray:
        """How many episodes have been played by the end of each phase, [phases], as int64 on the host."""
        return np.cumsum(np.array(self.course.batches, np.int64))

    @property
    def recorded(self) -> np.ndarray:
        """The phases that `A` and `B` cover."""
        return np.array(self.course.recorded, np.int64)

    @property
    def engine(self) -> str:
        """The engine that played the episodes: "paths" or "collapsed"."""
        return self.course.engine

    @property
    def ok(self) -> Array:
        """Whether the run reached its end."""
        return self.code == 0

    @property
    def status(self) -> Any:
        """ "ok", or why not, in words. While it is being traced this is `code`."""
        return np.array(STATUSES)[np.asarray(self.code)] if check.known(self.code) else self.code

    def regret_at(self, episodes: Any) -> Array:
        """The regret after any number of `episodes`, or after each of an array of them, on a last axis."""
        ends, asked = self.episodes, np.asarray(episodes)
        if asked.dtype.kind not in "iuf" or not np.all((asked >= 0) & (asked <= ends[-1])):
            raise ValueError(f"episodes must be between 0 and the {ends[-1]:,} played, but got {episodes!r:.60}")
        xp = np if isinstance(self.gap, np.ndarray) else self.gap.__array_namespace__()
        phase = np.searchsorted(ends, asked)
        gap, before = self.gap[..., phase], self.regret[..., np.maximum(phase - 1, 0)]
        into = np.broadcast_to(asked - np.append(0, ends)[phase], gap.shape).astype(gap.dtype)
        return xp.where(np.broadcast_to(phase > 0, gap.shape), before, 0) + xp.where(into > 0, gap, 0) * into

    def __repr__(self) -> str:
        shape = np.shape(self.code)
        runs = f"{' x '.join(map(str, shape))} runs" if shape else "one run"
        text = f"{runs} of {self.episodes[-1]:,} episodes in {len(self.course.batches):,} phases, {self.engine} engine"
        if check.known(self):
            regret, gap = np.asarray(self.regret)[..., -1], np.asarray(self.gap)[..., -1]
            text += f"; regret {regret.mean(dtype=float):.4g}" + (f" (median {np.median(regret):.4g})" if shape else "")
            text += f", {'median ' if shape else ''}last gap {np.median(gap):.3g}"
            text += f"; {np.sum(np.asarray(self.code) != 0)} failed, {np.sum(np.asarray(self.stalled))} stalled"
        return f"{type(self).__name__}({text})"


def require_result(result: Any) -> None:
    """Refuse anything but the result of one study or one run."""
    if not isinstance(result, Result):
        raise TypeError(f"result must come from jaxlc.study or jaxlc.learn, but got {result!r:.60}")
    if np.ndim(result.code) > 1:
        raise ValueError(f"result must hold one study, but its regret has shape {result.regret.shape}")
