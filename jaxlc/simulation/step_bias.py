"""How far holding the action over a step moves the mean cost, for a problem that chose its own steps.

The problem chose them for its optimal policy. Any other may need more, so a few episodes are played twice on the same
noise: once acting at every step, and once at every half step. The bias is about twice the difference.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.model import validation as check
from jaxlc.model.deviations import on_deviations
from jaxlc.model.functions import replace
from jaxlc.model.policies import Dithered, Policy
from jaxlc.model.problem import Problem
from jaxlc.numerics.compiling import entry
from jaxlc.numerics.dense import apply, psd_factor
from jaxlc.numerics.random import Stream
from jaxlc.simulation.noise import starts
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


@functools.partial(entry, side_by_side=True, awaited=True)
def _bias(problem: Problem, centre: Array | None, policy: Policy) -> Array:
    """The bias of the mean cost, relative to the cost's size. Jumps count as a diffusion of the same covariance."""
    problem, centre, policy = jax.tree.map(_constant, (problem, centre, policy))
    policy, jumps, cost = on_deviations(policy, centre), problem.dynamics.jumps, problem.cost
    halved = replace(problem.with_steps(2 * problem.steps), dynamics=replace(problem.dynamics, jumps=None))
    scheme, stream = discretise(halved), Stream.of(np.zeros(2, np.uint32))  # type: ignore[arg-type]
    episodes = jnp.asarray(np.tile(np.arange(_EPISODES, dtype=np.uint32), 2))
    holds = np.arange(2 * _EPISODES) < _EPISODES  # these episodes act on whole steps only

    def step(carry: tuple[Array, ...], i: Array) -> tuple[tuple[Array, ...], None]:
        (x, a, rate, total, size), t = carry, i.astype(float) * halved.dt
        held = holds & (i % 2 == 1)
        a = jnp.where(held[None], a, policy.act(t, x))
        rate = jnp.where(held, rate, cost.rate(t, x, a))
        noise = jnp.zeros_like(x)
        for branch, factor in enumerate(factors):
            factor = factor if factor.ndim < 3 else factor[jnp.minimum(i, len(factor) - 1)]
            rows = factor.shape[-1] if factor.ndim else problem.n
            noise += apply(factor, stream.branch(10 + branch).branch(i).normal_table(episodes, 1, rows)[0])
        x = advance(scheme, i, x, a, with_chosen_noise(halved, i, x, a, noise, stream, episodes))
        return (x, a, rate, total + halved.dt * rate, size + halved.dt * jnp.abs(rate)), None

    factors = [] if scheme.sigma is None else [scheme.sigma]
    if jumps is not None:
        factor = psd_factor(halved.dt * jumps.covariance())
        factors.append(factor if scheme.average is None else apply(scheme.average, factor[None]))
    zero = jnp.zeros(len(holds))
    first = starts(scheme, stream, episodes), jnp.zeros((problem.k, len(holds))), zero, zero, zero
    x, _, _, total, size = lax.scan(step, first, jnp.arange(halved.steps))[0]
    final = cost.final(problem.horizon, x)
    whole, half = (total + final).reshape(2, -1).mean(1)
    size = (size + jnp.abs(final))[_EPISODES:].mean()
    return 2 * jnp.abs(jnp.where(jnp.isnan(whole), jnp.inf, whole) - half) / size


def _constant(leaf: Array) -> Array:
    return lax.stop_gradient(leaf) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf
