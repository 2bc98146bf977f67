"""A check on a default grid plan, for the problems that can defeat it.

States that escape their actuator, or swing through many periods, spread far beyond the detail that sets the cost.
The policy hardly suffers, since its excess cost is of second order, but the grid's own value does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxlc.evaluation.cost import evaluate
from jaxlc.model.functions import along, replace
from jaxlc.model.policies import Plan
from jaxlc.model.problem import Problem
from jaxlc.planning.time_mesh import middles

_GROWTH, _TURN = 2.2, 12.0  # e-folds and radians of the open loop over the horizon, up to which the grid is trusted
_COARSE, _FINE = 0.01, 0.003  # relative differences from these levels that still vouch for the standard one


def verified(standard: Plan, solve: Callable[[str], Plan], key: Array) -> Plan:
    """`standard` if another level confirms its value; else the fine plan, valued by simulation if that is surer."""

    def distance(other: Plan) -> float:
        return abs(float(other.value) - float(standard.value))

    if not _strains(standard.problem):
        return standard
    size = abs(float(standard.value))
    if distance(solve("coarse")) <= _COARSE * size:
        return standard
    fine = solve("fine")
    if distance(fine) <= _FINE * size:
        return fine
    cost = evaluate(standard.problem, fine, key=key)
    return fine if 2 * float(cost.stderr) > distance(fine) else replace(fine, value=cost.mean)


def _strains(problem: Problem) -> bool:
    A, horizon = problem.dynamics.A, float(problem.horizon)
    times: Any = np.array([0.0, horizon])
    if callable(A) and problem.timeline is not None:
        times = np.asarray(problem.timeline.edges(horizon, np.linspace(0.0, horizon, 33)))
    modes = np.linalg.eigvals(np.asarray(along(A, middles(times)), float)) * np.diff(times)[:, None]
    return bool(modes.real.max(-1).sum() > _GROWTH or modes.imag.max(-1).sum() > _TURN)
