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
from jaxlc.model.columns import total
from jaxlc.model.policies import Policy, as_policy
from jaxlc.model.problem import Problem, require_problem
from jaxlc.numerics.batching import in_windows
from jaxlc.numerics.dense import UNROLLED, matmul, row
from jaxlc.numerics.random import Stream, counters, key_or_default
from jaxlc.numerics.threads import in_pieces, piece_width, threads_pay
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
    shared, numbered = (problem, policy, key_or_default(key)), np.arange(episodes, dtype=np.uint32)
    if threads_pay(episodes, width := _width(problem, episodes)):
        x, a, cost, growth = in_pieces(_rows, shared, numbered, width, recycle=policy.affine, in_place=policy.in_place)
        t = jnp.asarray(problem.times)
    else:
        t, x, a, cost, growth = _whole(shared, numbered, in_place=policy.in_place)
    if check.known(growth):
        require_bounded(problem, policy, *(float(sizes.max()) for sizes in np.asarray(growth).T))
    return Paths(t, x, a, cost)


def _costs(problem: Problem, tile: Tile) -> Array:
    """The left-point sum of the running cost, plus the terminal cost, [m]."""
    times, final = jnp.asarray(problem.times[:-1]), problem.cost.final(problem.horizon, tile.x[-1])
    if on_cpu() and max(problem.n, problem.k) > UNROLLED:  # a step's matrix products then stay in the cache
        rates = lax.map(lambda i: problem.cost.rate(times[i], row(tile.x, i), row(tile.a, i)), jnp.arange(len(times)))
    else:
        rates = jax.vmap(problem.cost.rate)(times, tile.x[:-1], tile.a)
    return matmul(jnp.full((1, problem.steps), problem.dt), rates)[0] + final


def _width(problem: Problem, episodes: int) -> int:
    """How many episodes a CPU should simulate and transpose at a time.

    Past 128 it is an odd multiple of 64: rows a power of two apart would evict each other from the cache.
    """
    most = min(tile_size(problem, MAX_NUMBERS), piece_width((problem.steps + 1) * (problem.n + problem.k), 128))
    width = most - 64 if most > 128 else most
    return episodes if episodes < 2 * width else width


def _rows(shared: tuple[Problem, Policy, Array], episodes: Array) -> tuple[Array, ...]:
    """The states, actions and costs of these `episodes`, and how large each begins and ends."""
    problem, policy, key = shared
    scheme, stream = discretise(problem), Stream.of(key)
    size = _width(problem, len(episodes)) if on_cpu() else len(episodes)

    def play(first: Array) -> tuple[Array, ...]:
        tile = rollout(scheme, policy, stream, episodes[0] + first.astype(jnp.uint32) + counters((size,)))
        x = jnp.abs(lax.stop_gradient(tile.x))
        sizes = jnp.stack([total(x[0] + x[1]).max(), total(x[-1]).max()])
        sizes = jnp.broadcast_to(sizes, (size, 2))
        return jnp.moveaxis(tile.x, -1, 0), jnp.moveaxis(tile.a, -1, 0), _costs(problem, tile), sizes

    return play(jnp.int32(0)) if size == len(episodes) else in_windows(play, len(episodes), size)


@functools.partial(entry, side_by_side=True)
def _whole(shared: tuple[Problem, Policy, Array], episodes: Array) -> tuple[Array, ...]:
    return jnp.asarray(shared[0].times), *_rows(shared, episodes)
