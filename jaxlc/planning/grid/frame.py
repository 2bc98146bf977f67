"""Where the grid lies in time and space."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlc.numerics.dense import apply, matmul


class Frame(NamedTuple):
    """The coordinates x = centre(t) + basis z, with a centre that moves in a straight line between the `times`."""

    times: Array  # [slices + 1]
    centres: Array  # [slices + 1, n]
    basis: Array  # [n, n]
    inverse: Array  # [n, n]

    def states(self, centre: Array, z: Array) -> Array:
        """The columns x [n, m] at the coordinates z [n, m]."""
        return centre[:, None] + apply(self.basis, z)

    def standard(self, covariance: Array) -> Array:
        """A covariance [n, n] in the coordinates z."""
        return matmul(matmul(self.inverse, covariance), self.inverse.T)

    def when(self, t: Array) -> tuple[Array, Array, Array]:
        """The slice that holds t, how far through it t is, and the centre [n] then."""
        index = jnp.clip(jnp.sum(self.times <= t, dtype=jnp.int32) - 1, 0, len(self.times) - 2)
        start, length = self.times[index], self.times[index + 1] - self.times[index]
        part = jnp.clip((t - start) / jnp.where(length > 0, length, 1.0), 0.0, 1.0)
        return index, part, self.centres[index] + part * (self.centres[index + 1] - self.centres[index])


def axes(spread: Array, diffusion: Array) -> tuple[Array, Array]:
    """A basis [n, n], and its inverse, in which the covariance `spread` is I and `diffusion` is diagonal."""
    scale = jnp.sqrt(jnp.diagonal(spread))
    if len(spread) == 1:
        return scale[None], 1 / scale[None]
    variances, directions = jnp.linalg.eigh(spread / scale[:, None] / scale[None, :])
    lengths = jnp.sqrt(jnp.maximum(variances, 1e-4))  # a flat direction keeps some thickness
    basis = scale[:, None] * directions * lengths[None, :]
    inverse = directions.T / scale[None, :] / lengths[:, None]
    turn = jnp.linalg.eigh(matmul(matmul(inverse, diffusion), inverse.T))[1]
    return matmul(basis, turn), matmul(turn.T, inverse)
