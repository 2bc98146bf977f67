"""What this process may use. It needs no JAX."""

from __future__ import annotations

import os

import numpy as np


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Have glibc keep what XLA frees after each call. Fetching it from the system again can take most of the call.

    It keeps twice the largest block that it has freed, up to 32 MiB: see M_MMAP_THRESHOLD in mallopt(3).
    """
    np.empty(30 * 2**20, np.uint8)
