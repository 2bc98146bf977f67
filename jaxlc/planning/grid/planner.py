"""The grid planner's settings, and the order of its stages."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxlc.model import validation as check
from jaxlc.model.functions import replace, varies
from jaxlc.model.marks import Normal
from jaxlc.model.policies import Plan
from jaxlc.model.problem import Problem
from jaxlc.numerics.dense import apply, matmul
from jaxlc.planning.grid.domain import find_domain
from jaxlc.planning.grid.jumps import Atoms, JumpOperator
from jaxlc.planning.grid.mesh import Mesh
from jaxlc.planning.grid.plan import GridPlan
from jaxlc.planning.grid.sweep import Noise, Pace, sweep
from jaxlc.planning.grid.transport import read_value
from jaxlc.planning.planner import Planner

MAX_STATES = 3
MAX_ENTRIES = 10**8  # in a plan's table

# By level; a tuple gives the figure for one, two and three states.
_NODES = {"coarse": (49, 25, 17), "standard": (97, 49, 33), "fine": (193, 73, 41)}
_SLICES = {"coarse": (20, 20, 16), "standard": (64, 48, 32), "fine": (128, 96, 48)}
_JUMP_POINTS = {"coarse": (8, 4, 4), "standard": (12, 6, 4), "fine": (16, 8, 6)}
_ATOMS = {"coarse": 128, "standard": 1024, "fine": 2048}
_COURANT = {"coarse": 0.6, "standard": 0.25, "fine": 0.15}
_PILOT_NODES = (25, 13, 9)


class GridPlanner(Planner):
    """Dynamic programming for Y = grad V on a grid that the planner places itself, for up to three states.

    Args:
        level: "coarse", "standard" or "fine", which sets every resolution that is not given.
        nodes: the number of nodes along each axis, which must be odd.
        slices: the number of intervals between the times at which Y is kept.
    """

    level: str = eqx.field(static=True)
    nodes: int | None = eqx.field(static=True)
    slices: int | None = eqx.field(static=True)

    def __init__(self, level: str = "standard", nodes: Any = None, slices: Any = None) -> None:
        self.level = check.choice("level", level, tuple(_NODES))
        self.nodes = None if nodes is None else check.count("nodes", nodes, least=5, most=1025)
        self.slices = None if slices is None else check.count("slices", slices, least=2)
        if self.nodes is not None and self.nodes % 2 == 0:
            raise ValueError(f"nodes must be odd, so that one lies at the centre, but got {nodes}")

    def check(self, problem: Problem) -> None:
        if problem.n > MAX_STATES:
            raise ValueError(f"GridPlanner takes at most {MAX_STATES} states, but got {problem.n}: use NeuralPlanner")
        nodes, slices = self._resolution(problem)
        if (entries := (slices + 1) * problem.n * nodes**problem.n) > MAX_ENTRIES:
            raise ValueError(
                f"a plan may hold at most {MAX_ENTRIES:,} numbers, but nodes={nodes} and slices={slices} "
                f"need {entries:,} for {problem.n} states"
            )

    def for_learning(self) -> GridPlanner:
        """The default planner learns at the coarse level; any other keeps its settings."""
        return replace(self, level="coarse") if self == GridPlanner() else self

    def reference(self) -> GridPlanner:
        """The fine level, with half as many nodes and slices again as any that were given."""
        nodes = None if self.nodes is None else (3 * self.nodes // 2) | 1
        return replace(self, level="fine", nodes=nodes, slices=None if self.slices is None else 3 * self.slices // 2)

    def _resolution(self, problem: Problem) -> tuple[int, int]:
        slices = _SLICES[self.level][problem.n - 1] * (2 if varies(problem) else 1)
        return self.nodes or _NODES[self.level][problem.n - 1], self.slices or slices

    def solve(self, problem: Problem, key: Array | None = None, previous: Plan | None = None) -> GridPlan:
        """The plan for `problem`. Nothing is random, and nothing is carried over."""
        self.check(problem)
        n, jumps, coarse = problem.n, problem.dynamics.jumps, self.level == "coarse"
        nodes, slices = self._resolution(problem)
        mesh, courant = Mesh(n, nodes), _COURANT[self.level]
        # One wild estimate must not hold up a whole batch, so a coarse plan's work is tied to an episode's.
        most = max(8, 2 * problem.steps // slices) if coarse else 4096
        domain = find_domain(problem, Mesh(n, _PILOT_NODES[n - 1]), 2 if coarse else 3, Pace(0.8, 2 * most))
        noise = Noise(None, jnp.zeros((n, n)))
        if jumps is not None:
            atoms = Atoms.of(jumps, _ATOMS[self.level], courant * (1 if coarse else 4) * slices / problem.horizon)
            noise = Noise(None, (1 - atoms.share) * jumps.covariance())
        frame = domain.frame(problem, slices, noise.covariance)
        if jumps is not None:
            points = _JUMP_POINTS[self.level][n - 1]
            noise = noise._replace(jumps=JumpOperator.of(atoms, jumps.covariance(), frame, mesh, points))
        fields, record = sweep(problem, mesh, frame, noise, Pace(courant, most), valued=True)

        x0 = problem.x0
        starts, probs = x0.atoms(_ATOMS[self.level]) if isinstance(x0, Normal) else (x0[:, None], jnp.ones(1))
        z = apply(frame.inverse, starts - frame.centres[0][:, None])
        value = matmul(read_value(mesh, fields, z, mesh.read(fields.Y, z)), probs)
        curvature = None
        if problem.dynamics.controlled:
            curvature = jax.vmap(mesh.gradient)(record.Y).reshape(slices + 1, n * n, -1)
        return GridPlan(problem, value, frame, record.Y, curvature, mesh)
