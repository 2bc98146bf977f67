"""What jaxlc knows about the XLA compiler, and how that differs between versions of JAX."""

from __future__ import annotations

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

T = TypeVar("T")
_BEFORE_0_11 = jax.__version_info__ < (0, 11)


def on_cpu() -> bool:
    """Whether programs are being laid out for a CPU, rather than for an accelerator."""
    return jax.default_backend() == "cpu"


def stored(arrays: T) -> T:
    """These float arrays, computed once. XLA would otherwise recompute an entry for everything that reads it.

    Before JAX 0.11 the CPU compiler drops barriers ahead of fusion. It never repeats a division, though, so there
    the arrays are divided by ones that it cannot see through.
    """
    if _BEFORE_0_11 and on_cpu():
        return jax.tree.map(lambda x: lax.div(x, lax.optimization_barrier(jnp.ones(x.shape, x.dtype))), arrays)
    return lax.optimization_barrier(arrays)


def fresh(*args: Any) -> tuple[Any, ...]:
    """The arguments of a public function's jitted kernel, with a new view of each NumPy array.

    Under a caller's `jit`, JAX remembers such an array's conversion by its identity and not by the precision,
    so a problem that was used in float64 would then fail in float32.
    """
    return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, args)


def compiler_options() -> dict[str, Any] | None:
    """Options for a program that jaxlc compiles itself: full-width vectors, and a quicker compilation."""
    if not on_cpu():
        return None
    return {"xla_cpu_prefer_vector_width": 512} | ({"xla_cpu_use_fusion_emitters": False} if _BEFORE_0_11 else {})
