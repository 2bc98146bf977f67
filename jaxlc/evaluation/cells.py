"""The horizon cut into cells, within each of which the problem and the policy change smoothly and little."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.model.problem import Problem
from jaxlc.model.timeline import Timeline, edges_of

# Segments of the horizon, which all have equally many cells. A large terminal weight needs short ones at the end.
_EVEN = tuple(tenth / 10 for tenth in range(11))
_GRADED = (*_EVEN[:-1], 0.975, 0.996, 1.0)


class Cells(NamedTuple):
    """The first `number` of the cells tile the horizon in order. Any others are empty."""

    starts: Array
    widths: Array
    number: Array
    complete: Array  # false if a traced function had more features than there was room for


def segments_of(problem: Problem) -> tuple[float, ...]:
    """The ends of the segments, as fractions of the horizon."""
    return _EVEN if problem.cost.G is None and problem.cost.terminal is None else _GRADED


def cells_of(problem: Problem, parts: int, others: Sequence[Timeline] = ()) -> Cells:
    """Each segment in this many equal `parts`, cut again at the times of the problem's timeline and of any `others`."""
    ends, timelines = segments_of(problem), [each for each in (problem.timeline, *others) if each is not None]
    even = np.interp(np.arange((len(ends) - 1) * parts + 1) / parts, np.arange(len(ends)), ends)
    if not timelines:
        starts, widths = (problem.horizon * jnp.asarray(part) for part in (even[:-1], np.diff(even)))
        return Cells(starts, widths, jnp.int32(len(widths)), jnp.ones((), bool))
    times = [part for timeline in timelines for part in (timeline.breaks, timeline.knots)]
    edges = edges_of(problem.horizon, problem.horizon * even[1:-1], *times)
    widths = jnp.diff(edges)
    order = jnp.argsort(widths == 0, stable=True)
    complete = jnp.stack([timeline.complete > 0 for timeline in timelines]).all()
    return Cells(edges[order], widths[order], (widths > 0).sum(dtype=jnp.int32), complete)
