"""Kernels that work in float64 for a caller in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxlc.numerics.compiling import entry, fresh, is_traced

T = TypeVar("T")


def precise_entry(kernel: Callable[..., T], static: tuple[str, ...] = ()) -> Callable[..., T]:
    """`entry` for a kernel that works in float64 when it is called `precise`, and gives the caller's precision back.

    Inside the caller's own transformation it keeps to the caller's precision. A `precise` call must hold no user's
    function: JAX cannot trace one that closes over a NumPy array in two precisions.
    """

    def rounded(*args: Any, dtype: str, **named: Any) -> T:
        return _cast(kernel(*_cast(args, _dtype()), **named), dtype)

    compiled = entry(rounded, (*static, "dtype"), side_by_side=True, awaited=True)

    @functools.wraps(kernel)
    def call(*args: Any, precise: bool, **named: Any) -> T:
        dtype = _dtype()
        if not precise or is_traced():
            return compiled(*args, dtype=dtype, **named)
        with jax.enable_x64(True):
            return compiled(*fresh(*args), dtype=dtype, **named)

    return call


def _dtype() -> str:
    return "float64" if jax.enable_x64.value else "float32"


def _cast(tree: T, dtype: str) -> T:
    return jax.tree.map(
        lambda x: jnp.asarray(x, dtype) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x, tree
    )
