"""One large run on several cores. XLA would leave all but one idle, so threads share out each of its phases."""

from __future__ import annotations

import functools
import operator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array

from jaxlc.learning import stages
from jaxlc.learning.course import Course
from jaxlc.learning.learner import Learner
from jaxlc.learning.referee import Batch, Optimum, optimum_of
from jaxlc.learning.result import Result
from jaxlc.model.problem import Problem
from jaxlc.numerics.compiling import entry
from jaxlc.simulation.statistics import Statistics
from jaxlc.studies.settings import RunSettings

_begin, _conclude = entry(stages.begin, ("course",)), entry(stages.conclude, ("course",))
_choose, _refit = entry(stages.choose), entry(stages.refit)
_score, _observe = entry(stages.score, side_by_side=True), entry(stages.observe, ("course",), side_by_side=True)


def run_with_crew(
    problem: Problem, learner: Learner, course: Course, key: Array, optimum: Optimum | None, members: int
) -> Result:
    """`learning.loop.run`, to rounding. This many `members` play each phase, while the caller finds its gap."""
    match, carry = _begin(problem, learner, key, course=course)
    settings, phases, records, n = RunSettings.current(), stages.Phase.all_of(course), [], problem.n

    def solve() -> Optimum:
        with settings.applied():
            return jax.block_until_ready(optimum or optimum_of(problem, learner, order=n))

    def observe(move: stages.Move, course: Course, share: Batch) -> Statistics:
        with settings.applied():
            return jax.device_get(_observe(match, solved.result(), move, share, course=course, order=n))

    with ThreadPoolExecutor(members, "jaxlc-crew") as crew:
        solved = crew.submit(solve)  # while the learner makes its first plan
        for index in range(len(course.batches)):
            phase = jax.tree.map(operator.itemgetter(index), phases)
            move = jax.block_until_ready(_choose(match, carry.state, order=n))
            settled = stages.engine_for(match, move, course)
            shares = phase.batch.shares(problem, settled, members)
            if index == 0 and len(shares) > 1:  # compile on no episodes, or each member would do it for itself
                observe(move, settled, phase.batch._replace(stop=np.uint32(0)))
            parts = crew.map(functools.partial(observe, move, settled), shares)
            gap = _score(match, solved.result(), move, order=n)
            latest = jax.tree.map(lambda *sums: functools.reduce(np.add, sums), *parts)
            carry, record = _refit(match, carry, move, gap, latest, phase)
            records.append(record)
    stacked = jax.tree.map(lambda *rows: np.stack(rows), *records)
    return _conclude(match, solved.result(), carry, stacked, course=settled)
