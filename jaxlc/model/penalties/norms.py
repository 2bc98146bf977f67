"""Norms of the action, whose kinks switch actuators off."""

from __future__ import annotations

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxlc.model import validation as check
from jaxlc.model.columns import column, length, ratio, total
from jaxlc.model.functions import replace
from jaxlc.model.penalties.base import Penalty, per_action
from jaxlc.model.penalties.terms import Terms


class L1(Penalty):
    """sum_i weight_i |a_i|: each actuator is exactly off until its price passes its weight, a number or [k]."""

    weight: Array

    def __init__(self, weight: Any = 1.0) -> None:
        self.weight = per_action("L1 weight", check.positive("L1 weight", weight, zero=True))

    def sized(self, k: int) -> Self:
        return replace(self, weight=check.conform("L1 weight", self.weight, (k,)))

    def value(self, a: Array) -> Array:
        return total(column(self.weight) * jnp.abs(a))[0]

    def terms(self) -> Terms:
        return Terms(l1=column(self.weight))

    def change(self, a: Array, step: Array) -> Array:
        return total(column(self.weight) * _growth(a, step))[0]


class L2(Penalty):
    """weight |a|_2, not squared: the whole action switches off at once."""

    weight: Array

    def __init__(self, weight: Any = 1.0) -> None:
        self.weight = check.magnitude("L2 weight", weight, zero=True)

    def value(self, a: Array) -> Array:
        return self.weight * length(a)[0]

    def terms(self) -> Terms:
        return Terms(l2=self.weight)

    def change(self, a: Array, step: Array) -> Array:
        return self.weight * ratio(total(step * (2 * a + step)), length(a) + length(a + step))[0]


class SquaredL1(Penalty):
    """weight |a|_1^2, a switching cost: it favours one actuator at a time."""

    weight: Array

    def __init__(self, weight: Any = 1.0) -> None:
        self.weight = check.magnitude("SquaredL1 weight", weight, zero=True)

    def value(self, a: Array) -> Array:
        return self.weight * total(jnp.abs(a))[0] ** 2

    def terms(self) -> Terms:
        return Terms(squared=self.weight)

    def change(self, a: Array, step: Array) -> Array:
        growth = total(_growth(a, step))
        return self.weight * (growth * (2 * total(jnp.abs(a)) + growth))[0]


def _growth(a: Array, step: Array) -> Array:
    """|a + step| - |a|."""
    return jnp.where(jnp.abs(step) < jnp.abs(a), jnp.sign(a) * step, jnp.abs(a + step) - jnp.abs(a))
