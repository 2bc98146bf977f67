"""Quicker forms of the steps that XLA does slowly on a CPU. Each rule gives a step's replacement, or None.

Some elementary functions go to the C library one number at a time, which takes up to thirty times as long as NumPy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxlc.numerics import elementary
from jaxlc.numerics.dense import UNROLLED, by_sum, matmul
from jaxlc.numerics.xla import BEFORE_0_11, BEFORE_0_12, stored

Kernel = Callable[..., Array]
_SHORT = 2 * UNROLLED  # terms, up to which a sum is written out
_VECTOR = 16  # numbers, below which nothing is gained
_SINGLE, _DOUBLE = "float32", "float64"
_ELEMENTARY: dict[tuple[Any, str], Kernel] = {
    (primitive, dtype): kernel
    for slow, primitive, kernel, dtypes in (
        (True, lax.tanh_p, elementary.tanh, [_SINGLE]),
        (BEFORE_0_12, lax.sin_p, elementary.sin, [_SINGLE]),
        (BEFORE_0_12, lax.cos_p, elementary.cos, [_SINGLE]),
        (BEFORE_0_12, lax.log_p, elementary.log, [_DOUBLE]),
        (BEFORE_0_12, lax.log1p_p, elementary.log1p, [_SINGLE, _DOUBLE]),
        (BEFORE_0_11, lax.atan_p, elementary.atan2, [_SINGLE, _DOUBLE]),
        (BEFORE_0_11, lax.atan2_p, elementary.atan2, [_SINGLE, _DOUBLE]),
    )
    for dtype in dtypes
    if slow
}


def short_sum(step: JaxprEqn) -> Kernel | None:
    """The sum over the short side of a long array, written out, so that its vectors run along the batch."""
    if step.primitive is not lax.reduce_sum_p or len(step.params["axes"]) != 1:
        return None
    (axis,), (x, result) = step.params["axes"], _types([*step.invars, *step.outvars])
    short = 1 < x.shape[axis] <= _SHORT and x.shape[axis] < result.size and x.dtype in (_SINGLE, _DOUBLE)
    return (lambda x: stored(functools.reduce(lax.add, jnp.unstack(x, axis=axis)))) if short else None


def short_sort(step: JaxprEqn) -> Kernel | None:
    """The sort of one short vector."""
    if step.primitive is not lax.sort_p or len(step.invars) != 1:
        return None
    (x,) = _types(step.invars)
    return _by_rank if x.ndim == 1 and 1 < x.size <= _SHORT and x.dtype in (_SINGLE, _DOUBLE) else None


def _by_rank(x: Array) -> Array:
    """x in JAX's order, where NaN is last and ties keep their places, by counting what precedes each entry."""

    def less(a: Array, b: Array) -> Array:
        return (a < b) | (jnp.isnan(b) & ~jnp.isnan(a))

    places = jnp.arange(len(x), dtype=x.dtype)
    before = (jnp.where(j < places, ~less(x, x[j]), less(x[j], x)).astype(x.dtype) for j in range(len(x)))
    ranks = stored(functools.reduce(lax.add, before))
    return functools.reduce(lambda found, j: jnp.where(ranks[j] == places, x[j], found), range(len(x)), x)


def matrix_first(step: JaxprEqn) -> Kernel | None:
    """x W as W' x, which under `vmap` leaves the batch last. A broad W would take too long to transpose."""
    if step.primitive is not lax.dot_general_p or step.params["dimension_numbers"] != (((0,), (0,)), ((), ())):
        return None
    x, W, result = _types([*step.invars, *step.outvars])
    plain = (x.ndim, W.ndim) == (1, 2) and x.dtype == W.dtype == result.dtype and x.dtype in (_SINGLE, _DOUBLE)
    return (lambda x, W: matmul(stored(W.T), x)) if plain else None


def vectorised(step: JaxprEqn) -> Kernel | None:
    """The function of a vector for each column. XLA fuses that of a matrix with the sum that usually follows."""
    if len(step.outvars) != 1 or step.params.get("accuracy"):
        return None
    (result,) = _types(step.outvars)
    kernel = _ELEMENTARY.get((step.primitive, str(getattr(result, "dtype", None))))
    return kernel if kernel and result.size >= _VECTOR and sum(size > 1 for size in result.shape) <= 2 else None


def short_product(step: JaxprEqn) -> Kernel | None:
    """W x for a few float32 rows, written out. XLA fuses it with the activation, which pays if that is `plain`."""
    if step.primitive is not lax.dot_general_p or step.params["dimension_numbers"] != (((1,), (0,)), ((), ())):
        return None
    W, x, result = _types([*step.invars, *step.outvars])
    short = W.ndim == 2 and 0 < x.shape[0] <= _SHORT and x.size >= _VECTOR * x.shape[0]
    if not (short and x.dtype == W.dtype == result.dtype == _SINGLE):
        return None
    return lambda W, x: by_sum(W, x.reshape(len(x), -1)).reshape(result.shape)


def _types(values: list[Any]) -> list[Any]:
    return [value.aval for value in values]
