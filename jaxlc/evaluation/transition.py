"""One exact step of any length, and how long a step may be."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.model.columns import ratio
from jaxlc.model.functions import Varying, at, replace, varies
from jaxlc.model.problem import Problem
from jaxlc.numerics.dense import apply, matmul
from jaxlc.simulation.scheme import Scheme, discretise

_POWERS = 64  # so many that a change of units by 10^8 moves an estimated eigenvalue by a third at most


def transition(problem: Problem, t: Array, dt: Array) -> Scheme:
    """The exact step of length dt, jumps left out, with the coefficients frozen at t."""
    dynamics = problem.dynamics
    frozen = {name: value(t) for name, value in vars(dynamics).items() if isinstance(value, Varying)}
    if dynamics.controlled:
        frozen["sigma"] = jnp.zeros(())
    dynamics = replace(dynamics, jumps=None, **frozen)
    scheme = discretise(replace(problem, dynamics=dynamics, horizon=dt, steps=1, scheme="exact", timeline=None))
    return replace(scheme, problem=None)


def mean_drift(scheme: Scheme, x: Array, a: Array) -> Array:
    """The mean rate [n, m] at which a `transition` moves the states x under the held actions a."""
    drift = apply(scheme.A[0], x) + apply(scheme.B[0], a)
    return drift if scheme.b is None else drift + scheme.b[0][:, None]


class OpenLoop(NamedTuple):
    """The radians or time constants that A's modes go through in a step."""

    fastest: Array
    missed: Array  # of those that oscillate or that jumps excite. Past 1, two step sizes can agree and both be wrong


def open_loop(problem: Problem, dt: Array) -> OpenLoop:
    """How the open loop moves in a step of length dt."""
    jumps, identity = problem.dynamics.jumps, jnp.eye(problem.n)
    excited = jnp.zeros_like(identity) if jumps is None else jumps.covariance()

    def radii(t: Array) -> Array:
        F = dt * at(problem.dynamics.A, t)
        surviving = matmul(F, identity + dt * transition(problem, t, dt).A[0])  # z exp(z) is small for real z < 0
        return jax.vmap(_radius)(jnp.stack([F, surviving, F]), jnp.stack([identity, identity, excited]))

    found = jax.vmap(radii)(_times(problem)).max(0)
    return OpenLoop(found[0], found[1:].max())


def _times(problem: Problem) -> Array:
    """A few times at which to look at A."""
    count = 32 if varies(problem.dynamics.A) else 1
    return problem.horizon * jnp.asarray((np.arange(1, count + 1) * 0.618034) % 1)


def _radius(matrix: Array, start: Array) -> Array:
    """The largest modulus among the eigenvalues that the columns of `start` reach, by power iteration."""

    def multiply(columns: Array, _: None) -> tuple[Array, Array]:
        columns = matmul(matrix, columns)
        growth = jnp.abs(columns).max()
        return ratio(columns, growth), growth

    matrix, start = lax.stop_gradient((matrix, start))
    growths = lax.scan(multiply, ratio(start, jnp.abs(start).max()), length=_POWERS)[1]
    return jnp.exp(jnp.log(growths).mean())
