"""Which solver to try next, and what to say when none succeeds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxlc.model import validation as check
from jaxlc.model.problem import Problem
from jaxlc.numerics.blas import serial_blas
from jaxlc.planning.riccati_solvers.form import BLEW_UP, GAVE_UP

T = TypeVar("T")
FLOW, EXPLICIT, IMPLICIT = "flow", "explicit", "implicit"


def first_method(problem: Problem, stiff: bool = False) -> str:
    """The quickest solver that applies."""
    return FLOW if problem.timeline is None else IMPLICIT if stiff else EXPLICIT


def solved(attempt: Callable[[str], tuple[T, Any, Any, Any]], problem: Problem, method: str) -> tuple[T, str]:
    """The result of the first solver from `method` on that succeeds, and its name. A traced result is taken as it is.

    Args:
        attempt: runs a solver. It returns the result, numbers that are finite if that is, the outcome, and the time
            at which the solver stopped. The last two may be arrays, for a batch.
        problem: the one being solved.
        method: the first solver to try.

    Raises:
        ValueError: the solution blows up.
        FloatingPointError: it overflows, or the solvers fail.
    """
    with serial_blas(problem.n):
        result, witness, outcome, stopped = attempt(method)
        if not check.known(witness) or np.isfinite(np.asarray(witness)).all():
            return result, method
    outcome, stopped = np.ravel(outcome), np.ravel(stopped)
    worst = int(np.argmax(outcome > 0))
    which = f" of problem {worst} in the batch" if len(outcome) > 1 else ""
    if (method, outcome[worst]) in ((FLOW, BLEW_UP), (EXPLICIT, GAVE_UP)):
        return solved(attempt, problem, EXPLICIT if method == FLOW else IMPLICIT)
    if outcome[worst] == BLEW_UP:
        raise blow_up(problem, stopped[worst], which)
    if outcome[worst] == GAVE_UP:
        raise FloatingPointError(
            f"the Riccati solver{which} failed at t = {stopped[worst]:.5g}: neither an explicit nor an implicit "
            "method met its tolerance there. Look for a coefficient that is singular at that time"
        )
    raise FloatingPointError(
        f"the optimal cost overflows {jnp.result_type(float)}: the state grows faster over this horizon than the "
        "actions can hold it, or the problem's units make its numbers too large"
    )


def blow_up(problem: Problem, time: float, which: str = "") -> ValueError:
    """The error for a solution that reaches infinity at this time."""
    return ValueError(
        f"the Riccati solution{which} blows up at t = {time:.5g}, which is {float(problem.horizon) - time:.5g} before "
        "the horizon: from earlier times the cost has no lower bound. For so long a horizon, [[Q, N], [N', R]] and G "
        "must be closer to positive semidefinite"
    )
