"""What a study computes, apart from where and in what pieces."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array

from jaxlc.learning.course import Course, Record, course_of
from jaxlc.learning.learner import Learner
from jaxlc.model import validation as check
from jaxlc.model.functions import Function
from jaxlc.model.problem import Problem
from jaxlc.numerics.random import is_typed_key, key_or_default
from jaxlc.planning.lq import LQPlanner
from jaxlc.planning.lq_refinement import surveyed
from jaxlc.studies.settings import THREEFRY, RunSettings

MAX_RUNS = 10**9

Draw = Callable[[Array, Problem, Learner], tuple[Problem, Learner]]


class Task(NamedTuple):
    """The checked arguments of `study`. The key is held as its words and the name of its generator."""

    problem: Problem
    learner: Learner
    draw: Function | None
    course: Course
    runs: int
    key: np.ndarray
    generator: str
    settings: RunSettings
    riccati: bool  # whether the learner plans by the Riccati equation

    @property
    def precision(self) -> str:
        """ "float64" or "float32"."""
        return "float64" if self.settings.caller.enable_x64 else "float32"


def task_of(
    problem: Problem,
    learner: Learner,
    episodes: int,
    runs: int,
    key: Array | None,
    engine: str,
    record: Record,
    draw: Draw | None,
) -> Task:
    """Check a study's arguments."""
    key = key_or_default(key)
    if not check.known(problem, learner, key):
        raise TypeError("study runs on the host, so it cannot be traced: under jit or vmap, use jaxlc.learn")
    words, generator = _words_and_generator(key)
    settings = RunSettings.current()
    with settings.applied():
        course = course_of(problem, learner, episodes, engine, record)
        problem = surveyed(problem, measure=draw is None)  # a drawn system may be faster than its example
        return Task(
            problem,
            learner,
            None if draw is None else _read(draw, problem, learner),
            course,
            check.count("runs", runs, most=MAX_RUNS),
            words,
            generator,
            settings,
            isinstance(learner.planner_for(problem), LQPlanner),
        )


def _words_and_generator(key: Array) -> tuple[np.ndarray, str]:
    if not is_typed_key(key) and key.shape == (2,):  # such as the default key, whatever JAX's default generator is
        return np.asarray(key), THREEFRY
    return np.asarray(jax.random.key_data(key)), str(jax.random.key_impl(key))


def _read(draw: Draw, problem: Problem, learner: Learner) -> Function:
    def arrays(drawn: object) -> object:
        if not isinstance(drawn, tuple) or len(drawn) != 2 or not all(map(isinstance, drawn, (Problem, Learner))):
            raise TypeError(f"draw must return a pair (problem, learner), but returns {drawn!r:.60}")
        return eqx.filter(drawn, eqx.is_array)

    function, key = Function("draw", draw), jax.eval_shape(lambda: jax.random.key(0, impl=THREEFRY))
    return function.read(function.traced("draw", key, problem, learner, result=arrays))
