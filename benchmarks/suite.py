"""jaxlc against the fastest fair baseline on every kind of workload, in float32 and float64.

Run as `python -m benchmarks.suite [--only TEXT] [--seed N] [--policies] [--quick]`, on a CPU or a GPU. Each side of a
row has a fresh process, so first calls and peak memory are its own. It fails if two sides compute different things.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import subprocess
import sys
from typing import Any

import numpy as np

from benchmarks import measure
from benchmarks.baselines.lq import Chain
from benchmarks.rows import kernels, policies, studies
from benchmarks.rows.command import command
from benchmarks.rows.row import Row, agree

PRECISIONS = ("float32", "float64")


def rows(seed: int) -> list[Row]:
    """One factor varied at a time from the paper's study, then random combinations."""
    study, paper = studies.study, Chain()
    return [
        study(paper, 4, 11, 100, "paths", jax_too=True),
        study(Chain(rate=2.0), 4, 11, 100, "paths"),
        study(Chain(rate=200.0, jump_std=0.05), 4, 10, 100, "paths"),
        study(Chain(1, 1), 16, 9, 100, "paths"),
        study(Chain(6, 2), 8, 9, 100, "paths"),
        study(Chain(10, 10), 10, 8, 50, "paths"),
        study(Chain(24, 24), 24, 7, 16, "paths"),
        study(Chain(78, 26), 78, 6, 4, "paths"),
        study(Chain(200, 200), 200, 4, 2, "paths"),
        study(paper, 1000, 10, 1, "paths"),
        study(paper, 4, 3, 10_000, "paths"),
        study(paper, 4, 11, 100, "auto"),
        study(Chain(1, 1), 4, 6, 100, "auto"),
        study(Chain(10, 4), 8, 8, 100, "auto"),
        study(Chain(24, 24), 24, 8, 16, "auto"),
        study(Chain(78, 78), 78, 8, 2, "auto"),
        study(Chain(200, 50), 200, 8, 1, "auto"),
        study(paper, 4, 11, 1, "auto"),
        study(paper, 40, 4, 10_000, "auto"),
        studies.replanning(Chain(20, 10, steps=50), 1000, 20),
        study(paper, 4, 11, 100, "auto", own_vmap=True),
        study(Chain(rate=2.0), 4, 10, 100, "auto", own_vmap=True),
        kernels.riccati(3, 1000),
        kernels.riccati(10, 1000),
        kernels.plan(3),
        kernels.plan(78),
        kernels.evaluate(3),
        kernels.evaluate(78),
        kernels.simulate(paper, 50_000, jax_too=True),
        kernels.simulate(paper, 100),
        kernels.simulate(Chain(rate=2.0), 50_000),
        kernels.simulate(Chain(24, 8), 10_000),
        kernels.simulate_grid(50_000),
        kernels.simulate_neural(12, 10_000),
        policies.network(Chain(12, 12), (64, 64), "tanh", 10_000),
        kernels.identify(6, 2000),
        command(),
        *(_random_row(np.random.default_rng([seed, index])) for index in range(3)),
    ]


def _random_row(rng: np.random.Generator) -> Row:
    """A study of random sizes that takes the baselines a second or two."""
    n = int(np.exp(rng.uniform(0, np.log(40))) + 0.5)
    chain = Chain(
        n, int(rng.integers(1, n + 1)), rng.choice([0.0, 0.0, 3.0, 100.0]), 0.1, int(rng.choice([30, 70, 150]))
    )
    first, phases = int(rng.integers(4, 12)) + n, int(rng.integers(5, 11))
    runs = max(1, int(2e8 / (n * (1 + n / 20) * chain.steps * (first * 2**phases + 50 * phases * n))))
    row = studies.study(chain, first, phases, runs, str(rng.choice(["paths", "auto"])))
    return row._replace(name=f"{row.name}, {chain.steps} steps (random)")


def quick_rows() -> list[Row]:
    """Each kind of row, small."""
    small = Chain(2, 1, steps=20)
    return [
        studies.study(small, 8, 2, 32, "auto", jax_too=True),
        studies.study(Chain(2, 1, 2.0, steps=20), 8, 3, 32, "paths", own_vmap=True),
        studies.replanning(small, 10, 8),
        kernels.riccati(2, 4),
        kernels.plan(2),
        kernels.evaluate(2),
        kernels.simulate(small, 2000, jax_too=True),
        kernels.simulate_grid(2000),
        kernels.simulate_neural(4, 1000, rounds=4),
        policies.network(Chain(2, 2), (64, 64), "tanh", 1000),
        policies.radial_basis(Chain(2, 1), 8, 1000),
        kernels.identify(2, 20),
    ]


def _check(row: Row) -> bool:
    """Whether every side finds the same, with no timing."""
    ours, *others = (
        program.findings(program.run())
        for program in (build("float32") for build in (row.ours, *row.baselines.values()))
    )
    return all(agree(ours, theirs) for theirs in others)


def _work(row: Row, side: str, precision: str) -> dict[str, Any]:
    program = (row.ours if side == "jaxlc" else row.baselines[side])(precision)
    first, warm, result = measure.timed(program.run, compiles=program.compiles)
    memory = max(measure.peak_memory(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024e-9)
    return {"first": first, "warm": warm, "memory": memory, "findings": program.findings(result)}


def _measured(index: int, side: str, precision: str) -> dict[str, Any]:
    worker = [sys.executable, "-m", "benchmarks.suite", *sys.argv[1:], "--worker", str(index), side, precision]
    environment = os.environ | {"JAX_ENABLE_X64": str(int(precision == "float64")), "JAX_ENABLE_COMPILATION_CACHE": "0"}
    return json.loads(subprocess.run(worker, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def _compare(index: int, row: Row) -> bool:
    """Print the row. A float32 run has to beat the baselines of both precisions."""
    sides = [(name, "float64") for name in row.baselines] + [(name, "float32") for name in row.single]
    theirs = {side: _measured(index, *side) for side in sides}
    cells, same = [row.name], True
    for precision in PRECISIONS:
        ours = _measured(index, "jaxlc", precision)
        same &= all(agree(ours["findings"], found["findings"]) for found in theirs.values())
        best = min((side for side in sides if precision in (side[1], "float32")), key=lambda side: theirs[side]["warm"])
        cells += [
            f"{best[0]} f{best[1][-2:]} {measure.seconds(theirs[best]['warm'])}",
            f"{measure.seconds(ours['warm'])} ({ours['first']:.1f} s, {ours['memory']:.1f} GB)",
            f"**{theirs[best]['warm'] / ours['warm']:.3g}x**",
        ]
    print(measure.table_row(cells) + ("" if same else " THE RESULTS DIFFER"), flush=True)
    others = (
        f"{name} f{bits[-2:]} {measure.seconds(found['warm'])} (first {found['first']:.1f} s)"
        for (name, bits), found in theirs.items()
    )
    print("    all baselines:", ", ".join(others), file=sys.stderr, flush=True)
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that the sides agree, at small sizes")
    parser.add_argument("--only", default="", help="run the rows whose name holds this text")
    parser.add_argument("--seed", type=int, default=0, help="draws the random rows")
    parser.add_argument("--policies", action="store_true", help="run the table of the caller's own policies instead")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    table = policies.rows() if arguments.policies else rows(arguments.seed)
    if arguments.worker:
        index, side, precision = arguments.worker
        print(json.dumps(_work(table[int(index)], side, precision)))
        return
    if arguments.quick:
        differing = [row.name for row in quick_rows() if not _check(row)]
        sys.exit(f"the results differ: {'; '.join(differing)}" if differing else print("every row agrees"))
    script = "from benchmarks.measure import hardware; print(hardware())"  # apart, so that this process holds no GPU
    subprocess.run([sys.executable, "-c", script], check=True)
    columns = [
        text for bits in PRECISIONS for text in ("fastest baseline", f"jaxlc {bits} (first call, peak)", "ratio")
    ]
    print(measure.table_row(["workload", *columns]), measure.table_row(["---"] * 7), sep="\n", flush=True)
    chosen = [(index, row) for index, row in enumerate(table) if arguments.only in row.name]
    if not all([_compare(index, row) for index, row in chosen]):
        sys.exit("the results differ in the rows marked")


if __name__ == "__main__":
    main()
