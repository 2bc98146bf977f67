"""The cost of any policy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxlc.evaluation.estimate import Estimate
from jaxlc.evaluation.exact import exact_cost
from jaxlc.model import validation as check
from jaxlc.model.callables import as_policy
from jaxlc.model.centre import centred
from jaxlc.model.deviations import on_deviations
from jaxlc.model.policies import Policy
from jaxlc.model.problem import Problem, require_problem
from jaxlc.numerics.compiling import fresh
from jaxlc.numerics.random import key_or_default


def evaluate(
    problem: Problem,
    policy: Policy | Callable[[Any, Any], Any],
    *,
    key: Array | None = None,
    episodes: int | None = None,
) -> Estimate:
    """J(policy) = E[int f dt + g(X_T)] under continuous feedback, in continuous time.

    An `AffinePolicy` or an LQ plan on an LQ problem is evaluated exactly, jumps included, and `stderr` is 0.
    Anything else is simulated, with the time step's bias extrapolated away.

    Args:
        problem: the system and cost.
        policy: any callable (t, x) -> a.
        key: seeds the simulation. There is a fixed default.
        episodes: how many to simulate, in place of the default.
    """
    require_problem(problem)
    problem, policy, key = fresh(problem, as_policy(policy, problem), key_or_default(key))
    episodes = None if episodes is None else check.count("episodes", episodes, least=2)
    if policy.affine and problem.cost.quadratic and not problem.dynamics.controlled:
        return exact_cost(problem, policy)
    from jaxlc.evaluation.monte_carlo import sampled_cost

    problem, centre = centred(problem)
    policy = on_deviations(policy, centre)
    return sampled_cost(problem, policy, key, episodes=episodes, in_place=policy.in_place)
