"""The noise of whole episodes, drawn ahead of their paths. Each draw is named by its episode and step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.model.jumps import CompoundPoisson, Jumps, VarianceGamma
from jaxlc.model.marks import Normal
from jaxlc.numerics.dense import apply, einsum, psd_factor
from jaxlc.numerics.distributions import gamma, poisson
from jaxlc.numerics.random import Stream, counters
from jaxlc.numerics.xla import stored
from jaxlc.simulation.scheme import LADDER, Scheme

START, DIFFUSION, DITHER, JUMPS = range(4)  # branches of an episode's stream
_RARE = 0.15  # jumps a step, below which drawing them one by one is the quicker
T = TypeVar("T")


def normals(stream: Stream, episodes: Array, steps: int, rows: int) -> Array:
    """Standard normal draws [steps, rows, m] for the `episodes` [m]."""
    return stored(stream.normal_table(episodes, steps, rows))


def starts(scheme: Scheme, stream: Stream, episodes: Array) -> Array:
    """X_0 [n, m]."""
    x0 = scheme.problem.x0
    if isinstance(x0, Normal):
        return x0.sample(stream.branch(START), episodes)
    return jnp.broadcast_to(x0[:, None], (len(x0), len(episodes)))


def free_noise(scheme: Scheme, stream: Stream, episodes: Array) -> Array:
    """What the noise that no action sets adds to the state in each step, [steps, n, m]."""
    jumps, dt, own = scheme.problem.dynamics.jumps, scheme.problem.dt, stream.branch(JUMPS)

    def step_by_step() -> Array:
        diffusion = _diffusion(scheme, stream, episodes)
        return stored(diffusion if jumps is None else diffusion + _normal_sums(scheme, jumps, own, episodes))

    if not isinstance(jumps, CompoundPoisson):
        return step_by_step()

    def compensated() -> Array:
        compensator = jumps.rate * dt * jumps.marks.moments()[0][None, :, None]
        compensator = compensator if scheme.average is None else apply(scheme.average, compensator)
        return _diffusion(scheme, stream, episodes) - compensator

    rate = lax.stop_gradient(jumps.rate * dt)
    if isinstance(jumps.marks, Normal) and scheme.ladder is None:
        noise, rate = lax.cond(rate < _RARE, compensated, step_by_step), jnp.where(rate < _RARE, rate, 0.0)
    else:
        noise = compensated()
    return _add_arrivals(noise, (jumps.marks, scheme.ladder), rate, own, episodes)


def _diffusion(scheme: Scheme, stream: Stream, episodes: Array) -> Array:
    (steps, n), sigma, own = (scheme.problem.steps, scheme.problem.n), scheme.sigma, stream.branch(DIFFUSION)
    if sigma is None:
        return jnp.zeros((steps, n, len(episodes)))
    if sigma.ndim == 0:
        return sigma * own.normal_table(episodes, steps, n)
    return apply(sigma, normals(own, episodes, steps, sigma.shape[-1]))


def _normal_sums(scheme: Scheme, jumps: Jumps, stream: Stream, episodes: Array) -> Array:
    """Each step's compensated jumps [steps, n, m], which are normal given their number or their gamma clock."""
    steps, dt = scheme.problem.steps, scheme.problem.dt
    mean, cov = jumps.marks.moments()
    each = episodes[None, None, :], counters((steps, 1, 1))
    if isinstance(jumps, VarianceGamma):
        expected, clock = dt, jumps.nu * gamma(stream.branch(0), *each, dt / jumps.nu)
    elif isinstance(jumps, CompoundPoisson):
        expected, clock = jumps.rate * dt, poisson(stream.branch(0).uniform(*each), jumps.rate * dt)
    else:
        raise TypeError(f"jumps must be a CompoundPoisson or a VarianceGamma, but got a {type(jumps).__name__}")
    z = stored(jnp.sqrt(clock)) * normals(stream.branch(1), episodes, steps, len(mean))
    total = (clock - expected) * mean[None, :, None] + apply(psd_factor(cov), z)
    if scheme.ladder is None:
        return total
    index, left = jnp.arange(steps)[:, None], stream.branch(2).uniform(*each)[:, 0]
    return jax.vmap(_carried, (None, 0, 0, 0))(scheme.ladder, index, left, total)


def _carried(ladder: Array, step: Array, left: Array, marks: Array) -> Array:
    """exp(A left dt) marks [n, m], where `left` [m] is the fraction of each one's `step` that remains."""
    bits = 2 * jnp.minimum(left * 2.0**LADDER, 2.0**LADDER - 1).astype(jnp.int32) + 1

    def rung(marks: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        bit, D = inputs
        if len(D) == 1:
            change = apply(D[0], marks)
        else:
            change = apply(D[step[0]], marks) if len(step) == 1 else einsum("mij,jm->im", D[step], marks)
        return jnp.where((bits[None, :] >> bit) & 1 == 1, marks + change, marks), None

    return lax.scan(rung, marks, (jnp.arange(len(ladder), dtype=jnp.int32), ladder))[0]


def _over_arrivals(visit: Callable[..., T], total: T, rate: Array, steps: int, stream: Stream, episodes: Array) -> T:
    """Fold `visit(total, count, step, part)` over each episode's first, second, ... jump, until all have ended.

    `rate` is per step. Jump number `count` falls a `part` [m] of the way through `step` [m], which is `steps` for an
    episode that has no more. The work grows with the number of jumps, not with the number of steps.
    """

    def wait(count: Array, step: Array, part: Array) -> tuple[Array, Array]:
        ahead = jnp.minimum(part + stream.branch(0).exponential(episodes, count) / rate, 2.0 * steps)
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
    return drawn if ladder is None else _carried(ladder, jnp.minimum(step, ladder.shape[1] - 1), 1 - part, drawn)


@jax.custom_vjp
def _add_arrivals(noise: Array, parameters: Any, rate: Array, stream: Stream, episodes: Array) -> Array:
    def add(noise: Array, count: Array, step: Array, part: Array) -> Array:
        return _landed(noise, step, _jump(parameters, stream, episodes, count, step, part))

    return _over_arrivals(add, noise, rate, len(noise), stream, episodes)


def _arrivals_backward(saved: Any, cotangent: Array) -> tuple[Any, ...]:
    """The jumps are a sum, so their derivative is one too, and the same loop collects it."""
    parameters, rate, stream, episodes = saved

    def add(total: Any, count: Array, step: Array, part: Array) -> Any:
        landed = cotangent.at[step, :, np.arange(len(episodes))].get(mode="fill", fill_value=0).T
        pull = jax.vjp(lambda parameters: _jump(parameters, stream, episodes, count, step, part), parameters)[1]
        return jax.tree.map(jnp.add, total, pull(landed)[0])

    zero = jax.tree.map(jnp.zeros_like, parameters)
    return cotangent, _over_arrivals(add, zero, rate, len(cotangent), stream, episodes), None, None, None


_add_arrivals.defvjp(lambda noise, *rest: (_add_arrivals(noise, *rest), rest), _arrivals_backward)
