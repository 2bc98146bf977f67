"""The grid in standard coordinates z, where the state's spread is about 1: its nodes, and reading between them.

Along each axis z = CORE u / (1 - |u|) for evenly spaced u, so cells are small where the state lives and grow outwards,
and finding a point's cell takes one division.
"""

from __future__ import annotations

import functools
import string
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.numerics.dense import einsum

CORE = 4.0  # the distance at which cells are four times as wide as at the centre
EDGE = 0.75  # the last u, which puts the edge at z = 12


@dataclass(frozen=True)
class Mesh:
    """`size` nodes, an odd number, along each of n axes. A table [fields, size^n] holds values at the nodes."""

    n: int
    size: int

    @property
    def axis(self) -> np.ndarray:
        """The nodes along one axis."""
        u = np.linspace(-EDGE, EDGE, self.size)
        return CORE * u / (1 - np.abs(u))

    def at_nodes(self, values: np.ndarray) -> np.ndarray:
        """For values [size] along an axis, each node's value on each axis, [n, size^n]."""
        return np.stack(np.meshgrid(*[values] * self.n, indexing="ij")).reshape(self.n, -1)

    @property
    def nodes(self) -> np.ndarray:
        """Columns [n, size^n]."""
        return self.at_nodes(self.axis)

    @property
    def widths(self) -> np.ndarray:
        """The width of the cell around each node of an axis."""
        return np.gradient(self.axis)

    @property
    def weights(self) -> np.ndarray:
        """Weights [size^n] for an average over the states that matter: N(0, 1.5^2 I)."""
        density = self.at_nodes(self.widths * np.exp(-((self.axis / 1.5) ** 2) / 2)).prod(0)
        return np.where(density > 1e-20, density, 0.0) / density.sum()

    def derivative(self, order: int) -> np.ndarray:
        """The matrix [size, size] of a first or second derivative along an axis, exact for parabolas."""
        return _derivative(self, order)

    def along(self, axis: int, table: Array, *factors: Array | np.ndarray) -> Array:
        """The table with the product of these matrices [size, size] applied along one axis."""
        chain = ",".join(string.ascii_uppercase[i : i + 2] for i in range(len(factors)))
        last = string.ascii_uppercase[len(factors)]
        shaped = table.reshape(-1, self.size, self.size ** (self.n - 1 - axis))
        return einsum(f"{chain},p{last}q->pAq", *factors, shaped).reshape(table.shape)

    def gradient(self, table: Array) -> Array:
        """The derivatives [n, fields, size^n] of a table."""
        return jnp.stack([self.along(axis, table, self.derivative(1)) for axis in range(self.n)])

    def locate(self, z: Array) -> tuple[Array, Array, Array]:
        """For each coordinate: its cell, its fraction of the way across (outside [0, 1] off the grid), the width."""
        half = self.size // 2
        step, stretch = EDGE / half, CORE + jnp.abs(z)
        cell = jnp.clip(jnp.floor(z / (stretch * step)), -half, half - 1)
        left, right = 1 - step * jnp.abs(cell), 1 - step * jnp.abs(cell + 1)
        fraction = (z * left / (CORE * step) - cell) * right
        return jnp.clip(cell.astype(jnp.int32) + half, 0, self.size - 2), fraction, CORE * step / (left * right)

    def read(self, table: Array, z: Array, start: Array | int = 0) -> Array:
        """A table's values [fields, m] at the columns z [n, m]: multilinear on the grid, and linear along rays off it.

        The nodes' values begin at the column `start`.
        """
        cell, fraction, _ = self.locate(z)
        inside = jnp.clip(fraction, 0.0, 1.0)
        strides = [self.size ** (self.n - 1 - axis) for axis in range(self.n)]
        corner = start + sum(cell[axis] * stride for axis, stride in enumerate(strides))

        def blend(axis: int, offset: int) -> tuple[Array, Array]:
            """The value over the axes from `axis` on, at z and at the nearest point of the grid."""
            if axis == self.n:
                value = table.at[:, corner + offset].get(mode="promise_in_bounds", wrap_negative_indices=False)
                return value, value
            (low, low_near), (high, high_near) = blend(axis + 1, offset), blend(axis + 1, offset + strides[axis])
            full, part, slope = fraction[axis][None], inside[axis][None], high_near - low_near
            value = low + full * slope if axis == self.n - 1 else low + part * (high - low) + (full - part) * slope
            return value, low_near + part * slope

        return blend(0, 0)[0]

    def shift(self, distance: Array) -> Array:
        """Matrices [..., size, size] that read an axis at each node plus `distance` [...], exact for parabolas."""
        cell, fraction, width = self.locate(distance[..., None] + self.axis.reshape((1,) * distance.ndim + (-1,)))
        low, high = (jnp.asarray(np.eye(self.size))[cell + side] for side in (0, 1))
        fraction, width = fraction[..., None], width[..., None]
        part = jnp.clip((1 + fraction) / 3, 0.0, 1.0)
        curvature = einsum("...j,jk->...k", low + part * (high - low), self.derivative(2))
        return low + fraction * (high - low) - fraction * (1 - fraction) * width**2 / 2 * curvature


@functools.cache
def _derivative(mesh: Mesh, order: int) -> np.ndarray:
    axis, matrix = mesh.axis, np.zeros((mesh.size, mesh.size))
    for row in range(mesh.size):
        near = np.arange(3) + np.clip(row - 1, 0, mesh.size - 3)
        matrix[row, near] = order * np.linalg.inv(np.vander(axis[near] - axis[row], increasing=True))[order]
    return matrix
