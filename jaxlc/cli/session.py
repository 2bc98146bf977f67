"""What `jaxlc run` and `jaxlc report` do."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import platformdirs
import tomli_w
import typer

from jaxlc.analysis.excitation import self_exploration
from jaxlc.cli import outputs
from jaxlc.cli.cases import Case
from jaxlc.cli.studyfile import StudyFile, read_study, study_of
from jaxlc.model.functions import replace
from jaxlc.model.policies import Plan
from jaxlc.studies import cache, netcdf, sizing, store
from jaxlc.studies.executors import pool_of
from jaxlc.studies.identity import fingerprint
from jaxlc.studies.progress import progress_bar
from jaxlc.studies.result import StudyResult
from jaxlc.studies.resuming import identity_of
from jaxlc.studies.runner import complete
from jaxlc.studies.settings import THREEFRY
from jaxlc.studies.task import Task, task_of


def run_study(name: str, out: Path | None, scheduler: str | None, **overrides: int | None) -> None:
    """Compute what `out` lacks of the study, and report on it."""
    _cache_compiled_programs()
    study = read_study(name, **overrides)
    folder = Path("results", Path(name).stem) if out is None else out
    with _settings(study.outline.precision), contextlib.ExitStack() as stack:
        with _about(name):
            tasks = list(map(_task, study.cases))
            sizing.require_room_for_results(tasks)
            if scheduler is None:
                sizing.require_room_to_run(max(map(sizing.working_bytes, tasks)), 1, pool_of(None, None).machine())
        client = None if scheduler is None else stack.enter_context(_client(scheduler))
        stored_cases = stack.enter_context(store.opened(folder, list(map(identity_of, tasks)), outputs.NAMES))
        if study.outline.description:
            typer.echo(study.outline.description)
        pool = pool_of(client, None)
        if client is None or any(stored.extent() < task.runs for stored, task in zip(stored_cases, tasks)):
            typer.echo(f"Device: {pool.description()}")  # a cluster answers only once it has a worker
        results, optimal = [], functools.cache(study.cases[0].optimal_policy)
        for index, (case, task, stored) in enumerate(zip(study.cases, tasks, stored_cases)):
            with _about(f"{name} ({case.label})" if len(tasks) > 1 else name):
                if not index or case.problem is not study.cases[index - 1].problem:
                    typer.echo(_exploration(case, case.optimal_policy if index else optimal))
                if len(tasks) > 1:
                    typer.echo(f"Case {index + 1} of {len(tasks)}: {case.label}")
                with progress_bar() as progress:
                    results.append(_labelled(complete(task, pool_of(client, None), stored, progress=progress), case))
        asked = [result.first(task.runs) for result, task in zip(results, tasks)]
        surplus = max((result.runs for result, task in zip(results, tasks) if result.runs > task.runs), default=0)
        document = study.document | {"runs": surplus} if surplus else study.document
        netcdf.write(folder / netcdf.RESULT, results, {"study": tomli_w.dumps(document), "seed": study.outline.seed})
        typer.echo(f"\n{outputs.summaries(asked, study)}\n")
        if surplus:
            typer.echo(f"The folder already had {surplus:,} runs, and its files keep them all.")
        written = outputs.write(folder, results, study, optimal, table=(folder / outputs.TABLE).exists())
    typer.echo(f"Wrote {', '.join([netcdf.RESULT, *written])} in {folder}")


def report_study(folder: Path) -> None:
    """Report on the results in `folder`, whether the command or `study` stored them."""
    _cache_compiled_programs()
    results = netcdf.read(folder)
    folder = folder if folder.is_dir() else folder.parent
    study: StudyFile | None = None
    if "study" in results[0].attrs:
        study = study_of(tomllib.loads(results[0].attrs["study"]))
    typer.echo(f"{outputs.summaries(results, study)}\n")
    with _settings(results[0].attrs["precision"]):
        written = outputs.write(folder, results, study, None, table=True)
    typer.echo(f"Wrote {', '.join(written)} in {folder}")


@contextlib.contextmanager
def _settings(precision: str) -> Iterator[None]:
    """JAX's settings for a study file, whose numbers do not depend on the environment's."""
    with jax.enable_x64(precision == "float64"), jax.default_prng_impl(THREEFRY):
        yield


def _cache_compiled_programs() -> None:
    """Turn on JAX's persistent cache, unless it is set up already or there is nowhere to keep it."""
    with contextlib.suppress(OSError):
        if not jax.config.values["jax_compilation_cache_dir"]:
            folder = platformdirs.user_cache_path("jaxlc", appauthor=False, ensure_exists=True)
            jax.config.update("jax_compilation_cache_dir", str(folder) if os.access(folder, os.W_OK) else None)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextlib.contextmanager
def _about(name: str) -> Iterator[None]:
    """Name the study in the library's complaints."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _task(case: Case) -> Task:
    key: Any = np.array(divmod(case.seed, 2**32), np.uint32)  # jax.random.key(seed), in either precision
    return task_of(case.problem, case.learner, case.episodes, case.runs, key, case.engine, case.record, case.draw)


def _client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise ValueError("--scheduler needs Dask: install jaxlc with its extra, as 'jaxlc[cluster]'") from None
    client = Client(address, set_as_default=False)
    typer.echo(f"Dask cluster at {address}; threads so far: {sum(client.nthreads().values())}")
    return client


def _exploration(case: Case, optimal: Callable[[], Plan]) -> str:
    """Whether the optimal policy explores by itself, in words."""

    def verdict() -> bytes:
        try:
            return repr(self_exploration(case.problem, optimal())).encode()
        except FloatingPointError as error:
            return f"cannot be checked for self-exploration: {error}".encode()

    where = f" at {case.point}" if case.settings else ""
    if case.draw is not None and case.draw.laws.keys() & {"A", "B"}:
        where += " of one drawn system"
    inputs = "self-exploration", fingerprint((case.problem, case.learner.planner)), jax.enable_x64.value
    return f"The optimal policy{where} {cache.remembered(inputs, verdict).decode()}"


def _labelled(result: StudyResult, case: Case) -> StudyResult:
    labels = {"label": case.label, "learner": case.name, "sweep": json.dumps(case.settings), "seed": case.seed}
    return replace(result, details=(*result.details, *labels.items()))
