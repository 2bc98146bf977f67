"""The gap of any policy, by simulation."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jaxlc.evaluation.importance import weighted_jumps
from jaxlc.model.centre import centred
from jaxlc.model.deviations import on_deviations
from jaxlc.model.functions import replace
from jaxlc.model.hamiltonian import advantage
from jaxlc.model.policies import Plan, Policy
from jaxlc.model.problem import Problem
from jaxlc.numerics.random import Stream, counters
from jaxlc.numerics.xla import stored
from jaxlc.simulation.noise import JUMPS, at_step_ends, diffusion
from jaxlc.simulation.rollout import Tile, feedback_rollout, rollout
from jaxlc.simulation.scheme import discretise

_EPISODES = 256
_LEAST_STEPS = 64


def sampled_gap(problem: Problem, reference: Plan, policy: Policy, stream: Stream) -> Array:
    """J(policy) - J*, as the mean of int [H(X, a) - min H(X, .)] dt along fresh episodes, with `reference`'s H.

    The integrand is never negative and is quadratic in the policy's error, so the estimate keeps its relative
    accuracy, about 10%, however small the gap. The actions are those really played, dither included.
    """
    problem, centre = centred(_for_scoring(problem))
    reference, policy = on_deviations(reference, centre), on_deviations(policy, centre)
    tile, weights = _episodes(problem, policy, stream)

    def add(total: Array, step: tuple[Array, Array, Array, Array]) -> tuple[Array, None]:
        t, x, a, weight = step
        return total + weight * advantage(problem.cost, t, x, a, stored(reference.price(t, x))), None

    total = lax.scan(add, jnp.zeros(_EPISODES), (jnp.asarray(problem.times[:-1]), tile.x[:-1], tile.a, weights))[0]
    gap = total.mean() * problem.dt
    return jnp.where(jnp.isnan(gap), jnp.inf, gap)


def _for_scoring(problem: Problem) -> Problem:
    """`problem` on a multiple of its steps that follows the continuous closed loop, however coarse its own are."""
    parts = -(-max(_LEAST_STEPS, problem.resolution.steps) // problem.steps)
    return replace(
        problem.with_steps(parts * problem.steps), scheme="euler" if problem.dynamics.controlled else "exact"
    )


def _episodes(problem: Problem, policy: Policy, stream: Stream) -> tuple[Tile, Array]:
    """Episodes whose jumps are importance sampled, and the weights [steps, m or 1] of their states, with mean 1."""
    scheme, episodes, steps = discretise(problem), counters((_EPISODES,)), problem.steps
    if (jumps := problem.dynamics.jumps) is None:
        return rollout(scheme, policy, stream, episodes), jnp.ones((steps, 1))
    own = stream.branch(JUMPS)
    sums, weights = weighted_jumps(jumps, problem.dt, jnp.asarray(1 / steps), own, steps, _EPISODES)
    noise = diffusion(scheme, stream, episodes) + at_step_ends(scheme, sums, own.branch(5), episodes)
    so_far = jnp.cumprod(jnp.concatenate([jnp.ones((1, _EPISODES)), weights[:-1]]), axis=0)
    return feedback_rollout(scheme, policy, noise, stream, episodes), so_far / so_far.mean(1, keepdims=True)
