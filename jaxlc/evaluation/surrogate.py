"""A quadratic stand-in for a policy's cost to go. It only steers control variates, so a poor fit costs no accuracy."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.model.columns import ratio
from jaxlc.numerics.dense import apply, inner, matmul
from jaxlc.numerics.xla import stored

_DENSE = 12  # past this many states, the curvature is taken to be diagonal


class Surrogate(NamedTuple):
    """slope'd + d'curvature d / 2 with d = x - centre, at the end of each of the horizon's segments."""

    centre: Array  # [segments, n]
    inverse_scale: Array  # [segments, n], of the states' standard deviations; 0 for a state that has no spread
    slope: Array  # [segments, n]
    curvature: Array  # [segments, n, n]
    size: Array  # [segments], the same for each: the mean size of a path's cost

    @classmethod
    def zero(cls, segments: int, n: int) -> Surrogate:
        """The stand-in before any fit."""
        rows = jnp.zeros((segments, n))
        return cls(rows, rows, rows, jnp.zeros((segments, n, n)), rows[:, 0])

    def at(self, segment: Array, part: Array) -> Surrogate:
        """The one quadratic for a time this `part` of the way through a segment."""
        before = jnp.maximum(segment - 1, 0)
        return stored(Surrogate(*(rows[before] + part * (rows[segment] - rows[before]) for rows in self)))

    @classmethod
    def fit(cls, total: Array, weight: Array, x: Array, cost: Array, noise: Array) -> Surrogate:
        """Regress backwards, from the segments' ends: states and summed noise [segments, n, m], costs [segments, m].

        `total` [m] includes the terminal cost, and `weight` [m] is that of importance sampling. Each segment's own
        noise is taken out of the state that it leads to, which changes a quadratic's mean only by a constant and
        leaves little to average over.
        """

        def earlier(target: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Surrogate]:
            x, quiet, spent = row
            fitted = Surrogate(*_regress(x, target, weight / weight.mean()), jnp.abs(weight * total).mean())
            d = quiet - fitted.centre[:, None]
            return spent + inner(fitted.slope[:, None] + apply(fitted.curvature, d) / 2, d), fitted

        own, spent = (jnp.diff(rows, axis=0, prepend=jnp.zeros_like(rows[:1])) for rows in (noise, cost))
        fitted = lax.scan(earlier, total - cost[-1], (x, x - own, spent), reverse=True)[1]
        return cls(*(jnp.nan_to_num(rows, posinf=0.0, neginf=0.0) for rows in fitted))


def _regress(x: Array, target: Array, weight: Array) -> tuple[Array, Array, Array, Array]:
    """Least squares on residuals times their `weight`, whose mean is 1. Those are what the estimate averages."""
    n, m = x.shape
    centre = matmul(x, weight) / m
    scale = jnp.sqrt(matmul((x - centre[:, None]) ** 2, weight) / m)
    inverse = jnp.where(scale > 1e-5 * jnp.abs(centre), ratio(1.0, scale), 0.0)
    z = (x - centre[:, None]) * inverse[:, None]
    i, j = np.triu_indices(n) if n <= _DENSE else np.diag_indices(n)
    columns = jnp.concatenate([z, z[i] * z[j], target[None]]) * weight[None]
    columns -= matmul(columns, weight)[:, None] * (weight / matmul(weight, weight))[None]
    features = columns[:-1]
    gram = matmul(features, features.T) / m
    ridge = jnp.diag(1e-4 * jnp.diagonal(gram) + 1e-6)
    found = jnp.linalg.solve(gram + ridge, matmul(features, columns[-1]) / m)
    half = jnp.zeros((n, n)).at[i, j].set(found[n:])
    return centre, inverse, found[:n] * inverse, (half + half.T) * inverse[:, None] * inverse[None, :]
