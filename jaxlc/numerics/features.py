"""Where a function of time jumps, has a kink, or bends, found from its values alone.

The same code runs in NumPy when the function is known, and in JAX when it is traced. Arrays cannot then take the
length that the function needs, so they get a fixed `Room`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

SAMPLES = 2**16  # so that a feature 1/10,000 of the horizon long has two samples to spare on each side of a break
RADIANS = 0.5  # of a smooth oscillation, from one knot to the next
_STRIDES = (1, 8, 64, 512)  # rounding can hide a gentle bend between close samples
_NEGLIGIBLE = 1e-6  # a break this small, against the function's variation

Sampler = Callable[[Any], Any]  # from times [m] to values [m, d]


class Room(NamedTuple):
    """How many breaks and knots a traced function may have."""

    breaks: int
    knots: int


class Features(NamedTuple):
    """Sorted times. Any room that is left over holds the horizon."""

    breaks: Array  # jumps and kinks
    knots: Array  # between these and the breaks, the function is close to a parabola
    complete: Array  # whether there was room for them all


def find_features(sample: Sampler, horizon: Any, room: Room | None = None) -> Features:
    """The features of `sample` between time 0 and the horizon. Give it `room` if it is traced."""
    xp: Any = np if room is None else jnp
    times = horizon * xp.asarray((np.arange(SAMPLES) + 0.5) / SAMPLES)
    sampled = sample(times)
    values = xp.nan_to_num(sampled, posinf=0.0, neginf=0.0).astype(times.dtype)
    deviation = xp.abs(values - values.mean(0, keepdims=True))
    scale = deviation + deviation.mean(0, keepdims=True)

    # Rounding the time moves a value too, in proportion to the time and the slope.
    drift = xp.abs(xp.diff(values, axis=0, append=values[-1:])) * (SAMPLES * times / horizon)[:, None]
    noise = 8 * xp.finfo(sampled.dtype).eps * (xp.abs(values).max(0, keepdims=True) + drift)

    broken = _broken_cells(xp, values, noise + _NEGLIGIBLE * scale)
    turned = xp.cumsum(_radians_in_cells(xp, values, scale, noise, broken))
    break_count, knot_count = broken.sum(), xp.floor(turned[-1] / RADIANS)
    if room is None:
        room = Room(_rounded_up(break_count), _rounded_up(knot_count))
        knot_count = room.knots

    cells = xp.argsort(~broken, stable=True)[: room.breaks]
    before, after = _brackets(xp, sample, times, values, scale, cells)
    located = _as_written(before, after, sampled.dtype) if xp is np else after
    breaks = xp.where(broken[cells], located, horizon)
    shares = (xp.arange(room.knots, dtype=values.dtype) + 1) / (knot_count + 1)
    knots = xp.where(shares < 1, xp.interp(shares * turned[-1], turned, times), horizon)
    return Features(breaks, knots, (break_count <= room.breaks) & (knot_count <= room.knots))


def _rounded_up(count: Any) -> int:
    """The next of 0, 2, 4, 8, 16, 32, 64, 96, 128, 192, ..., so that similar problems share their compiled programs."""
    power = 1 << max(int(count) - 1, 1).bit_length()
    return 0 if not count else 3 * power // 4 if 64 < count <= 3 * power // 4 else power


def _broken_cells(xp: Any, values: Array, least: Array) -> Array:
    """Whether each cell, from a sample to the next, holds a jump or a kink: it bends far more than its neighbours."""
    bends = xp.pad(xp.abs(xp.diff(values, 2, axis=0)), ((1, 1), (0, 0)))
    before, start, end, after = bends[:-3], bends[1:-2], bends[2:-1], bends[3:]
    strength = xp.where(start + end > 4 * (before + after) + least[1:-2], start + end, 0.0)
    # A kink at a sample shows in both of its cells.
    beside = xp.pad(strength, ((1, 1), (0, 0)))
    strongest = (strength > beside[:-2]) & (strength >= beside[2:])
    return xp.pad(strongest.any(1), (1, 2))


def _radians_in_cells(xp: Any, values: Array, scale: Array, noise: Array, broken: Array) -> Array:
    """The angle that a sinusoid turns through in each cell, if it has the function's bend and size there."""
    breaks_before = xp.cumsum(broken) - broken.astype(int)
    radians = xp.zeros_like(values[:, 0])
    for stride, order in itertools.product(_STRIDES, (2, 3)):  # the third difference is largest where the second is 0
        differences = xp.abs(xp.diff(values[::stride], order, axis=0))
        differences = xp.pad(differences, ((1, order - 1), (0, 0))) - (order - 1) * noise[::stride]
        shares = xp.maximum(differences, 0.0) / xp.where(scale[::stride] > 0, scale[::stride], 1.0)
        counted = xp.pad(breaks_before[::stride], (1, order - 1), mode="edge")
        smooth = counted[order:] == counted[:-order]
        angles = xp.where(smooth, shares.max(1) ** (1 / order) / stride, 0.0)
        radians = xp.maximum(radians, xp.repeat(angles, stride))
    return radians


def _brackets(xp: Any, sample: Sampler, times: Array, values: Array, scale: Array, cells: Array) -> tuple[Any, Any]:
    """Adjacent times on either side of the break in each of the `cells`, by bisection.

    A point is before the break if it is nearer to the line through the two samples before the cell than to the line
    through the two after it.
    """
    cells = xp.clip(cells, 1, SAMPLES - 3)
    start, width = times[cells], times[cells + 1] - times[cells]
    before, first, last, after = (values[cells + shift] for shift in (-1, 0, 1, 2))
    unit = xp.where(scale[cells] > 0, scale[cells], 1.0)

    def halve(_: Any, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        value, part = sample(middle), ((middle - start) / width)[:, None]
        off_left = xp.abs(value - first - part * (first - before)) / unit
        off_right = xp.abs(value - last + (1 - part) * (after - last)) / unit
        early = off_left.sum(1) < off_right.sum(1)
        return xp.where(early, middle, low), xp.where(early, high, middle)

    bracket, halvings = (start, times[cells + 1]), xp.finfo(values.dtype).nmant + 2
    if xp is jnp:
        return lax.fori_loop(0, halvings, halve, bracket)
    for count in range(halvings if len(cells) else 0):
        bracket = halve(count, bracket)
    return bracket


def _as_written(before: np.ndarray, after: np.ndarray, dtype: Any) -> np.ndarray:
    """The times `after`, unless those `before` clearly take fewer digits in this precision: 9.013, not 9.0130005."""
    first, second = before.astype(dtype).astype(str), after.astype(dtype).astype(str)
    return np.where(np.strings.str_len(first) + 1 < np.strings.str_len(second), first, second).astype(float)
