"""Large results on every core of a CPU. XLA runs a loop of small kernels on one, and is slow to touch fresh memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlc.numerics.batching import windows
from jaxlc.numerics.machine import cores
from jaxlc.numerics.xla import compiler_options, float_bytes, is_traced, on_cpu

T = TypeVar("T")
_PIECE = 3 * 2**20  # bytes in a piece of the result: enough to hide a call's cost, and few enough to stay in the cache
_ALIGNMENT = 64  # bytes; JAX adopts such memory without a copy


class Settings(NamedTuple):
    """JAX's thread-local settings, which a worker does not inherit. Each field is named after its context manager."""

    enable_x64: bool
    numpy_rank_promotion: str
    numpy_dtype_promotion: str
    default_matmul_precision: str | None
    threefry_partitionable: bool

    @classmethod
    def current(cls) -> Settings:
        """Those of the calling thread."""
        values = (getattr(jax.config, f"jax_{name}") for name in cls._fields)
        return cls._make(getattr(value, "value", value) for value in values)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put them in force in the calling thread."""
        with contextlib.ExitStack() as stack:
            for name, value in zip(self._fields, self):
                stack.enter_context(getattr(jax, name)(value))
            yield


def piece_width(numbers: int, unit: int) -> int:
    """How many rows of this many `numbers` make a piece: `unit` times a power of two."""
    fitting = _PIECE // (unit * numbers * float_bytes())
    return unit << max(fitting, 1).bit_length() - 1


def threads_pay(count: int, width: int) -> bool:
    """Whether to compute `count` rows `in_pieces`, which is only possible outside any JAX transformation."""
    return count >= 2 * width and on_cpu() and not is_traced()


def in_pieces(
    kernel: Callable[[Any, Any], T], shared: Any, rows: Any, width: int, recycle: bool, in_place: bool = False
) -> T:
    """`kernel(shared, rows)` on every core, `width` rows at a time, where each row of the result needs only its own.

    With `recycle`, a thread writes over its last piece, which is still in the cache. XLA then keeps scratch arrays
    there too, and no longer vectorises look-ups in them. `in_place` is as for `compiler_options`.
    """
    rows, (leaves, structure) = jax.tree.map(np.asarray, rows), jax.tree.flatten(shared)
    count, settings = len(jax.tree.leaves(rows)[0]), Settings.current()

    def part(first: int) -> Any:
        return jax.tree.map(lambda whole: whole[first : first + width], rows)

    types, arguments = jax.tree.flatten(jax.tree.map(jax.typeof, (leaves, part(0))))
    program = _compiled(kernel, structure, arguments, tuple(types), settings, recycle, in_place)
    wholes = jax.tree.map(lambda piece: _empty((count, *piece.shape[1:]), piece.dtype), program.out_info)
    firsts, leaves = iter(windows(count, width).tolist()), jax.device_put(leaves)

    def fill(_: int) -> None:
        with settings.applied():
            pieces = jax.tree.map(lambda piece: jnp.empty(piece.shape, piece.dtype), program.out_info)
            for first in firsts:
                pieces = program(pieces, leaves, part(first))
                for whole, piece in zip(jax.tree.leaves(wholes), jax.tree.leaves(pieces)):
                    whole[first : first + width] = piece

    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(fill, range(min(cores(), -(-count // width)))))
    return jax.device_put(wholes, may_alias=True)


@functools.lru_cache(maxsize=64)
def _compiled(
    kernel: Callable[[Any, Any], Any],
    shared: Any,
    arguments: Any,
    types: tuple[Any, ...],
    settings: Settings,
    recycle: bool,
    in_place: bool,
) -> jax.stages.Compiled:
    """`kernel` as a function of its last result, the shared leaves and the rows, under the current `settings`."""
    alone = jax.jit(lambda leaves, rows: kernel(jax.tree.unflatten(shared, leaves), rows))
    program = jax.jit(
        lambda _, *args: alone(*args),
        donate_argnums=(0,) if recycle else (),
        keep_unused=recycle,
        compiler_options=compiler_options(side_by_side=True, in_place=in_place),
    )
    examples = jax.tree.unflatten(arguments, types)
    return program.lower(alone.eval_shape(*examples), *examples).compile()


def _empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
