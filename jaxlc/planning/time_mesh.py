"""The times at which the grid and neural planners keep Y, for a problem that depends on time.

A planner's own times are joined by more wherever a coefficient bends, and by ever closer ones before each break,
where Y changes quickly. Their densities are added, and not the times themselves, so that no two crowd together.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.model import validation as check
from jaxlc.model.problem import Problem
from jaxlc.model.tables import interpolate
from jaxlc.model.timeline import edges_of

_LAYERED = 16  # the intervals start to halve at most one part in this many of the horizon before a break
_TERMINAL_LAYERS = 12  # further halvings before the horizon, for a terminal cost
_RUNNING_LAYERS = 2  # further halvings before a break, for `running`, whose curvature a `Resolution` does not know


def added_intervals(problem: Problem, per_knot: int) -> int:
    """At most how many intervals `time_mesh` adds to a planner's own."""
    if (timeline := problem.timeline) is None:
        return 0
    for_breaks = (_layers(problem) + 3) * (len(timeline.breaks) + 1) + min(len(timeline.breaks) + 1, _LAYERED)
    return for_breaks + per_knot * (len(timeline.knots) + 1) + _terminal_layers(problem)


def require_room(problem: Problem, intervals: int, most: int, limit: str) -> None:
    """Refuse a known problem that needs more `intervals` than the `most` that a planner has. `limit` says why."""
    timeline = problem.timeline
    if timeline is None or not check.known(problem):
        return
    if not timeline.complete:
        raise ValueError(
            "problem was built from traced functions with more jumps or cycles than there was room for: "
            "build it outside jit, or give it more steps"
        )
    if intervals > most:
        raise ValueError(
            f"the coefficients change too often: following their {len(timeline.breaks):,} breaks and "
            f"{len(timeline.knots):,} knots takes {intervals:,} intervals of time, but {limit}"
        )


def time_mesh(problem: Problem, own: Array, per_knot: int, intervals: int) -> tuple[Array, Array]:
    """Sorted times [intervals + 1] from 0 to the horizon, and whether those were enough to follow the problem.

    Each break is listed twice, with at least two intervals before the next. Spare room holds the horizon.

    Args:
        problem: if nothing in it depends on time, the times are the planner's `own`.
        own: the planner's times, from 0 to the horizon.
        per_knot: how many intervals to add from one knot of the timeline to the next.
        intervals: how many there is room for.
    """
    if (timeline := problem.timeline) is None:
        return own, jnp.array(True)
    edges = edges_of(problem.horizon, timeline.breaks)
    sources = [(own, 1), (edges_of(problem.horizon, timeline.knots), per_knot)]
    sources += [(times, 1) for times in _halvings(problem, edges)]
    corners = jnp.sort(jnp.concatenate([times for times, _ in sources]))
    counts = lax.cummax(jnp.stack([weight * intervals_before(times, corners) for times, weight in sources]).sum(0))

    at_edges = interpolate(corners, counts, edges)
    parts = jnp.maximum(jnp.round(jnp.diff(at_edges)), 2.0).astype(jnp.int32)
    sizes = jnp.where(jnp.diff(edges) > 0, parts + 1, 0)  # the times from each edge to the next, both included
    ends = jnp.cumsum(sizes, dtype=jnp.int32)

    index = jnp.arange(intervals + 1, dtype=jnp.int32)
    piece = jnp.minimum(jnp.searchsorted(ends, index, side="right"), len(ends) - 1)
    share = (index - (ends - sizes)[piece]).astype(float) / parts[piece].astype(float)
    start, end = edges[piece], edges[piece + 1]
    times = interpolate(counts, corners, at_edges[piece] + share * jnp.diff(at_edges)[piece])
    times = jnp.where(share <= 0, start, jnp.where(share >= 1, end, jnp.clip(times, start, end)))
    return lax.cummax(times), (ends[-1] <= intervals + 1) & (timeline.complete > 0)


def intervals_before(times: Array, t: Array) -> Array:
    """How many of the intervals between sorted `times` lie before t, in part or whole. Empty ones do not count."""
    return interpolate(times, jnp.cumsum(jnp.diff(times, prepend=times[:1]) > 0).astype(float), t)


def time_average(times: Array, values: Array) -> Array:
    """The mean over time of `values` [intervals or 1, ...], one for each interval between the `times`."""
    if len(values) == 1:
        return values[0]
    shares = jnp.diff(times) / (times[-1] - times[0])
    return (shares.reshape(-1, *[1] * (values.ndim - 1)) * values).sum(0)


def middles(times: Array) -> Array:
    """The middle of each interval between the `times`."""
    return (times[:-1] + times[1:]) / 2


def _layers(problem: Problem) -> int:
    return problem.resolution.layers + (0 if problem.cost.running is None else _RUNNING_LAYERS)


def _terminal_layers(problem: Problem) -> int:
    return 0 if problem.cost.G is None and problem.cost.terminal is None else _TERMINAL_LAYERS


def _halvings(problem: Problem, edges: Array) -> tuple[Array, Array]:
    """Times that halve their distance to the next of the `edges`, and times that go on halving it to the horizon."""
    longest, layers = jnp.minimum(jnp.diff(edges).max(), edges[-1] / _LAYERED), _layers(problem)
    distances = longest * np.append(0.5 ** np.arange(layers + 1), 0.0)
    closer = longest * np.append(0.5 ** (layers + np.arange(_terminal_layers(problem))), 0.0)
    return jnp.maximum(edges[1:, None] - distances[None, :], edges[:-1, None]).ravel(), edges[-1] - closer
