"""Entropy and f-divergences. Each keeps the action on the simplex, and is strongly convex there."""

from __future__ import annotations

import abc
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jaxlc.model import validation as check
from jaxlc.model.columns import column, ratio, total
from jaxlc.model.functions import replace
from jaxlc.model.penalties.base import Penalty, per_action
from jaxlc.model.penalties.sets import Simplex
from jaxlc.model.penalties.terms import Terms


class Divergence(Penalty):
    """weight sum_i q_i f(a_i / q_i) on the simplex, where f'(s) is -s^-power, or ln s + 1 if `power` is 0."""

    power: ClassVar[float]
    weight: Array
    reference: Array | None

    def __init__(self, weight: Any = 1.0, reference: Any = None) -> None:
        self.weight = check.magnitude(f"{type(self).__name__} weight", weight)
        self.reference = None if reference is None else per_action("reference", check.positive("reference", reference))
        if self.reference is not None and check.known(reference) and abs(self.reference.sum() - 1) > check.TOLERANCE:
            raise ValueError(f"reference must sum to 1, but sums to {self.reference.sum():g}")

    def sized(self, k: int) -> Self:
        if self.reference is not None and self.reference.size != k:
            raise ValueError(f"reference must have shape ({k},), but has shape {self.reference.shape}")
        return self if self.reference is None else replace(self, reference=self.reference.reshape(k))

    def measure(self, k: int) -> Array:
        """q [k, 1]."""
        return jnp.full((k, 1), 1 / k) if self.reference is None else jnp.asarray(column(self.reference))

    @abc.abstractmethod
    def generator(self, s: Array) -> Array:
        """f(s) for s >= 0."""

    @abc.abstractmethod
    def rise(self, s: Array, step: Array) -> Array:
        """f(s + step) - f(s) for |step| < s / 2, without cancellation."""

    def value(self, a: Array) -> Array:
        q = self.measure(len(a))
        return Simplex().value(a) + self.weight * total(q * self.generator(jnp.maximum(a, 0.0) / q))[0]

    def terms(self) -> Terms:
        return Terms(simplex=True, divergences=(self,))

    def change(self, a: Array, step: Array) -> Array:
        q, near = self.measure(len(a)), jnp.abs(step) < a / 2
        rise = self.rise(jnp.where(near, a / q, 1.0), jnp.where(near, step / q, 0.0))
        difference = self.generator(jnp.maximum(a + step, 0.0) / q) - self.generator(a / q)
        return self.weight * total(q * jnp.where(near, rise, difference))[0]

    def slope(self, log_a: Array) -> Array:
        """The gradient [k, m] at a = exp(log_a), up to a constant."""
        log_s = log_a - jnp.log(self.measure(len(log_a)))
        return self.weight * (-jnp.exp(-self.power * log_s) if self.power else log_s)

    def log_action(self, slope: Array) -> Array:
        """The inverse of `slope`; very large where no action is that steep."""
        log_s = slope / self.weight
        if self.power:
            log_s = -jnp.log(jnp.maximum(-log_s, 1e-30)) / self.power
        return log_s + jnp.log(self.measure(len(slope)))


class RelativeEntropy(Divergence):
    """weight sum_i a_i ln(a_i / q_i) on the simplex. q is `reference` [k], uniform if omitted."""

    power = 0.0

    def generator(self, s: Array) -> Array:
        return s * jnp.log(jnp.where(s > 0, s, 1.0))

    def rise(self, s: Array, step: Array) -> Array:
        return step * jnp.log(s) + (s + step) * jnp.log1p(step / s)


class Entropy(RelativeEntropy):
    """weight sum_i a_i ln a_i on the simplex: the negative of Shannon's entropy. With R = 0, phi is a softmax."""

    def __init__(self, weight: Any = 1.0) -> None:
        Divergence.__init__(self, weight)

    def measure(self, k: int) -> Array:
        return jnp.ones((k, 1))


class SquaredHellinger(Divergence):
    """weight sum_i (sqrt a_i - sqrt q_i)^2 on the simplex. q is `reference` [k], uniform if omitted."""

    power = 0.5

    def generator(self, s: Array) -> Array:
        return 2 * (1 - jnp.sqrt(s))

    def rise(self, s: Array, step: Array) -> Array:
        return -2 * ratio(step, jnp.sqrt(s) + jnp.sqrt(s + step))


class ReverseRelativeEntropy(Divergence):
    """weight sum_i q_i ln(q_i / a_i) on the simplex. q is `reference` [k], uniform if omitted."""

    power = 1.0

    def generator(self, s: Array) -> Array:
        return -jnp.log(s)

    def rise(self, s: Array, step: Array) -> Array:
        return -jnp.log1p(step / s)


class NeymanChiSquared(Divergence):
    """weight sum_i (a_i - q_i)^2 / a_i on the simplex. q is `reference` [k], uniform if omitted."""

    power = 2.0

    def generator(self, s: Array) -> Array:
        return 1 / s - 1

    def rise(self, s: Array, step: Array) -> Array:
        return -step / s / (s + step)
