"""How far holding the action over a step moves the mean cost, for a problem that chose its own steps.

The problem chose them for its optimal policy. Any other may need more, so a few episodes are played twice on the same
noise: once acting at every step, and once at every half step. The bias is about twice the difference.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.model import validation as check
from jaxlc.model.deviations import on_deviations
from jaxlc.model.functions import replace
from jaxlc.model.policies import Dithered, Policy
from jaxlc.model.problem import Problem
from jaxlc.model.timeline import edges_of
from jaxlc.numerics.compiling import entry
from jaxlc.numerics.dense import apply, psd_factor, row
from jaxlc.numerics.random import Stream, key_or_default
from jaxlc.simulation.noise import JUMPS, starts
from jaxlc.simulation.rollout import advance, with_chosen_noise
from jaxlc.simulation.scheme import discretise

LIMIT = 0.09  # of the estimate, which keeps the bias itself under 10%
_EPISODES = 16
_MOST_TRIED = 10**6  # steps, in the search for enough


def trust_in_steps(problem: Problem, centre: Array | None, policy: Policy) -> Array | None:
    """Raise if the steps are too few for `policy`. If that is being traced, return a factor that is then NaN, else 1.

    The `problem` has been `centred`, and the policy has not.
    """
    policy = policy.plan if isinstance(policy, Dithered) else policy  # dither is held over a step by definition
    bias = _bias(problem, centre, policy, in_place=policy.in_place)
    if not check.known(bias):
        return jnp.where(bias > LIMIT, jnp.nan, 1.0)
    if not float(bias) > LIMIT:
        return None
    enough = 4 * problem.steps
    while enough < _MOST_TRIED and not float(_bias(problem.with_steps(enough), centre, policy)) <= LIMIT:
        enough *= 4
    size = f"about {float(bias):.0%}" if float(bias) < 1 else "more than its own size"
    raise ValueError(
        f"the default of {problem.steps:,} steps is too few for this policy: holding each action for a step changes "
        f"the mean cost by {size}. Give the Problem steps={enough}, or use evaluate for the cost in continuous time"
    )


class _Trial(NamedTuple):
    """Episodes as columns. The first half acts on whole steps only, and the second has the same noise."""

    x: Array
    a: Array
    rate: Array  # of the running cost, as last read
    cost: Array
    size: Array  # the same sum, of absolute values


@functools.partial(entry, side_by_side=True, awaited=True)
def _bias(problem: Problem, centre: Array | None, policy: Policy) -> Array:
    """The bias of the mean cost, relative to the cost's size. Jumps count as a diffusion of the same covariance."""
    problem, centre, policy = jax.tree.map(_constant, (problem, centre, policy))
    policy, jumps, cost = on_deviations(policy, centre), problem.dynamics.jumps, problem.cost
    halved = replace(problem.with_steps(2 * problem.steps), dynamics=replace(problem.dynamics, jumps=None))
    scheme, stream = discretise(halved), Stream.of(key_or_default(None))
    episodes = jnp.asarray(np.tile(np.arange(_EPISODES, dtype=np.uint32), 2))
    holds = np.arange(2 * _EPISODES) < _EPISODES

    factors = [] if scheme.sigma is None else [scheme.sigma]
    if jumps is not None:
        factor = psd_factor(halved.dt * jumps.covariance())[None]
        factors.append(factor if scheme.average is None else apply(scheme.average, factor))

    def step(trial: _Trial, i: Array) -> tuple[_Trial, tuple[Array, Array]]:
        t, x, held = i.astype(float) * halved.dt, trial.x, holds & (i % 2 == 1)
        a = jnp.where(held[None], trial.a, policy.act(t, x))
        rate = jnp.where(held, trial.rate, cost.rate(t, x, a))
        noise = jnp.zeros_like(x)
        for index, factor in enumerate(factors):
            draws = stream.branch(JUMPS + index).branch(i).normal_table(episodes, 1, (factor.shape or x.shape[:1])[-1])
            noise += apply(row(factor, i) if factor.ndim else factor, draws[0])
        moved = advance(scheme, i, x, a, with_chosen_noise(halved, i, x, a, noise, stream, episodes))
        spent = halved.dt * rate
        return _Trial(moved, a, rate, trial.cost + spent, trial.size + jnp.abs(spent)), (x[:, -1:], a[:, -1:])

    zero = jnp.zeros(len(holds))
    first = _Trial(starts(scheme, stream, episodes), jnp.zeros((problem.k, len(holds))), zero, zero, zero)
    last, path = lax.scan(step, first, jnp.arange(halved.steps))
    final = cost.final(problem.horizon, last.x)
    whole, half = (last.cost + final).reshape(2, -1).mean(1)
    change = 2 * jnp.abs(jnp.where(jnp.isnan(whole), jnp.inf, whole) - half) + _unseen_cost(halved, *path)
    return change / (last.size + jnp.abs(final))[_EPISODES:].mean()


def _unseen_cost(problem: Problem, x: Array, a: Array) -> Array:
    """What the pulses that fall wholly between two steps add to the running cost of the path x, a [steps, ., 1]."""
    if problem.timeline is None:
        return jnp.zeros(())
    edges = edges_of(problem.horizon, problem.timeline.breaks)
    steps = jnp.minimum(edges // problem.dt, problem.steps - 1)

    def missed(step: Array, start: Array, end: Array) -> Array:
        i = step.astype(int)
        change = problem.cost.rate((start + end) / 2, x[i], a[i]) - problem.cost.rate(step * problem.dt, x[i], a[i])
        return (end - start) * change[0]

    unseen = jnp.where(steps[:-1] == steps[1:], jax.vmap(missed)(steps[:-1], edges[:-1], edges[1:]), 0.0)
    return jnp.where(problem.timeline.complete, jnp.abs(unseen.sum()), jnp.inf)


def _constant(leaf: Array) -> Array:
    return lax.stop_gradient(leaf) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf
