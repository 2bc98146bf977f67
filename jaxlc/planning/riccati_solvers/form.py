"""The equation as the solvers take it, and what they return."""

from __future__ import annotations

from typing import NamedTuple

from jax import Array
from jax.typing import ArrayLike

from jaxlc.model.problem import Problem
from jaxlc.model.quadratic import homogeneous
from jaxlc.numerics.dense import definite_inverse, matmul

# How a solve ended.
SOLVED, BLEW_UP, OVERFLOWED, GAVE_UP = range(4)


class Reduced(NamedTuple):
    """The equation with its cross term absorbed, P' + A'P + PA - P B gain P + Q = 0, where K = K0 - gain P."""

    A: Array
    B: Array
    Q: Array
    gain: Array
    K0: Array | None


class Solution(NamedTuple):
    """Tables over time, for the problem's homogeneous form. They are NaN unless the `outcome` is `SOLVED`."""

    P: Array  # [nodes, p, p]
    K: Array  # [nodes, k, p], the optimal gains
    noise_cost: Array | None  # int tr(C P) dt, if the solver integrates it
    outcome: Array
    stopped: Array  # the time that a failed solve had reached, if it knows


def reduced(problem: Problem, t: ArrayLike) -> Reduced:
    """The equation's coefficients at the time t."""
    form = homogeneous(problem, t, problem.has_offset)
    inverse = definite_inverse(form.R)
    gain = matmul(inverse, form.B.T)
    if form.N is None:
        return Reduced(form.A, form.B, form.Q, gain, None)
    K0 = -matmul(inverse, form.N.T)
    return Reduced(form.A + matmul(form.B, K0), form.B, form.Q + matmul(form.N, K0), gain, K0)
