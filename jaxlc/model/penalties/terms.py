"""A sum of penalties with its like terms merged, which is the form that the minimiser reads."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax import Array

from jaxlc.model import validation as check

if TYPE_CHECKING:
    from jaxlc.model.penalties.custom import Proximable
    from jaxlc.model.penalties.divergences import Divergence

SLACK = 1e-5  # how far outside a set, relative to its size, an action still counts as inside


class Terms(NamedTuple):
    """l1'|a| + l2 |a|_2 + squared |a|_1^2 + divergences + customs, on a box, a ball and the simplex.

    An absent term is None. `l1`, `low` and `high` are columns, [k, 1] or [1, 1].
    """

    l1: Array | None = None
    l2: Array | None = None
    squared: Array | None = None
    low: Array | None = None
    high: Array | None = None
    radius: Array | None = None
    simplex: bool = False
    divergences: tuple[Divergence, ...] = ()
    customs: tuple[Proximable, ...] = ()

    def __add__(self, other: Any) -> Terms:
        xp = check.library((self, other))

        def merge(name: str, combine: Any) -> Any:
            mine, theirs = getattr(self, name), getattr(other, name)
            return theirs if mine is None else mine if theirs is None else combine(mine, theirs)

        rules = dict.fromkeys(("l1", "l2", "squared"), xp.add) | dict.fromkeys(("high", "radius"), xp.minimum)
        return Terms(
            **{name: merge(name, combine) for name, combine in (rules | {"low": xp.maximum}).items()},
            simplex=self.simplex or other.simplex,
            divergences=self.divergences + other.divergences,
            customs=self.customs + other.customs,
        )

    @property
    def present(self) -> bool:
        """Whether there is any term."""
        numbers = self.l1, self.l2, self.squared, self.low, self.radius
        return self.simplex or bool(self.customs) or any(number is not None for number in numbers)

    @property
    def radial(self) -> bool:
        """Whether a term depends on |a|_2."""
        return self.l2 is not None or self.radius is not None

    @property
    def constraints(self) -> Terms:
        """The box, the ball and the simplex alone."""
        return Terms(low=self.low, high=self.high, radius=self.radius, simplex=self.simplex)

    def require_feasible(self, k: int | None) -> None:
        """Refuse known constraints that no action in R^k meets; with k = None, in any dimension."""
        if not check.known(self.low, self.high, self.radius):
            return
        low = np.ravel(-np.inf if self.low is None else self.low) * np.ones(k or 1)
        high = np.ravel(np.inf if self.high is None else self.high) * np.ones(k or 1)
        low = np.maximum(low, 0.0) if self.simplex else low
        if np.any(low > high):
            names = "a Box and the simplex" if self.simplex else "its boxes"
            raise ValueError(f"penalty allows no action: {names} do not meet, with low={low} and high={high}")
        level = 0.0
        if self.simplex and k is not None:
            if not low.sum() - 1e-7 <= 1 <= high.sum() + 1e-7:
                raise ValueError(
                    "penalty allows no action: on the simplex the actions sum to 1, "
                    f"but in its Box they sum to between {low.sum():g} and {high.sum():g}"
                )
            if any(d.power >= 1 for d in self.divergences) and (high.min() <= 0 or low.min() <= 0 >= 1 - low.sum()):
                raise ValueError("penalty allows no action: its Box holds an action at 0, where its divergence is inf")
            levels = np.unique(np.concatenate([low, np.minimum(high, 1.0)]))
            level = np.interp(1.0, [np.clip(level, low, high).sum() for level in levels], levels)
        shortest = np.linalg.norm(np.clip(level, low, high))
        if self.radius is not None and shortest > self.radius * (1 + 1e-7):
            raise ValueError(
                f"penalty allows no action: its Ball has radius {self.radius:g}, "
                f"but the shortest action that its other constraints allow has length {shortest:g}"
            )
