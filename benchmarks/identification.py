"""`identify` against NumPy's least squares, a log file against pandas, and the coverage of the intervals.

Run as `python -m benchmarks.identification [--quick | --coverage]`.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import jaxlc as lc
from benchmarks.measure import hardware, seconds, table_row, timed

STEPS = 99


def system(n: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """A chain of states that exchange heat, some of them driven."""
    return 0.4 * (np.eye(n, k=1) + np.eye(n, k=-1)) - np.eye(n), np.eye(n, k)


def log_of(n: int, k: int, episodes: int, jitter: float, h: float = 0.05) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Exact samples t, x and a of `system` with sigma = I, under random actions. Each step's length is jittered."""
    rng, (A, B) = np.random.default_rng(0), system(n, k)
    rates, modes = np.linalg.eigh(A)
    lengths = h * (1 + jitter * rng.uniform(-1, 1, (episodes, STEPS, 1)))
    y, a = rng.normal(size=(episodes, STEPS + 1, n)), rng.normal(size=(episodes, STEPS + 1, k))
    for i in range(STEPS):
        change = np.expm1(rates * lengths[:, i])
        y[:, i + 1] *= np.sqrt(change * (change + 2) / (2 * rates))
        y[:, i + 1] += (1 + change) * y[:, i] + change / rates * (a[:, i] @ B.T @ modes)
    return np.pad(lengths[..., 0].cumsum(1), ((0, 0), (1, 0))), y @ modes.T, a


def by_lstsq(t: np.ndarray, x: np.ndarray, a: np.ndarray) -> np.ndarray:
    """The usual few lines: Euler's estimate of (A, B), with no standard errors and no checks."""
    root = np.sqrt(np.diff(t))[..., None]
    z, y = np.concatenate([x[:, :-1], a[:, :-1]], axis=2) * root, np.diff(x, axis=1) / root
    return np.linalg.lstsq(z.reshape(-1, z.shape[-1]), y.reshape(-1, y.shape[-1]))[0].T


def compared(budget: float, baseline: Callable[[], Any], *programs: Callable[[], Any]) -> list[str]:
    """The baseline's best time, then each program's with its ratio to that."""
    theirs, *ours = (timed(program, budget).warm for program in (baseline, *programs))
    return [seconds(theirs), *(f"{seconds(time)} ({time / theirs:.2f}x)" for time in ours)]


def heading(*names: str) -> None:
    """Print the top of a Markdown table."""
    print(f"{table_row(names)}\n{table_row(['---'] * len(names))}")


def is_right(fit: lc.Fit) -> bool:
    """Whether every entry is within five standard errors of the truth."""
    error = np.hstack([fit.A, fit.B]) - np.hstack(system(*fit.B.shape))
    return bool(np.all(np.abs(error) < 5 * np.hstack([fit.stderr.A, fit.stderr.B])))


def arrays(n: int, k: int, episodes: int, jitter: float, budget: float) -> bool:
    """Print a row of the table for arrays, and return whether the fits are right."""
    log = log_of(n, k, episodes, jitter)
    euler = lc.identify(*log, scheme="euler", offset=False)
    agree = np.allclose(np.hstack([euler.A, euler.B]), by_lstsq(*log), atol=1e-8) and is_right(lc.identify(*log))
    times = compared(budget, lambda: by_lstsq(*log), lambda: lc.identify(*log, "euler"), lambda: lc.identify(*log))
    print(table_row([n, k, f"{episodes * STEPS:,}", f"{jitter:.0%}", *times]))
    return agree


def files(n: int, k: int, episodes: int, jitter: float, digits: int, budget: float) -> bool:
    """Print a row of the table for files, and return whether the fit is right."""
    t, x, a = log_of(n, k, episodes, jitter)
    names = [f"x{i + 1}" for i in range(n)] + [f"a{i + 1}" for i in range(k)]
    table = np.column_stack([np.arange(episodes).repeat(STEPS + 1), t.ravel(), np.dstack([x, a]).reshape(-1, n + k)])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log.csv"
        np.savetxt(path, table, f"%.{digits}g", ",", header=",".join(["episode", "t", *names]), comments="")

        def process(code: str) -> Callable[[], Any]:
            return lambda: subprocess.run(
                [sys.executable, "-c", code, "identify", path], check=True, capture_output=True
            )

        calls = compared(budget, lambda: pd.read_csv(path), lambda: lc.read_log(path).identify())
        commands = "import pandas, sys; pandas.read_csv(sys.argv[2])", "from jaxlc.cli.main import main; main()"
        whole = compared(2 * budget, *map(process, commands))
        print(table_row([n, k, f"{len(table):,}", f"{jitter:.0%}", digits, *calls, *whole]))
        return is_right(lc.read_log(path).identify())


def coverage(logs: int = 4000, episodes: int = 10) -> bool:
    """Print how often the 95% intervals hold the truth, and return whether it is 93% to 97% for every entry."""
    import jax
    import jax.numpy as jnp

    A, B = np.array([[-0.3, 2.0], [-1.5, -0.4]]), np.array([[0.2], [1.0]])
    jumps = lc.CompoundPoisson(2.0, lc.marks.Normal(1.5, 0.25))
    noises: dict[str, dict[str, Any]] = {
        "Gaussian": {"sigma": 0.5},
        "lopsided jumps": {"sigma": 0.5, "jumps": jumps},
        "sigma(t) = exp(-t/2)": {"sigma": lambda t: jnp.exp(-t / 2)},
    }

    def row(name: str, scheme: str, truth: np.ndarray, *log: np.ndarray) -> bool:
        ends = [lc.identify(t, x, a, scheme).interval() for t, x, a in zip(*(np.split(part, logs) for part in log))]
        inside = [(np.hstack([low.A, low.B]) < truth) & (truth < np.hstack([high.A, high.B])) for low, high in ends]
        rates = np.mean(inside, 0)
        print(table_row([name, scheme, *(f"{rate:.1%}" for rate in (rates.min(), rates.mean(), rates.max()))]))
        return bool(rates.min() >= 0.93 and rates.max() <= 0.97)

    print(f"Coverage of each entry of A and B over {logs} logs of {episodes} episodes\n")
    heading("noise", "scheme", "least", "mean", "most")
    good = []
    for name, noise in noises.items():
        for scheme in "euler", "exact":
            problem = lc.Problem(lc.Dynamics(A, B, **noise), horizon=5.0, x0=1.0, steps=25, scheme=scheme)
            policy = lc.AffinePolicy([[-0.5, -0.5]], lambda t: jnp.sin(3 * t))
            t, x, a, _ = map(np.asarray, lc.simulate(problem, policy, key=jax.random.key(0), episodes=logs * episodes))
            good.append(row(name, scheme, np.hstack([A, B]), np.broadcast_to(t, x.shape[:2]), x, a))
    jittered = log_of(2, 1, logs * episodes, jitter=0.9, h=0.5)
    return all([*good, row("Gaussian, 90% jitter", "exact", np.hstack(system(2, 1)), *jittered)])


def short_logs(logs: int = 4000, rows: int = 1260) -> bool:
    """Print the coverage for one state about its mean, by the log's length, and return whether it is 90% to 97%."""
    print(f"\nCoverage of A over {logs} logs of one state, each of {rows} steps\n")
    heading("length in time constants", "median of A / truth", "coverage")
    rng, good = np.random.default_rng(0), []
    for length in 50, 20, 5, 2:
        t, decay = np.linspace(0, length, rows + 1), np.exp(-length / rows)
        noise = np.pad(rng.normal(size=(logs, rows)), ((0, 0), (1, 0)))
        fits = [lc.identify(t, 3 + x) for x in lfilter([1.0], [1.0, -decay], noise)]
        rate = np.mean([low.A.item() < -1 < high.A.item() for low, high in map(lc.Fit.interval, fits)])
        print(table_row([length, f"{-np.median([fit.A for fit in fits]):.2f}", f"{rate:.1%}"]))
        good.append(0.90 <= rate <= 0.97)
    return all(good)


def timings(quick: bool) -> bool:
    """Print both tables, and return whether every fit was right."""
    many, budget = (100, 0.0) if quick else (10_000, 1.0)
    sizes = [(3, 3, many)] if quick else [(1, 1, 10), (1, 1, many), (3, 3, many), (20, 10, 2000), (40, 20, 1000)]
    print(f"{hardware()}, pandas {pd.__version__}\n\nArrays. Ratios are of time, so less is faster.\n")
    heading("n", "k", "steps", "jitter", "NumPy lstsq", "identify, euler", "identify, exact")
    good = [arrays(*size, jitter, budget) for size in sizes for jitter in (0.0, 0.2)]
    print("\nFiles: pandas only reads, and jaxlc reads and fits.\n")
    heading("n", "k", "rows", "jitter", "digits", "read_csv", "read_log + identify", "pandas process", "jaxlc identify")
    shapes = [(3, 3, 6)] if quick else [(1, 1, 6), (3, 3, 6), (3, 3, 17)]
    good += [files(n, k, many, jitter, digits, budget) for n, k, digits in shapes for jitter in (0.0, 0.2)]
    return all(good)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, only to check that the fits are right")
    parser.add_argument("--coverage", action="store_true", help="measure the intervals' coverage, not the time")
    options = parser.parse_args()
    right = all([coverage(), short_logs()]) if options.coverage else timings(options.quick)
    sys.exit(0 if right else "a fit is wrong")
