"""The paper's study (100 runs of 8188 episodes) against NumPy, Numba and diffrax, each in its default precision.

Run as `python -m benchmarks.paper`. Every program has a fresh process, so a first call includes all its compilation.
"""

from __future__ import annotations

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.baselines.lq import Chain, doubling
from benchmarks.measure import hardware, peak_memory, seconds, table_row, timed
from benchmarks.rows import studies

RUNS = 100


def _baseline(name: str, rate: float) -> tuple[float, float, float, float]:
    program = studies.baseline(name, Chain(rate=rate), doubling(4, 11), RUNS)("float64")
    first, warm, result = timed(program.run, budget=3.0, compiles=program.compiles)
    return first, warm, peak_memory(), float(np.median(result["gap"][:, -1]))


def _ours(engine: str, rate: float, episodes: int = 8188) -> tuple[float, float, float, float]:
    import jax

    import jaxlc as lc

    problem, learner, key = Chain(rate=rate).problem(), lc.gls(*np.hsplit(Chain().guess, 2)), jax.random.key(0)
    first, warm, result = timed(
        lambda: lc.study(problem, learner, episodes=episodes, runs=RUNS, key=key, engine=engine), 3.0
    )
    return first, warm, peak_memory(), float(np.median(result.gap[:, -1]))


def main() -> None:
    jobs = [
        ("Numba, float64", _baseline, "Numba", 0.0),
        ("NumPy, float64", _baseline, "NumPy", 0.0),
        ("diffrax, float32", _baseline, "diffrax", 0.0),
        ("jaxlc `paths`, float32", _ours, "paths", 0.0),
        ("jaxlc `auto`, float32", _ours, "auto", 0.0),
        ("jaxlc `auto`, 10^9 episodes a run", _ours, "auto", 0.0, 10**9),
        ("with jumps: Numba", _baseline, "Numba", 2.0),
        ("with jumps: NumPy", _baseline, "NumPy", 2.0),
        ("with jumps: jaxlc `paths`", _ours, "paths", 2.0),
    ]
    print(table_row(["program", "first call", "warm", "against Numba", "peak memory", "median last gap"]))
    print(table_row(["---"] * 6))
    for name, function, *arguments in jobs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            first, warm, memory, gap = process.submit(function, *arguments).result()
        if "Numba" in arguments:
            numba = warm
        print(
            table_row([name, seconds(first), seconds(warm), f"{numba / warm:.3g}x", f"{memory:.2f} GB", f"{gap:.2g}"]),
            flush=True,
        )
    print(hardware())


if __name__ == "__main__":
    main()
