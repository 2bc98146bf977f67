"""Many independent runs of one learner on one problem."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array

from jaxlc.learning.course import Record, course_of
from jaxlc.learning.learner import Learner
from jaxlc.learning.referee import optimum_of
from jaxlc.learning.result import Result
from jaxlc.model import validation as check
from jaxlc.model.functions import replace
from jaxlc.model.problem import Problem
from jaxlc.numerics.random import key_or_default
from jaxlc.studies.chunks import chunk_function


def study(
    problem: Problem,
    learner: Learner,
    *,
    episodes: int,
    runs: int = 100,
    key: Array | None = None,
    engine: str = "auto",
    record: Record = None,
) -> Result:
    """`runs` independent runs of `learn`, on every core. Run i uses `jax.random.fold_in(key, i)`."""
    course, runs, key = (
        course_of(problem, learner, episodes, engine, record),
        check.count("runs", runs),
        key_or_default(key),
    )
    cores, x64 = len(os.sched_getaffinity(0)), jax.config.jax_enable_x64
    size = min(64, -(-runs // cores))
    optimum = None if problem.cost.quadratic else optimum_of(problem, learner)
    compiled = chunk_function().lower(problem, learner, course, key, np.zeros(size, np.uint32), optimum).compile()

    def chunk(first: int) -> Result:
        with jax.enable_x64(x64):
            return jax.device_get(
                compiled(problem, learner, key, np.arange(first, first + size, dtype=np.uint32), optimum)
            )

    with ThreadPoolExecutor(cores) as pool:
        result = jax.tree.map(lambda *parts: np.concatenate(parts)[:runs], *pool.map(chunk, range(0, runs, size)))
    return replace(result, optimal_cost=result.optimal_cost[0], floor=result.floor[0])
