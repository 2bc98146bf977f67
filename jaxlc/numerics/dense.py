"""Products and factors of ordinary matrices, always in full precision (never TF32)."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlc.numerics.derivatives import differentiated_as
from jaxlc.numerics.xla import apart, float_bytes, on_cpu, stored

UNROLLED = 8  # up to this inner size, a product is written out as a sum, which XLA fuses
SUMMED = 32  # up to this many rows, so is a reduction over them


def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """a @ b in full precision."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def einsum(subscripts: str, *operands: Any) -> Array:
    """`jnp.einsum` in full precision."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def apply(matrix: ArrayLike, columns: Array) -> Array:
    """matrix [..., i, j] times columns [..., j, m], for many columns. A scalar is that multiple of I."""
    matrix = jnp.asarray(matrix)
    if matrix.ndim == 0:
        return matrix * columns
    matrix = matrix.reshape((1,) * (columns.ndim - matrix.ndim) + matrix.shape)
    if matrix.shape[-1] <= UNROLLED:
        return by_sum(matrix, columns)
    return (_by_stored_sum if is_mid_sized(max(matrix.shape[-2:]), columns.shape[-1]) else _by_library)(matrix, columns)


def weighted_squares(weight: Array, columns: Array) -> Array:
    """c'Wc [..., m] for the columns c [..., n, m]. The `weight` is W [..., n, n], or a diagonal W's entries [n]."""
    return inner(columns, weight[:, None] * columns if weight.ndim == 1 else apply(weight, columns))


def is_mid_sized(order: int, columns: int) -> bool:
    """Whether a product's columns fill a CPU's vectors and fit its first cache, so that a sum beats a library call."""
    return order <= 2 * UNROLLED and 256 <= columns * float_bytes() <= 2048 and on_cpu()


def by_sum(matrix: Array, columns: Array) -> Array:
    """`apply`, written out. A long sum is split, so that a CPU need not wait for one term to add the next."""
    terms = [matrix[..., :, j : j + 1] * columns[..., j : j + 1, :] for j in range(matrix.shape[-1])]
    chains = 1 if len(terms) <= UNROLLED else 3
    return functools.reduce(operator.add, (functools.reduce(operator.add, terms[c::chains]) for c in range(chains)))


def _by_library(matrix: Array, columns: Array) -> Array:
    """With a copy of the matrix for each block of columns, XLA need not transpose those."""
    batch = jnp.broadcast_shapes(matrix.shape[:-2], columns.shape[:-2])
    return matmul(jnp.broadcast_to(matrix, batch + matrix.shape[-2:]), columns)


# The adjoint of a long written-out sum pads every term, which is slow.
_by_stored_sum = differentiated_as(_by_library, jax.jit(lambda *factors: stored(by_sum(*factors))))


def row(table: Array, i: Array) -> Array:
    """Entry i of a table over time, which has length 1 if it is constant."""
    return table[0] if len(table) == 1 else lax.dynamic_index_in_dim(table, i, 0, False, allow_negative_indices=False)


def by_length(
    written_out: Callable[..., Array], library: Callable[..., Array]
) -> Callable[[int], Callable[..., Array]]:
    """Which of two forms of a sum to use for a number of terms. A long written-out one has a slow adjoint."""
    long = differentiated_as(library, jax.jit(written_out))
    return lambda terms: written_out if terms <= UNROLLED else long if terms <= SUMMED else library


def inner(a: Array, b: Array) -> Array:
    """The inner products [..., m] of the columns of a and b [..., i, m]."""
    return _inner(a.shape[-2])(a, b)


def _inner_by_sum(a: Array, b: Array) -> Array:
    return functools.reduce(operator.add, (a[..., j, :] * b[..., j, :] for j in range(a.shape[-2])))


def _inner_by_library(a: Array, b: Array) -> Array:
    terms = a * b  # XLA's own reduction over an inner axis is several times slower
    return matmul(jnp.ones((*terms.shape[:-2], 1, terms.shape[-2]), terms.dtype), terms)[..., 0, :]


_inner = by_length(_inner_by_sum, _inner_by_library)


def definite_inverse(matrix: Array) -> Array:
    """The inverse of a positive definite matrix, by sweeping each pivot in turn. LAPACK would wake its threads."""
    index = jnp.arange(len(matrix))

    def sweep(swept: Array, c: Array) -> tuple[Array, None]:
        here, column = index == c, row(swept, c)
        edge = jnp.where(here, -1.0, column) / row(column, c)
        rest = swept - column[:, None] * edge[None, :]
        return apart(jnp.where(here[:, None], edge[None, :], jnp.where(here[None, :], edge[:, None], rest))), None

    return -lax.scan(sweep, matrix, index, unroll=len(matrix) == 1)[0]


def psd_factor(covariance: ArrayLike) -> Array:
    """L [n, n] with L L' = covariance, which may be singular; smooth wherever the rank is constant.

    Cholesky's method, pivoting on the first variance that is not much smaller, relative to where it began,
    than the others. Variances that have fallen to rounding error count as 0.
    """
    covariance = jnp.asarray(covariance)
    n = len(covariance)
    start = lax.stop_gradient(jnp.diagonal(covariance))

    def eliminate(rest: Array, _: None) -> tuple[Array, Array]:
        left = jnp.where(start > 0, lax.stop_gradient(jnp.diagonal(rest)) / start, 0.0)
        pivot = jnp.argmax(left >= 0.1 * left.max())
        dead = left[pivot] <= 4 * n * jnp.finfo(rest.dtype).eps
        column = jnp.where(dead, 0.0, rest[pivot] * lax.rsqrt(jnp.where(dead, 1.0, rest[pivot, pivot])))
        return rest - column[:, None] * column[None, :], column

    factor = lax.scan(eliminate, covariance, length=n)[1].T
    return jnp.where(jnp.isfinite(covariance).all(), factor, jnp.nan)
