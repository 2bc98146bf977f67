"""What a workload provides."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# Numbers that both sides must find, each with its standard error or rounding error.
Findings = list[tuple[float, float]]


class Program(NamedTuple):
    """`run` is timed; `findings` reads what it returned. A program that `compiles` is never timed by its first call."""

    run: Callable[[], Any]
    findings: Callable[[Any], Findings]
    compiles: bool = True


Builder = Callable[[str], Program]  # from "float32" or "float64"


class Row(NamedTuple):
    """A workload. Every baseline runs in float64; those named in `single` also run in float32."""

    name: str
    ours: Builder
    baselines: dict[str, Builder]
    single: tuple[str, ...] = ()


def exactly(*values: Any, tolerance: float = 1e-4) -> Findings:
    """Deterministic findings."""
    return [(float(value), tolerance * abs(float(value)) / 5) for value in values]


def on_average(values: Any, least: float = 0.0) -> Findings:
    """The mean of independent values, whose standard deviation is taken to be at `least` this."""
    values = np.asarray(values, float)
    return [(values.mean(), max(values.std(), least) / len(values) ** 0.5)]


def agree(ours: Findings, theirs: Findings) -> bool:
    """Whether every finding is the same to within five of its errors."""
    return all(abs(a - b) <= 5 * np.hypot(da, db) for (a, da), (b, db) in zip(ours, theirs, strict=True))
