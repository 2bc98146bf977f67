"""Quick kernels that take their derivatives from a plainer form."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax

T = TypeVar("T")


def differentiated_as(plain: Callable[..., T], kernel: Callable[..., T]) -> Callable[..., T]:
    """`kernel`, with the tangents of `plain`, which computes the same.

    The value is always the kernel's: under `vmap`, JAX expects both routes to give their batch on the same axis.
    """
    call = jax.custom_jvp(lambda *args: kernel(*args))
    call.defjvp(lambda primals, tangents: (call(*primals), jax.jvp(plain, primals, tangents)[1]))
    return call
