"""How much of R's curvature the whole cost keeps in the actions, once the state has responded to them."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxlc.evaluation.holding import Steps
from jaxlc.model.functions import along, at
from jaxlc.model.problem import Problem
from jaxlc.numerics.dense import matmul

_SHARES = (0.99, 0.9, 0.75, 0.5, 0.25, 0.1, 0.03, 0.01, 3e-3, 1e-3, 1e-4, 0.0)


def curvature_share(problem: Problem, steps: Steps) -> Array:
    """The largest share of a'Ra/2 that can be taken from the quadratic cost and leave it convex in the actions.

    A cross term, or a Q or G that is indefinite, lets the state's response cancel some of R. What is left is convex if
    its Riccati recursion exists. The share is negative if the cost is not convex at all.
    """
    cost, identity = problem.cost, jnp.eye(problem.n)
    G = jnp.zeros_like(identity) if cost.G is None else jnp.asarray(cost.G)

    def convex(share: Array) -> Array:
        def back(P: Array, step: Steps) -> tuple[Array, None]:
            t, dt, A, B = step.middle, step.dt, step.scheme.A[0], step.scheme.B[0]
            Q, N = at(cost.Q, t), jnp.zeros_like(B) if cost.N is None else at(cost.N, t)
            F, half_F, half_B = identity + dt * A, identity + dt / 2 * A, dt / 2 * B
            coupling = matmul(Q, half_B) + N
            H = (1 - share) * at(cost.R, t) + matmul(half_B.T, coupling) + matmul(N.T, half_B)
            H += dt * matmul(B.T, matmul(P, B))
            factor = jnp.linalg.cholesky(H + jnp.diag(1e-6 * jnp.abs(jnp.diagonal(H)) + jnp.finfo(H.dtype).tiny))
            cross = solve_triangular(factor, matmul(coupling.T, half_F) + matmul(B.T, matmul(P, F)), lower=True)
            spent = matmul(half_F.T, matmul(Q, half_F)) - matmul(cross.T, cross)
            return matmul(F.T, matmul(P, F)) + dt * spent, None

        return jnp.isfinite(lax.scan(back, G, steps, reverse=True)[0]).all()

    def largest() -> Array:
        shares = jnp.array(_SHARES)
        return jnp.where(jax.vmap(convex)(shares), shares, -1.0).max()

    if cost.N is not None:
        return largest()
    weights = jnp.concatenate([along(cost.Q, steps.middle), G[None]])
    return lax.cond(jax.vmap(_is_semidefinite)(weights).all(), lambda: jnp.ones(()), largest)


def _is_semidefinite(weight: Array) -> Array:
    """Whether this holds to rounding, whatever the units of each state."""
    diagonal = jnp.abs(jnp.diagonal(weight))
    unit = lax.rsqrt(jnp.maximum(diagonal, jnp.finfo(weight.dtype).tiny))
    rounding = 4 * len(weight) * float(jnp.finfo(jnp.float32).eps) * jnp.eye(len(weight))
    return jnp.isfinite(jnp.linalg.cholesky(weight * unit[:, None] * unit[None, :] + rounding)).all()
