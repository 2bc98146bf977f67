"""Workloads that learn: `study`, and `learn` under the caller's own `vmap`."""

from __future__ import annotations

import dataclasses
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import threadpoolctl

from benchmarks.baselines import lq, with_numpy
from benchmarks.baselines.lq import Chain
from benchmarks.rows.row import Builder, Findings, Program, Row, exactly, on_average


def _findings(n: int, gap: Any, error: Any) -> Findings:
    """The guess's gap, and the error of A in the last phase."""
    return exactly(gap[0, 0], tolerance=1e-3) + on_average(np.log(np.asarray(error)[:, -1]), 1.2 / n)


def _ours(chain: Chain, batches: Sequence[int], runs: int, engine: str, own_vmap: bool, pooled: bool) -> Builder:
    def build(precision: str) -> Program:
        import jax

        import jaxlc as lc

        learner = lc.Learner(
            *np.hsplit(chain.guess, [chain.n]),
            schedule=lc.schedules.Explicit(batches),
            estimator=lc.estimators.Ridge(lq.RIDGE, pooled=pooled, centre="zero"),
            exploration=lc.exploration.Greedy(),
        )
        problem, keys = chain.problem(), jax.random.split(jax.random.key(0), runs)
        settings: dict[str, Any] = {"episodes": sum(batches), "engine": engine}
        mapped = jax.jit(jax.vmap(lambda key: lc.learn(problem, learner, key=key, **settings)))
        return Program(
            lambda: mapped(keys) if own_vmap else lc.study(problem, learner, runs=runs, **settings),
            lambda result: _findings(chain.n, result.gap, result.error_A),
        )

    return build


def baseline(name: str, chain: Chain, batches: Sequence[int], runs: int) -> Builder:
    """Algorithm 1 around the rollout of "NumPy", "Numba", "diffrax" or "scan"."""

    def build(precision: str) -> Program:
        case = dataclasses.replace(chain, dtype=np.dtype(precision).type)
        if name == "NumPy":
            rollout = with_numpy.rollout(case)
        elif name == "Numba":
            from benchmarks.baselines import with_numba

            rollout = with_numba.rollout(case)
        else:
            from benchmarks.baselines import with_jax

            rollout = with_jax.rollout(case, with_jax.by_diffrax if name == "diffrax" else with_jax.by_scan)
        return Program(
            lambda: lq.study(case, rollout, batches, runs),
            lambda found: _findings(chain.n, found["gap"], found["error_A"]),
            name != "NumPy",
        )

    return build


def study(
    chain: Chain, first: int, phases: int, runs: int, engine: str, *, own_vmap: bool = False, jax_too: bool = False
) -> Row:
    """Algorithm 1 on a chain. Numba's scalar loops are left out past 24 states, where BLAS is several times faster."""
    batches = lq.doubling(first, phases)
    names = ["NumPy", *["Numba"] * (chain.n <= 24), *["diffrax", "scan"] * jax_too]
    jumps = f", {chain.rate * chain.dt:.2g} jumps a step" if chain.rate else ""
    return Row(
        f"{'`vmap` of `learn`' if own_vmap else '`study`'}, {engine}: n={chain.n}, k={chain.k}{jumps}, "
        f"{runs:,} x {sum(batches):,} episodes",
        _ours(chain, batches, runs, engine, own_vmap, False),
        {name: baseline(name, chain, batches, runs) for name in names},
        ("NumPy",) * (chain.n >= 10) + ("diffrax", "scan") * jax_too,
    )


def _one_run(chain: Chain, episodes: int, seed: int) -> dict[str, np.ndarray]:
    with threadpoolctl.threadpool_limits(1):
        return lq.study(chain, with_numpy.rollout(chain, cores=1), [1] * episodes, 1, seed, pooled=True)


def replanning(chain: Chain, episodes: int, runs: int) -> Row:
    """A pooled fit and a new plan after every episode. The baseline gives each run a process, on every core."""

    def in_processes(precision: str) -> Program:
        def run() -> list[dict[str, np.ndarray]]:
            with ProcessPoolExecutor(lq.CORES, multiprocessing.get_context("spawn")) as pool:
                return list(pool.map(_one_run, [chain] * runs, [episodes] * runs, range(runs)))

        def findings(found: list[dict[str, np.ndarray]]) -> Findings:
            return _findings(chain.n, *(np.concatenate([one[name] for one in found]) for name in ("gap", "error_A")))

        return Program(run, findings, compiles=False)

    name = f"`study`, replanning after every episode: n={chain.n}, k={chain.k}, {runs} x {episodes:,} episodes"
    return Row(name, _ours(chain, [1] * episodes, runs, "auto", False, True), {"NumPy": in_processes})
