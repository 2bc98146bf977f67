"""`plan` for an LQ problem whose numbers can be looked at: solve in float64, and refine until the table is enough."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from jax import Array

from jaxlc.model import validation as check
from jaxlc.model.convexity import has_convex_weights
from jaxlc.model.functions import replace
from jaxlc.model.pace import depth_for, pace_of, resolution_for, steps_for
from jaxlc.model.piecewise import as_numbers
from jaxlc.model.problem import Problem
from jaxlc.numerics.compiling import entry, is_traced
from jaxlc.numerics.precision import precise_entry
from jaxlc.planning.lq import Attempt, LQPlan, LQPlanner
from jaxlc.planning.lq_accuracy import AIM, WORST
from jaxlc.planning.riccati_solvers.attempts import blow_up, first_method, solved

_REFINEMENTS = 4
_MOST_NUMBERS = 2**28  # in a plan's table of P
_SLOW = 20.0  # a norm of A times the horizon, below which no mode turns too fast for the usual table


def lq_plan(planner: LQPlanner, problem: Problem) -> LQPlan:
    """The plan, or the reason why there is none. Inside a JAX transformation there is one attempt; see `solve`."""
    prepared = surveyed(problem, measure=_may_turn_fast(problem))
    if is_traced():
        return replace(_solve(planner, prepared), problem=problem)
    prepared, method = as_numbers(prepared, problem.timeline, problem.horizon), first_method(problem, planner.stiff)
    for _ in range(_REFINEMENTS + 1):
        found, method = solved(functools.partial(_tried, planner, prepared), problem, method)
        if float(found.error) <= AIM or 4 * found.plan.P.size > _MOST_NUMBERS:
            break
        prepared = _refined(prepared, found.plan)
    if not float(found.error) <= WORST:
        least = np.diagonal(np.asarray(found.plan.P), axis1=1, axis2=2)[:, : problem.n].min(1)
        if not prepared.resolution.convex and least[0] < 2 * min(least[1:].min(), 0):  # a pole just at the start
            raise blow_up(problem, 0.0)
        raise FloatingPointError(
            f"the LQ planner failed to tabulate the optimal policy: at {len(found.plan.P):,} times, the table is "
            f"still off by {float(found.error):.2%} of the optimal cost. The policy changes too fast for this horizon"
        )
    # A constant problem is kept as the kernel returned it, on the device, which makes calls of the policy quicker.
    own = replace(found.plan.problem, resolution=problem.resolution) if problem.timeline is None else problem
    return replace(found.plan, problem=own)


def surveyed(problem: Problem, measure: bool = True) -> Problem:
    """`problem`, with what its known numbers say of the tables that it needs. To `measure` takes eigenvalues."""
    resolution = problem.resolution
    if measure and (pace := pace_of(problem.dynamics, problem.cost, problem.horizon, problem.timeline)):
        measures = pace, problem.horizon, problem.timeline
        steps = 0 if problem.cost.quadratic and not problem.dynamics.controlled else steps_for(*measures)
        resolution = replace(resolution_for(*measures), depth=depth_for(pace), steps=steps)
    return replace(problem, resolution=replace(resolution, convex=has_convex_weights(problem)))


def _may_turn_fast(problem: Problem) -> bool:
    """Whether a problem that did not measure itself when it was built needs that now."""
    A, measured = problem.dynamics.A, problem.automatic or problem.timeline is not None
    return not measured and check.known(A, problem.horizon) and np.abs(A).sum(1).max() * problem.horizon > _SLOW  # type: ignore[arg-type]


def _tried(planner: LQPlanner, problem: Problem, method: str) -> tuple[Attempt, Array, Any, Any]:
    found = _attempt(planner, problem, method=method, precise=problem.worth_float64, order=problem.n)
    return found, found.plan.value, found.outcome, found.stopped


def _refined(problem: Problem, coarse: LQPlan) -> Problem:
    """`problem`, with a table about four times as fine as that of its `coarse` plan."""
    resolution, mesh = problem.resolution, coarse.mesh
    if problem.timeline is None:
        finer = replace(resolution, intervals=4 * mesh.steps * mesh.refine, depth=mesh.depth + 6)
    else:
        finer = replace(resolution, splits=4 * resolution.splits)
    return replace(problem, resolution=finer)


_attempt = precise_entry(lambda planner, problem, method: planner.attempt(problem, method), ("method",))
_solve = entry(lambda planner, problem: planner.solve(problem))
