"""The times at which a problem changes. Every solver cuts the horizon at these, so that none misses a feature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlc.model import validation as check
from jaxlc.model.functions import Varying, replace
from jaxlc.model.tables import Table
from jaxlc.numerics.dense import matmul
from jaxlc.numerics.features import Features, Room, find_features

_ROOM = Room(breaks=128, knots=2048)  # at least, for a traced function
_BATCH = 4096  # times at which a known function is read in one call
_COLUMNS = 8  # a larger value is searched through this many mixtures of its entries
_MARGIN = 5  # units of rounding by which a break may be misplaced
_SLIVER = (2 * _MARGIN + 2) * float(np.finfo(np.float32).eps)  # of a time: over two margins, in either precision


class Timeline(eqx.Module):
    """Between consecutive times of `breaks` and `knots`, every coefficient is smooth and close to a parabola.

    Attributes:
        breaks: the sorted times of jumps and kinks, from 0 to the horizon. Some may repeat.
        knots: the sorted times that resolve smooth changes, likewise.
        complete: false if a traced function had more of them than there was room for. Results must then be NaN.
    """

    breaks: Array
    knots: Array
    complete: Array

    def edges(self, horizon: ArrayLike, *others: ArrayLike) -> Array:
        """The sorted union of 0, the horizon, the breaks, the knots and any `others` that lie in between."""
        return edges_of(horizon, self.breaks, self.knots, *others)

    def with_knots_of(self, function: Any, horizon: Array) -> Timeline:
        """This timeline, with the knots of a known `function` too. Its breaks must be among those here."""
        if not check.known(self, function, horizon):
            return self
        return replace(self, knots=np.sort(np.concatenate([self.knots, _search([function], horizon, 0).knots])))

    @property
    def slivers(self) -> Array:
        """A time just before each break. With these, a table that is read linearly can jump."""
        return self.breaks * (1 - _SLIVER)

    def guarded(self, result: Array) -> Array:
        """`result`, or NaN if the timeline is not complete."""
        return result * jnp.where(self.complete, 1.0, jnp.nan)


def edges_of(horizon: ArrayLike, *times: ArrayLike) -> Array:
    """The sorted union of 0, the horizon and those `times` that lie in between. The others give empty intervals."""
    horizon = jnp.asarray(horizon)
    inner = jnp.sort(jnp.concatenate([jnp.ravel(part).astype(horizon.dtype) for part in times]))
    inner = jnp.where(inner < horizon, jnp.where(inner > 0, inner, 0.0), horizon)  # a clip would halve ties' slopes
    return jnp.concatenate([jnp.zeros_like(horizon)[None], inner, horizon[None]])


def inside(t: Array, start: Array, end: Array) -> Array:
    """t, kept clear of the ends of its interval, so that a coefficient that jumps there is read on this side."""
    margin = jnp.minimum(_MARGIN * jnp.finfo(end.dtype).eps * end, (end - start) / 2)
    kept = jnp.clip(t, start + margin, end - margin)
    return t + lax.stop_gradient(kept - t)


def three_points(edges: Array) -> Array:
    """The start, middle and end of each interval, [intervals, 3], each read from `inside` it."""
    start, end = edges[:-1, None], edges[1:, None]
    return inside(jnp.concatenate([start, (start + end) / 2, end], axis=1), start, end)


def just_after(times: Array) -> Array:
    """Sorted `times` from 0 to the horizon, moved past any break that they stand on. At the horizon they move back."""
    margin = lax.stop_gradient(_MARGIN * jnp.finfo(times.dtype).eps * (times + _SLIVER * times[-1]))
    return jnp.where(times + margin < times[-1], times + margin, times[-1] - margin[-1])


def just_before(times: Array) -> Array:
    """`times`, moved back so far that `just_after` does not bring them to a break that they stood on."""
    return times * (1 - (2 * _MARGIN + 2) * jnp.finfo(times.dtype).eps)


def subdivided(edges: Array, parts: int) -> Array:
    """`edges` with each interval cut into this many equal parts."""
    cuts = edges[:-1, None] + jnp.diff(edges)[:, None] * (np.arange(parts) / parts)[None, :]
    return jnp.append(cuts, edges[-1])


def timeline_of(functions: Sequence[Any], horizon: Array, steps: int = 0) -> Timeline | None:
    """The timeline of some functions of t, or None if there are none.

    A `Table` gives its own times. Any other function is searched, down to features 1/10,000 of the horizon long.

    Args:
        functions: pytrees that are called with one time, such as a `Varying` or a `jax.tree_util.Partial`.
        horizon: the last time.
        steps: a traced function gets room for this many breaks and knots, if that is more than usual.
    """
    if not functions:
        return None
    functions = [each.function if isinstance(each, Varying) else each for each in functions]
    tables = [each.times for each in functions if isinstance(each, Table)]
    found = _search([each for each in functions if not isinstance(each, Table)], horizon, steps)
    xp = check.library((found, tables))
    breaks = xp.sort(xp.concatenate([found.breaks, *tables]))
    if tables and check.known(breaks, horizon):
        breaks = np.unique(breaks[(breaks > 0) & (breaks < horizon)])
    return Timeline(breaks, found.knots, xp.asarray(found.complete, float))


def _search(functions: list[Any], horizon: Array, steps: int) -> Features:
    if not functions:
        return Features(np.zeros(0), np.zeros(0), True)  # type: ignore[arg-type]
    if not check.known(functions, horizon):
        functions, horizon = lax.stop_gradient((functions, jnp.asarray(horizon)))
        room = Room(max(_ROOM.breaks, steps), max(_ROOM.knots, steps))
        return find_features(lambda times: _sampled(functions, horizon, times), horizon, room)

    def sample(times: np.ndarray) -> np.ndarray:
        batches = np.resize(times, (-(-len(times) // _BATCH), _BATCH))
        return np.concatenate([_sampled(functions, horizon, batch) for batch in batches])[: len(times)]

    with jax.core.eval_context():
        return find_features(sample, horizon)


@jax.jit
def _sampled(functions: list[Any], horizon: Array, times: Array) -> Array:
    """The functions' entries side by side, [times, d]."""

    def columns(function: Any) -> Array:
        def entries(t: Array) -> Array:
            return jnp.asarray(function(t)).astype(float).ravel()

        size = jax.eval_shape(entries, times[0]).size
        if size <= _COLUMNS:
            return jax.vmap(entries)(times)
        # Each entry counts in its own units, however small those are.
        probes = jax.vmap(entries)(horizon * jnp.asarray(np.random.default_rng(0).uniform(size=32)))
        spread, largest = jnp.ptp(probes, axis=0), jnp.abs(probes).max(0)
        unit = jnp.where(spread > 0, spread, jnp.where(largest > 0, largest, 1.0))
        mixtures = np.random.default_rng(0).normal(size=(_COLUMNS, size))
        return lax.map(lambda t: matmul(mixtures, entries(t) / unit), times, batch_size=64)

    return jnp.concatenate([columns(function) for function in functions], axis=1)
