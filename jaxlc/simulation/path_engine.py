"""The statistics of a batch by simulating every episode, a tile at a time, in memory that does not grow with it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.policies import Policy
from jaxlc.numerics.batching import one_by_one
from jaxlc.numerics.dense import apply
from jaxlc.numerics.random import Stream, counters
from jaxlc.numerics.xla import stored
from jaxlc.simulation.gains import Gains
from jaxlc.simulation.rollout import affine_rollout, close_loop, rollout
from jaxlc.simulation.scheme import Scheme
from jaxlc.simulation.statistics import (
    Mismatch,
    Screen,
    Statistics,
    action_map,
    expanded,
    from_noise,
    masked,
    per_step,
    summed,
)

T = TypeVar("T")
MAX_BATCH = 2**31  # episodes are numbered in 32 bits

Span = tuple[Any, Array]  # the first episode, and the one after the last


def path_statistics(
    truth: Scheme,
    policy: Policy | Gains,
    mismatch: Mismatch,
    screen: Screen | None,
    stream: Stream,
    span: Span,
    tile: int,
) -> Statistics:
    """The statistics of a `span` of episodes of `policy`, simulated `tile` at a time."""
    by_moments = isinstance(policy, Gains) and screen is None and tile >= max(8, truth.problem.n // 2)
    kernel = functools.partial(_by_moments if by_moments else _by_steps, tile=tile)
    return one_by_one(kernel, truth, policy, mismatch, screen, stream, span)


def _over_tiles(sums: Callable[[Array, Array], T], span: Span, tile: int) -> T:
    """Add up `sums(episodes, played)` over tiles, by Kahan's method, so that a million tiles round like one."""
    sums = jax.jit(sums)
    numbers, (start, stop) = counters((tile,)), span
    zero = jax.tree.map(jnp.zeros_like, sums.eval_shape(numbers, numbers < stop))

    def add(carry: tuple[Array, T, T]) -> tuple[Array, T, T]:
        first, total, lost = carry
        term = jax.tree.map(jnp.add, sums(first + numbers, first + numbers < stop), lost)
        new = jax.tree.map(jnp.add, total, term)
        return first + tile, new, jax.tree.map(lambda term, new, old: term - (new - old), term, new, total)

    return lax.while_loop(lambda carry: carry[0] < stop, add, (jnp.asarray(start, jnp.uint32), zero, zero))[1]


@functools.partial(jax.jit, static_argnames="tile")
def _by_moments(
    truth: Scheme, gains: Gains, mismatch: Mismatch, screen: None, stream: Stream, span: Span, *, tile: int
) -> Statistics:
    loop, n = close_loop(truth, gains), truth.problem.n
    constant = gains.K.shape[-1] > n

    def moments(episodes: Array, played: Array) -> tuple[Array, Array]:
        x, z, noise = affine_rollout(truth, loop, stream, episodes)
        rows = [x[:-1], *([jnp.ones_like(x[:-1, :1])] if constant else []), *([] if z is None else [z])]
        noise = noise if mismatch.offset is None else noise + mismatch.offset
        v = masked(jnp.concatenate(rows, axis=1), played)
        return per_step(v, v), per_step(v, noise)

    sums = expanded(*_over_tiles(moments, span, tile), action_map(gains, n, constant))
    return from_noise(sums, mismatch.slope, truth.problem.dt)


@functools.partial(jax.jit, static_argnames="tile")
def _by_steps(
    truth: Scheme,
    policy: Policy | Gains,
    mismatch: Mismatch,
    screen: Screen | None,
    stream: Stream,
    span: Span,
    *,
    tile: int,
) -> Statistics:
    def statistics(episodes: Array, played: Array) -> Statistics:
        x, a, noise = rollout(truth, policy, stream, episodes)
        z = stored(jnp.concatenate([x[:-1], a], axis=1))
        residual = apply(mismatch.slope, z) + (noise if mismatch.offset is None else noise + mismatch.offset)
        return summed(z, residual, truth.problem.dt, screen, played)

    return _over_tiles(statistics, span, tile)
