"""The times at which matrix equations are solved: even steps that halve, again and again, towards the horizon.

A terminal cost, or cheap control, puts a boundary layer there that the simulation's grid cannot resolve.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np


@dataclasses.dataclass(frozen=True)
class Mesh:
    """`steps * refine` even intervals of [0, 1]. The last four are cut into `depth` ever finer groups of four."""

    steps: int
    refine: int = 1
    depth: int = 0

    @classmethod
    def of(cls, steps: int, *, least: int, multiple: int, depth: int) -> Mesh:
        """The coarsest mesh that holds the grid of `steps`, with at least `least` even intervals, in a `multiple`."""
        unit = multiple // math.gcd(steps, multiple)
        return cls(steps, unit * -(-least // (steps * unit)), depth)

    @property
    def levels(self) -> np.ndarray:
        """For each interval, how often the even step has been halved."""
        even = self.steps * self.refine
        if not self.depth:
            return np.zeros(even, np.int32)
        graded = np.repeat([*range(1, self.depth + 1), self.depth], 4)
        return np.concatenate([np.zeros(even - 4), graded]).astype(np.int32)

    @property
    def widths(self) -> np.ndarray:
        """The intervals' lengths."""
        return 0.5 ** self.levels.astype(float) / (self.steps * self.refine)

    @property
    def nodes(self) -> np.ndarray:
        """The intervals' ends, from 0 to 1."""
        return self._ticks / (self.steps * self.refine)

    @property
    def grid(self) -> np.ndarray:
        """Which nodes start the `steps` steps."""
        return np.searchsorted(self._ticks, self.refine * np.arange(self.steps))

    @property
    def weights(self) -> np.ndarray:
        """Quadrature weights of the nodes."""
        return quadrature_weights(self.widths)

    @property
    def _ticks(self) -> np.ndarray:
        return np.concatenate([[0.0], np.cumsum(0.5 ** self.levels.astype(float))])


def quadrature_weights(widths: np.ndarray) -> np.ndarray:
    """Weights of the ends of intervals: Boole's rule if their `widths` come in equal fours, else Simpson's."""
    rule = np.array([7, 32, 12, 32, 7]) * 2 / 45 if len(widths) % 4 == 0 else np.array([1, 4, 1]) / 3
    span, weights = len(rule) - 1, np.zeros(len(widths) + 1)
    for offset, weight in enumerate(rule):
        weights[offset : len(widths) - span + offset + 1 : span] += weight * widths[::span]
    return weights
