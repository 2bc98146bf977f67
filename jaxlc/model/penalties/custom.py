"""Penalties that the user gives as functions of one action, written with `jax.numpy`."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxlc.model.columns import length
from jaxlc.model.functions import Function, replace
from jaxlc.model.penalties.base import Penalty
from jaxlc.model.penalties.sets import indicator
from jaxlc.model.penalties.terms import SLACK, Terms


class Proximable(Penalty):
    """A penalty that the minimiser knows only by its proximal map."""

    @abc.abstractmethod
    def prox(self, v: Array, step: Array) -> Array:
        """argmin_a h(a) + |a - v|^2 / (2 step), for columns v [k, m] and step [1, m]."""

    def nearest(self, a: Array) -> Array:
        """The nearest points [k, m] at which h is finite."""
        return self.prox(a, jnp.full_like(a[:1], 1e-20))

    def terms(self) -> Terms:
        return Terms(customs=(self,))


class ConvexSet(Proximable):
    """The constraint that a lies in a closed convex set. `project(a)` returns the set's nearest point [k]."""

    project: Function

    def __init__(self, project: Callable[[Array], Array]) -> None:
        self.project = Function("project", project)

    def sized(self, k: int) -> Self:
        project, shape = self.project.fitted("project", (k,))
        _require_action("project(a)", shape, k)
        return replace(self, project=project)

    def prox(self, v: Array, step: Array) -> Array:
        return jax.vmap(lambda a: jnp.asarray(self.project(a), float).reshape(a.shape), 1, 1)(v)

    def value(self, a: Array) -> Array:
        return indicator(length(a - self.nearest(a)) - SLACK * length(a))


class Custom(Proximable):
    """Any convex penalty.

    Args:
        value: h(a) for one action [k]. It may be infinite.
        prox: `prox(v, step)` is argmin_a h(a) + |a - v|^2 / (2 step), for v [k] and a number step > 0.
    """

    function: Function
    proximal: Function

    def __init__(self, value: Callable[[Array], Array], prox: Callable[[Array, Array], Array]) -> None:
        self.function, self.proximal = Function("value", value), Function("prox", prox)

    def sized(self, k: int) -> Self:
        function, shape = self.function.fitted("value", (k,))
        if shape not in ((), (1,)):
            raise ValueError(f"value(a) must return one number, but returns shape {shape}")
        proximal, shape = self.proximal.fitted("prox", (k,), ())
        _require_action("prox(v, step)", shape, k)
        return replace(self, function=function, proximal=proximal)

    def prox(self, v: Array, step: Array) -> Array:
        return jax.vmap(lambda a, s: jnp.asarray(self.proximal(a, s[0]), float).reshape(a.shape), 1, 1)(v, step)

    def value(self, a: Array) -> Array:
        """h(a), or for an action that only rounding puts outside the domain, h just inside."""
        h = jax.vmap(lambda a: jnp.asarray(self.function(a), float).reshape(()), 1)
        value, reach = h(a), SLACK * length(a)
        probes = a[None] + reach[None] / 2 * jnp.concatenate([jnp.eye(len(a)), -jnp.eye(len(a))])[:, :, None]
        nearest = jax.vmap(self.nearest)(jnp.concatenate([a[None], probes]))
        for inside in nearest[0], nearest[1:].mean(0):  # a mean of points on a curved boundary lies within it
            value = jnp.where(jnp.isfinite(value) | (length(a - inside) > reach)[0], value, h(inside))
        return value

    def change(self, a: Array, step: Array) -> Array:
        return self.value(a + step) - self.value(a)


def _require_action(name: str, shape: tuple[int, ...], k: int) -> None:
    if shape != (k,) and (shape, k) != ((), 1):
        raise ValueError(f"{name} must return an action of shape ({k},), but returns shape {shape}")
