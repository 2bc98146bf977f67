"""An LQ problem in homogeneous form: if it has an offset or a target, its state is (x, 1) and both vanish."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxlc.model.functions import at, varies
from jaxlc.model.problem import Problem
from jaxlc.numerics.dense import matmul


class Quadratic(NamedTuple):
    """dx = (A x + B a) dt + noise of covariance C dt, at the cost (x'Qx + a'Ra) / 2 + x'Na."""

    A: Array
    B: Array
    C: Array
    Q: Array
    R: Array
    N: Array | None


def homogeneous(problem: Problem, t: ArrayLike, lifted: bool) -> Quadratic:
    """The coefficients at one time, on the state (x, 1) if `lifted`."""
    dynamics, cost = problem.dynamics, problem.cost
    A, B, C, Q, R = at(dynamics.A, t), at(dynamics.B, t), dynamics.covariance(t), at(cost.Q, t), at(cost.R, t)
    N = None if cost.N is None else at(cost.N, t)
    if not lifted:
        return Quadratic(A, B, C, Q, R, N)
    b = jnp.zeros(problem.n) if dynamics.b is None else at(dynamics.b, t)
    A, B, C = jnp.pad(jnp.column_stack([A, b]), ((0, 1), (0, 0))), jnp.pad(B, ((0, 1), (0, 0))), jnp.pad(C, (0, 1))
    return Quadratic(A, B, C, _lift(problem, t, _lift(problem, t, Q).T), R, None if N is None else _lift(problem, t, N))


def tabulated(problem: Problem, times: Array, lifted: bool) -> Quadratic:
    """The coefficients at `times`, each on a leading axis that has length 1 if it does not depend on time."""
    if not varies(problem):
        return jax.tree.map(lambda matrix: matrix[None], homogeneous(problem, 0.0, lifted))
    dynamics, cost = problem.dynamics, problem.cost
    b, target = (dynamics.b, cost.target) if lifted else (None, None)
    sources = (dynamics.A, b), dynamics.B, dynamics.sigma, (cost.Q, target), cost.R, (cost.N, target)
    tables = jax.vmap(lambda t: homogeneous(problem, t, lifted))(times)
    return Quadratic._make(
        table if table is None or varies(source) else table[:1] for table, source in zip(tables, sources)
    )


def terminal_weight(problem: Problem, lifted: bool) -> Array:
    """G, for the terminal cost x'Gx / 2."""
    G = jnp.zeros((problem.n, problem.n)) if problem.cost.G is None else jnp.asarray(problem.cost.G)
    return _lift(problem, problem.horizon, _lift(problem, problem.horizon, G).T) if lifted else G


def start_moment(problem: Problem, lifted: bool) -> Array:
    """E[x x'] at time 0."""
    mean, cov = problem.start_moments()
    if lifted:
        mean, cov = jnp.append(mean, 1.0), jnp.pad(cov, (0, 1))
    return cov + mean[:, None] * mean[None, :]


def _lift(problem: Problem, t: ArrayLike, weight: Array) -> Array:
    """[I, -target]' weight."""
    target = problem.cost.target
    return jnp.vstack([weight, jnp.zeros(weight.shape[1]) if target is None else -matmul(at(target, t), weight)])
