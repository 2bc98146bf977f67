"""Where the grid lies in time and space."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.tables import reached
from jaxlc.numerics.dense import apply, matmul
from jaxlc.numerics.xla import stored
from jaxlc.planning.grid.mesh import take


class Frame(NamedTuple):
    """The coordinates x = centre(t) + basis z, with a centre that moves in a straight line between the `times`."""

    times: Array  # [slices + 1], in which a break of the coefficients is listed twice
    centres: Array  # [slices + 1, n]
    basis: Array  # [n, n]
    inverse: Array  # [n, n]

    def states(self, centre: Array, z: Array) -> Array:
        """The columns x [n, m] at the coordinates z [n, m]."""
        return centre[:, None] + apply(self.basis, z)

    def standard(self, covariance: Array) -> Array:
        """A covariance [n, n] in the coordinates z."""
        return apply(apply(self.inverse, covariance), self.inverse.T)

    def when(self, t: Array) -> tuple[Array, Array]:
        """The first of three neighbouring times, and their weights [3] for the parabola through them, at t.

        The third is earlier than t's slice if it can be: Y may shoot up just after. It is never across a break, where
        Y has a kink. Outside the times t is held.
        """
        t = jnp.clip(t, self.times[0], self.times[-1])
        earlier = jnp.maximum(reached(self.times, t).astype(jnp.int32) - 2, 0)
        after_break = take(self.times, earlier) == take(self.times, earlier + 1)
        first = jnp.minimum(earlier + after_break.astype(jnp.int32), len(self.times) - 3)
        near = lax.dynamic_slice_in_dim(self.times, first, 3, allow_negative_indices=False)
        ahead, behind = jnp.roll(near, 1), jnp.roll(near, 2)
        weights = (t - ahead) / (near - ahead) * ((t - behind) / (near - behind))
        return first, stored(jnp.where(jnp.all(near != ahead), weights, jnp.eye(3)[1]))  # times may round to one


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
