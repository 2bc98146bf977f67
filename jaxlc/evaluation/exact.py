"""`evaluate` for an affine policy on an LQ problem: refine the time mesh until the cost stops changing."""

from __future__ import annotations

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxlc.evaluation.affine import affine_cost, edges_for
from jaxlc.evaluation.estimate import Estimate
from jaxlc.model import validation as check
from jaxlc.model.functions import Varying, varies, varying_parts
from jaxlc.model.piecewise import as_numbers, holds_functions
from jaxlc.model.policies import Plan, Policy
from jaxlc.model.problem import Problem
from jaxlc.model.timeline import Timeline, subdivided, timeline_of
from jaxlc.numerics.precision import precise_entry

_AIM, _WORST = 3e-4, 2e-3  # relative changes on halving the intervals: small enough to stop, and too large to report
_PARTS = (2, 16, 128)  # into which the intervals are cut, in turn
_MOST_INTERVALS = 2**21


def exact_cost(problem: Problem, policy: Policy) -> Estimate:
    """J(policy), for a bound policy that is `affine`. It is NaN under `jit` if the time mesh is too coarse for it."""
    dynamics, cost, planned = problem.dynamics, problem.cost, isinstance(policy, Plan)
    if varies(policy) or not type(policy).__module__.startswith("jaxlc."):
        policy = policy.feedback
    own = timeline_of(varying_parts(policy), problem.horizon, problem.steps)
    problem, policy = as_numbers(problem, problem.timeline, problem.horizon), as_numbers(policy, own, problem.horizon)
    run = functools.partial(_cost, problem, policy, own, planned=planned, order=problem.n)
    precise = problem.worth_float64 and not holds_functions(problem, policy)

    # Steps and ramps of the forcing are integrated exactly, and a plan's table follows its own gains.
    changing_gain = not planned and (isinstance(K := policy.feedback.K, Varying) or K.ndim == 3)
    curved = any(len(timeline.knots) for timeline in (problem.timeline, own) if timeline is not None)
    if not (changing_gain or curved or varies(dynamics.A, dynamics.B, cost.Q, cost.R, cost.N)):
        return run(parts=1, precise=precise)[0]
    for parts in _PARTS:
        estimate, change, intervals = run(parts=parts, precise=precise)
        if not check.known(change) or not change > _AIM or 8 * intervals > _MOST_INTERVALS:
            break
    if check.known(change) and change > _WORST:
        raise FloatingPointError(
            f"the integration of the closed loop's moments failed to converge: on {int(intervals):,} intervals the "
            f"cost still changes by {float(change):.1%}. The gains or the coefficients change too abruptly"
        )
    return estimate


@functools.partial(precise_entry, static=("planned", "parts"))
def _cost(
    problem: Problem, policy: Policy, own: Timeline | None, *, planned: bool, parts: int
) -> tuple[Estimate, Array, int]:
    """The cost with each interval in `parts`, its relative change from half as many, and the number of intervals."""
    feedback = policy.feedback
    edges = subdivided(edges_for(problem, feedback, own, tabulated_finely=planned), parts)
    if parts == 1:
        cost, change = affine_cost(problem, feedback, edges), jnp.zeros(())
    else:
        merged = jnp.repeat(edges[::2], 2)[:-1]  # with empty intervals, so that one program serves both
        coarse, cost = lax.map(functools.partial(affine_cost, problem, feedback), jnp.stack([merged, edges]))
        change = lax.stop_gradient(jnp.abs(cost - coarse) / jnp.where(cost == 0, 1.0, jnp.abs(cost)))
    cost = jnp.where(jnp.isnan(cost), jnp.inf, cost) * jnp.where(change > _WORST, jnp.nan, 1.0)
    for timeline in problem.timeline, own:
        cost = cost if timeline is None else timeline.guarded(cost)
    return Estimate(cost, jnp.zeros(())), change, len(edges) - 1
