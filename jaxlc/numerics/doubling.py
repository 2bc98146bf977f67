"""Exact flows of matrix equations with constant coefficients, by repeated doubling of a tiny step.

The tiny step is so short that two Taylor terms are exact to rounding, and each doubling is exact, so stiffness costs
only its logarithm. A transition matrix is held as its difference from I, which keeps the digits of slow modes.
All arrays are in lanes (see `lanes`), and coefficients come multiplied by the length of the step.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.numerics.lanes import (
    WRITTEN_OUT,
    diagonal,
    eye,
    fold,
    kept_product,
    norm,
    product,
    solve,
    sum_of_entries,
    transpose,
)
from jaxlc.numerics.loops import repeat
from jaxlc.numerics.xla import apart, stored

MAX_DOUBLINGS = 80
_MOST_TERMS = 24  # of a geometric series; elimination takes over from there


def _tolerance(like: Array) -> float:
    """The relative error at which a series stops."""
    return max(float(jnp.finfo(like.dtype).eps), 1e-12)


def _doublings(rate: Array, least: int = 0) -> tuple[Array, Array]:
    """How often each lane must halve its step, and the fraction of the step that is left."""
    needed = jnp.ceil(jnp.log2(rate / _tolerance(rate) ** 0.5))
    count = jnp.where(needed > least, jnp.minimum(needed, MAX_DOUBLINGS), least).astype(jnp.int32)
    return count, lax.bitcast_convert_type((127 - count) << 23, jnp.float32).astype(rate.dtype)


class LinearFlow(NamedTuple):
    """A unit of time of dx = F x dt + noise of covariance C dt, which costs x'Wx dt."""

    change: Array  # exp(F) - I
    average: Array  # int exp(F s) ds
    covariance: Array  # int exp(F s) C exp(F's) ds
    weight: Array  # int exp(F's) W exp(F s) ds: the cost of the starting state
    noise_cost: Array  # [1, 1, lanes]: the expected cost of the noise


def pairing(a: Array, b: Array) -> Array:
    """tr(a'b), [1, 1, lanes]."""
    return sum_of_entries(a * b)


def linear_flow(F: Array, C: Array, W: Array, *, smooth: bool) -> LinearFlow:
    """The flow of F, C and W [n, n, lanes]. `smooth` makes it differentiable in reverse mode."""
    count, h = _doublings(norm(F))
    F, C, W = F * h, C * h, W * h
    FC, WF = kept_product(F, C), kept_product(W, F)
    start = LinearFlow(
        F + product(F, F) / 2,
        eye(F) + F / 2,
        C + (FC + transpose(FC)) / 2,
        W + (WF + transpose(WF)) / 2,
        pairing(W, C) / 2,
    )

    def double(j: Array, flow: LinearFlow) -> LinearFlow:
        D, M, S, V, c = flow
        DS, VD = stored(S + product(D, S)), stored(V + product(V, D))
        doubled = LinearFlow(
            2 * D + product(D, D),
            M + product(D, M) / 2,
            S + DS + product(DS, transpose(D)),
            V + VD + product(transpose(D), VD),
            2 * c + pairing(V, S),
        )
        return jax.tree.map(lambda new, old: jnp.where(j < count, new, old), doubled, flow)

    return repeat(count.max(), double, start, MAX_DOUBLINGS if smooth else None)


def riccati_flows(A: Array, S: Array, Q: Array, depth: int, *, smooth: bool) -> Array:
    """Flows of P' = A'P + PA - PSP + Q over 1, 1/2, ..., 2^-depth, of shape [depth + 1, 3, n, n, lanes].

    A flow (D, G, H) maps P to H + (I + D)'P (I + G P)^-1 (I + D).
    """
    n = len(A)
    count, h = _doublings(norm(A) + jnp.sqrt(norm(S)) * jnp.sqrt(norm(Q)), depth + 1)
    A, S, Q = stored((A * h, S * h, Q * h))
    AS, QA = product(A, S), product(Q, A)
    start = [A + (product(A, A) - product(S, Q)) / 2, S + (AS + transpose(AS)) / 2, Q + (QA + transpose(QA)) / 2]

    def double(j: Array, flows: Array) -> Array:
        D, G, H = flow = lax.dynamic_index_in_dim(flows, jnp.minimum(j + 1, depth), keepdims=False)
        GH = kept_product(G, H)
        solved = _solve_closed(GH, H, jnp.concatenate([D - GH, G], axis=1), smooth)
        Y, Z = solved[:, :n], solved[:, n:]
        Z, V = stored(Z + product(D, Z)), stored(H + product(H, Y))
        doubled = [D + Y + product(D, Y), G + Z + product(Z, transpose(D)), H + V + product(transpose(D), V)]
        flow = stored(jnp.stack([jnp.where(j < count, new, old) for new, old in zip(doubled, flow)]))
        return lax.dynamic_update_index_in_dim(flows, flow, jnp.minimum(j, depth), 0)

    flows = jnp.broadcast_to(jnp.stack(start), (depth + 1, 3, *A.shape))
    return repeat(count.max(), double, flows, MAX_DOUBLINGS if smooth else None)


def riccati_step(flow: Array, P: Array, *, smooth: bool) -> Array:
    """P after one of `riccati_flows`. A gentle step is added as an increment, which rounds least."""
    D, G, H = flow
    GP = kept_product(G, P)
    gentle = stored((fold(lax.max, diagonal(jnp.abs(GP) + jnp.abs(D)), -3) < 0.25).astype(P.dtype))
    PY = kept_product(P, _solve_closed(GP, P, D + (1 - gentle) * eye(GP) - gentle * GP, smooth))
    return gentle * P + (H + PY + product(transpose(D), stored(gentle * P + PY)))


def _solve_closed(X: Array, P: Array, right: Array, smooth: bool) -> Array:
    """(I + X)^-1 right for X = G P, whose eigenvalues are real, and above -1 unless P blows up.

    Where they are small, (I + X^2 + X^4 + ...)(I - X) takes a few products, which are far quicker than elimination.
    """

    def by_elimination() -> Array:
        # Rows are scaled by about sqrt(P_ii), so that the states' units do not sway the pivots.
        size = jnp.clip(jnp.abs(lax.stop_gradient(diagonal(P))), 1e-30, 1e30).astype(jnp.float32)
        exponent = (lax.bitcast_convert_type(size, jnp.int32) >> 24) + 64
        scale = lax.bitcast_convert_type(exponent << 23, jnp.float32).astype(P.dtype)
        return stored(solve(scale * (eye(X) + X), scale * right))

    if smooth or len(X) <= WRITTEN_OUT:
        return by_elimination()

    right = stored(right)
    square, first = kept_product(X, X), stored(right - product(X, right))
    radius = jnp.minimum(fold(lax.add, diagonal(square), -3), norm(square))  # each bounds its eigenvalues
    terms = stored(math.log(_tolerance(X)) / jnp.log(jnp.clip(radius, 1e-30, 0.99)))
    rough = ~(terms <= _MOST_TERMS)
    most = jnp.where(rough, 0.0, terms).max()

    def extend(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        count, Y = carry
        return count + 1, apart(jnp.where(count < terms, first + product(square, Y), Y))

    Y = lax.while_loop(lambda carry: carry[0] < most, extend, (jnp.ones((), X.dtype), first))[1]
    return lax.cond(rough.any(), lambda: jnp.where(rough, by_elimination(), Y), lambda: Y)
