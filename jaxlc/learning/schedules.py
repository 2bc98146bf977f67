"""How many episodes each phase plays. A schedule is static: it sets the length of the compiled loop."""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Iterable, Iterator

import equinox as eqx

from jaxlc.model import validation as check

__all__ = ["Constant", "Explicit", "Geometric", "Polynomial", "Schedule"]


class Schedule(eqx.Module):
    """Subclass this and write `batches`. Declare any setting as a static field."""

    @abc.abstractmethod
    def batches(self) -> Iterator[int]:
        """The phases' sizes, in order. The last one that is played is cut short to fit."""


def _at_least(name: str, value: float, least: float) -> float:
    value = float(check.scalar(name, check.real(name, value)))
    if value < least:
        raise ValueError(f"{name} must be at least {least:g}, but got {value:g}")
    return value


class Geometric(Schedule):
    """Phase l plays `first * growth^l` episodes, rounded to the nearest whole number."""

    first: int = eqx.field(static=True)
    growth: float = eqx.field(static=True)

    def __init__(self, first: int = 1, growth: float = 2.0) -> None:
        self.first, self.growth = check.count("first", first), _at_least("growth", growth, 1)

    def batches(self) -> Iterator[int]:
        return (math.floor(self.first * self.growth**phase + 0.5) for phase in itertools.count())


class Polynomial(Schedule):
    """Phase l plays `first * (l + 1)^power` episodes, rounded down."""

    first: int = eqx.field(static=True)
    power: float = eqx.field(static=True)

    def __init__(self, first: int = 1, power: float = 1.0) -> None:
        self.first, self.power = check.count("first", first), _at_least("power", power, 0)

    def batches(self) -> Iterator[int]:
        return (math.floor(self.first * phase**self.power) for phase in itertools.count(1))


class Constant(Schedule):
    """Every phase plays `size` episodes. With 1, the learner replans after every episode."""

    size: int = eqx.field(static=True)

    def __init__(self, size: int = 1) -> None:
        self.size = check.count("size", size)

    def batches(self) -> Iterator[int]:
        return itertools.repeat(self.size)


class Explicit(Schedule):
    """The phases play these `sizes`, which must cover the run."""

    sizes: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, sizes: Iterable[int]) -> None:
        self.sizes = tuple(check.count("each of sizes", size) for size in sizes)

    def batches(self) -> Iterator[int]:
        return iter(self.sizes)
