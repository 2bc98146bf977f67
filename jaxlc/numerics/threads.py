"""Large results on every core of a CPU. XLA runs a loop of small kernels on one, and is slow to touch fresh memory."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from jaxlc.numerics.batching import windows
from jaxlc.numerics.xla import is_traced, on_cpu

T = TypeVar("T")
_PIECE = 2**19  # numbers in a piece of the result: enough to hide a call's cost, and few enough to stay in the cache
_ALIGNMENT = 64  # bytes; JAX adopts such memory without a copy


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_pieces(rows: Callable[[Any, int], T], count: int, numbers: int, unit: int) -> T:
    """`rows(0, count)`, where `rows(first, width)` is jitted and gives independent rows of `numbers` numbers each.

    Outside any JAX transformation, on a CPU, threads compute it in pieces that are multiples of `unit` rows.
    """
    width = unit * max(1, _PIECE // (unit * numbers))
    if count < 2 * width or is_traced() or not on_cpu():
        return rows(np.int32(0), count)
    firsts, x64 = windows(count, width), jax.enable_x64.value
    leaves, structure = jax.tree.flatten(rows(firsts[0], width))
    wholes = [_empty((count, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]

    def fill(first: Any) -> None:
        with jax.enable_x64(x64), jax.numpy_rank_promotion(rank), jax.numpy_dtype_promotion(dtype):
            for whole, piece in zip(wholes, jax.tree.leaves(rows(first, width)) if first else leaves):
                whole[first : first + width] = piece

    rank, dtype = jax.numpy_rank_promotion.value, jax.numpy_dtype_promotion.value  # or each thread compiles again
    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(fill, firsts))
    return jax.tree.unflatten(structure, [jax.device_put(whole, may_alias=True) for whole in wholes])


def _empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
