"""Linear algebra on matrices [..., i, j, lanes], with the batch last so that each operation is a vector one.

A single large matrix (one lane) goes to BLAS and LAPACK instead, so a kernel is written once for every size.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.numerics.batching import lanewise
from jaxlc.numerics.dense import UNROLLED, matmul


def transpose(a: Array) -> Array:
    """a'."""
    return jnp.swapaxes(a, -2, -3)


def eye(like: Array) -> Array:
    """The identity that broadcasts against the square matrices `like`."""
    return jnp.asarray(
        np.eye(like.shape[-2], dtype=like.dtype).reshape((1,) * (like.ndim - 3) + like.shape[-3:-1] + (1,))
    )


def _is_large(a: Array) -> bool:
    return a.shape[-1] == 1 and a.shape[-2] > UNROLLED


def _cut(a: Array, index: int, axis: int) -> Array:
    return lax.slice_in_dim(a, index, index + 1, axis=a.ndim + axis)


@jax.jit
def product(a: Array, b: Array) -> Array:
    """a b, as a sum that XLA may fuse into whatever uses each entry once. Leading axes broadcast."""
    rank = max(a.ndim, b.ndim)
    a, b = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (a, b))
    if _is_large(a):
        return matmul(a[..., 0], b[..., 0])[..., None]
    return functools.reduce(lax.add, (lax.mul(_cut(a, j, -2), _cut(b, j, -3)) for j in range(a.shape[-2])))


def stored(a: Array) -> Array:
    """`a`, computed once. XLA would otherwise recompute an entry for each entry of a product that reads it."""
    return lax.optimization_barrier(a)


def trace(a: Array) -> Array:
    """The sum of the diagonal, [..., 1, 1, lanes]."""
    if a.shape[-2] > UNROLLED:
        return jnp.trace(a, axis1=-3, axis2=-2)[..., None, None, :]
    return functools.reduce(lax.add, (_cut(_cut(a, j, -2), j, -3) for j in range(a.shape[-2])))


def norm(a: Array) -> Array:
    """The largest row sum of |a|, [..., 1, 1, lanes], with no derivative."""
    a = jnp.abs(lax.stop_gradient(a))
    if a.shape[-2] > UNROLLED:
        return a.sum(-2, keepdims=True).max(-3, keepdims=True)
    rows = functools.reduce(lax.add, (_cut(a, j, -2) for j in range(a.shape[-2])))
    return functools.reduce(lax.max, (_cut(rows, i, -3) for i in range(a.shape[-3])))


@jax.jit
def solve(a: Array, b: Array) -> Array:
    """a^-1 b for a [n, n, lanes] and b [n, m, lanes], by Gauss-Jordan elimination with partial pivoting."""
    n = len(a)
    if n == 1:
        return b / a
    if _is_large(a):
        return jnp.linalg.solve(a[..., 0], b[..., 0])[..., None]
    row = lax.broadcasted_iota(jnp.int32, (n, 1, 1), 0)

    def eliminate(both: Array, c: Array) -> tuple[Array, None]:
        column = lax.dynamic_slice_in_dim(both, c, 1, axis=1, allow_negative_indices=False)
        here = lax.dynamic_slice_in_dim(both, c, 1, axis=0, allow_negative_indices=False)
        sizes = jnp.where(row >= c, jnp.abs(column), -1.0)
        largest, pivot = _cut(sizes, 0, -3), jnp.zeros((1, 1, a.shape[-1]), jnp.int32)
        for i in range(1, n):
            size = _cut(sizes, i, -3)
            pivot, largest = jnp.where(size > largest, i, pivot), jnp.maximum(size, largest)
        pivot = stored(pivot)
        chosen, scale = _cut(both, 0, -3), _cut(column, 0, -3)
        for i in range(1, n):
            chosen = jnp.where(pivot == i, _cut(both, i, -3), chosen)
            scale = jnp.where(pivot == i, _cut(column, i, -3), scale)
        chosen = stored(chosen / scale)
        corner = lax.dynamic_slice_in_dim(column, c, 1, axis=0, allow_negative_indices=False)
        swapped = jnp.where(row == pivot, here, both) - jnp.where(row == pivot, corner, column) * chosen
        return jnp.where(row == c, chosen, swapped), None

    return lax.scan(eliminate, jnp.concatenate([a, b], axis=1), jnp.arange(n, dtype=jnp.int32))[0][:, n:]


@jax.jit
def triangular_factor(a: Array) -> Array:
    """The upper triangular r [n, n, lanes] with r'r = a'a, for a [m, n, lanes] with m >= n, by Householder's QR.

    Trailing rows of `a` that are 0 stay exactly 0, whatever its rank.
    """
    m, n = a.shape[:2]
    if _is_large(a):
        return jnp.linalg.qr(a[..., 0], mode="r")[..., None]
    row = lax.broadcasted_iota(jnp.int32, (m, 1, 1), 0)

    def reflect(a: Array, c: Array) -> tuple[Array, None]:
        column = jnp.where(row >= c, lax.dynamic_slice_in_dim(a, c, 1, axis=1, allow_negative_indices=False), 0.0)
        here = lax.dynamic_slice_in_dim(a, c, 1, axis=0, allow_negative_indices=False)
        overlaps = stored(functools.reduce(lax.add, (_cut(column, i, -3) * _cut(a, i, -3) for i in range(m))))
        corner, square = (
            lax.dynamic_slice_in_dim(x, c, 1, axis=1, allow_negative_indices=False) for x in (here, overlaps)
        )
        length = jnp.where(corner < 0, -1.0, 1.0) * jnp.sqrt(square)
        flat = square == 0
        top = jnp.where(flat, here, overlaps / length)
        top, step = stored((top, jnp.where(flat, 0.0, (top + here) / (length + corner))))
        return jnp.where(row == c, top, a - column * step), None

    return lax.scan(reflect, a, jnp.arange(n, dtype=jnp.int32))[0][:n]


def solve_one(a: Array, b: Array) -> Array:
    """a^-1 b for ordinary matrices a [n, n] and b [n, m]; fast under `vmap`."""
    return lanewise(solve, a, b, size=len(a))
