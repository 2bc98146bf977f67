"""The one learning loop: plan, play, refit, in a single `lax.scan` over phases."""

from __future__ import annotations

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.learning.course import Course, Record, course_of
from jaxlc.learning.learner import Learner
from jaxlc.learning.referee import Optimum, batch_sizes, gap_of, is_affine, optimum_of, play, with_engine
from jaxlc.learning.result import Result
from jaxlc.learning.state import State
from jaxlc.model.policies import as_policy
from jaxlc.model.problem import Problem
from jaxlc.numerics.random import Stream, key_or_default
from jaxlc.numerics.xla import entry
from jaxlc.simulation.scheme import discretise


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
    return _learn(problem, learner, course=course, key=key_or_default(key))


class _Carry(NamedTuple):
    state: State
    code: Array
    idle: Array  # episodes since the last action
    kept: Array  # the recorded estimates, and a spare slot


def run(problem: Problem, learner: Learner, course: Course, key: Array, optimum: Optimum | None = None) -> Result:
    """`learn` for checked arguments. Runs of one problem can share their `optimum`."""
    n, k, phases = problem.n, problem.k, len(course.batches)
    optimal, floor = optimum_of(problem, learner) if optimum is None else optimum
    truth, stream = discretise(problem), Stream.of(key)
    true_theta = jnp.concatenate([problem.dynamics.A, problem.dynamics.B], axis=1)  # type: ignore[list-item]
    settled: list[Course] = []

    def phase(carry: _Carry, inputs: Any) -> tuple[_Carry, Any]:
        state, (batch, slot) = carry.state, inputs
        own = stream.branch(state.phase)
        policy = as_policy(learner.policy(state, jnp.stack(own.branch(0))), problem)
        screen, model = learner.estimator.screen(state), discretise(state.problem)
        settled.append(with_engine(course, problem, is_affine(problem, policy), screen is not None))
        gap = gap_of(problem, optimal, policy, own.branch(1))
        latest = play(settled[-1], truth, model, optimal, policy, screen, own.branch(2), batch)
        chex.assert_trees_all_equal_shapes(latest, state.pooled)
        updated = learner.absorb(state, model, latest, batch[0], policy)

        code = jnp.int32(0)
        for failure, values in (3, updated.theta), (2, jnp.diagonal(latest.gram)), (1, gap):
            code = jnp.where(jnp.isfinite(values).all(), code, failure)
        alive, code = carry.code == 0, jnp.where(carry.code == 0, code, carry.code)
        # A failed run goes on with its last sound estimate, so that it cannot slow the runs beside it.
        updated = jax.tree.map(lambda new, old: new if new is old else jnp.where(code == 0, new, old), updated, state)
        idle = jnp.where(jnp.diagonal(latest.gram)[n : n + k].any(), 0.0, carry.idle + batch[0])
        theta = jnp.where(alive, state.theta, jnp.nan)
        squares = ((theta - true_theta) ** 2).sum(0)
        return _Carry(updated, code, idle, carry.kept.at[slot].set(theta)), (
            jnp.where(code == 0, gap, jnp.inf),
            squares,
        )

    sizes = batch_sizes(course)
    slots = np.searchsorted(course.recorded, np.arange(phases)).astype(np.int32)
    start = _Carry(learner.init(problem), jnp.int32(0), jnp.zeros(()), jnp.zeros((len(course.recorded) + 1, n, n + k)))
    end, (gap, squares) = lax.scan(phase, start, (sizes, slots))

    def error(columns: slice) -> Array:
        size = (true_theta[:, columns] ** 2).sum()
        relative = jnp.sqrt(squares[:, columns].sum(1) / jnp.where(size > 0, size, 1.0))
        return jnp.where(jnp.isnan(relative), jnp.inf, relative)

    final = jnp.where(end.code == 0, end.state.theta, jnp.nan)
    return Result(
        gap=gap,
        regret=jnp.cumsum(gap * sizes[0]),
        error_A=error(slice(n)),
        error_B=error(slice(n, None)),
        A=end.kept[:-1, :, :n],
        B=end.kept[:-1, :, n:],
        final_A=final[:, :n],
        final_B=final[:, n:],
        optimal_cost=optimal.value,
        floor=floor,
        code=end.code,
        stalled=(end.code == 0) & (end.idle >= sizes[0].sum() / 4) & (gap[-1] > floor),
        course=settled[-1],
    )


_learn = entry(run, static=("course",))
