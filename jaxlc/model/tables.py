"""Values that are given at a list of times."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlc.model import validation as check

_ROUNDING = 3  # a time counts as having reached a switch that it misses by this many units of rounding


class Table(eqx.Module):
    """A coefficient with these `values` at these `times`. Every solver stops at each of the times, however close.

    Before the first time and after the last, it keeps the nearest value.

    Args:
        times: at least two, increasing.
        values: a number, vector or matrix for each time.
        hold: keep each value until the next time, instead of moving to the next value in a straight line.

    Example:
        `Table([0, 3, 6], [0, 1, 0], hold=True)` is 1 from time 3 until time 6, and 0 otherwise.
    """

    times: Array
    values: Array
    hold: bool = eqx.field(static=True)

    def __init__(self, times: Any, values: Any, hold: bool = False) -> None:
        self.times, self.values, self.hold = check.real("times", times), check.real("values", values), bool(hold)
        listed = self.times.ndim == 1 and len(self.times) >= 2
        if not listed or (check.known(self.times) and not np.all(np.diff(self.times) > 0)):
            raise ValueError(f"times must list at least two times that increase, but got {times!r:.60}")
        if self.values.shape[:1] != self.times.shape:
            raise ValueError(
                f"values must have an entry for each of the {len(self.times)} times, but has shape {self.values.shape}"
            )

    def __call__(self, t: ArrayLike) -> Array:
        """The value at one time, or at each of an array of times."""
        t = jnp.asarray(t).astype(float)
        if not self.hold:
            return interpolate(self.times, self.values, t)
        switches = reached(jnp.asarray(self.times[1:]), t + _ROUNDING * jnp.finfo(t.dtype).eps * jnp.abs(t))
        return jnp.asarray(self.values)[switches]


def interpolate(times: Array, values: Array, t: ArrayLike) -> Array:
    """`values` [len(times), ...] at the time t: linear between the `times`, and held outside them."""
    times, values = jnp.asarray(times), jnp.asarray(values)
    right = jnp.clip(reached(times, t), 1, len(times) - 1)
    width = times[right] - times[right - 1]
    weight = (t - times[right - 1]) / jnp.where(width > 0, width, 1.0)
    weight = jnp.where(t >= times[right], 1.0, jnp.where(weight < 0, 0.0, weight))
    weight = weight.reshape(weight.shape + (1,) * (values.ndim - 1))
    return (1 - weight) * values[right - 1] + weight * values[right]


def reached(times: Array, t: ArrayLike) -> Array:
    """How many of the sorted `times` are at most t."""
    return jnp.searchsorted(times, t, side="right", method="compare_all" if len(times) <= 512 else "scan")
