"""The planner for linear-quadratic problems, whose optimal policy is affine."""

from __future__ import annotations

from typing import ClassVar

import equinox as eqx
from jax import Array

from jaxlc.model.functions import replace
from jaxlc.model.policies import AffinePolicy, Plan
from jaxlc.model.problem import Problem
from jaxlc.model.quadratic import start_moment, tabulated
from jaxlc.model.tables import interpolate
from jaxlc.numerics.dense import apply, einsum, matmul
from jaxlc.numerics.mesh import Mesh
from jaxlc.planning.planner import Planner
from jaxlc.planning.riccati_equation import solve_riccati


class LQPlan(Plan):
    """a = K(t) x + offset(t), tabulated at `times`: the problem's grid, refined towards the horizon.

    With an offset or a target, `P` and `gains` act on the state (x, 1).
    """

    affine: ClassVar[bool] = True
    P: Array  # [nodes, p, p]
    gains: Array  # [nodes, k, p]
    mesh: Mesh = eqx.field(static=True)

    @property
    def times(self) -> Array:
        """The times of the tables, [nodes]."""
        return self.problem.horizon * self.mesh.nodes

    @property
    def K(self) -> Array:
        """The gains [nodes, k, n]."""
        return self.gains[..., : self.problem.n]

    @property
    def offset(self) -> Array | None:
        """The offsets [nodes, k], or None if the policy is linear."""
        return self.gains[..., -1] if self.problem.has_offset else None

    @property
    def feedback(self) -> AffinePolicy:
        return replace(AffinePolicy(self.K, self.offset), times=self.times)  # unchecked: the last may round alike

    def costate(self, t: Array, x: Array) -> Array:
        return self._affine(interpolate(self.times, self.P, t)[: len(x)], x)

    def act(self, t: Array, x: Array) -> Array:
        return self._affine(interpolate(self.times, self.gains, t), x)

    def _affine(self, matrix: Array, x: Array) -> Array:
        return apply(matrix[:, :-1], x) + matrix[:, -1:] if self.problem.has_offset else apply(matrix, x)


class LQPlanner(Planner):
    """Solves the Riccati equation.

    Args:
        stiff: integrate time-dependent coefficients implicitly. `plan` turns to this by itself, except under `jit`.
        lean: use the coarser mesh that is enough for a gap, which is second order in the policy's error.
    """

    stiff: bool = eqx.field(static=True, default=False)
    lean: bool = eqx.field(static=True, default=False)

    def check(self, problem: Problem) -> None:
        if not problem.cost.quadratic or problem.dynamics.controlled:
            raise ValueError("LQPlanner needs a cost with no penalty, running or terminal function, and fixed noise")

    def for_learning(self) -> LQPlanner:
        return LQPlanner(self.stiff, lean=True)

    def mesh(self, problem: Problem) -> Mesh:
        """Where the plan is tabulated. A terminal cost can make a much thinner boundary layer than cheap control."""
        terminal = problem.cost.G is not None
        if self.lean:
            return Mesh.of(problem.steps, least=48, multiple=2, depth=10 if terminal else 0)
        return Mesh.of(problem.steps, least=96, multiple=4, depth=22 if terminal else 8)

    def solve(self, problem: Problem, key: Array, previous: Plan | None = None) -> LQPlan:
        mesh, lifted = self.mesh(problem), problem.has_offset
        P, gains = solve_riccati(problem, mesh, self.stiff)
        C = tabulated(problem, problem.horizon * mesh.nodes, lifted).C
        noise = einsum("tij,ij->t", P, C[0]) if len(C) == 1 else einsum("tij,tij->t", P, C)
        value = (P[0] * start_moment(problem, lifted)).sum() + problem.horizon * matmul(mesh.weights, noise)
        return LQPlan(problem, value / 2, P, gains, mesh)
