"""The noise of whole episodes, drawn ahead of their paths. Each draw is named by its episode and step."""

from __future__ import annotations

from typing import Any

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


def normals(stream: Stream, episodes: Array, steps: int, rows: int) -> Array:
    """Standard normal draws [steps, rows, m] for the `episodes` [m]."""
    return stored(stream.normal(episodes[None, None, :], counters((steps, rows, 1))))


def starts(scheme: Scheme, stream: Stream, episodes: Array) -> Array:
    """X_0 [n, m]."""
    x0 = scheme.problem.x0
    if isinstance(x0, Normal):
        return x0.sample(stream.branch(START), episodes)
    return jnp.broadcast_to(x0[:, None], (len(x0), len(episodes)))


def free_noise(scheme: Scheme, stream: Stream, episodes: Array) -> Array:
    """What the noise that no action sets adds to the state in each step, [steps, n, m]."""
    problem, sigma = scheme.problem, scheme.sigma
    if sigma is None:
        noise = jnp.zeros((problem.steps, problem.n, len(episodes)))
    elif sigma.ndim == 0:
        noise = sigma * stream.branch(DIFFUSION).normal(
            episodes[None, None, :], counters((problem.steps, problem.n, 1))
        )
    else:
        noise = apply(sigma, normals(stream.branch(DIFFUSION), episodes, problem.steps, sigma.shape[-1]))
    jumps = problem.dynamics.jumps
    return noise if jumps is None else _add_jumps(noise, scheme, jumps, stream.branch(JUMPS), episodes)


def _add_jumps(noise: Array, scheme: Scheme, jumps: Jumps, stream: Stream, episodes: Array) -> Array:
    steps, dt = scheme.problem.steps, scheme.problem.dt
    mean, cov = jumps.marks.moments()
    each = episodes[None, None, :], counters((steps, 1, 1))
    if isinstance(jumps, VarianceGamma):
        expected, clock = dt, jumps.nu * gamma(stream.branch(0), *each, dt / jumps.nu)
    elif not isinstance(jumps, CompoundPoisson):
        raise TypeError(f"jumps must be a CompoundPoisson or a VarianceGamma, but got a {type(jumps).__name__}")
    elif isinstance(jumps.marks, Normal) and scheme.ladder is None:
        expected, clock = jumps.rate * dt, poisson(stream.branch(0).uniform(*each), jumps.rate * dt)
    else:
        compensator = jumps.rate * dt * mean[None, :, None]
        noise -= compensator if scheme.average is None else apply(scheme.average, compensator)
        return _add_arrivals(noise, (jumps.marks, scheme.ladder), lax.stop_gradient(jumps.rate * dt), stream, episodes)
    # Given the clock (for normal marks, their count), the jumps of a step add up to one normal draw.
    spread = apply(psd_factor(cov), normals(stream.branch(1), episodes, steps, len(mean)))
    total = (clock - expected) * mean[None, :, None] + stored(jnp.sqrt(clock)) * spread
    if scheme.ladder is None:
        return noise + total
    index, left = jnp.arange(steps)[:, None], stream.branch(2).uniform(*each)[:, 0]
    return noise + jax.vmap(_carried, (None, 0, 0, 0))(scheme.ladder, index, left, total)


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


def _over_arrivals(visit: Any, total: Any, rate: Array, steps: int, stream: Stream, episodes: Array) -> Any:
    """Fold `visit(total, step, jump)` over each episode's first, second, ... jump, until all are past the horizon.

    `rate` is per step, and `jump(parameters)` gives the jumps' effects [n, m] at the ends of their steps.
    """

    def wait(count: Array, step: Array, part: Array) -> tuple[Array, Array]:
        ahead = jnp.minimum(part + stream.branch(0).exponential(episodes, count) / rate, 2.0 * steps)
        whole = jnp.floor(ahead)
        return jnp.minimum(step + whole.astype(jnp.int32), steps), ahead - whole

    def arrive(carry: tuple[Array, Array, Array, Any]) -> tuple[Array, Array, Array, Any]:
        count, step, part, total = carry

        def jump(parameters: Any) -> Array:
            marks, ladder = parameters
            drawn = marks.sample(stream.branch(1).branch(count), episodes)
            return drawn if ladder is None else _carried(ladder, jnp.minimum(step, steps - 1), 1 - part, drawn)

        return count + 1, *wait(count + 1, step, part), visit(total, step, jump)

    count = jnp.uint32(0)
    first = wait(count, jnp.zeros(episodes.shape, jnp.int32), jnp.zeros(episodes.shape))
    return lax.while_loop(lambda carry: jnp.any(carry[1] < steps), arrive, (count, *first, total))[3]


@jax.custom_vjp
def _add_arrivals(noise: Array, parameters: Any, rate: Array, stream: Stream, episodes: Array) -> Array:
    """Add every jump to its step. The work grows with the number of jumps, not with the number of steps."""
    column = np.arange(len(episodes))

    def add(noise: Array, step: Array, jump: Any) -> Array:
        return noise.at[step, :, column].add(jump(parameters).T, mode="drop", unique_indices=True)

    return _over_arrivals(add, noise, rate, len(noise), stream, episodes)


def _arrivals_backward(saved: Any, cotangent: Array) -> tuple[Any, ...]:
    """The jumps are a sum, so their derivative is one too, and the same loop collects it."""
    parameters, rate, stream, episodes = saved

    def add(total: Any, step: Array, jump: Any) -> Any:
        landed = cotangent.at[step, :, np.arange(len(episodes))].get(mode="fill", fill_value=0).T
        return jax.tree.map(jnp.add, total, jax.vjp(jump, parameters)[1](landed)[0])

    zero = jax.tree.map(jnp.zeros_like, parameters)
    return cotangent, _over_arrivals(add, zero, rate, len(cotangent), stream, episodes), None, None, None


_add_arrivals.defvjp(lambda noise, *rest: (_add_arrivals(noise, *rest), rest), _arrivals_backward)
