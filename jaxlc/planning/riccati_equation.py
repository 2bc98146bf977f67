"""The Riccati differential equation P' + A'P + PA - (PB + N) R^-1 (B'P + N') + Q = 0, with P(T) = G."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.model import validation as check
from jaxlc.model.convexity import has_convex_weights, require_plannable
from jaxlc.model.cost import Cost
from jaxlc.model.dynamics import Dynamics
from jaxlc.model.functions import replace
from jaxlc.model.piecewise import as_numbers
from jaxlc.model.problem import Problem
from jaxlc.model.timeline import edges_of
from jaxlc.numerics.batching import block_size
from jaxlc.numerics.mesh import Mesh
from jaxlc.numerics.precision import precise_entry
from jaxlc.numerics.threads import in_pieces, piece_width, threads_pay
from jaxlc.planning.riccati_solvers.adaptive import by_integration
from jaxlc.planning.riccati_solvers.attempts import FLOW, IMPLICIT, first_method, solved
from jaxlc.planning.riccati_solvers.flow import by_flow

_EVEN = 48  # the least number of intervals in which an adaptive solver starts afresh


def riccati(
    A: Any, B: Any, Q: Any, R: Any, G: Any = None, *, horizon: Any = 1.0, steps: int = 100, N: Any = None
) -> Array:
    """Solve P' + A'P + PA - (PB + N) R^-1 (B'P + N') + Q = 0 backwards from P(horizon) = G.

    Constant coefficients take the equation's exact flow, whatever their stiffness. Any of A, B, Q, R and N may be
    a `Table` or a function of t, which diffrax then integrates. Arrays with leading axes beyond the matrix are a
    batch of problems, as is `jax.vmap`. R must be positive definite, but Q and G may be indefinite. The result is
    differentiable.

    Returns:
        P at the `steps + 1` even times from 0 to `horizon`, of shape [..., steps + 1, n, n].

    Raises:
        ValueError: the solution blows up before time 0; the message says when.
        FloatingPointError: it overflows, or the solver fails. Under `jit`, P is NaN in each of these cases.
    """
    given = {"A": A, "B": B, "Q": Q, "R": R, "G": G, "N": N}
    batched = {name: check.real(name, value) for name, value in given.items() if _rank(value) > 2}
    try:
        shape = np.broadcast_shapes(*(value.shape[:-2] for value in batched.values()))
    except ValueError:
        found = ", ".join(f"{name} has {value.shape[:-2]}" for name, value in batched.items())
        raise ValueError(f"the batch axes must broadcast, but {found}") from None
    convex = not batched.keys() & {"N", "R"} or N is None
    for name in batched.keys() & {"Q", "R", "G"}:
        batched[name] = check.symmetric(name, batched[name])
        convex &= name == "R" or check.is_semidefinite(batched[name])
    if "R" in batched:
        check.require_definite("R", batched["R"], strict=True)
    first: dict[str, Any] = given | {name: value[(0,) * (value.ndim - 2)] for name, value in batched.items()}
    problem = Problem(Dynamics(first.pop("A"), first.pop("B")), Cost(**first), horizon, steps=steps)
    require_plannable(problem)
    convex &= has_convex_weights(problem)
    problem = as_numbers(problem, problem.timeline, problem.horizon)
    batch = {
        name: check.library(value).broadcast_to(value, shape + value.shape[-2:]).reshape(-1, *value.shape[-2:])
        for name, value in batched.items()
    }

    count, numbers = math.prod(shape), 2 * (problem.steps + 1) * problem.n**2  # in lanes, and transposed
    width = piece_width(numbers, block_size(count, problem.n))

    def attempt(method: str) -> tuple[Array, Any, Any, Any]:
        if method == FLOW and threads_pay(count, width):
            P, outcome, stopped = in_pieces(_FLOWS[convex], problem, batch, width)
            P = jax.device_put(P, may_alias=True)
        else:
            precise = method != FLOW or (not batch and problem.worth_float64)
            P, outcome, stopped = _whole(problem, batch, method=method, convex=convex, precise=precise)
        return P, np.asarray(P)[..., 0, :, :] if check.known(P) else P, outcome, stopped

    P = solved(attempt, problem, first_method(problem))[0]
    return P if len(shape) < 2 else P.reshape(*shape, *P.shape[1:])


def _rank(value: Any) -> int:
    """How many axes an array or a nested list has."""
    return 1 + _rank(value[0]) if isinstance(value, list | tuple) and value else getattr(value, "ndim", 0)


def _solutions(problem: Problem, batch: dict[str, Array], *, method: str, convex: bool) -> tuple[Array, Array, Array]:
    """For each of the batch, P on the grid, the solver's outcome and the time at which it stopped."""

    def one(matrices: dict[str, Any]) -> tuple[Array, Array, Array]:
        weights = {name: matrices[name] for name in matrices.keys() - {"A", "B"}}
        model = problem.with_drift(matrices.get("A", problem.dynamics.A), matrices.get("B", problem.dynamics.B))
        model = replace(model, cost=replace(model.cost, **weights))
        if method == FLOW:
            P, _, _, outcome, stopped = by_flow(model, Mesh(problem.steps), convex)
            return P, outcome, stopped
        grid, timeline = jnp.asarray(problem.times), problem.timeline
        features = () if timeline is None else (timeline.breaks, timeline.knots)
        graded = problem.horizon * Mesh(_EVEN, depth=16).nodes[1:-1]
        edges = edges_of(problem.horizon, grid[1:-1], graded, *features)
        P, _, _, outcome, stopped = by_integration(model, edges, method == IMPLICIT)
        return P[2 * jnp.searchsorted(edges, grid)], outcome, stopped

    return jax.vmap(one)(batch) if batch else one({})


_FLOWS = {flag: functools.partial(_solutions, method=FLOW, convex=flag) for flag in (False, True)}  # made once, as keys
_whole = precise_entry(_solutions, ("method", "convex"))
