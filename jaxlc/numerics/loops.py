"""Loops that XLA and reverse mode need written in a particular way."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

T = TypeVar("T")
_BLOCK = 64
LONGEST = _BLOCK**2


def added(terms: Array) -> Array:
    """The sum over a short first axis, written out so that it fuses with its neighbours as a reduction would not."""
    return sum(terms[1:], terms[0])


@custom_vmap
def largest_in_batch(count: Array) -> Array:
    """`count`, or under `vmap` the batch's largest, so that the branches that test it stay branches."""
    return count


@largest_in_batch.def_vmap
def _over_batch(size: int, batched: Any, counts: Array) -> tuple[Array, bool]:
    return largest_in_batch(counts.max(0)), False


def repeat(times: Array, body: Callable[[Array, T], T], carry: T, bound: int | None) -> T:
    """`body(j, carry)` for j = times - 1, ..., 0. With a `bound` on `times` the loop can be differentiated.

    Under `vmap` it then starts from the batch's largest `times`, so `body` must leave the others as they are.
    """
    if bound is None:
        return lax.fori_loop(0, times, lambda i, carry: body(times - 1 - i, carry), carry)
    most = largest_in_batch(times)

    def guarded(carry: T, j: Array) -> tuple[T, None]:
        return lax.cond(j < most, body, lambda _, carry: carry, j, carry), None

    return lax.scan(jax.checkpoint(guarded), carry, jnp.arange(bound, dtype=times.dtype), reverse=True)[0]


def bounded_loop(count: Array, body: Callable[[Array, T], T], carry: T) -> T:
    """`body(index, carry)` for index = 0, ..., count - 1, where count is at most `LONGEST`.

    Reverse mode can differentiate it, in memory that grows with the root of that bound.
    """
    most = largest_in_batch(count)
    blocks = -(-most // _BLOCK)

    def block(left: Array, carry: T) -> T:
        start = (blocks - 1 - left) * _BLOCK
        length = jnp.minimum(most - start, _BLOCK)

        def step(left: Array, carry: T) -> T:
            index = start + length - 1 - left
            return jax.tree.map(lambda new, old: jnp.where(index < count, new, old), body(index, carry), carry)

        return repeat(length, step, carry, _BLOCK)

    return repeat(blocks, block, carry, _BLOCK)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def series(term: Callable[[Any, Any, Array], Array], parameters: Any, given: Any, count: Array) -> Array:
    """The sum of `term(parameters, given, j)` for j < count. Reverse mode can differentiate it in the `parameters`."""
    zero = jnp.zeros_like(jax.eval_shape(term, parameters, given, count))
    return lax.fori_loop(jnp.int32(0), count, lambda j, total: total + term(parameters, given, j), zero)


def _series_backward(term: Callable[..., Array], saved: Any, cotangent: Array) -> tuple[Any, None, None]:
    parameters, given, count = saved

    def add(j: Array, total: Any) -> Any:
        pull = jax.vjp(lambda parameters: term(parameters, given, j), parameters)[1]
        return jax.tree.map(jnp.add, total, pull(cotangent)[0])

    return lax.fori_loop(jnp.int32(0), count, add, jax.tree.map(jnp.zeros_like, parameters)), None, None


series.defvjp(lambda term, *args: (series(term, *args), args), _series_backward)
