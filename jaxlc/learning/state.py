"""What a learner carries from one phase to the next."""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxlc.learning.scales import Scales
from jaxlc.model.policies import Plan
from jaxlc.model.problem import Problem
from jaxlc.numerics.lanes import solve_one
from jaxlc.simulation.statistics import Statistics


class State(eqx.Module):
    """Everything that a learner knows. It holds nothing of the true A and B.

    Attributes:
        problem: the problem as the learner believes it, with the current estimate for A and B.
        guess: the first estimate (A0, B0), [n, n + k].
        pooled: the statistics of every phase so far, with residuals against the current estimate.
        scales: the problem's units.
        phase: how many updates have been made.
        episodes: how many episodes they saw, as a float.
        previous: the last plan, for a planner that warm-starts.
        known: which entries of theta the estimator holds at the guess, [n, n + k], or None if it holds none.
    """

    problem: Problem
    guess: Array
    pooled: Statistics
    scales: Scales
    phase: Array
    episodes: Array
    previous: Plan | None
    known: Array | None = None

    @property
    def A(self) -> Array:
        """The estimate of A."""
        return jnp.asarray(self.problem.dynamics.A)

    @property
    def B(self) -> Array:
        """The estimate of B."""
        return jnp.asarray(self.problem.dynamics.B)

    @property
    def theta(self) -> Array:
        """The estimate (A, B), [n, n + k]."""
        return jnp.concatenate([self.A, self.B], axis=-1)

    def uncertainty(self, ridge: Array) -> Array:
        """(gram + diag(ridge))^-1, [n + k, n + k]: a row of theta has this covariance for each unit of noise."""
        p = len(ridge)
        return regularised_solve(self.pooled.gram[:p, :p], ridge, jnp.eye(p))

    def row_uncertainties(self, ridge: Array) -> Array:
        """Each row's `uncertainty` given its known entries, [n, n + k, n + k]. It is 0 along those."""
        p = len(ridge)
        if self.known is None:
            return jnp.broadcast_to(self.uncertainty(ridge), (self.problem.n, p, p))
        return jax.vmap(restricted_solve, (0, None, None, None))(
            ~self.known, self.pooled.gram[:p, :p], ridge, jnp.eye(p)
        )


def restricted_solve(free: Array, gram: Array, ridge: Array, right: Array) -> Array:
    """`regularised_solve` for the unknowns that the mask `free` [p] marks. The others are 0."""
    pairs = free[:, None] & free[None, :]
    return regularised_solve(jnp.where(pairs, gram, 0.0), ridge, jnp.where(free[:, None], right, 0.0))


def regularised_solve(gram: Array, ridge: Array, right: Array) -> Array:
    """(gram + diag(ridge))^-1 right, solved at a unit diagonal.

    The diagonal also gains its own rounding error, so directions that `gram` cannot resolve get no correction.
    """
    diagonal = jnp.diagonal(gram) + ridge
    scale = jnp.where(diagonal > 0, 1 / jnp.sqrt(diagonal), 0.0)[:, None]
    eye = jnp.eye(len(gram))
    unit = jnp.where(eye > 0, 1 + 4 * jnp.finfo(gram.dtype).eps, gram * scale * scale.T)
    return scale * solve_one(unit, scale * right)
