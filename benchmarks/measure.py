"""Timing, memory and hardware, for every benchmark."""

from __future__ import annotations

import platform
import resource
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.baselines.lq import CORES


class Timing(NamedTuple):
    """Wall-clock seconds of the first call and of the best later one, with what the last call returned."""

    first: float
    warm: float
    result: Any


def _once(program: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = program()
    if "jax" in sys.modules:
        sys.modules["jax"].block_until_ready(result)
    return time.perf_counter() - start, result


def timed(program: Callable[[], Any], budget: float = 1.0, compiles: bool = True) -> Timing:
    """Call `program` once, then for `budget` seconds. One that `compiles` is called at least twice."""
    first, result = _once(program)
    times = [] if compiles else [first]
    while not times or (sum(times) < budget and len(times) < 200):
        result = None  # so that two results are never in memory together
        seconds, result = _once(program)
        times.append(seconds)
    return Timing(first, min(times), result)


def peak_memory() -> float:
    """The most memory that this process has held, in GB."""
    status = Path("/proc/self/status")
    if status.exists():  # unlike getrusage, this leaves out what the parent held when it forked
        return (
            next(int(line.split()[1]) for line in status.read_text().splitlines() if line.startswith("VmHWM")) * 1024e-9
        )
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1e-9


def hardware() -> str:
    """The processor, any accelerator, and the versions that matter."""
    import jax
    import numpy

    info = Path("/proc/cpuinfo")
    names = (
        [line.split(": ")[1] for line in info.read_text().splitlines() if line.startswith("model name")]
        if info.exists()
        else []
    )
    device = "" if jax.default_backend() == "cpu" else f", {jax.device_count()} x {jax.devices()[0].device_kind}"
    versions = f"Python {platform.python_version()}, JAX {jax.__version__}, NumPy {numpy.__version__}"
    return f"{names[0] if names else platform.processor()}, {CORES} cores{device}; {versions}"


def seconds(value: float) -> str:
    """A time, to three digits."""
    return f"{value:.3g} s" if value >= 0.9995 else f"{value * 1e3:.3g} ms"


def table_row(cells: Sequence[Any]) -> str:
    """A row of a Markdown table."""
    return "| " + " | ".join(map(str, cells)) + " |"
