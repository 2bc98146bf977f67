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
from jaxlc.model.callables import as_policy
from jaxlc.model.centre import centred
from jaxlc.model.columns import total
from jaxlc.model.cost import Cost, diagonals
from jaxlc.model.deviations import on_deviations
from jaxlc.model.functions import replace
from jaxlc.model.policies import Policy
from jaxlc.model.problem import Problem, require_problem
from jaxlc.numerics.batching import in_windows
from jaxlc.numerics.compiling import entry
from jaxlc.numerics.dense import UNROLLED, is_mid_sized, matmul, row
from jaxlc.numerics.random import Stream, counters, key_or_default
from jaxlc.numerics.threads import in_pieces, piece_width, threads_pay
from jaxlc.numerics.xla import last_axis_first, on_cpu, stored
from jaxlc.simulation.rollout import Tile, rollout
from jaxlc.simulation.scheme import discretise
from jaxlc.simulation.stability import require_bounded
from jaxlc.simulation.step_bias import trust_in_steps

MAX_NUMBERS = 2**32  # states and actions that one call may return
_ONE_TILE = 3 * 2**19  # numbers that take no longer in one tile than threads take to start and share them
_SHORT = 768  # numbers in an episode, up to which NumPy transposes a piece in the first-level cache


class _Shared(NamedTuple):
    """What every episode of a call has in common."""

    problem: Problem  # `centred`
    centre: Array | None
    weights: dict[str, np.ndarray]  # the `diagonals` of its cost
    policy: Policy
    key: Array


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
    differentiable in the dynamics, the cost and the policy, but not in what decides which jumps happen.

    Raises:
        ValueError: the paths explode because `steps` is too small for the policy's gain. Or the problem chose its own
            steps, and they would bias this policy's mean cost by 10%; under `jit` the costs are then NaN.
        FloatingPointError: the paths overflow for another reason. This cannot be raised under `jit`.
    """
    require_problem(problem)
    policy, episodes = as_policy(policy, problem), check.count("episodes", episodes)
    numbers = (problem.steps + 1) * sum(problem.dynamics.B.shape)
    if episodes * numbers > MAX_NUMBERS:
        raise ValueError(
            f"episodes={episodes:,} would return {episodes * numbers:,} numbers, but the limit is {MAX_NUMBERS:,}: "
            "simulate in batches, or use evaluate or study, which keep no paths"
        )
    shared = _Shared(*centred(problem), diagonals(problem.cost), policy, key_or_default(key))
    trust = trust_in_steps(shared.problem, shared.centre, policy) if problem.automatic else None
    width = _width(numbers, policy.traits.broad, episodes)
    if threads_pay(episodes, width):
        kernel, numbered = _columns if numbers <= _SHORT else _rows, np.arange(episodes, dtype=np.uint32)
        hints = {"in_place": policy.in_place, "unshared": policy.traits.heavy}
        *found, starts, ends = in_pieces(kernel, shared, numbered, width, kernel is _columns, **hints)
        t, x, a, cost = jax.device_put((problem.times, *found), may_alias=True)
        growth: Any = np.array([starts.max(), ends.max()])
    else:
        t, x, a, cost, growth = _whole(shared, episodes=episodes, width=width, in_place=policy.in_place)
    if check.known(growth):
        require_bounded(problem, policy, *np.asarray(growth).tolist())
    return Paths(t, x, a, cost if trust is None else trust * cost)


def _costs(problem: Problem, cost: Cost, tile: Tile) -> Array:
    """The left-point sum of the running cost, plus the terminal cost, [m]."""
    times, final = jnp.asarray(problem.times[:-1]), cost.final(problem.horizon, tile.x[-1])
    size = max(problem.n, problem.k)

    def rate(i: Array) -> Array:
        return stored(cost.rate(times[i], row(tile.x, i), row(tile.a, i)))

    if on_cpu() and size > UNROLLED and not is_mid_sized(size, len(final)):
        rates = lax.map(rate, jnp.arange(len(times)))  # a step's matrix products then stay in the cache
    else:
        rates = jax.vmap(cost.rate)(times, tile.x[:-1], tile.a)
    return matmul(jnp.full((1, problem.steps), problem.dt), rates)[0] + final


def _width(numbers: int, broad: bool, episodes: int) -> int:
    """How many episodes of this many `numbers` to simulate and transpose at a time.

    On a CPU it stops short of a power of two, since rows that far apart would evict each other from the cache.
    Matrix products want a multiple of 64, and XLA would hand those of a `broad` network to threads of its own.
    """
    most = min(piece_width(numbers, 128), 512 if broad else 4096, max(1, 2**24 // numbers))
    width = most - (16 if numbers <= _SHORT and not broad else 64 if most > 128 else 0)
    return width if episodes >= 2 * width and episodes * numbers > _ONE_TILE and on_cpu() else episodes


def _columns(shared: _Shared, episodes: Array) -> tuple[Array, ...]:
    """The states, actions and costs of these `episodes`, and how large each begins and ends, with the episodes last."""
    problem, centre, weights, policy, key = shared
    tile = rollout(discretise(problem), on_deviations(policy, centre), Stream.of(key), episodes)
    costs = _costs(problem, replace(problem.cost, **weights), tile)
    x = tile.x if centre is None else tile.x + centre[None, :, None]
    return x, tile.a, costs, _size(x[0]) + _size(x[1]), _size(x[-1])


def _size(x: Array) -> Array:
    """Each column's 1-norm [m], with infinity for NaN, which XLA's maximum of a long array can skip."""
    size = total(jnp.abs(lax.stop_gradient(x)))[0]
    return jnp.where(jnp.isnan(size), jnp.inf, size)


def _rows(shared: _Shared, episodes: Array) -> tuple[Array, ...]:
    return tuple(map(last_axis_first, _columns(shared, episodes)))


@functools.partial(entry, static=("episodes", "width"), side_by_side=True, awaited=True)
def _whole(shared: _Shared, *, episodes: int, width: int) -> tuple[Array, ...]:
    """The times and the `_rows` of all episodes, of whose sizes only the largest are kept."""

    def play(first: Array) -> tuple[Array, ...]:
        return _rows(shared, first.astype(jnp.uint32) + counters((width,)))

    *paths, start, end = play(jnp.int32(0)) if width == episodes else in_windows(play, episodes, width)
    return jnp.asarray(shared.problem.times), *paths, jnp.stack([start, end]).max(1)
