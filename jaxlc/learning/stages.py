"""The stages of a run, as pure functions: begin; in each phase choose, score, observe and refit; conclude."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.learning.course import Course
from jaxlc.learning.learner import Learner
from jaxlc.learning.referee import Batch, Optimum, gap_of, is_affine, play, with_engine
from jaxlc.learning.result import Result
from jaxlc.learning.state import State
from jaxlc.model.callables import as_policy
from jaxlc.model.policies import Policy
from jaxlc.model.problem import Problem
from jaxlc.model.purity import call_pure
from jaxlc.numerics.random import Stream
from jaxlc.simulation.path_engine import MAX_BATCH
from jaxlc.simulation.scheme import Scheme, discretise
from jaxlc.simulation.statistics import Screen, Statistics


class Match(NamedTuple):
    """What stays fixed through a run."""

    learner: Learner
    key: Array
    truth: Scheme

    @property
    def problem(self) -> Problem:
        """The true system."""
        return self.truth.problem


class Carry(NamedTuple):
    """What one phase hands to the next."""

    state: State
    code: Array
    idle: Array  # episodes since the last action
    kept: Array  # the recorded estimates, and a spare slot


class Phase(NamedTuple):
    """A phase's episodes, and its place among the recorded estimates."""

    batch: Batch
    slot: Any

    @classmethod
    def all_of(cls, course: Course) -> Phase:
        """Every phase, along a first axis."""
        sizes = np.array(course.batches, np.int64)
        stops = np.minimum(sizes, MAX_BATCH).astype(np.uint32)
        slots = np.searchsorted(course.recorded, np.arange(len(sizes))).astype(np.int32)
        return cls(Batch(sizes.astype(np.float64), 0 * stops, stops), slots)


class Move(NamedTuple):
    """What the learner brings to a phase, and the phase's random numbers."""

    policy: Policy
    model: Scheme
    screen: Screen | None
    stream: Stream


def begin(problem: Problem, learner: Learner, key: Array, *, course: Course) -> tuple[Match, Carry]:
    """A run before its first phase."""
    kept = jnp.zeros((len(course.recorded) + 1, problem.n, problem.n + problem.k))
    start = Carry(learner.init(problem), jnp.int32(0), jnp.zeros(()), kept)
    return Match(learner, key, discretise(problem)), start


def choose(match: Match, state: State) -> Move:
    """The learner's move in this state."""
    stream, learner = Stream.of(match.key).branch(state.phase), match.learner
    method = functools.partial(type(learner).policy, learner)
    policy = as_policy(call_pure("learner.policy", method, state, jnp.stack(stream.branch(0))), match.problem)
    return Move(policy, discretise(state.problem), learner.estimator.screen(state), stream)


def engine_for(match: Match, move: Move, course: Course) -> Course:
    """`course`, with the engine that plays this kind of move."""
    return with_engine(course, match.problem, is_affine(match.problem, move.policy), move.screen is not None)


def score(match: Match, optimum: Optimum, move: Move) -> Array:
    """The policy's gap."""
    return gap_of(match.problem, optimum.plan, move.policy, move.stream.branch(1))


def observe(match: Match, optimum: Optimum, move: Move, batch: Batch, *, course: Course) -> Statistics:
    """The statistics of a `batch` of this phase's episodes."""
    policy, model, screen, stream = move
    return play(course, match.truth, model, optimum.plan, policy, screen, stream.branch(2), batch)


def refit(
    match: Match, carry: Carry, move: Move, gap: Array, latest: Statistics, phase: Phase
) -> tuple[Carry, tuple[Array, Array]]:
    """The next phase's start, and this one's gap and squared errors."""
    state, n, k = carry.state, match.problem.n, match.problem.k
    chex.assert_trees_all_equal_shapes(latest, state.pooled)
    updated = match.learner.absorb(state, move.model, latest, phase.batch.size, move.policy)
    code = jnp.int32(0)
    for failure, values in (3, updated.theta), (2, jnp.diagonal(latest.gram)), (1, gap):
        code = jnp.where(jnp.isfinite(values).all(), code, failure)
    alive, code = carry.code == 0, jnp.where(carry.code == 0, code, carry.code)
    # A failed run goes on with its last sound estimate, so that it cannot slow the runs beside it.
    updated = jax.tree.map(lambda new, old: new if new is old else jnp.where(code == 0, new, old), updated, state)
    idle = jnp.where(jnp.diagonal(latest.gram)[n : n + k].any(), 0.0, carry.idle + phase.batch.size)
    theta = jnp.where(alive, state.theta, jnp.nan)
    record = jnp.where(code == 0, gap, jnp.inf), ((theta - _true_theta(match)) ** 2).sum(0)
    return Carry(updated, code, idle, carry.kept.at[phase.slot].set(theta)), record


def conclude(match: Match, optimum: Optimum, end: Carry, records: tuple[Array, Array], *, course: Course) -> Result:
    """The result, from what `refit` recorded in each phase."""
    (gap, squares), n, sizes = records, match.problem.n, Phase.all_of(course).batch.size

    def error(columns: slice) -> Array:
        size = (_true_theta(match)[:, columns] ** 2).sum()
        relative = jnp.sqrt(squares[:, columns].sum(1) / jnp.where(size > 0, size, 1.0))
        return jnp.where(jnp.isnan(relative), jnp.inf, relative)

    final = jnp.where(end.code == 0, end.state.theta, jnp.nan)
    return Result(
        gap=gap,
        regret=jnp.cumsum(gap * sizes),
        error_A=error(slice(n)),
        error_B=error(slice(n, None)),
        A=end.kept[:-1, :, :n],
        B=end.kept[:-1, :, n:],
        final_A=final[:, :n],
        final_B=final[:, n:],
        optimal_cost=optimum.plan.value,
        floor=optimum.floor,
        code=end.code,
        stalled=(end.code == 0) & (end.idle >= sizes.sum() / 4) & (gap[-1] > optimum.floor),
        course=course,
    )


def _true_theta(match: Match) -> Array:
    return jnp.concatenate([match.problem.dynamics.A, match.problem.dynamics.B], axis=1)  # type: ignore[list-item]
