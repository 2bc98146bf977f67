"""What every penalty provides, and sums of penalties."""

from __future__ import annotations

import abc
import functools
import operator
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxlc.model.functions import replace
from jaxlc.model.penalties.terms import Terms


class Penalty(eqx.Module):
    """A convex, lower semicontinuous function h of the action."""

    def sized(self, k: int) -> Self:
        """This penalty on R^k."""
        return self

    @abc.abstractmethod
    def value(self, a: Array) -> Array:
        """h [m] for columns a [k, m]; infinite where the action is not allowed."""

    @abc.abstractmethod
    def terms(self) -> Terms:
        """This penalty in the form that the minimiser reads."""

    def change(self, a: Array, step: Array) -> Array:
        """h(a + step) - h(a) [m] between allowed actions, with a rounding error in proportion to the step."""
        return jnp.zeros(a.shape[1])

    def __call__(self, a: Any) -> Array:
        """h at one action [k], or at actions [..., k]."""
        a = jnp.atleast_1d(jnp.asarray(a, float))
        return self.sized(a.shape[-1]).value(a.reshape(-1, a.shape[-1]).T).reshape(a.shape[:-1])

    def __add__(self, other: Penalty) -> Sum:
        return Sum(self, other)


class Sum(Penalty):
    """The sum of `parts`, which is what `+` builds. It is minimised as a whole, not part by part."""

    parts: tuple[Penalty, ...]

    def __init__(self, *parts: Penalty) -> None:
        if not parts or not all(isinstance(part, Penalty) for part in parts):
            found = ", ".join(type(part).__name__ for part in parts) or "nothing"
            raise TypeError(f"a sum must be of penalties from jaxlc.penalties, but got {found}")
        self.parts = tuple(term for part in parts for term in (part.parts if isinstance(part, Sum) else (part,)))
        vectors = [vector for terms in (part.terms() for part in self.parts) for vector in (terms.l1, terms.low)]
        if len(sizes := {len(vector) for vector in vectors if vector is not None} - {1}) > 1:
            raise ValueError(f"the penalties in a sum must have one length, but have lengths {sorted(sizes)}")
        self.terms().require_feasible(None)

    def sized(self, k: int) -> Self:
        sized = replace(self, parts=tuple(part.sized(k) for part in self.parts))
        sized.terms().require_feasible(k)
        return sized

    def value(self, a: Array) -> Array:
        return functools.reduce(operator.add, (part.value(a) for part in self.parts))

    def terms(self) -> Terms:
        return functools.reduce(operator.add, (part.terms() for part in self.parts))

    def change(self, a: Array, step: Array) -> Array:
        return functools.reduce(operator.add, (part.change(a, step) for part in self.parts))


def per_action(name: str, array: Array) -> Array:
    """`array`, which must be one number, or one for each action."""
    if array.ndim > 1:
        raise ValueError(f"{name} must be a number or a vector, but has shape {array.shape}")
    return array
