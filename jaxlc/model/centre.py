"""A problem with its origin moved to where the state starts, so that kernels work on deviations.

At 295 K, float32 has few digits left for a change of 0.01 K, and none for a difference of squares. The move is made
on the host in float64 whenever the numbers are known.
"""

from __future__ import annotations

from typing import Any

import equinox as eqx
from jax import Array

from jaxlc.model.dynamics import ControlledDiffusion
from jaxlc.model.functions import Coefficient, Function, Varying, at, replace
from jaxlc.model.marks import Normal
from jaxlc.model.problem import Problem
from jaxlc.model.tables import Table
from jaxlc.numerics.dense import matmul


def centred(problem: Problem) -> tuple[Problem, Array | None]:
    """The same problem for the deviation x - centre, and that centre [n].

    The centre is None, and the problem as it was, if it has no offset, target or function of the state to move.
    """
    if not problem.has_offset and problem.cost.running is None and problem.cost.terminal is None:
        return problem, None
    centre = problem.x0.mean if isinstance(problem.x0, Normal) else problem.x0
    return translated(problem, centre), centre


def translated(problem: Problem, centre: Array) -> Problem:
    """The same problem for the state x - centre."""
    dynamics, cost, x0 = problem.dynamics, problem.cost, problem.x0
    sigma = dynamics.sigma
    if isinstance(sigma, ControlledDiffusion) and isinstance(sigma.sigmas, Function):
        sigma = replace(sigma, sigmas=_of_deviation(sigma.sigmas, centre, argument=1))
    dynamics = replace(dynamics, b=_plus(dynamics.b, _drift_at(dynamics.A, centre)), sigma=sigma)
    cost = replace(
        cost,
        target=_plus(cost.target, -centre),
        running=_of_deviation(cost.running, centre, argument=1),
        terminal=_of_deviation(cost.terminal, centre, argument=0),
    )
    x0 = replace(x0, mean=x0.mean - centre) if isinstance(x0, Normal) else x0 - centre
    return replace(problem, dynamics=dynamics, cost=cost, x0=x0)


class _Product(eqx.Module):
    matrix: Varying
    vector: Array

    def __call__(self, t: Array) -> Array:
        return matmul(self.matrix(t), self.vector)


class _Sum(eqx.Module):
    first: Coefficient
    second: Coefficient

    def __call__(self, t: Array) -> Array:
        return at(self.first, t) + at(self.second, t)


class _OfDeviation(eqx.Module):
    function: Function
    centre: Array
    argument: int = eqx.field(static=True)

    def __call__(self, *args: Any) -> Array:
        return self.function(*(arg + self.centre if i == self.argument else arg for i, arg in enumerate(args)))


def _drift_at(A: Coefficient, centre: Array) -> Coefficient:
    if isinstance(A, Varying):
        return Varying(Function("b", _Product(A, centre)), "b", centre.shape)
    return (A * centre[None, :]).sum(1)


def _plus(vector: Coefficient | None, shift: Coefficient) -> Coefficient:
    """The sum of two coefficients of shape [n]. Constants and tables are added at once, in their own precision."""
    if vector is None:
        return shift
    if not isinstance(shift, Varying):
        if not isinstance(vector, Varying):
            return vector + shift
        if isinstance(table := vector.function, Table):
            values = table.values.reshape(len(table.times), -1) + shift[None, :]
            return replace(vector, function=replace(table, values=values))
    return Varying(Function("sum", _Sum(vector, shift)), "sum", shift.shape)


def _of_deviation(function: Function | None, centre: Array, argument: int) -> Function | None:
    """`function`, with a deviation as its state `argument`."""
    return None if function is None else Function("function", _OfDeviation(function, centre, argument))
