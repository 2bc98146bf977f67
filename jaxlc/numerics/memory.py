"""Host memory that is used again. Fetching it from the system, which clears it first, can take most of a call."""

from __future__ import annotations

import collections
import contextlib
import math
import weakref

import numpy as np

_ALIGNMENT = 64  # bytes; JAX adopts such memory without a copy
_HUGE_PAGE = 2**21  # bytes; memory that fills whole ones takes far fewer page faults
_KEPT = 2**28  # bytes of freed results, at most, that wait for the next call
# Oldest first. It has no lock, since a finaliser may interrupt the thread that holds one.
_SPARE: collections.deque[np.ndarray] = collections.deque()


def keep_freed_memory() -> None:
    """Have glibc keep what XLA frees after each call.

    It keeps twice the largest block that it has freed, up to 32 MiB: see M_MMAP_THRESHOLD in mallopt(3).
    """
    np.empty(30 * 2**20, np.uint8)


def empty_result(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array to fill and hand to JAX. A large one takes the memory of a like one that nothing refers to any more."""
    size = math.prod(shape) * dtype.itemsize
    if size < 2 * _HUGE_PAGE:
        return _aligned(size, _ALIGNMENT).view(dtype).reshape(shape)
    block = _spare_or_new(size + -size % _HUGE_PAGE)
    lent = np.frombuffer(block.data, np.uint8)  # every view has this as its base, and not the block
    weakref.finalize(lent, _keep, block).atexit = False
    return lent[:size].view(dtype).reshape(shape)


def _aligned(size: int, unit: int) -> np.ndarray:
    memory = np.empty(size + unit, np.uint8)
    return memory[-memory.ctypes.data % unit :][:size]


def _spare_or_new(size: int) -> np.ndarray:
    """If no spare block fits, they are all freed, so that they never add to what a result takes."""
    others = []
    with contextlib.suppress(IndexError):
        while len(block := _SPARE.pop()) != size:
            others.append(block)
        _SPARE.extend(reversed(others))
        return block
    return _aligned(size, _HUGE_PAGE)


def _keep(block: np.ndarray) -> None:
    _SPARE.append(block)
    with contextlib.suppress(IndexError):
        while sum(map(len, _SPARE.copy())) > _KEPT:
            _SPARE.popleft()
