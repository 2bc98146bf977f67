"""Large results on every core of a CPU. XLA runs a loop of small kernels on one, and is slow to touch fresh memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxlc.numerics.batching import windows
from jaxlc.numerics.machine import cores
from jaxlc.numerics.xla import entry, float_bytes, is_traced, on_cpu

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
    kernel: Callable[[Any, Any], T], shared: Any, rows: Any, width: int, last: bool = False, in_place: bool = False
) -> T:
    """`kernel(shared, rows)` on every core, `width` rows at a time, where each row of the result needs only its own.

    A kernel may give its rows `last`: the copy that gathers them then transposes them too, which saves a pass.
    `in_place` is as for `compiler_options`.
    """
    rows, (leaves, structure) = jax.tree.map(np.asarray, rows), jax.tree.flatten(shared)
    count, settings, leaves = len(jax.tree.leaves(rows)[0]), Settings.current(), jax.device_put(leaves)

    def piece(first: int) -> T:
        part = jax.tree.map(lambda whole: whole[first : first + width], rows)
        return _piece(leaves, part, kernel=kernel, structure=structure, in_place=in_place)

    started = {0: piece(0)}  # here, so that the threads neither compile it nor ask for its shapes
    wholes = jax.tree.map(lambda y: _empty((count, *(y.shape[:-1] if last else y.shape[1:])), y.dtype), started[0])
    firsts = iter(windows(count, width).tolist())

    def gather(first: int, found: T) -> None:
        for whole, y in zip(jax.tree.leaves(wholes), jax.tree.leaves(found)):
            whole[first : first + width] = np.asarray(y).transpose(-1, *range(y.ndim - 1)) if last else y

    def fill() -> None:
        with settings.applied():
            for first in firsts:
                gather(first, started.pop(first) if first in started else piece(first))

    # With only a thread a core, a core would idle while a piece passes between Python's thread and XLA's.
    helpers = min(cores() * 3 // 2, -(-count // width)) - 1
    with ThreadPoolExecutor(max(helpers, 1)) as pool:
        helping = [pool.submit(fill) for _ in range(helpers)]
        fill()
        for helper in helping:
            helper.result()
    return jax.device_put(wholes, may_alias=True)


@functools.partial(entry, static=("kernel", "structure"), side_by_side=True)
def _piece(leaves: list[Any], rows: Any, *, kernel: Callable[[Any, Any], T], structure: Any) -> T:
    return kernel(jax.tree.unflatten(structure, leaves), rows)


def _empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
