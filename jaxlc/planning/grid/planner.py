"""The grid planner's settings, and the order of its stages."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model import validation as check
from jaxlc.model.functions import replace
from jaxlc.model.marks import Normal
from jaxlc.model.policies import Plan
from jaxlc.model.problem import Problem
from jaxlc.numerics.compiling import is_traced
from jaxlc.numerics.dense import apply, matmul
from jaxlc.planning.centring import CentringPlanner
from jaxlc.planning.grid.domain import Slicing, find_domain, quiet_path
from jaxlc.planning.grid.jumps import Atoms, JumpOperator
from jaxlc.planning.grid.mesh import Mesh
from jaxlc.planning.grid.plan import GridPlan
from jaxlc.planning.grid.sweep import Noise, Pace, sweep
from jaxlc.planning.grid.transport import Fields, read_value
from jaxlc.planning.grid.verification import verified
from jaxlc.planning.planner import Planner
from jaxlc.planning.time_mesh import added_intervals, require_room

MAX_STATES = 3
MAX_ENTRIES = 10**8  # in a plan's table


class _Level(NamedTuple):
    """A set of resolutions. A tuple gives the figure for one, two and three states."""

    nodes: tuple[int, int, int]
    slices: tuple[int, int, int]
    courant: float
    jump_points: tuple[int, int, int]
    atoms: int
    pilot_nodes: tuple[int, int, int]
    pilot_passes: int
    sweeps: int  # at most


_LEVELS = {
    "coarse": _Level((49, 23, 15), (24, 24, 16), 0.6, (8, 4, 4), 128, (17, 11, 9), 2, 2),
    "standard": _Level((97, 49, 29), (128, 80, 40), 0.25, (16, 6, 4), 1024, (25, 21, 13), 3, 3),
    "fine": _Level((193, 73, 39), (192, 128, 64), 0.15, (20, 8, 6), 2048, (25, 21, 13), 3, 3),
    "beyond fine": _Level((289, 109, 49), (288, 192, 80), 0.1, (20, 8, 6), 2048, (25, 21, 13), 3, 3),
}
_LEVELS["lone coarse"] = _LEVELS["coarse"]  # outside a batch, which its steps cannot hold up


_MOST_STEPS = (4096, 1024, 128)  # in a slice, for one, two and three states
_ASTRAY = 0.4  # how far the plan's path may be from the centre, in units of the spread


class _Attempt(NamedTuple):
    """The outcome of one full sweep."""

    number: Array
    centres: Array  # [slices + 1, n]
    path: Array  # [slices + 1, n], without noise, in the grid's coordinates
    fields: Fields
    Y: Array  # [slices + 1, n, nodes]


class GridPlanner(CentringPlanner):
    """Dynamic programming for Y = grad V on a grid that the planner places itself, for up to three states.

    Args:
        level: "coarse", "standard" or "fine", which sets every resolution that is not given.
        nodes: the number of nodes along each axis, which must be odd.
        slices: the number of intervals between the times at which Y is kept. Coefficients that vary add to them.
    """

    level: str = eqx.field(static=True)
    nodes: int | None = eqx.field(static=True)
    slices: int | None = eqx.field(static=True)

    def __init__(self, level: str = "standard", nodes: Any = None, slices: Any = None) -> None:
        self.level = check.choice("level", level, ("coarse", "standard", "fine"))
        self.nodes = None if nodes is None else check.count("nodes", nodes, least=5, most=1025)
        self.slices = None if slices is None else check.count("slices", slices, least=2)
        if self.nodes is not None and self.nodes % 2 == 0:
            raise ValueError(f"nodes must be odd, so that one lies at the centre, but got {nodes}")

    def check(self, problem: Problem) -> None:
        if problem.n > MAX_STATES:
            raise ValueError(f"GridPlanner takes at most {MAX_STATES} states, but got {problem.n}: use NeuralPlanner")
        penalty = problem.cost.penalty
        if problem.dynamics.controlled and (penalty is None or not penalty.terms().simplex):
            raise ValueError(
                "penalty must keep the action on the simplex under a ControlledDiffusion, as Entropy does, "
                f"but got {type(penalty).__name__}"
            )
        nodes, slices = self._resolution(problem)
        if (entries := (slices + 1) * problem.n * nodes**problem.n) > MAX_ENTRIES:
            raise ValueError(
                f"a plan may hold at most {MAX_ENTRIES:,} numbers, but nodes={nodes} and slices={slices} "
                f"need {entries:,} for {problem.n} states"
            )
        most = _most_slices(problem, nodes)
        limit = f"a plan of at most {MAX_ENTRIES:,} numbers holds {most:,} with nodes={nodes}"
        advice = "give GridPlanner fewer nodes, or shorten the horizon"
        require_room(problem, slices + added_intervals(problem, _per_knot(problem)), most, f"{limit}: {advice}")

    def verified(self, found: Plan, solve: Callable[[Planner], Plan], key: Array) -> Plan:
        """The default planner checks its value against other levels; any other keeps its settings."""
        if self != GridPlanner():
            return found
        return verified(found, lambda level: solve(GridPlanner(level)), key)

    def for_learning(self) -> GridPlanner:
        """The default planner learns at the coarse level; any other keeps its settings."""
        return replace(self, level="coarse") if self == GridPlanner() else self

    def reference(self) -> GridPlanner:
        """The fine level, or one beyond it, with half as many nodes and slices again as any that were given."""
        nodes = None if self.nodes is None else (3 * self.nodes // 2) | 1
        slices = None if self.slices is None else 3 * self.slices // 2
        return replace(self, level="beyond fine" if self.level == "fine" else "fine", nodes=nodes, slices=slices)

    def _resolution(self, problem: Problem) -> tuple[int, int]:
        level = _LEVELS[self.level]
        slices = level.slices[problem.n - 1] * (1 if problem.timeline is None else 2)
        nodes = level.nodes[problem.n - 1]
        if problem.dynamics.controlled:  # entropy leaves Y smooth, and the steps shrink with the square of the cells
            nodes = max(nodes // 2 | 1, 13)
        return self.nodes or nodes, self.slices or slices

    def sized(self, problem: Problem, previous: Plan | None) -> GridPlanner:
        return replace(self, level="lone coarse") if self.level == "coarse" and not is_traced() else self

    def solve_centred(self, problem: Problem, key: Array | None, previous: Plan | None) -> GridPlan:
        """Nothing is random, and nothing is carried over."""
        n, jumps, coarse = problem.n, problem.dynamics.jumps, self.level.endswith("coarse")
        nodes, slices = self._resolution(problem)
        mesh, level = Mesh(n, nodes), _LEVELS[self.level]
        # One wild estimate must not hold up a whole batch, so a coarse plan's work is tied to an episode's.
        most = max(8, 2 * problem.steps // slices) if self.level == "coarse" else _MOST_STEPS[n - 1]
        room = min(slices + added_intervals(problem, _per_knot(problem)), _most_slices(problem, nodes))
        domain = find_domain(problem, Mesh(n, level.pilot_nodes[n - 1]), level.pilot_passes, Pace(0.8, 2 * most), room)
        times, followed = Slicing(slices, _per_knot(problem), room).times(problem, domain.clock)
        noise = Noise(None, jnp.zeros((n, n)))
        if jumps is not None:
            atoms = Atoms.of(jumps, level.atoms, level.courant * (1 if coarse else 4) * slices / problem.horizon)
            noise = Noise(None, (1 - atoms.share) * jumps.covariance())
        frame = domain.frame(problem, times, noise.covariance)
        if jumps is not None:
            points = level.jump_points[n - 1]
            noise = noise._replace(jumps=JumpOperator.of(atoms, jumps.covariance(), frame, mesh, points))

        def improve(last: _Attempt) -> _Attempt:
            placed = frame._replace(centres=last.centres + matmul(last.path, frame.basis.T))
            fields, record = sweep(problem, mesh, placed, noise, Pace(level.courant, most), valued=True)
            path = quiet_path(mesh, placed, record, problem.start_moments()[0])
            return _Attempt(last.number + 1, placed.centres, path, fields, record.Y)

        def astray(last: _Attempt) -> Array:
            distance = jnp.abs(last.path).max()
            again = domain.follows & (distance > _ASTRAY) & jnp.isfinite(distance) & (last.number < level.sweeps)
            return (last.number == 0) | again

        # Reading a table blurs it in proportion to the speed across the grid. With little noise to hide that, the
        # centre must follow the plan's path more closely than the pilot could say.
        table, zero = jnp.zeros((n, nodes**n)), jnp.zeros(())
        blank = Fields(table, table[:1], zero), jnp.zeros((room + 1, *table.shape))
        done = lax.while_loop(astray, improve, _Attempt(jnp.int32(0), frame.centres, 0 * frame.centres, *blank))
        frame, fields = frame._replace(centres=done.centres), done.fields

        x0 = problem.x0
        starts, probs = x0.atoms(level.atoms) if isinstance(x0, Normal) else (x0[:, None], jnp.ones(1))
        z = apply(frame.inverse, starts - frame.centres[0][:, None])
        value = matmul(read_value(mesh, fields, z, mesh.read(fields.Y, z)), probs)
        value, Y = (jnp.where(followed, result, jnp.nan) for result in (value, done.Y))
        curvature = None
        if problem.dynamics.controlled:
            curvature = jax.vmap(mesh.gradient)(Y).reshape(room + 1, n * n, -1)
        return GridPlan(problem, value, frame, Y, curvature, mesh)


def _most_slices(problem: Problem, nodes: int) -> int:
    return MAX_ENTRIES // (problem.n * nodes**problem.n) - 1


def _per_knot(problem: Problem) -> int:
    """Slices whose parabolas are as accurate as the resolution's parts, which are meant for straight lines."""
    return math.ceil(problem.resolution.parts ** (2 / 3))
