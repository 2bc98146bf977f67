"""How jaxlc's own programs are compiled and called."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend.core import get_opaque_trace_state

from jaxlc.numerics.memory import keep_freed_memory
from jaxlc.numerics.xla import BEFORE_0_11, BEFORE_0_12, float_bytes, on_cpu

T = TypeVar("T")
_LARGE = 128  # the order of a product that XLA shares among cores
_EIGEN: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": ""}  # for every product


def compiler_options(
    side_by_side: bool = False, in_place: bool = False, large: bool = False, unshared: bool = False
) -> dict[str, Any] | None:
    """Options for a program that jaxlc compiles itself: full-width vectors, and a compilation half as long.

    Args:
        side_by_side: copies of it run on every core, or its kernels are short. XLA then gains nothing by splitting
            them among threads, or by ordering them so that many can run at once.
        in_place: it holds a user's loop, whose kernels do not work `apart` and so need the default emitters.
        large: it multiplies large float32 matrices, which Eigen shares among cores better than YNNPACK did before
            JAX 0.12.
        unshared: it multiplies them while its copies keep every core busy. Only Eigen can be told not to share them,
            which pays before JAX 0.11.
    """
    if not on_cpu():
        return None
    options: dict[str, Any] = {"xla_backend_optimization_level": 1}
    if BEFORE_0_11 or not BEFORE_0_12:  # JAX 0.11 gets arctangents wrong on such vectors
        options["xla_cpu_prefer_vector_width"] = 512
    skipped = []
    if side_by_side:
        skipped.append("cpu-parallel-task-assigner")
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if BEFORE_0_11 and not in_place:
        skipped.append("reshape-mover")  # it would undo `by_column`
        options["xla_cpu_use_fusion_emitters"] = False
    if large and BEFORE_0_12:
        options |= _EIGEN
    if unshared and BEFORE_0_11:
        options |= _EIGEN | {"xla_cpu_multi_thread_eigen": False}
    return options | {"xla_disable_hlo_passes": ",".join(skipped)} if skipped else options


with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def is_traced() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or the like."""
    return get_opaque_trace_state() != _UNTRACED


def _in_calling_thread(result: T) -> T:
    """`result`, from a program that a CPU runs without handing it to one of XLA's threads, and back.

    XLA does so for any program that was lowered with a host callback (pjrt_executable.cc), even one that it then
    optimises away. JAX's persistent cache takes no such program, so this is left out where there is one.
    """
    if not on_cpu() or jax.config.values["jax_compilation_cache_dir"]:
        return result
    unused = lax.cond(False, lambda: jax.pure_callback(bool, jax.ShapeDtypeStruct((), bool)), lambda: False)
    return lax.optimization_barrier((result, unused))[0]


def fresh(*args: Any) -> tuple[Any, ...]:
    """The arguments of a public function's jitted kernel, with a new view of each NumPy array.

    Under a caller's `jit`, JAX remembers such an array's conversion by its identity and not by the precision,
    so a problem that was used in float64 would then fail in float32.
    """
    return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, args)


def entry(
    function: Callable[..., T], static: tuple[str, ...] = (), side_by_side: bool = False, awaited: bool = False
) -> Callable[..., T]:
    """`jax.jit` for the kernel of a public function. The `static` arguments must be passed by name.

    Called from ordinary code it compiles with `compiler_options`, which JAX allows only on the outermost `jit`.
    A call may pass those `in_place` and `unshared`, and the `order` of its matrices. A kernel is `awaited` if it is
    brief, and its result is wanted at once: the call then returns only when it is done.
    """
    nested = jax.jit(function, static_argnames=static)

    @functools.wraps(function)
    def alone(*args: Any, **named: Any) -> T:
        return _in_calling_thread(function(*args, **named)) if awaited else function(*args, **named)

    @functools.cache
    def outermost(*traits: bool) -> Callable[..., T]:
        keep_freed_memory()
        return jax.jit(alone, static_argnames=static, compiler_options=compiler_options(side_by_side, *traits))

    @functools.wraps(function)
    def call(*args: Any, in_place: bool = False, unshared: bool = False, order: int = 0, **named: Any) -> T:
        if is_traced():
            return nested(*fresh(*args), **named)
        single = float_bytes() == 4  # Eigen is slow in float64
        return outermost(in_place, single and order >= _LARGE, single and unshared)(*args, **named)

    return call
