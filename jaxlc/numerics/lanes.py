"""Linear algebra on matrices [..., i, j, lanes], with the batch last so that each operation is a vector one.

A single large matrix (one lane) goes to BLAS and LAPACK instead, so a kernel is written once for every size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.numerics.batching import lanewise
from jaxlc.numerics.dense import UNROLLED, matmul
from jaxlc.numerics.xla import stored

WRITTEN_OUT = 4  # up to this order, a factorisation's loop over columns is unrolled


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


def kept_product(a: Array, b: Array) -> Array:
    """a b, computed once however often its entries are read."""
    return product(a, b) if _is_large(a) else stored(product(a, b))


def fold(combine: Callable[[Array, Array], Array], a: Array, axis: int) -> Array:
    """Reduce the rows (axis -3) or columns (-2) by `lax.add` or `lax.max`, keeping the axis, in a form that fuses."""
    if a.shape[-1] == 1 and min(a.shape[-3:-1]) > UNROLLED:
        if combine is lax.max:
            return a.max(axis, keepdims=True)
        ones = jnp.ones((a.shape[axis], 1, 1), a.dtype)  # XLA's own sum takes longer than a whole matrix product
        return product(a, ones) if axis == -2 else product(transpose(ones), a)
    return functools.reduce(combine, (_cut(a, i, axis) for i in range(a.shape[axis])))


def sum_of_entries(a: Array) -> Array:
    """The sum of each matrix's entries, [1, 1, lanes]."""
    return fold(lax.add, stored(fold(lax.add, a, -3)), -2)


def diagonal(a: Array) -> Array:
    """The diagonal of a [n, n, lanes] as a column, [n, 1, lanes]."""
    return lax.slice_in_dim(a.reshape(-1, 1, a.shape[-1]), 0, None, len(a) + 1)


def norm(a: Array) -> Array:
    """The largest row sum of |a|, [1, 1, lanes], with no derivative."""
    return fold(lax.max, stored(fold(lax.add, jnp.abs(lax.stop_gradient(a)), -2)), -3)


def _at(a: Array, index: Array | int, axis: int) -> Array:
    if isinstance(index, int):
        return _cut(a, index, axis)
    return lax.dynamic_slice_in_dim(a, index, 1, axis=a.ndim + axis, allow_negative_indices=False)


def _over_columns(body: Callable[[Array, Any], Array], a: Array, n: int) -> Array:
    if n <= WRITTEN_OUT:
        return functools.reduce(lambda a, c: stored(body(a, c)), range(n), a)
    return lax.scan(lambda a, c: (body(a, c), None), a, np.arange(n, dtype=np.int32))[0]


@jax.jit
def solve(a: Array, b: Array) -> Array:
    """a^-1 b for a [n, n, lanes] and b [n, m, lanes], by Gauss-Jordan elimination with partial pivoting."""
    n = len(a)
    if n == 1:
        return b / a
    if _is_large(a):
        return jnp.linalg.solve(a[..., 0], b[..., 0])[..., None]
    row = np.arange(n, dtype=np.int32).reshape(n, 1, 1)

    def eliminate(both: Array, c: Any) -> Array:
        column, here = _at(both, c, -2), _at(both, c, -3)
        corner = _at(column, c, -3)
        chosen, scale, pivot = here, corner, jnp.full(corner.shape, c, jnp.int32)
        for i in range(c + 1 if isinstance(c, int) else 1, n):
            better = (jnp.abs(_cut(column, i, -3)) > jnp.abs(scale)) & (i > c)
            scale, pivot = jnp.where(better, _cut(column, i, -3), scale), jnp.where(better, i, pivot)
        if not isinstance(c, int):
            scale, pivot = stored(jnp.stack([scale, pivot.astype(a.dtype)]))
            pivot = pivot.astype(jnp.int32)
        for i in range(c + 1 if isinstance(c, int) else 1, n):
            chosen = jnp.where(pivot == i, _cut(both, i, -3), chosen)
        chosen = chosen / jnp.broadcast_to(scale, chosen.shape)
        swapped = jnp.where(row == pivot, here, both) - jnp.where(row == pivot, corner, column) * chosen
        return jnp.where(row == c, chosen, swapped)

    return _over_columns(eliminate, stored(jnp.concatenate([a, b], axis=1)), n)[:, n:]


@jax.jit
def triangular_factor(a: Array) -> Array:
    """The upper triangular r [n, n, lanes] with r'r = a'a, for a [m, n, lanes] with m >= n.

    Trailing rows of `a` that are 0 stay exactly 0, whatever its rank. That takes Householder's QR, but Cholesky's
    method is quicker for many columns, and serves wherever none of them is near the span of those before.
    """
    if a.shape[1] <= UNROLLED:
        return _householder(a)
    a = stored(a)
    gram = kept_product(transpose(a), a)
    r = _cholesky(gram)
    margin = diagonal(r) ** 2 - float(jnp.finfo(a.dtype).eps) ** 0.4 * diagonal(gram)
    unsound = fold(lax.max, stored(jnp.where(margin > 0, 0.0, 1.0)), -3) > 0

    def mended() -> Array:
        exact = _householder(a)
        return jnp.where(unsound, jnp.where(diagonal(exact) < 0, -exact, exact), r)

    return lax.cond(unsound.any(), mended, lambda: r)


def _cholesky(gram: Array) -> Array:
    n = len(gram)
    if _is_large(gram):
        return lax.linalg.cholesky(gram[..., 0], symmetrize_input=False).T[..., None]
    column = np.arange(n, dtype=np.int32).reshape(1, n, 1)

    def extend(r: Array, c: Any) -> tuple[Array, None]:
        rest = stored(_at(gram, c, -3) - product(transpose(_at(r, c, -2)), r))
        top = jnp.where(column >= c, rest / jnp.sqrt(_at(rest, c, -2)), 0.0)
        return lax.dynamic_update_slice_in_dim(r, top, c, 0, allow_negative_indices=False), None

    return lax.scan(extend, jnp.zeros_like(gram), np.arange(n, dtype=np.int32))[0]


def _householder(a: Array) -> Array:
    m, n = a.shape[:2]
    if _is_large(a):
        return jnp.linalg.qr(a[..., 0], mode="r")[..., None]
    row = np.arange(m, dtype=np.int32).reshape(m, 1, 1)

    def reflect(a: Array, c: Any) -> Array:
        column, here = jnp.where(row >= c, _at(a, c, -2), 0.0), _at(a, c, -3)
        below = range(c if isinstance(c, int) else 0, m)
        overlaps = stored(functools.reduce(lax.add, (_cut(column, i, -3) * _cut(a, i, -3) for i in below)))
        corner, square = _at(here, c, -2), _at(overlaps, c, -2)
        length = jnp.where(corner < 0, -1.0, 1.0) * jnp.sqrt(square)
        top = jnp.where(square == 0, here, overlaps / length)
        return jnp.where(row == c, top, a - column * jnp.where(square == 0, 0.0, (top + here) / (length + corner)))

    return _over_columns(reflect, stored(a), n)[:n]


def solve_one(a: Array, b: Array) -> Array:
    """a^-1 b for ordinary matrices a [n, n] and b [n, m]; fast under `vmap`."""
    return lanewise(solve, a, b, size=len(a))
