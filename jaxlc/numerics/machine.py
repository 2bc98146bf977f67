"""What this process may use, within the limits of its container or batch job. It needs no JAX.

Linux sets such limits on control groups, as cgroups(7) describes. A group is also bound by all the groups above it.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")  # the last is version 1's


def cores() -> int:
    """How many cores this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_cpu_quotas(_PROCESS)])


def free_memory() -> int:
    """How many more bytes this process may take: what the machine has or its limits allow, less what it holds."""
    limit = min([psutil.virtual_memory().total, *_memory_limits(_PROCESS)])
    usage = psutil.Process().memory_info()
    held = usage.rss - getattr(usage, "shared", 0)  # the system can take back the pages of mapped files
    return max(limit - held, 0)


def is_fork_of_first_caller() -> bool:
    """Whether this process was forked from one that had already asked."""
    return _first_caller() != os.getpid()


@functools.cache
def _first_caller() -> int:
    return os.getpid()


@functools.cache
def _cpu_quotas(process: Path) -> list[int]:
    """Each quota of processor time that binds the process, rounded up to whole cores."""
    quotas = []
    for group in _groups(process, "cpu"):
        numbers = _numbers(group / "cpu.max")
        numbers = numbers or _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        if len(numbers) == 2:  # a group with no quota has only a period
            quota, period = numbers
            quotas.append(math.ceil(quota / period))
    return quotas


@functools.cache
def _memory_limits(process: Path) -> list[int]:
    """Each limit on memory that binds the process, in bytes."""
    files = [group / name for group in _groups(process, "memory") for name in _MEMORY_LIMITS]
    return [limit for file in files for limit in _numbers(file)]


def _groups(process: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's control group for this controller, and of the groups above it."""
    memberships = [line.split(":", 2) for line in _text(process / "cgroup").splitlines()]
    paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for line in _text(process / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        root, mount_point = mount.split()[3:5]
        kind, *_, options = filesystem.split()
        if kind == "cgroup2":
            path = paths.get("")  # version 2 has one hierarchy, which lists no controllers
        elif kind == "cgroup" and controller in options.split(","):
            path = paths.get(controller)
        else:
            continue
        if path is not None and path.is_relative_to(root):  # a container may have only its own group mounted
            below = path.relative_to(root)
            yield from (Path(mount_point, group) for group in (below, *below.parents))


def _numbers(file: Path) -> list[int]:
    """The numbers in a limit's file, without the "max" or -1 that stands for no limit."""
    return [int(word) for word in _text(file).split() if word.isdecimal()]


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
