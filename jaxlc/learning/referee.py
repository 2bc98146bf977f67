"""The side of a run that knows the truth: it plays a learner's policy on the true system, and scores it."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.evaluation.affine import affine_gap
from jaxlc.evaluation.gap import sampled_gap
from jaxlc.learning.course import Course
from jaxlc.learning.learner import Learner
from jaxlc.model.functions import replace
from jaxlc.model.policies import Dithered, Plan, Policy
from jaxlc.model.problem import Problem
from jaxlc.model.quadratic import tabulated
from jaxlc.model.timeline import just_after
from jaxlc.numerics.compiling import entry
from jaxlc.numerics.dense import apply, matmul
from jaxlc.numerics.lanes import solve_one
from jaxlc.numerics.random import Stream, key_or_default
from jaxlc.numerics.xla import on_cpu
from jaxlc.planning.dispatch import default_planner, plan, require_value
from jaxlc.planning.lq import LQPlan, LQPlanner
from jaxlc.planning.planner import Planner
from jaxlc.simulation.collapsed_engine import collapsed_statistics
from jaxlc.simulation.gains import Gains, gain_table
from jaxlc.simulation.path_engine import MAX_BATCH, path_statistics
from jaxlc.simulation.rollout import tile_size
from jaxlc.simulation.scheme import Scheme
from jaxlc.simulation.statistics import Mismatch, Screen, Statistics

_COLLAPSE_FROM = 4  # episodes a phase, for each state, from which the collapsed engine is the faster


class Optimum(NamedTuple):
    """The true system's plan, and the gap that the learner's planner leaves even when it knows the truth."""

    plan: Plan
    floor: Array


def optimum_of(problem: Problem, learner: Learner, order: int = 0) -> Optimum:
    """What gaps are measured against. It depends on no run's key, so a study needs it once."""
    planner = learner.planner_for(problem)
    if not isinstance(planner, LQPlanner):
        _scoring_planner(problem, planner).check(problem)
    optimum = _optimum(problem, learner, order=order)
    if not isinstance(planner, LQPlanner):
        require_value(optimum.plan, planner)
        return optimum
    if is_plain(problem):
        return optimum
    return optimum._replace(plan=_with_value(optimum.plan, plan(problem, planner).value))


def is_plain(problem: Problem) -> bool:
    """Whether an LQ problem has been `surveyed`, and its lean table also gives its optimal cost."""
    gentle = problem.resolution.depth in (0, 1, 2) and problem.resolution.convex
    return gentle and not problem.has_offset and problem.timeline is None


@jax.jit
def _with_value(lean: LQPlan, value: Array) -> LQPlan:
    """If there is no optimal cost, there are no gaps either."""
    return replace(lean, value=value, gains=jnp.where(jnp.isfinite(value), lean.gains, jnp.nan))


@entry
def _optimum(problem: Problem, learner: Learner) -> Optimum:
    planner, key = learner.planner_for(problem), key_or_default(None)
    if isinstance(planner, LQPlanner):
        return Optimum(planner.for_learning().solve(problem, key), jnp.zeros(()))
    best_plan = _scoring_planner(problem, planner).solve(problem, jax.random.fold_in(key, 1))
    own = learner.phase_planner(problem).solve(problem, key)
    return Optimum(best_plan, gap_of(problem, best_plan, own, Stream.of(key)))


def _scoring_planner(problem: Problem, planner: Planner) -> Planner:
    """The planner whose plan for the true system scores the policies of a learner with this `planner`."""
    exact = default_planner(problem)
    return exact if isinstance(exact, LQPlanner) else planner.reference() or planner


def is_affine(problem: Problem, policy: Policy) -> bool:
    """Whether the problem is LQ and the policy affine, dither aside."""
    core = policy.plan if isinstance(policy, Dithered) else policy
    return core.affine and problem.cost.quadratic and not problem.dynamics.controlled


def _gains(problem: Problem, policy: Policy, optimal: LQPlan) -> Gains:
    """The tables of a policy that `is_affine`, at the times of the `optimal` plan."""
    times = optimal.times
    if isinstance(policy, LQPlan) and policy.mesh == optimal.mesh and policy.gains.shape == optimal.gains.shape:
        return Gains(policy.gains)
    if not isinstance(policy, Dithered):
        feedback = policy.feedback
        return Gains(gain_table(feedback, times, problem.has_offset or feedback.offset is not None, just_after(times)))
    K = _gains(problem, policy.plan, optimal).K
    form = tabulated(problem, just_after(times), K.shape[-1] > problem.n)
    response = -jax.vmap(solve_one, (0, None))(form.R, jnp.eye(problem.k))
    if policy.trust is not None:
        priced = K if form.N is None else K - matmul(response, form.N.mT)
        K = K + apply(matmul(response, matmul(jnp.eye(problem.k)[None] - policy.trust[None], form.R)), priced)
    return Gains(K, matmul(response, policy.scale[None]))


def gap_of(problem: Problem, optimal: Plan, policy: Policy, stream: Stream) -> Array:
    """J(policy) - J*: exact for an affine policy on an LQ problem, and else the mean advantage on fresh episodes."""
    if isinstance(optimal, LQPlan) and is_affine(problem, policy):
        return affine_gap(problem, optimal.times, optimal.lengths, optimal.gains, _gains(problem, policy, optimal))
    return sampled_gap(problem, optimal, policy, stream)


def with_engine(course: Course, problem: Problem, affine: bool, screened: bool) -> Course:
    """`course` with the engine that it asks for, if that is valid, or with the faster valid one for "auto"."""
    obstacles = {
        "the problem has jumps": problem.dynamics.jumps is not None,
        "the policy is not affine": not affine,
        "the estimator screens single steps": screened,
    }
    obstacle = next((reason for reason, holds in obstacles.items() if holds), None)
    if course.engine == "collapsed" and obstacle:
        raise ValueError(f"engine='collapsed' needs an affine policy and Gaussian noise, but {obstacle}: use 'paths'")
    engine = course.engine
    if engine == "auto":
        large = sum(course.batches) >= _COLLAPSE_FROM * problem.n * len(course.batches)
        engine = "collapsed" if large and not obstacle else "paths"
    if engine == "paths" and max(course.batches) > MAX_BATCH:
        raise ValueError(
            f"episodes makes a phase of {max(course.batches):,}, but the path engine plays at most {MAX_BATCH:,} in one"
            + (f", and {obstacle}" if obstacle else ": use engine='collapsed'")
        )
    return dataclasses.replace(course, engine=engine)


class Batch(NamedTuple):
    """A phase of `size` episodes, a float. The path engine plays those from `first` up to `stop`, both uint32."""

    size: Any
    first: Any
    stop: Any

    def shares(self, problem: Problem, course: Course, most: int) -> list[Batch]:
        """This known batch in at `most` so many parts, whose statistics add up to its own."""
        tile = _tile(problem, course.batches)
        tiles = -(-int(self.stop) // tile) if course.engine == "paths" else 1
        firsts = np.unique(np.arange(most) * tiles // most * tile).astype(np.uint32)
        return [Batch(self.size, first, stop) for first, stop in zip(firsts, [*firsts[1:], self.stop])]


def play(
    course: Course,
    truth: Scheme,
    model: Scheme,
    optimal: Plan,
    policy: Policy,
    screen: Screen | None,
    stream: Stream,
    batch: Batch,
) -> Statistics:
    """The statistics of a `batch` of episodes on the true system, with residuals against `model`."""
    problem, mismatch = truth.problem, Mismatch.of(truth, model)
    played: Policy | Gains = policy
    if isinstance(optimal, LQPlan) and is_affine(problem, policy):
        played = jax.tree.map(optimal.at_steps, _gains(problem, policy, optimal))
        if course.engine == "collapsed":
            return collapsed_statistics(truth, played, mismatch, stream, batch.size)
    tile = _tile(problem, course.batches)
    return path_statistics(truth, played, mismatch, screen, stream, (batch.first, batch.stop), tile)


def _tile(problem: Problem, batches: tuple[int, ...]) -> int:
    """The tile that wastes least: a small one pays more for each step, and a large one pads the small phases."""
    sizes, largest = np.array(batches, np.int64), tile_size(problem, MAX_BATCH)
    tiles = [1 << power for power in range(largest.bit_length())]
    # What a tile costs besides its paths, in paths. On an accelerator that is a launch for every step.
    overhead = max(48 / problem.n**0.5, min(2 * problem.n, 96)) if on_cpu() else 2048
    return min(tiles, key=lambda tile: int((-(-sizes // tile)).sum()) * (tile + overhead))
