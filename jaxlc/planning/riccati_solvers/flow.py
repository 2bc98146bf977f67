"""Constant coefficients: the equation's exact flow, whatever its stiffness."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.model.problem import Problem
from jaxlc.model.quadratic import terminal_weight
from jaxlc.numerics.batching import lanewise
from jaxlc.numerics.dense import matmul, psd_factor
from jaxlc.numerics.doubling import riccati_flows, riccati_step
from jaxlc.numerics.lanes import kept_product, product, transpose
from jaxlc.numerics.loops import largest_in_batch
from jaxlc.numerics.mesh import Mesh
from jaxlc.numerics.xla import stored
from jaxlc.planning.riccati_solvers.form import BLEW_UP, SOLVED, Reduced, Solution, reduced

_FINER = 12  # halvings of the shortest step, at which a blow-up is looked for
_ROUNDING = 1e-5  # of a weight with a unit diagonal, up to which a negative eigenvalue counts as 0


def by_flow(problem: Problem, mesh: Mesh, convex: bool) -> Solution:
    """The solution at the mesh's nodes. Unless the cost is known to be `convex`, it is checked for a blow-up."""
    form, G = reduced(problem, 0.0), terminal_weight(problem, problem.has_offset)
    step = jnp.reshape(problem.horizon / (mesh.steps * mesh.refine), (1, 1))
    fast, smooth = (functools.partial(_flowed, mesh=mesh, smooth=flag) for flag in (False, True))
    P, K = lanewise(fast, form, G, step, size=len(G), smooth=smooth)
    if convex:
        return Solution(P, K, None, jnp.int32(SOLVED), jnp.full((), jnp.nan))

    # The offsets solve a linear equation, so only the block of the states can blow up.
    n = problem.n
    A, S, Q = (step * matrix[:n, :n] for matrix in (form.A, matmul(form.B, form.gain), form.Q))
    A, S, Q, G, table = lax.stop_gradient((A, S, Q, G[:n, :n], P[:, :n, :n]))
    indefinite = ~(_is_semidefinite(Q) & _is_semidefinite(G))
    looked_for = largest_in_batch(indefinite.astype(jnp.int32)) > 0
    blew_up = indefinite & lax.cond(looked_for, lambda: _blows_up(A, S, Q, table, mesh), lambda: False)
    spoil = jnp.where(blew_up, jnp.nan, 1.0)
    outcome = jnp.where(blew_up, jnp.int32(BLEW_UP), SOLVED)
    return Solution(spoil * P, spoil * K, None, outcome, jnp.full((), jnp.nan))


@functools.partial(jax.jit, static_argnames=("mesh", "smooth"))
def _flowed(form: Reduced, G: Array, step: Array, *, mesh: Mesh, smooth: bool) -> tuple[Array, Array]:
    flows = riccati_flows(
        *stored((step * form.A, step * product(form.B, form.gain), step * form.Q)), mesh.depth, smooth=smooth
    )

    def back(P: Array, level: Array) -> tuple[Array, Array]:
        return riccati_step(flows[level] if mesh.depth else flows[0], P, smooth=smooth), (P + transpose(P)) / 2

    P = lax.scan(back, G, jnp.asarray(np.pad(mesh.levels, (1, 0))), reverse=True)[1]
    K = transpose(kept_product(P, -transpose(form.gain)))  # P is symmetric, and so the nodes can share one product
    return P, K if form.K0 is None else K + form.K0[None]


def _is_semidefinite(weight: Array) -> Array:
    size = jnp.sqrt(jnp.abs(jnp.diagonal(weight)))
    size = jnp.where(size > 0, size, 1e-15)
    return _is_definite(weight / size[:, None] / size[None, :] + _ROUNDING * jnp.eye(len(weight)))


def _is_definite(matrix: Array) -> Array:
    return jnp.isfinite(jnp.linalg.cholesky(matrix)).all()


def _blows_up(A: Array, S: Array, Q: Array, P: Array, mesh: Mesh) -> Array:
    """Whether the solution passes through infinity, as a flow lets it do without a sign.

    A flow with the matrix G = L L' keeps a later P finite exactly if I + L'PL is positive definite. That must hold in
    each step, and in each of the doublings that built the step's flow.
    """
    flows = functools.partial(riccati_flows, depth=mesh.depth + _FINER, smooth=False)
    _, G, H = jnp.moveaxis(lanewise(flows, A, S, Q, size=len(A)), 1, 0)
    L = jax.vmap(psd_factor)(G)
    L, later = jnp.concatenate([L[1:], L[mesh.levels]]), jnp.concatenate([H[1:], P[1:]])
    return ~_is_definite(jnp.eye(len(A))[None] + matmul(L.mT, matmul(later, L)))
