"""Large results on every core of a CPU. XLA runs a loop of small kernels on one, and is slow to touch fresh memory."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from jaxlc.numerics.batching import windows
from jaxlc.numerics.compiling import entry, is_traced
from jaxlc.numerics.machine import cores
from jaxlc.numerics.memory import empty_result
from jaxlc.numerics.xla import float_bytes, on_cpu

T = TypeVar("T")
_PIECE = 3 * 2**20  # bytes in a piece of the result: enough to hide a call's cost, and few enough to stay in the cache
_SMALL = 2**14  # bytes, up to which copying a NumPy array for every piece costs less than one `device_put`
_WORKERS = ThreadPoolExecutor(2**16, "jaxlc")  # it starts a thread only if none is idle, so no call waits for another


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
    return count > width and on_cpu() and not is_traced()


def in_pieces(
    kernel: Callable[[Any, Any], T], shared: Any, rows: Any, width: int, last: bool = False, **hints: bool
) -> T:
    """`kernel(shared, rows)` on every core, `width` rows at a time, where each row of the result needs only its own.

    The results are NumPy arrays, which `jax.device_put` adopts without a copy if it `may_alias` them.
    A kernel may give its rows `last`: the copy that gathers them then transposes them too, which saves a pass.
    The `hints` are for `entry`.
    """
    rows, (leaves, structure) = jax.tree.map(np.asarray, rows), jax.tree.flatten(shared)
    leaves = [jax.device_put(x) if isinstance(x, np.ndarray) and x.nbytes > _SMALL else x for x in leaves]
    count, allocating = len(jax.tree.leaves(rows)[0]), threading.Lock()
    wholes: list[T] = []  # made by the first piece to be done, which shows their shapes

    def by_row(y: Array) -> np.ndarray:
        return np.asarray(y).transpose(-1, *range(y.ndim - 1)) if last else np.asarray(y)

    def fill(first: int) -> None:
        part = jax.tree.map(lambda whole: whole[first : first + width], rows)
        found = jax.tree.map(by_row, _piece(leaves, part, kernel=kernel, structure=structure, **hints))
        with allocating:
            if not wholes:
                wholes.append(jax.tree.map(lambda y: empty_result((count, *y.shape[1:]), y.dtype), found))
        for whole, y in zip(jax.tree.leaves(wholes), jax.tree.leaves(found)):
            whole[first : first + width] = y

    _share(fill, windows(count, width).tolist())
    return wholes[0]


def _share(job: Callable[[int], None], items: list[int]) -> None:
    """Do `job` for each of the `items`, on a thread for each core. An error or an interrupt stops them all.

    The calling thread takes no part. Under glibc it can have the same arena as a worker, and they would then fight
    over its lock in every matrix product.
    """
    waiting, settings = iter(items), Settings.current()

    def work() -> None:
        with settings.applied():
            for item in waiting:
                job(item)

    workers = [_WORKERS.submit(work) for _ in range(min(cores(), len(items)))]
    try:
        wait(workers, return_when=FIRST_EXCEPTION)
    finally:
        collections.deque(waiting, maxlen=0)
    for worker in workers:
        worker.result()


@functools.partial(entry, static=("kernel", "structure"), side_by_side=True, awaited=True)
def _piece(leaves: list[Any], rows: Any, *, kernel: Callable[[Any, Any], T], structure: Any) -> T:
    return kernel(jax.tree.unflatten(structure, leaves), rows)
