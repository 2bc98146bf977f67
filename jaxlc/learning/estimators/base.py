"""What every estimator provides."""

from __future__ import annotations

import abc
from typing import ClassVar

import equinox as eqx
from jax import Array

from jaxlc.learning.state import State
from jaxlc.simulation.statistics import Screen, Statistics

PRIOR = 0.3  # the default ridge, in units of `Scales.ridge`


class Estimator(eqx.Module):
    """Subclass this and write `fit`."""

    extra_regressors: ClassVar[int] = 0  # how many rows `screen` adds to Z

    @abc.abstractmethod
    def fit(self, state: State, latest: Statistics) -> Array:
        """The next theta [n, n + k].

        `latest` covers the phase just played and `state.pooled` every phase, this one included. Both hold
        residuals against `state.theta`.
        """

    def penalty(self, state: State) -> Array:
        """The ridge on each regressor, [n + k], which exploration reads as the precision of a prior."""
        return PRIOR * state.scales.ridge

    def known_entries(self) -> Array | None:
        """A mask [n, n + k] of the entries of theta that `fit` holds at the guess, which need no exploring."""
        return None

    def screen(self, state: State) -> Screen | None:
        """What to do to each step of the next phase before it is summed. Any screen needs the path engine."""
        return None

    def check(self, n: int, k: int) -> None:
        """Refuse settings that do not fit n states and k actions."""
