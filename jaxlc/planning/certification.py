"""`certify`, which finds the plan that the duality bound needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.evaluation.certificate import duality
from jaxlc.evaluation.cost import evaluate
from jaxlc.evaluation.estimate import Estimate
from jaxlc.model import validation as check
from jaxlc.model.callables import as_policy
from jaxlc.model.centre import centred
from jaxlc.model.convexity import require_convex, require_plannable
from jaxlc.model.deviations import on_deviations
from jaxlc.model.functions import replace
from jaxlc.model.policies import Plan, Policy
from jaxlc.model.problem import Problem, require_problem
from jaxlc.model.running import reads
from jaxlc.numerics.random import key_or_default
from jaxlc.planning.dispatch import plan
from jaxlc.planning.planner import Planner


def certify(
    problem: Problem,
    policy: Policy | Callable[[Any, Any], Any],
    *,
    key: Array | None = None,
    episodes: int = 1024,
    planner: Planner | None = None,
) -> Estimate:
    """A Monte Carlo upper bound on J(policy) - J*, from convex duality, with its standard error.

    It needs no reference solution. It bounds the gap in continuous time, on at least `problem.steps` steps that
    follow the coefficients and the closed loop. It is infinite if the policy takes an action that is not allowed.

    Args:
        problem: its noise must not depend on the action, and its `running` must be convex in (x, a) jointly.
        policy: any policy. One that is not a plan for this problem is compared with such a plan, on those steps
            and in continuous time, and the larger excess is added to that plan's bound.
        key: seeds the episodes. There is a fixed default.
        episodes: how many to simulate.
        planner: makes that plan. A poor one loosens the bound, and cannot invalidate it.
    """
    require_problem(problem)
    if problem.dynamics.controlled:
        raise ValueError("certify needs noise that the action does not set, but sigma is a ControlledDiffusion")
    require_plannable(problem)
    if reads(problem.cost).coupled and reads(problem.cost).curved:
        _require_own_curvature(problem)
    episodes, key = check.count("episodes", episodes, least=32), key_or_default(key)
    policy = as_policy(policy, problem)
    own = planner is None and isinstance(policy, Plan) and _same(policy.problem, problem)
    guide = policy if own and isinstance(policy, Plan) else plan(problem, planner)
    deviation, centre = centred(problem)
    played = None if own else on_deviations(policy, centre)
    bound, slack, convex = duality(deviation, played, on_deviations(guide, centre), key, episodes=episodes)
    if check.known(convex) and not convex:
        raise ValueError("certify needs running to be convex in (x, a) jointly, and terminal in x, but one is not")
    if own:
        return bound
    cost = evaluate(problem, policy, key=key)
    continuous = Estimate(cost.mean - guide.value + slack.mean, jnp.hypot(cost.stderr, slack.stderr))
    return Estimate(*(jnp.where(continuous.mean > bound.mean, *pair) for pair in zip(continuous, bound)))


def _same(first: Problem, second: Problem) -> bool:
    """Whether two problems agree, their time grids aside. Traced ones are taken to, which can only loosen the bound."""
    pair = [(problem.dynamics, problem.cost, problem.horizon, problem.x0) for problem in (first, second)]
    alike = len({jax.tree.structure(problem) for problem in pair}) == 1
    if not alike or not check.known(pair):
        return alike
    ones, others = map(jax.tree.leaves, pair)
    return all(np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=1e-6, atol=0) for a, b in zip(ones, others))


def _require_own_curvature(problem: Problem) -> None:
    """A `running` that ties the action to the state may have no curvature left once the state responds."""
    try:
        require_convex(replace(problem, cost=replace(problem.cost, running=None)))
    except ValueError as error:
        raise ValueError(
            "certify needs R or the penalty to be strongly convex when running couples the state and the action: "
            "move its quadratic part into Q, N and R"
        ) from error
