"""Importance sampling of jumps, so that a sample sees the rare ones that carry the cost.

A step gets an extra jump with a small probability p. Its mark comes from a tilted law, which favours the large ones.
Let S be the sum, over all the step's jumps, of the tilted law's density relative to the true one. Adding that jump
multiplies the probability of any outcome by S / E[S] (Mecke's formula), so the weight

    1 / (1 - p + p S / E[S])

undoes the change exactly. An episode's weight is the product of its steps', and is at most about 2. Where jumps are
frequent, S is close to E[S] and the weights are close to 1.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.columns import ratio
from jaxlc.model.dynamics import Dynamics
from jaxlc.model.jumps import CompoundPoisson, Jumps, VarianceGamma
from jaxlc.model.marks import Marks, Normal
from jaxlc.numerics.distributions import poisson
from jaxlc.numerics.loops import series
from jaxlc.numerics.random import Stream, counters
from jaxlc.numerics.xla import stored
from jaxlc.simulation.noise import clocks, normal_sums

_EXTRA = math.log(2)  # extra jumps in an episode, on average: half of the episodes get none
_CHANCE = 4.0  # standard errors by which a sample's variance may fall short by chance


class WeightedJumps(NamedTuple):
    """The jumps of m episodes in some steps."""

    sums: Array  # [steps, n, m], compensated
    weights: Array  # [steps, m], each step's likelihood ratio


def weighted_jumps(jumps: Jumps, dt: Array, share: Array, stream: Stream, steps: int, m: int) -> WeightedJumps:
    """Draw `steps` steps of length dt, each of which gets this `share` of an episode's extra jumps."""
    episodes, each = counters((m,)), (counters((1, m)), counters((steps, 1)))
    expected = jumps.rate * dt if isinstance(jumps, CompoundPoisson) else dt
    probability = jnp.where(expected > 0, _EXTRA * share, 0.0)
    extra = (stream.branch(3).uniform(*each) < probability).astype(float)
    if isinstance(jumps.marks, Normal):  # their tails are light, so only their number or their clock is tilted
        added = jumps.nu * stream.branch(4).exponential(*each) if isinstance(jumps, VarianceGamma) else 1.0
        size = stored(clocks(jumps, dt, stream, episodes, steps)[1][:, 0] + extra * added)
        sums = normal_sums(jumps, expected, size[:, None], stream, episodes)
    else:
        sums, size = _one_by_one(jumps, expected, extra, stream)
    weights = 1 / (1 - probability + probability * ratio(size, expected))
    return WeightedJumps(stored(sums), lax.stop_gradient(weights))


def _one_by_one(jumps: Jumps, expected: Array, extra: Array, stream: Stream) -> tuple[Array, Array]:
    """The compensated sums [steps, n, m] of Poisson jumps and of the `extra` [steps, m] ones, and S [steps, m]."""
    marks, index = jumps.marks, counters((extra.size,))
    counts = poisson(stream.branch(0).uniform(index, 0), expected)

    def draw(marks: Marks, given: tuple[Stream, Array], number: Array) -> Array:
        (stream, counts), index = given, counters((extra.size,))
        drawn, density = marks.with_density(stream.branch(1).branch(number), index, tilted=False)
        return jnp.where((number.astype(float) < counts)[None], jnp.concatenate([drawn, density[None]]), 0.0)

    total = series(draw, marks, (stream, counts), counts.max().astype(jnp.int32))
    drawn, density = marks.with_density(stream.branch(2), index, tilted=True)
    total += jnp.where(extra.reshape(1, -1) > 0, jnp.concatenate([drawn, density[None]]), 0.0)
    total = jnp.moveaxis(total.reshape(-1, *extra.shape), 0, 1)
    return total[:, :-1] - expected * marks.moments()[0][None, :, None], total[:, -1]


def surplus(dynamics: Dynamics, t: Array, dt: Array, sums: Array) -> Array:
    """By how much the squares of a step's jumps [n, m] exceed their mean, [m], in units of the noise's variance rate.

    Summed over an episode and divided by the horizon, it has mean 0, and is -1 for each state that misses all noise.
    """
    assert dynamics.jumps is not None
    excess = sums**2 - dt * jnp.diagonal(dynamics.jumps.covariance())[:, None]
    return lax.stop_gradient(ratio(excess, jnp.diagonal(dynamics.covariance(t))[:, None]).sum(0))


def powers(surpluses: Array, counted: Array) -> Array:
    """The sums [4] of the powers 0, 1, 2 and 4 of the weighted `surplus` of the episodes where `counted` is 1."""
    surpluses = jnp.clip(surpluses, -1e8, 1e8)
    return jnp.stack([(counted * surpluses**power).sum() for power in (0, 1, 2, 4)])


def unseen_error(cost: Array, sums: Array) -> Array:
    """How far a mean `cost` may be off because its sample, with these `powers`, has seen too few of the large jumps.

    The jumps' known variance is the only sign of the rare marks of a `Custom` law, which cannot be tilted. The sample
    then shows too little variance, or owes it to so few episodes that control variates would fit those exactly.
    """
    count, total, squares, fourths = sums
    stderr = jnp.sqrt(jnp.maximum(squares - ratio(total**2, count), 0.0)) / jnp.maximum(count, 1.0)
    unseen = jnp.clip(-ratio(total, count) - _CHANCE * stderr, 0.0, 1 - 1e-6)
    concentration = ratio(ratio(fourths, squares), squares)  # 1 if one episode has it all
    return jnp.abs(cost) * (unseen / (1 - unseen) + concentration * stderr)
