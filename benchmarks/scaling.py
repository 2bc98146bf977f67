"""Large studies: agreement wherever they run, kills, growth with runs and cores, and the command as a whole process.

`python -m benchmarks.scaling [--quick] [SECTION ...]` exits with 1 if any results disagree. Timings never fail it.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import logging
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxlc as lc
from benchmarks.baselines.lq import CORES, Chain
from benchmarks.measure import hardware, peak_memory, seconds, table_row, timed

COMMAND = [sys.executable, "-m", "jaxlc"]


class Row(NamedTuple):
    check: str
    measured: str
    target: str
    agrees: bool = True


def paper_study(runs: int, double: bool = True, x0: float = 0.0, episodes: int = 8188, **options: Any) -> Any:
    """The paper's study, with any of `study`'s options."""
    import jax

    model, (A0, B0) = Chain().problem(), np.hsplit(Chain().guess, 2)
    problem, learner = lc.Problem(model.dynamics, model.cost, model.horizon, x0, scheme="euler"), lc.gls(A0, B0)
    with jax.enable_x64(double):
        return lc.study(problem, learner, episodes=episodes, runs=runs, **options)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """The value of a call in a process that has not yet started JAX."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextlib.contextmanager
def local_cluster(workers: int = 2) -> Iterator[Any]:
    """The client of single-threaded Dask workers, on loopback only."""
    from distributed import Client, LocalCluster

    loopback = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}  # which is also the address of its HTTP routes
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": loopback}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=1, silence_logs=logging.CRITICAL, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


class Saboteur:
    """A `progress` function that kills one worker of a `local_cluster` when the first runs are in."""

    def __init__(self, client: Any) -> None:
        self.victim, self.killed_at = min(client.run(os.getpid).values()), 0

    def __call__(self, done: int, total: int) -> None:
        if done and not self.killed_at:
            os.kill(self.victim, signal.SIGKILL)
            self.killed_at = done


def _on_two_devices(runs: int) -> np.ndarray:
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    return paper_study(runs, workers=2).regret


def agreement(scratch: Path, quick: bool) -> Iterator[Row]:
    runs = 500 if quick else 10**4
    alone = paper_study(runs, workers=1).regret
    others = {"two virtual devices": in_new_process(_on_two_devices, runs)}
    with local_cluster() as client:
        saboteur = Saboteur(client)
        regret = paper_study(runs, executor=client, progress=saboteur).regret
        others[f"two Dask workers, one killed after {saboteur.killed_at:,} runs"] = regret
    for name, regret in others.items():
        difference = np.abs(regret / alone - 1).max()
        yield Row(
            f"{name}, against one thread", f"{runs:,} regrets differ by {difference:.1g}", "rounding", difference < 1e-8
        )


def _survives_kills(command: list[str], folder: Path, delays: list[float]) -> tuple[int, bool]:
    """Start `command` and kill it each delay after its first line, then let it finish.

    Returns how many kills found it running, and whether every chunk that was ever stored stayed as it was.
    """
    kept: dict[Path, tuple[int, int]] = {}
    landed, intact = 0, True
    for delay in *delays, None:
        with subprocess.Popen([*command, "--out", folder], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout is not None
            process.stdout.readline()
            try:
                errors = process.communicate(timeout=delay)[1]
            except subprocess.TimeoutExpired:
                process.kill()
                process.communicate()
                landed += 1
            else:
                if process.returncode:
                    raise RuntimeError(errors.decode())
        now = {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("chunks/*/*.npz")}
        intact, kept = intact and now.items() >= kept.items(), now
    spans = sorted(tuple(map(int, path.stem.split("-"))) for path in kept)
    return landed, intact and all(
        before[1] == after[0] for before, after in itertools.pairwise(spans)
    )  # none done twice


def _loaded(folder: Path) -> Any:
    result: Any = lc.load(folder)
    return result.to_xarray()


def _whole(command: list[Any]) -> float:
    return timed(lambda: subprocess.run(command, check=True, capture_output=True), budget=0, compiles=False).first


def kills(scratch: Path, quick: bool) -> Iterator[Row]:
    count, runs = (2, 2000) if quick else (20, 10**5)
    command = [*COMMAND, "run", "paper", "--runs", str(runs)]
    _whole([*COMMAND, "run", "paper", "--runs", "1000", "--out", scratch / "warm"])
    span, chance = _whole([*command, "--out", scratch / "calm"]) / count, random.Random(0)
    landed, intact = _survives_kills(
        command, scratch / "killed", [chance.uniform(0, 1 + 2 * span) for _ in range(count)]
    )
    same = _loaded(scratch / "killed").equals(_loaded(scratch / "calm"))
    measured = f"{'no chunk' if intact else 'CHUNKS'} lost; the result is {'identical' if same else 'DIFFERENT'}"
    yield Row(f"kill -9 at {landed} random moments of {runs:,} runs", measured, "identical", intact and same)


def _time_and_memory(runs: int, cores: int, out: Path | None) -> tuple[float, float]:
    if cores < CORES:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    paper_study(min(runs, 1000 * cores))
    return timed(lambda: paper_study(runs, out=out), budget=3 * (out is None), compiles=False).warm, peak_memory()


def growth(scratch: Path, quick: bool) -> Iterator[Row]:
    few, two = 200 if quick else 10**4, min(2, CORES)
    small, _ = in_new_process(_time_and_memory, few, two, None)
    large, _ = in_new_process(_time_and_memory, 10 * few, two, None)
    stored, memory = in_new_process(_time_and_memory, 10 * few, two, scratch / "stored")
    single, _ = in_new_process(_time_and_memory, few, 1, None)
    yield Row(
        f"time a run, {10 * few:,} runs against {few:,}",
        f"{large / small / 10:.2f}x ({seconds(large)} in all)",
        "at most 1.2x",
    )
    yield Row(f"peak memory, {10 * few:,} stored runs", f"{memory:.2f} GB", "under 1.5 GB")
    yield Row("time added by storing them", f"{stored / large - 1:.1%}", "under 10%")
    yield Row(f"{two} cores against one", f"{single / small:.2f}x", "at least 1.7x")


def episodes(scratch: Path, quick: bool) -> Iterator[Row]:
    for x0 in 0.0, 5.0:
        for double in False, True:
            result = paper_study(100 if quick else 1000, double, x0, 10**12)
            gaps = np.median(result.gap[:, 15:], axis=0)
            slope = np.polyfit(np.log(result.episodes[14:-1]), np.log(gaps), 1)[0]
            measured, sound = f"slope {slope:.3f}, down to {gaps[-1]:.2g}", abs(slope + 1) < 0.05 and result.ok.all()
            yield Row(f"median gap to 10^12 episodes, x0 = {x0:g}, {result.gap.dtype}", measured, "slope -1", sound)


def command(scratch: Path, quick: bool) -> Iterator[Row]:
    runs, repeats = ("16", 1) if quick else ("100", 5)
    own = [*COMMAND, "run", "paper", "--runs", runs, "--out"]
    _whole([*own, scratch / "first"])
    for cores in [CORES] if quick else sorted({1, CORES}):
        script = [sys.executable, "-m", "benchmarks.baselines.paper_script", runs, str(cores)]
        folders = [(scratch / f"own-{cores}-{i}", scratch / f"script-{cores}-{i}") for i in range(repeats)]
        ours, theirs = np.min([(_whole([*own, one]), _whole([*script, other])) for one, other in folders], axis=0)
        regrets = _loaded(folders[0][0]).regret, np.load(folders[0][1] / "result.npz")["regret"]
        alike = abs(np.log(np.median(regrets[0][:, -1]) / np.median(regrets[1][:, -1]))) < 0.4
        check = f"repeated `jaxlc run paper` into a new folder, against a NumPy script on {cores} of {CORES} cores"
        yield Row(check, f"{seconds(ours)} against {seconds(theirs)}", "faster", alike)
    imports = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True).stderr
    light = b" jax\n" not in imports
    measured = f"{seconds(_whole([*COMMAND, '--help']))}, {'without' if light else 'WITH'} JAX"
    yield Row("`jaxlc --help`", measured, "without JAX", light)
    loading = "import jaxlc", "from jaxlc import Problem, evaluate, learn, plan, simulate, study", "import diffrax"
    *own_times, theirs = (min(_whole([sys.executable, "-c", code]) for _ in range(repeats)) for code in loading)
    measured = " and ".join(f"{time / theirs:.2f}x" for time in own_times)
    yield Row("`import jaxlc`, alone and with its main functions, against `import diffrax`", measured, "at most 1.3x")


SECTIONS = {section.__name__: section for section in (agreement, kills, growth, episodes, command)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all, or if quick the last"
    )
    parser.add_argument("--quick", action="store_true", help="small sizes, whose timings mean nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"no section is named {unknown.pop()}")
    print(f"{hardware()}\n\n{table_row(Row._fields[:3])}\n{table_row(['---'] * 3)}")
    agreed = True
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = scratch  # for the processes that this one starts
        for name in arguments.sections or (["command"] if arguments.quick else SECTIONS):
            for row in SECTIONS[name](Path(scratch), arguments.quick):
                print(table_row(row[:3]) + ("" if row.agrees else " FAILED"), flush=True)
                agreed &= bool(row.agrees)
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
