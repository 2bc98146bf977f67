"""Poisson jumps, added to the noise one round of arrivals at a time, and their derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.numerics.derivatives import differentiated_as
from jaxlc.numerics.random import Stream, counters
from jaxlc.numerics.xla import tied
from jaxlc.simulation.ladder import carried

T = TypeVar("T")


def _over_arrivals(visit: Callable[..., T], total: T, rate: Array, steps: int, stream: Stream, episodes: Array) -> T:
    """Fold `visit(total, count, step, part)` over each episode's first, second, ... jump, until all have ended.

    `rate` is per step. Jump number `count` falls a `part` [m] of the way through `step` [m], which is `steps` for an
    episode that has no more. The work grows with the number of jumps, not with the number of steps.
    """

    def wait(count: Array, step: Array, part: Array) -> tuple[Array, Array]:
        own = tied(stream, count).branch(0)  # hoisted, its key schedule is enough kernels to wake another thread
        ahead = jnp.minimum(part + own.exponential(episodes, count) / rate, 2.0 * steps)
        whole = jnp.floor(ahead)
        return jnp.minimum(step + whole.astype(jnp.int32), steps), ahead - whole

    def arrive(carry: tuple[Array, Array, Array, T]) -> tuple[Array, Array, Array, T]:
        count, step, part, total = carry
        return count + 1, *wait(count + 1, step, part), visit(total, count, step, part)

    count = jnp.uint32(0)
    first = wait(count, jnp.zeros(episodes.shape, jnp.int32), jnp.zeros(episodes.shape))
    return lax.while_loop(lambda carry: jnp.any(carry[1] < steps), arrive, (count, *first, total))[3]


def _landed(noise: Array, step: Array, jumps: Array) -> Array:
    """`noise` [steps, ., m] with each episode's jump [., m] added at its `step` [m]."""
    return noise.at[step, :, np.arange(len(step))].add(jumps.T, mode="drop", unique_indices=True)


def _jump(parameters: Any, stream: Stream, episodes: Array, count: Array, step: Array, part: Array) -> Array:
    """What each episode's jump number `count` has become by the end of its step, [n, m]."""
    marks, ladder = parameters
    drawn = marks.sample(stream.branch(1).branch(count), episodes)
    return drawn if ladder is None else carried(ladder, step, 1 - part, drawn)


def _added(noise: Array, parameters: Any, rate: Array, stream: Stream, episodes: Array) -> Array:
    def add(noise: Array, count: Array, step: Array, part: Array) -> Array:
        return _landed(noise, step, _jump(parameters, stream, episodes, count, step, part))

    return _over_arrivals(add, noise, rate, len(noise), stream, episodes)


@jax.custom_vjp
def add_arrivals(noise: Array, parameters: Any, rate: Array, stream: Stream, episodes: Array) -> Array:
    """`noise` [steps, n, m] with jumps at this `rate` a step. `parameters` are the marks and the scheme's ladder."""
    return _added(noise, parameters, rate, stream, episodes)


def _arrivals_backward(saved: Any, cotangent: Array) -> tuple[Any, ...]:
    """The jumps are a sum, so their derivative is one too, and the same loop collects it."""
    parameters, rate, stream, episodes = saved

    def add(total: Any, count: Array, step: Array, part: Array) -> Any:
        landed = cotangent.at[step, :, np.arange(len(episodes))].get(mode="fill", fill_value=0).T
        pull = jax.vjp(lambda parameters: _jump(parameters, stream, episodes, count, step, part), parameters)[1]
        return jax.tree.map(jnp.add, total, pull(landed)[0])

    zero = jax.tree.map(jnp.zeros_like, parameters)
    return cotangent, _over_arrivals(add, zero, rate, len(cotangent), stream, episodes), None, None, None


add_arrivals.defvjp(lambda noise, *rest: (add_arrivals(noise, *rest), rest), _arrivals_backward)


def add_rare_arrivals(
    noise: Array, parameters: Any, rate: Array, stream: Stream, episodes: Array, most: float
) -> Array:
    """`add_arrivals` for a `rate` of at `most` this, which forward mode can differentiate too."""
    expected = most * len(noise)
    rounds = math.ceil(expected + 7 * math.sqrt(expected) + 12)  # one episode in 10^12 has more jumps

    def all_at_once(noise: Array, parameters: Any, rate: Array, stream: Stream, episodes: Array) -> Array:
        def note(times: tuple[Array, Array], count: Array, step: Array, part: Array) -> tuple[Array, Array]:
            return times[0].at[count].set(step, mode="drop"), times[1].at[count].set(part, mode="drop")

        never = jnp.full((rounds, len(episodes)), len(noise), jnp.int32), jnp.zeros((rounds, len(episodes)))
        steps, parts = _over_arrivals(note, never, lax.stop_gradient(rate), len(noise), stream, episodes)
        jumps = jax.vmap(lambda *each: _jump(parameters, stream, episodes, *each))(counters((rounds,)), steps, parts)
        return noise.at[steps, :, np.arange(len(episodes))[None]].add(jumps.mT, mode="drop")

    return differentiated_as(all_at_once, _added)(noise, parameters, rate, stream, episodes)
