"""A chunk of runs: the one compiled function that every executor calls."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
from jax import Array

from jaxlc.learning.course import Course
from jaxlc.learning.learner import Learner
from jaxlc.learning.loop import run
from jaxlc.learning.referee import Optimum
from jaxlc.learning.result import Result
from jaxlc.model.problem import Problem
from jaxlc.numerics.batching import on_cpu


def _chunk(
    problem: Problem, learner: Learner, course: Course, key: Array, runs: Array, optimum: Optimum | None
) -> Result:
    return jax.vmap(lambda index: run(problem, learner, course, jax.random.fold_in(key, index), optimum))(runs)


@functools.cache
def chunk_function() -> Callable[..., Result]:
    """The jitted `(problem, learner, course, key, runs, optimum) -> Result`. Run i uses `fold_in(key, i)`."""
    options = {"xla_cpu_prefer_vector_width": 512} if on_cpu() else None
    return jax.jit(_chunk, static_argnames="course", compiler_options=options)
