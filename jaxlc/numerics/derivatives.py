"""Derivatives that come from a plainer form of a quick kernel, or that are refused."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

T = TypeVar("T")


def differentiated_as(plain: Callable[..., T], kernel: Callable[..., T]) -> Callable[..., T]:
    """`kernel`, with the tangents of `plain`, which computes the same.

    The value is always the kernel's: under `vmap`, JAX expects both routes to give their batch on the same axis.
    """
    call = jax.custom_jvp(lambda *args: kernel(*args))
    call.defjvp(lambda primals, tangents: (call(*primals), jax.jvp(plain, primals, tangents)[1]))
    return call


def without_derivative(value: Array, message: str) -> Array:
    """`value`. Differentiating in anything that it depends on raises a `ValueError` with this message."""

    def refuse(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        if not isinstance(tangents[0], SymbolicZero):
            raise ValueError(message)
        return primals[0], tangents[0]

    same = jax.custom_jvp(lambda value: value)
    same.defjvp(refuse, symbolic_zeros=True)
    return same(value)
