"""The one learning loop: plan, play, refit, in a single `lax.scan` over phases."""

from __future__ import annotations

from jax import Array, lax

from jaxlc.learning import stages
from jaxlc.learning.course import Course, Record, course_of
from jaxlc.learning.learner import Learner
from jaxlc.learning.referee import Optimum, is_plain, optimum_of
from jaxlc.learning.result import Result
from jaxlc.model.problem import Problem
from jaxlc.numerics.compiling import entry
from jaxlc.numerics.random import key_or_default
from jaxlc.planning.lq_refinement import surveyed


def learn(
    problem: Problem,
    learner: Learner,
    *,
    episodes: int,
    key: Array | None = None,
    engine: str = "auto",
    record: Record = None,
) -> Result:
    """One run of `learner` on `problem`. It is pure, so it composes with `jit` and `vmap`; `study` runs many.

    Args:
        problem: the true system. The learner sees everything but its A and B.
        learner: a `Learner`, or a preset such as `gls`.
        episodes: how many to play. The last phase is cut short to fit.
        key: seeds the run.
        engine: "paths" simulates every episode. "collapsed" draws their statistics exactly in law, at a cost that
            does not depend on the batch, for affine policies under Gaussian noise. "auto" takes the faster valid one.
        record: the phases whose A and B to keep: "all", a list, or how many log-spaced ones (64 by default).
    """
    course = course_of(problem, learner, episodes, engine, record)
    problem = surveyed(problem)
    optimum = None if is_plain(problem) else optimum_of(problem, learner)
    return _learn(problem, learner, course=course, key=key_or_default(key), optimum=optimum)


def run(problem: Problem, learner: Learner, course: Course, key: Array, optimum: Optimum | None = None) -> Result:
    """`learn` for checked arguments. Runs of one problem can share their `optimum`."""
    optimum = optimum_of(problem, learner) if optimum is None else optimum
    match, start = stages.begin(problem, learner, key, course=course)
    settled: list[Course] = []

    def phase(carry: stages.Carry, phase: stages.Phase) -> tuple[stages.Carry, tuple[Array, Array]]:
        move = stages.choose(match, carry.state)
        settled.append(stages.engine_for(match, move, course))
        latest = stages.observe(match, optimum, move, phase.batch, course=settled[-1])
        return stages.refit(match, carry, move, stages.score(match, optimum, move), latest, phase)

    return stages.conclude(match, optimum, *lax.scan(phase, start, stages.Phase.all_of(course)), course=settled[-1])


_learn = entry(run, static=("course",))
