"""Constraints on the action: 0 inside the set and infinite outside."""

from __future__ import annotations

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.model import validation as check
from jaxlc.model.columns import column, largest, length, total
from jaxlc.model.functions import replace
from jaxlc.model.penalties.base import Penalty, per_action
from jaxlc.model.penalties.terms import SLACK, Terms


class Box(Penalty):
    """low <= a <= high. Each bound is a number or a vector [k], and may be infinite."""

    low: Array
    high: Array

    def __init__(self, low: Any = -np.inf, high: Any = np.inf) -> None:
        low = per_action("low", check.real("low", low, infinite=True))
        high = per_action("high", check.real("high", high, infinite=True))
        check.dimension(low=low, high=high)
        if check.known(low, high) and np.any(low > high):
            raise ValueError(f"low must not exceed high, but got low={low} and high={high}")
        if check.known(low, high) and (np.any(low == np.inf) or np.any(high == -np.inf)):
            raise ValueError(f"low and high must allow a finite action, but got low={low} and high={high}")
        xp = check.library((low, high))
        self.low, self.high = low + xp.zeros(high.shape), high + xp.zeros(low.shape)

    def sized(self, k: int) -> Self:
        low, high = (check.conform("Box low and high", bound, (k,)) for bound in (self.low, self.high))
        return replace(self, low=low, high=high)

    def value(self, a: Array) -> Array:
        low, high = column(self.low), column(self.high)
        at_zero = jnp.where(jnp.isfinite(high - low), high - low, 0.0) * jnp.finfo(a.dtype).eps
        return indicator(jnp.maximum(low - a, a - high) - SLACK * jnp.abs(a) - at_zero)

    def terms(self) -> Terms:
        return Terms(low=column(self.low), high=column(self.high))


class Ball(Penalty):
    """|a|_2 <= radius."""

    radius: Array

    def __init__(self, radius: Any = 1.0) -> None:
        self.radius = check.magnitude("radius", radius)

    def value(self, a: Array) -> Array:
        return indicator(length(a) - self.radius * (1 + SLACK))

    def terms(self) -> Terms:
        return Terms(radius=self.radius)


class Simplex(Penalty):
    """a >= 0 and sum_i a_i = 1."""

    def value(self, a: Array) -> Array:
        return indicator(jnp.maximum(-a, jnp.abs(total(a) - 1)) - SLACK)

    def terms(self) -> Terms:
        return Terms(simplex=True)


def indicator(violation: Array) -> Array:
    """0 [m] for the columns of `violation` with no positive entry, and infinity for the others."""
    return jnp.where(largest(violation)[0] <= 0, 0.0, jnp.inf)
