"""Whole paths, for users to look at."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.model import validation as check
from jaxlc.model.policies import Policy, as_policy
from jaxlc.model.problem import Problem, require_problem
from jaxlc.numerics.batching import in_windows
from jaxlc.numerics.dense import matmul
from jaxlc.numerics.random import Stream, counters, key_or_default
from jaxlc.numerics.threads import in_pieces
from jaxlc.numerics.xla import entry, on_cpu
from jaxlc.simulation.rollout import Tile, rollout, tile_size
from jaxlc.simulation.scheme import discretise
from jaxlc.simulation.stability import require_bounded

MAX_NUMBERS = 2**32  # states and actions that one call may return


class Paths(NamedTuple):
    """Simulated episodes. `cost` is the left-point sum along the scheme, which is biased by O(dt); see `evaluate`."""

    t: Array  # [steps + 1]
    x: Array  # [episodes, steps + 1, n]
    a: Array  # [episodes, steps, k]
    cost: Array  # [episodes]


def simulate(
    problem: Problem, policy: Policy | Callable[[Any, Any], Any], *, key: Array | None = None, episodes: int = 1
) -> Paths:
    """Play `policy`, any callable (t, x) -> a, on the problem's grid and by its scheme.

    Episode j's noise depends only on `key` and j, so policies can be compared on common noise. Paths are
    differentiable in the dynamics, the cost and the policy, with the times of the jumps held fixed.

    Raises:
        ValueError: the paths explode because `steps` is too small for the policy's gain.
        FloatingPointError: they overflow for another reason. Neither can be raised under `jit`.
    """
    require_problem(problem)
    policy, episodes = as_policy(policy, problem), check.count("episodes", episodes)
    if (numbers := episodes * (problem.steps + 1) * (problem.n + problem.k)) > MAX_NUMBERS:
        raise ValueError(
            f"episodes={episodes:,} would return {numbers:,} numbers, but the limit is {MAX_NUMBERS:,}: "
            "simulate in batches, or use evaluate or study, which keep no paths"
        )
    key = key_or_default(key)
    x, a, cost, growth = in_pieces(
        lambda first, width: _simulate(problem, policy, key, first, episodes=width),
        episodes,
        numbers // episodes,
        tile_size(problem, episodes),
    )
    if check.known(growth):
        require_bounded(problem, policy, *np.asarray(growth).max(0).tolist())
    return Paths(jnp.asarray(problem.times), x, a, cost)


def path_costs(problem: Problem, tile: Tile) -> Array:
    """The left-point sum of the running cost, plus the terminal cost, [m]."""
    rates = jax.vmap(problem.cost.rate)(problem.times[:-1], tile.x[:-1], tile.a)
    return matmul(jnp.full((1, problem.steps), problem.dt), rates)[0] + problem.cost.final(problem.horizon, tile.x[-1])


@functools.partial(entry, static=("episodes",), side_by_side=True)
def _simulate(problem: Problem, policy: Policy, key: Array, first: Array, episodes: int) -> tuple[Array, ...]:
    """The states, actions and costs of the `episodes` from `first`, and how large each begins and ends."""
    scheme, stream = discretise(problem), Stream.of(key)
    size = tile_size(problem, episodes) if on_cpu() else episodes

    def play(offset: Array) -> tuple[Array, ...]:
        tile = rollout(scheme, policy, stream, (first + offset).astype(jnp.uint32) + counters((size,)))
        sizes = jnp.abs(lax.stop_gradient(jnp.stack([jnp.abs(tile.x[0]) + jnp.abs(tile.x[1]), tile.x[-1]]))).sum(1)
        return jnp.moveaxis(tile.x, -1, 0), jnp.moveaxis(tile.a, -1, 0), path_costs(problem, tile), sizes.T

    return play(jnp.int32(0)) if size == episodes else in_windows(play, episodes, size)
