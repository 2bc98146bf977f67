"""What every penalty provides."""

from __future__ import annotations

import abc
from typing import Self

import equinox as eqx
from jax import Array


class Penalty(eqx.Module):
    """A convex, lower semicontinuous function h of the action."""

    @abc.abstractmethod
    def sized(self, k: int) -> Self:
        """This penalty on R^k."""

    @abc.abstractmethod
    def value(self, a: Array) -> Array:
        """h [m] for columns a [k, m]; infinite where the action is not allowed."""
