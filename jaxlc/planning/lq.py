"""The planner for linear-quadratic problems, whose optimal policy is affine."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.model.centre import centred
from jaxlc.model.functions import replace
from jaxlc.model.pace import INTERVALS
from jaxlc.model.policies import AffinePolicy, Plan
from jaxlc.model.problem import Problem
from jaxlc.model.quadratic import start_moment
from jaxlc.model.tables import interpolate
from jaxlc.model.timeline import edges_of, subdivided
from jaxlc.numerics.dense import apply, matmul
from jaxlc.numerics.mesh import Mesh
from jaxlc.planning.lq_accuracy import WORST, checked, noise_rates
from jaxlc.planning.planner import Planner
from jaxlc.planning.riccati_solvers.adaptive import by_integration
from jaxlc.planning.riccati_solvers.attempts import FLOW, IMPLICIT, first_method
from jaxlc.planning.riccati_solvers.flow import by_flow
from jaxlc.simulation.gains import shifted


class LQPlan(Plan):
    """a = K(t) x + offset(t), tabulated at `times`, which crowd towards the horizon and towards each break.

    With an offset or a target, `P` and `gains` act on the state (x, 1).
    """

    affine: ClassVar[bool] = True
    P: Array  # [nodes, p, p]
    gains: Array  # [nodes, k, p]
    mesh: Mesh = eqx.field(static=True)
    nodes: Array | None = None  # the times, if they are not the mesh's own

    @property
    def times(self) -> Array:
        """The times of the tables, [nodes]."""
        return self.problem.horizon * self.mesh.nodes if self.nodes is None else self.nodes

    @property
    def lengths(self) -> Array:
        """From each even one of the `times` to the next, [(nodes - 1) / 2]. The odd ones lie halfway."""
        return self.problem.horizon * (2 * self.mesh.widths[::2]) if self.nodes is None else jnp.diff(self.nodes[::2])

    def at_steps(self, table: Array) -> Array:
        """The rows of a table over `times` at the start of each of the problem's steps; a single row stays one."""
        if len(table) == 1:
            return table
        if self.nodes is None and self.mesh.steps == self.problem.steps:
            return table[self.mesh.grid]
        return interpolate(self.times, table, jnp.asarray(self.problem.times[:-1]))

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
        return AffinePolicy(self.K, self.offset, self.times)

    def costate(self, t: Array, x: Array) -> Array:
        return self._affine(interpolate(self.times, self.P, t)[: len(x)], x)

    def act(self, t: Array, x: Array) -> Array:
        return self._affine(interpolate(self.times, self.gains, t), x)

    def _affine(self, matrix: Array, x: Array) -> Array:
        return apply(matrix[:, :-1], x) + matrix[:, -1:] if self.problem.has_offset else apply(matrix, x)


class Attempt(NamedTuple):
    """A plan, and how its solve went."""

    plan: LQPlan
    error: Array  # about how much of its value the table's coarseness costs
    outcome: Array  # the Riccati solver's
    stopped: Array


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
        """The even times of the table. A terminal cost can make a much thinner boundary layer than cheap control."""
        terminal, resolution = problem.cost.G is not None, problem.resolution
        steps = problem.steps
        if problem.timeline is not None and (self.lean or problem.automatic):
            steps = 4  # an adaptive solve is too dear to restart at every step that nobody asked for
        elif problem.automatic and not self.lean:
            steps = 100  # a lean table is read at every step, but this one has no use for thousands
        if self.lean:
            unmeasured = 10 if terminal else 6
            depth = unmeasured if resolution.depth is None else resolution.depth
            least = resolution.intervals if resolution.intervals > INTERVALS else INTERVALS // 2
            return Mesh.of(steps, least=least, multiple=2, depth=depth)
        depth = max(22 if terminal else 8, resolution.depth or 0)
        return Mesh.of(steps, least=resolution.intervals, multiple=4, depth=depth)

    def solve(self, problem: Problem, key: Array | None = None, previous: Plan | None = None) -> LQPlan:
        """The plan. Its value is NaN if the solver fails, or if the table is too coarse to be within 0.1% of it."""
        found = self.attempt(problem, first_method(problem, self.stiff))
        return replace(found.plan, value=found.plan.value * jnp.where(found.error > WORST, jnp.nan, 1.0))

    def attempt(self, problem: Problem, method: str) -> Attempt:
        """The plan by one Riccati solver. A lean one is not checked."""
        mesh, (deviation, centre) = self.mesh(problem), centred(problem)
        if method == FLOW:
            nodes, solution = None, by_flow(deviation, mesh, self.lean or problem.resolution.convex)
        else:
            edges = _edges(problem, mesh, self.lean)
            nodes, solution = subdivided(edges, 2), by_integration(deviation, edges, method == IMPLICIT)
        noise_cost = solution.noise_cost
        if noise_cost is None:
            noise_cost = problem.horizon * matmul(mesh.weights, noise_rates(deviation, solution.P))
        value = ((solution.P[0] * start_moment(deviation, problem.has_offset)).sum() + noise_cost) / 2
        found, error = LQPlan(deviation, value, solution.P, solution.K, mesh, nodes), jnp.zeros(())

        if not self.lean:
            fixed = lax.stop_gradient(found)
            correction, error = checked(
                fixed.problem, fixed.feedback, fixed.P, fixed.value, mesh if nodes is None else None
            )
            found = replace(found, value=value + correction)
        return Attempt(_moved_back(found, problem, centre), error, solution.outcome, solution.stopped)


def _edges(problem: Problem, mesh: Mesh, lean: bool) -> Array:
    """The ends of the intervals of an adaptive solve. The table holds their middles too."""
    horizon, timeline, resolution = problem.horizon, problem.timeline, problem.resolution
    even = horizon * mesh.nodes[2:-1:2]
    if timeline is None:
        return edges_of(horizon, even)
    smooth = subdivided(edges_of(horizon, even, timeline.knots), 1 if lean else resolution.parts)[1:-1]
    breaks = jnp.asarray(timeline.breaks)
    reach = jnp.minimum(jnp.diff(edges_of(horizon, breaks)).max(), horizon / 16)
    layers = breaks[:, None] - reach * 0.5 ** np.arange(1, resolution.layers + 1)[None, :]
    spare = (breaks >= horizon) | (breaks <= 0)  # these only fill the timeline's room
    layers, slivers = jnp.where(spare[:, None], 0.0, layers), jnp.where(spare, 0.0, timeline.slivers)
    return subdivided(edges_of(horizon, smooth, breaks, layers, slivers), resolution.splits)


def _moved_back(found: LQPlan, problem: Problem, centre: Array | None) -> LQPlan:
    """A plan for deviations from the `centre`, as one for the `problem`'s own states."""
    if centre is None:
        return found
    P = shifted(shifted(found.P, -centre).mT, -centre)
    return replace(found, problem=problem, P=P, gains=shifted(found.gains, -centre))
