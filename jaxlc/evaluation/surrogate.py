"""A quadratic stand-in for a policy's cost to go. It only steers control variates, so a poor fit costs no accuracy."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.numerics.dense import apply, inner, matmul
from jaxlc.numerics.xla import stored

_DENSE = 12  # past this many states, the curvature is taken to be diagonal


class Surrogate(NamedTuple):
    """slope'd + d'curvature d / 2 with d = x - centre, at the end of each of the horizon's segments."""

    centre: Array  # [segments, n]
    scale: Array  # [segments, n], the states' standard deviations
    slope: Array  # [segments, n]
    curvature: Array  # [segments, n, n]
    size: Array  # [segments], the same for each: the mean size of a path's cost

    @classmethod
    def zero(cls, segments: int, n: int) -> Surrogate:
        """The stand-in before any fit."""
        rows = jnp.zeros((segments, n))
        return cls(rows, rows + 1, rows, jnp.zeros((segments, n, n)), rows[:, 0])

    def at(self, segment: Array, part: Array) -> Surrogate:
        """The one quadratic for a time this `part` of the way through a segment."""
        before = jnp.maximum(segment - 1, 0)
        return stored(Surrogate(*(rows[before] + part * (rows[segment] - rows[before]) for rows in self)))

    @classmethod
    def fit(cls, total: Array, x: Array, cost: Array, noise: Array) -> Surrogate:
        """Regress backwards, from the segments' ends: states and summed noise [segments, n, m], costs [segments, m].

        `total` [m] includes the terminal cost. Each segment's own noise is taken out of the state that it
        leads to, which changes a quadratic's mean only by a constant and leaves little to average over.
        """

        def earlier(target: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Surrogate]:
            x, quiet, spent = row
            fitted = Surrogate(*_regress(x, target), jnp.abs(total).mean())
            d = quiet - fitted.centre[:, None]
            return spent + inner(fitted.slope[:, None] + apply(fitted.curvature, d) / 2, d), fitted

        own, spent = (jnp.diff(rows, axis=0, prepend=jnp.zeros_like(rows[:1])) for rows in (noise, cost))
        fitted = lax.scan(earlier, total - cost[-1], (x, x - own, spent), reverse=True)[1]
        return cls(*(jnp.nan_to_num(rows, posinf=0.0, neginf=0.0) for rows in fitted))


def _regress(x: Array, target: Array) -> tuple[Array, Array, Array, Array]:
    n, m = x.shape
    centre, scale = x.mean(1), x.std(1)
    moves = scale > 1e-5 * jnp.abs(centre)
    scale = jnp.where(moves, scale, 1.0)
    z = jnp.where(moves[:, None], (x - centre[:, None]) / scale[:, None], 0.0)
    i, j = np.triu_indices(n) if n <= _DENSE else np.diag_indices(n)
    features = jnp.concatenate([z, z[i] * z[j]])
    features -= features.mean(1, keepdims=True)
    gram = matmul(features, features.T) / m
    ridge = jnp.diag(1e-4 * jnp.diagonal(gram) + 1e-6)
    found = jnp.linalg.solve(gram + ridge, matmul(features, target - target.mean()) / m)
    half = jnp.zeros((n, n)).at[i, j].set(found[n:])
    return centre, scale, found[:n] / scale, (half + half.T) / scale[:, None] / scale[None, :]
