"""Many independent runs of one learner on one problem."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Generator
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from jaxlc.learning.course import ENGINES, Record
from jaxlc.learning.learner import Learner
from jaxlc.learning.referee import Optimum, is_plain, optimum_of
from jaxlc.model import validation as check
from jaxlc.model.problem import Problem
from jaxlc.numerics.blas import serial_blas
from jaxlc.simulation.stability import require_enough_steps
from jaxlc.studies import sizing
from jaxlc.studies.chunks import Chunk, Job
from jaxlc.studies.executors import Pool, pool_of
from jaxlc.studies.progress import Progress, progress_bar
from jaxlc.studies.result import SHARED, StudyResult
from jaxlc.studies.task import Draw, Task, task_of
from jaxlc.studies.users_code import with_current_classes

if TYPE_CHECKING:
    from jaxlc.studies.store import StoredCase

_GRAIN = 0.5  # seconds of work in a chunk: enough to hide the cost of storing or sending it, and little to lose


def study(
    problem: Problem,
    learner: Learner,
    *,
    episodes: int,
    runs: int = 100,
    key: Array | None = None,
    engine: str = "auto",
    record: Record = None,
    draw: Draw | None = None,
    out: str | os.PathLike[str] | None = None,
    executor: Any = None,
    chunk: int | None = None,
    workers: int | None = None,
    progress: bool | Progress = False,
) -> StudyResult:
    """`runs` independent runs of `learn`, on every core or accelerator. Run i has the key `fold_in(key, i)`.

    Args:
        problem: the true system.
        learner: a `Learner`, or a preset such as `gls`.
        episodes: how many each run plays.
        runs: how many runs. More runs leave the earlier ones as they were.
        key: seeds the study.
        engine: see `learn`.
        record: see `learn`.
        draw: a JAX function `(key, problem, learner) -> (problem, learner)` that gives each run its own system or
            guess. `optimal_cost` and `floor` then have an axis of runs.
        out: a folder in which to store each chunk of runs as it ends, and then result.nc. The same call resumes.
            A folder that has more runs than these keeps them all.
        executor: a Dask `Client`, or any `concurrent.futures` executor, to run the chunks.
        chunk: how many runs to compute, and store, at a time. By default it suits the device and the problem.
        workers: how many chunks run at once. By default, one for each core, accelerator or Dask thread.
        progress: show a bar, or call this function with the number of runs done and the total.
    """
    task = task_of(problem, learner, episodes, runs, key, engine, record, draw)
    sizing.require_room_for_results([task])
    chunk = None if chunk is None else check.count("chunk", chunk)
    pool = pool_of(executor, None if workers is None else check.count("workers", workers))
    if not (isinstance(progress, bool) or callable(progress)):
        raise TypeError(f"progress must be True, False or a function of (done, total), but got {progress!r:.60}")
    task = with_current_classes(task)
    with progress_bar() if progress is True else contextlib.nullcontext(progress or None) as report:
        if out is None:
            return complete(task, pool, chunk=chunk, progress=report)
        from jaxlc.studies import netcdf, resuming, store

        with store.opened(out, [resuming.identity_of(task)]) as (stored,):
            earlier = {} if stored.finished is None else stored.finished.attrs
            descriptions = {name: earlier[name] for name in netcdf.DESCRIPTIONS if name in earlier}
            result = complete(task, pool, stored, chunk, report)
            netcdf.write(Path(out, netcdf.RESULT), [result], descriptions)
            return result.first(task.runs)


def complete(
    task: Task,
    pool: Pool,
    stored: StoredCase | None = None,
    chunk: int | None = None,
    progress: Progress | None = None,
) -> StudyResult:
    """The result of `task`: the `stored` runs, and the others computed and stored.

    It has more runs than `task` asks for if more are stored, so that it can replace a result file without loss.
    """
    if stored is not None and (extent := stored.extent()) > task.runs:
        task = task._replace(runs=extent)
        sizing.require_room_for_results([task])
    runs, optimum = _Runs(task.runs), None
    for earlier in () if stored is None else stored.chunks():
        runs.add(earlier)
    if progress:
        progress(runs.count, task.runs)
    if runs.count < task.runs:
        job = _job(task, pool, chunk)
        optimum = job.optimum
        pool.start(job, math.ceil((task.runs - runs.count) / job.width))
        chunks = _computed(job, pool, runs.missing(), grow=chunk is None)
        with serial_blas(task.problem.n + task.problem.k), contextlib.closing(chunks):
            for fresh in chunks:
                if stored is not None:
                    stored.add(fresh)
                runs.add(fresh)
                if progress:
                    progress(runs.count, task.runs)
    if runs.arrays["code"].all():
        try:
            require_enough_steps(task.problem, (optimum or _optimum(task)).plan)
        except ValueError:
            if stored is not None:
                stored.clear()  # nothing but failures, which must not bar the corrected study from the folder
            raise
    return runs.result(task, {} if stored is None else {"identity": stored.identity})


def _optimum(task: Task) -> Optimum:
    with task.settings.applied():
        return optimum_of(task.problem, task.learner)


def _job(task: Task, pool: Pool, chunk: int | None) -> Job:
    machine, least = pool.machine(), min(chunk or 1, task.runs)
    sizing.require_room_to_run(least * sizing.working_bytes(task), least, machine)
    # A plain LQ optimum costs less to recompute in every call than its own program would to compile.
    optimum = None if task.riccati and is_plain(task.problem) else _optimum(task)
    plan_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(optimum))
    return Job(task, optimum, least if chunk else sizing.width_for(task, machine, pool.workers(), plan_bytes))


def _computed(job: Job, pool: Pool, missing: list[range], grow: bool) -> Generator[Chunk, None, None]:
    """The `missing` runs, as they finish. With `grow`, a chunk takes as many calls of the program as fill `_GRAIN`."""
    left, calls = sum(math.ceil(len(span) / job.width) for span in missing), 1
    pending: set[Future[Chunk]] = set()
    try:
        while missing or pending:
            window = pool.window()
            while missing and len(pending) < window:
                size = job.width * max(1, min(calls, left // window))  # shorter near the end, to finish together
                span, rest = missing[0][:size], missing[0][size:]
                missing[:1] = [rest] if rest else []
                left -= math.ceil(len(span) / job.width)
                pending.add(pool.submit(span.start, span.stop))
            done = pool.finished(pending)
            pending -= done
            for future in sorted(done, key=lambda future: future.exception() is not None):
                chunk = future.result()
                if grow:
                    calls = int(_GRAIN * math.ceil((chunk.stop - chunk.first) / job.width) / (chunk.seconds + 1e-6))
                yield chunk
    finally:
        for future in pending:
            future.cancel()


class _Runs:
    """A result's arrays, filled in as chunks arrive."""

    def __init__(self, runs: int) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.count, self._have = 0, np.zeros(runs, bool)

    def add(self, chunk: Chunk) -> None:
        runs = len(self._have)
        rows = slice(chunk.first, min(chunk.stop, runs))
        size = len(self._have[rows])
        for name, values in chunk.arrays.items():
            if name not in self.arrays:
                self.arrays[name] = np.empty((runs, *values.shape[1:]), values.dtype)
            self.arrays[name][rows] = values[:size]
        self.count += size - int(np.count_nonzero(self._have[rows]))
        self._have[rows] = True

    def missing(self) -> list[range]:
        edges = np.flatnonzero(np.diff(self._have, prepend=True, append=True)).tolist()
        return list(map(range, edges[::2], edges[1::2]))

    def result(self, task: Task, attrs: dict[str, Any]) -> StudyResult:
        fields: dict[str, Any] = dict(self.arrays)
        course = dataclasses.replace(task.course, engine=ENGINES[fields.pop("engine")[0]])
        if task.draw is None:
            fields |= {name: fields[name][0] for name in SHARED}
        attrs = {"key": f"{task.generator} {task.key.tolist()}", "precision": task.precision} | attrs
        return StudyResult(**fields, course=course, details=tuple(attrs.items()))
