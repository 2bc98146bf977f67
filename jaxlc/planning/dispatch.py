"""Choose a planner for a problem, and run it."""

from __future__ import annotations

import numpy as np
from jax import Array

from jaxlc.model import validation as check
from jaxlc.model.convexity import require_convex, require_plannable
from jaxlc.model.policies import Plan
from jaxlc.model.problem import Problem, require_problem
from jaxlc.numerics.compiling import entry
from jaxlc.numerics.random import key_or_default
from jaxlc.planning.centring import centres_itself
from jaxlc.planning.lq import LQPlanner
from jaxlc.planning.lq_refinement import lq_plan
from jaxlc.planning.planner import Planner


def plan(problem: Problem, planner: Planner | None = None, key: Array | None = None) -> Plan:
    """The optimal feedback policy: `policy(t, x)` is the action, and `policy.value` the optimal cost J*.

    Args:
        problem: its cost must be strongly convex in the action, and convex unless it is quadratic.
        planner: by default `LQPlanner` for a quadratic cost, else `GridPlanner` up to 3 states, else `NeuralPlanner`.
        key: seeds a planner that samples. There is a fixed default.

    Raises:
        ValueError: the cost is not convex enough, or its Riccati solution blows up; the message says when.
        FloatingPointError: the solver fails, or the cost overflows. Under `jit` the value is then NaN.
    """
    chosen, key = checked_planner(problem, planner), key_or_default(key)
    if isinstance(chosen, LQPlanner) and type(chosen).solve is LQPlanner.solve:
        return lq_plan(chosen, problem)

    def solve_with(other: Planner) -> Plan:
        return other.solve(problem, key) if centres_itself(other) else _solve(other, problem, key)

    found = solve_with(chosen)
    require_value(found, chosen)
    return chosen.verified(found, solve_with, key) if check.known(found) else found


def require_value(found: Plan, planner: Planner) -> None:
    """Refuse a known plan whose value is NaN, which is how a compiled planner says that it failed."""
    if check.known(found.value) and np.isnan(found.value).any():
        raise FloatingPointError(
            f"{type(planner).__name__} failed to find the optimal cost: its steps cannot follow the dynamics, or the "
            "cost is not finite where the state goes"
        )


def default_planner(problem: Problem) -> Planner:
    """The planner that `plan` uses for this problem."""
    if problem.cost.quadratic and not problem.dynamics.controlled:
        return LQPlanner()
    if problem.n <= 3 or problem.dynamics.controlled:
        from jaxlc.planning.grid import GridPlanner

        return GridPlanner()
    from jaxlc.planning.neural import NeuralPlanner

    return NeuralPlanner()


def checked_planner(problem: Problem, planner: Planner | None) -> Planner:
    """`planner`, or the default one, once it is known to be able to solve `problem`."""
    require_problem(problem)
    if planner is not None and not isinstance(planner, Planner):
        raise TypeError(f"planner must be a planner, such as jaxlc.GridPlanner(), but got {planner!r:.60}")
    planner = default_planner(problem) if planner is None else planner
    (require_plannable if isinstance(planner, LQPlanner) else require_convex)(problem)
    planner.check(problem)
    return planner


def _solved(planner: Planner, problem: Problem, key: Array) -> Plan:
    return planner.solve(problem, key)


_solve = entry(_solved)
