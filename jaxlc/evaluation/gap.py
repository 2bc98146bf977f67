"""The gap of any policy, by simulation."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.hamiltonian import advantage
from jaxlc.model.policies import Plan, Policy
from jaxlc.model.problem import Problem
from jaxlc.numerics.random import Stream, counters
from jaxlc.numerics.xla import stored
from jaxlc.simulation.rollout import rollout
from jaxlc.simulation.scheme import discretise

_EPISODES = 256
_LEAST_STEPS = 64


def sampled_gap(problem: Problem, reference: Plan, policy: Policy, stream: Stream) -> Array:
    """J(policy) - J*, as the mean of int [H(X, a) - min H(X, .)] dt along fresh episodes, with `reference`'s H.

    The integrand is never negative and is quadratic in the policy's error, so the estimate keeps its relative
    accuracy, about 10%, however small the gap. The actions are those really played, dither included.
    """
    if problem.steps < _LEAST_STEPS:
        problem = problem.with_steps(problem.steps * -(-_LEAST_STEPS // problem.steps))
    tile = rollout(discretise(problem), policy, stream, counters((_EPISODES,)))

    def add(total: Array, step: tuple[Array, Array, Array]) -> tuple[Array, None]:
        t, x, a = step
        return total + advantage(problem.cost, t, x, a, stored(reference.price(t, x))), None

    total = lax.scan(add, jnp.zeros(_EPISODES), (jnp.asarray(problem.times[:-1]), tile.x[:-1], tile.a))[0]
    gap = total.mean() * problem.dt
    return jnp.where(jnp.isnan(gap), jnp.inf, gap)
