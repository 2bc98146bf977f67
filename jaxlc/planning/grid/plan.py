"""The policy that a table of Y defines."""

from __future__ import annotations

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.dynamics import ControlledDiffusion
from jaxlc.model.functions import at
from jaxlc.model.policies import Plan
from jaxlc.numerics.dense import apply
from jaxlc.planning.grid.frame import Frame
from jaxlc.planning.grid.mesh import CORE, EDGE, Mesh
from jaxlc.planning.grid.sweep import action_covariances


class GridPlan(Plan):
    """A plan whose Y is read from a grid: linear in time, multilinear in space, and linear along rays off the grid."""

    frame: Frame
    Y: Array  # [slices + 1, n, nodes], in the frame's coordinates
    curvature: Array | None  # [slices + 1, n * n, nodes], hess V in those coordinates, under controlled diffusion
    mesh: Mesh = eqx.field(static=True)

    def costate(self, t: Array, x: Array) -> Array:
        return self._read(self.Y, t, x, self.frame.inverse.T)

    def price(self, t: Array, x: Array) -> Array:
        """B'Y [k, m], plus tr(s_i s_i' hess V) / 2 for each action i under controlled diffusion."""
        dynamics, n = self.problem.dynamics, self.problem.n
        price = self._read(self.Y, t, x, apply(self.frame.inverse, at(dynamics.B, t)).T)
        if self.curvature is None or not isinstance(dynamics.sigma, ControlledDiffusion):
            return price
        edge = CORE * EDGE / (1 - EDGE)
        curvature = self._read(self.curvature, t, x, jnp.ones(()), lambda z: jnp.clip(z, -edge, edge))
        covariances = action_covariances(dynamics.sigma, self.frame, t, x)
        return price + sum(covariances[:, row // n, row % n] * curvature[row][None] for row in range(n * n)) / 2

    def _read(
        self, tables: Array, t: Array, x: Array, matrix: Array, limit: Callable[[Array], Array] = jnp.asarray
    ) -> Array:
        """matrix times the tables' values at (t, x)."""
        index, part, centre = self.frame.when(t)
        z = limit(apply(self.frame.inverse, x - centre[:, None]))
        _, fields, nodes = tables.shape
        if x.shape[1] * 2**self.mesh.n * 8 < nodes or x.shape[1] == 1:  # few states: touch only their corners
            flat = tables.reshape(1, -1)
            before, after = (
                jnp.concatenate([self.mesh.read(flat, z, (row * fields + field) * nodes) for field in range(fields)])
                for row in (index, index + 1)
            )
            return apply(matrix, before + part * (after - before))
        table = tables[index] + part * (tables[index + 1] - tables[index])
        if matrix.ndim and len(matrix) <= fields:
            return self.mesh.read(lax.optimization_barrier(apply(matrix, table)), z)
        return apply(matrix, self.mesh.read(lax.optimization_barrier(table), z))
