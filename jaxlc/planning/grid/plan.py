"""The policy that a table of Y defines."""

from __future__ import annotations

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.model.dynamics import ControlledDiffusion
from jaxlc.model.functions import at, replace
from jaxlc.numerics.dense import apply
from jaxlc.numerics.xla import stored
from jaxlc.planning.centring import MovablePlan
from jaxlc.planning.grid.frame import Frame
from jaxlc.planning.grid.mesh import CORE, EDGE, Mesh, blend, take
from jaxlc.planning.grid.sweep import action_covariances


class GridPlan(MovablePlan):
    """A plan whose Y is read from a grid: quadratic in time, multilinear in space, linear along rays off it."""

    frame: Frame
    Y: Array  # [slices + 1, n, nodes], in the frame's coordinates
    curvature: Array | None  # [slices + 1, n * n, nodes], hess V in those coordinates, under controlled diffusion
    mesh: Mesh = eqx.field(static=True)

    def moved(self, shift: Array) -> GridPlan:
        return replace(self, frame=self.frame._replace(centres=self.frame.centres + shift[None, :]))

    def costate(self, t: Array, x: Array) -> Array:
        return self._read(self.Y, t, x, self.frame.inverse.T)

    def price(self, t: Array, x: Array) -> Array:
        """B'Y [k, m], plus tr(s_i s_i' hess V) / 2 for each action i under controlled diffusion."""
        dynamics, n = self.problem.dynamics, self.problem.n
        price = self._read(self.Y, t, x, apply(self.frame.inverse, at(dynamics.B, t)).T)
        if self.curvature is None or not isinstance(dynamics.sigma, ControlledDiffusion):
            return price
        edge = CORE * EDGE / (1 - EDGE)
        curvature = stored(self._read(self.curvature, t, x, jnp.ones(()), lambda z: jnp.clip(z, -edge, edge)))
        covariances = action_covariances(dynamics.sigma, self.frame, t, x)
        return price + sum(covariances[:, row // n, row % n] * curvature[row][None] for row in range(n * n)) / 2

    def _read(
        self, tables: Array, t: Array, x: Array, matrix: Array, limit: Callable[[Array], Array] = jnp.asarray
    ) -> Array:
        """matrix times the tables' values at (t, x)."""
        first, weights = self.frame.when(t)

        def now(rows: Array) -> Array:
            """The rows' parabola at t, written in differences so that what does not change keeps every digit."""
            early, middle, late = (take(rows, first + index) for index in range(3))
            return middle + weights[0] * (early - middle) + weights[2] * (late - middle)

        z = limit(apply(self.frame.inverse, x - stored(now(self.frame.centres))[:, None]))
        _, fields, nodes = tables.shape
        if x.shape[1] == 1 or x.shape[1] * 2**self.mesh.n * 16 < nodes:  # few states: touch only their corners
            corner, fraction = self.mesh.corners(z)
            offsets = np.add.outer(self.mesh.offsets, nodes * np.arange(fields)).astype(np.int32)
            index = (first + np.arange(3, dtype=np.int32)[:, None, None, None]) * (fields * nodes)
            near = take(tables.ravel(), index + offsets[None, :, :, None] + corner[None, None, None])
            return apply(matrix, blend(list((weights[:, None, None, None] * near).sum(0)), fraction[:, None]))
        if matrix.ndim and len(matrix) <= fields:
            return self.mesh.read(stored(apply(stored(matrix), now(tables))), z)
        return apply(matrix, stored(self.mesh.read(stored(now(tables)), z)))
