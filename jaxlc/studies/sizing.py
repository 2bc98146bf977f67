"""How many runs to compute side by side, and whether a study fits in memory."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax

from jaxlc.numerics.batching import lanes_for, padded_lanes
from jaxlc.numerics.machine import free_memory
from jaxlc.studies.task import Task

_WIDTHS = (64, 32, 16, 10, 8, 4, 1)  # few, so that another number of runs seldom needs another program
_CREW_PHASE = 0.02  # seconds in a phase, from which sharing it among threads pays
_SLOW_BLOCK = 2.0  # seconds; beyond this, progress and storage want a finer grain
_TILE_NUMBERS = 2**27  # what a run's tile of paths may take on an accelerator, with room to spare


class Machine(NamedTuple):
    """Where chunks run.

    Attributes:
        platform: "cpu", "gpu" or "tpu".
        memory: the bytes that are free for runs.
        model: JAX's name for the device, such as "NVIDIA H100".
        threads: how many threads share that memory, if not all the workers do.
    """

    platform: str
    memory: int
    model: str = ""
    threads: int | None = None

    @classmethod
    def of(cls, device: jax.Device) -> Machine:
        """The machine that `device` is."""
        limit = None if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit")
        return cls(device.platform, limit or free_memory(), device.device_kind)

    @property
    def name(self) -> str:
        """The kind of device, in words."""
        return "CPU" if self.platform == "cpu" else f"{self.platform.upper()} ({self.model})"


def _itemsize(task: Task) -> int:
    return 8 if task.settings.caller.enable_x64 else 4


def result_bytes(task: Task) -> int:
    """The size of one run's result."""
    n, k, course = task.problem.n, task.problem.k, task.course
    return _itemsize(task) * (4 * len(course.batches) + (len(course.recorded) + 1) * n * (n + k) + 4)


def working_bytes(task: Task) -> int:
    """An estimate of the memory that one run needs while it is computed: some tables of matrices over time."""
    problem = task.problem
    return 6 * _itemsize(task) * (problem.steps + 64) * (problem.n + problem.k + 1) ** 2 + 2 * result_bytes(task)


def _in_words(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def require_room_for_results(tasks: Iterable[Task]) -> None:
    """Refuse studies whose results, and the copy that summing or writing them makes, cannot be held."""
    needed = 2 * sum(task.runs * result_bytes(task) for task in tasks)
    if needed > (free := free_memory()):
        raise ValueError(
            f"the results need about {_in_words(needed)} of memory, but {_in_words(free)} is free: "
            "use fewer runs or phases, or keep fewer matrices with record"
        )


def require_room_to_run(needed: int, width: int, machine: Machine) -> None:
    """Refuse to compute `width` runs at a time, if that needs more bytes than `machine` has."""
    if needed > machine.memory:
        what, fix = ("one run needs", "fewer steps or states")
        if width > 1:
            what, fix = f"{width:,} runs at a time need", "a smaller chunk"
        raise ValueError(
            f"{what} about {_in_words(needed)} of memory, but {_in_words(machine.memory)} is free: use {fix}"
        )


def _simulated(task: Task) -> bool:
    gaussian = task.problem.dynamics.jumps is None and not task.learner.estimator.extra_regressors
    return task.course.engine == "paths" or not (task.riccati and gaussian)


def _seconds(task: Task, width: int) -> float:
    """A rough model of a call on one core: matrices go in lanes, and paths one run after another."""
    problem, batches = task.problem, task.course.batches
    lanes = min(max(48 / problem.n, 2), 10) if width == 1 else 4 + padded_lanes(width)
    matrices = 4e-8 * problem.n**2 * len(batches) * lanes
    return problem.steps * (matrices + 7e-9 * problem.n * sum(batches) * width * _simulated(task))


def crew_size(task: Task, machine: Machine, spare: int) -> int:
    """How many threads should share each run, if there are this many `spare` for each."""
    large = _seconds(task, 1) > _CREW_PHASE * len(task.course.batches)
    fitting = machine.memory // (2 * working_bytes(task))
    return max(1, min(spare, fitting)) if large and machine.platform == "cpu" else 1


def width_for(task: Task, machine: Machine, workers: int, plan_bytes: int) -> int:
    """How many runs one call should compute. `plan_bytes` is the size of the optimal plan, if it is not an LQ one."""
    fitting = max(1, machine.memory // (2 * (working_bytes(task) + 4 * plan_bytes)))
    if machine.platform != "cpu":
        if _simulated(task):
            fitting = max(1, min(fitting, machine.memory // (_TILE_NUMBERS * _itemsize(task))))
        return _accelerator_width(task.runs, workers, fitting)
    if not task.riccati:
        return 1  # a grid or a network fills the vector units by itself
    most = min(lanes_for(task.problem.n), max(1, fitting // (machine.threads or workers)))
    seconds = {width: _seconds(task, width) for width in _WIDTHS if width <= most}
    spans = {width: math.ceil(task.runs / (width * workers)) * seconds[width] for width in seconds}
    good = [width for width in spans if spans[width] <= 1.05 * min(spans.values())]
    return next((width for width in good if seconds[width] <= _SLOW_BLOCK), good[-1])


def _accelerator_width(runs: int, devices: int, fitting: int) -> int:
    """Equal shares in the fewest rounds, rounded up to three binary digits so that similar studies share a program."""
    share = math.ceil(runs / (devices * math.ceil(runs / (devices * fitting))))
    unit = 1 << max(share.bit_length() - 3, 0)
    return min(fitting, math.ceil(share / unit) * unit)
