"""The one simulator: a tile of episodes under a policy, with the episodes on the last axis."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.dynamics import ControlledDiffusion
from jaxlc.model.policies import Dithered, Policy
from jaxlc.model.problem import Problem
from jaxlc.numerics.dense import apply, matmul, row
from jaxlc.numerics.random import Stream
from jaxlc.numerics.xla import apart, float_bytes, on_cpu, stored
from jaxlc.simulation.gains import Gains, gain_table
from jaxlc.simulation.noise import DIFFUSION, DITHER, free_noise, normals, starts
from jaxlc.simulation.scheme import Scheme


class Tile(NamedTuple):
    """m episodes, as columns."""

    x: Array  # [steps + 1, n, m]
    a: Array  # [steps, k, m]
    noise: Array  # [steps, n, m]: each increment less its drift


def tile_size(problem: Problem, episodes: int) -> int:
    """How many of these episodes to simulate at a time: what a CPU's cache holds, or what keeps a GPU busy."""
    size = max(problem.n, problem.k)
    numbers = problem.steps * size
    cached = 2**21 // (numbers * float_bytes())
    most = min(max(64, 2 * size, cached), 1024, 2**23 // numbers) if on_cpu() else 2**22 // numbers
    return min(episodes, 1 << max(most, 1).bit_length() - 1)


def rollout(scheme: Scheme, policy: Policy | Gains, stream: Stream, episodes: Array) -> Tile:
    """Simulate the `episodes` [m] of `stream`. An episode's noise depends on nothing but its number."""
    problem = scheme.problem
    if isinstance(policy, Policy) and policy.affine and scheme.sigma is not None:
        feedback = policy.feedback
        policy = Gains(gain_table(feedback, jnp.asarray(problem.times[:-1]), feedback.offset is not None))
    if isinstance(policy, Gains):
        x, z, noise = affine_rollout(scheme, close_loop(scheme, policy), stream, episodes)
        a = apply(policy.K[..., : problem.n], x[:-1])
        if policy.K.shape[-1] > problem.n:
            a += policy.K[..., -1:]
        return Tile(x, stored(a if z is None or policy.dither is None else a + apply(policy.dither, z)), noise)
    return feedback_rollout(scheme, policy, free_noise(scheme, stream, episodes), stream, episodes)


def feedback_rollout(scheme: Scheme, policy: Policy, noise: Array, stream: Stream, episodes: Array) -> Tile:
    """`rollout` for any policy, under this `noise` [steps, n, m] that no action sets."""
    problem, policy = scheme.problem, policy.for_steps(scheme.problem)

    def step(x: Array, inputs: Any) -> tuple[Array, Any]:
        i, t, free, z = inputs
        a = stored(policy.perturbed(t, x, z) if isinstance(policy, Dithered) else policy.act(t, x))
        total = with_chosen_noise(problem, i, x, a, free, stream, episodes)
        return advance(scheme, i, x, a, total), (x, a, None if total is free else total)

    draws = normals(stream.branch(DITHER), episodes, problem.steps, problem.k * isinstance(policy, Dithered))
    inputs = jnp.arange(problem.steps), problem.times[:-1], noise, draws
    end, (x, a, total) = lax.scan(step, starts(scheme, stream, episodes), inputs)
    return Tile(stored(jnp.concatenate([x, end[None]])), a, noise if total is None else total)


def advance(scheme: Scheme, i: Array, x: Array, a: Array, noise: Array) -> Array:
    """The states [n, m] after step i."""
    drift = apply(row(scheme.A, i), x) + apply(row(scheme.B, i), a)
    if scheme.b is not None:
        drift += row(scheme.b, i)[:, None]
    return apart(x + (drift * scheme.problem.dt + noise))


def with_chosen_noise(
    problem: Problem, i: Array, x: Array, a: Array, free: Array, stream: Stream, episodes: Array
) -> Array:
    """Step i's noise [n, m]: the `free` noise, plus sum_j sqrt(a_j dt) s_j z_j under controlled diffusion."""
    if not isinstance(problem.dynamics.sigma, ControlledDiffusion):
        return free
    sigmas = problem.dynamics.sigma.at(i.astype(float) * problem.dt, x)
    k, _, d, _ = sigmas.shape
    z = jnp.sqrt(jax.nn.relu(a) * problem.dt)[:, None] * normals(stream.branch(DIFFUSION).branch(i), episodes, k, d)
    return sum((sigmas[j, :, column] * z[j, column][None] for j in range(k) for column in range(d)), free)


class Loop(NamedTuple):
    """The step under an affine policy: x' = x + change x + shift + dither z + noise."""

    change: Array  # [steps, n, n]
    shift: Array | None  # [steps, n, 1]
    dither: Array | None  # [steps, n, k]


def close_loop(scheme: Scheme, gains: Gains) -> Loop:
    """Substitute the gains into the scheme."""
    n, dt = scheme.problem.n, scheme.problem.dt
    pushed = apply(scheme.B, gains.K)
    shifts = ([pushed[..., n:]] if gains.K.shape[-1] > n else []) + ([] if scheme.b is None else [scheme.b[..., None]])
    dither = None if gains.dither is None else dt * matmul(scheme.B, gains.dither)
    return Loop(dt * (scheme.A + pushed[..., :n]), dt * sum(shifts[1:], shifts[0]) if shifts else None, dither)


def affine_rollout(scheme: Scheme, loop: Loop, stream: Stream, episodes: Array) -> tuple[Array, Array | None, Array]:
    """`rollout` with the policy folded into the step: the states, the dither's draws [steps, k, m] and the noise."""
    problem = scheme.problem
    noise = forcing = free_noise(scheme, stream, episodes)
    z = None
    if loop.dither is not None:
        z = normals(stream.branch(DITHER), episodes, problem.steps, problem.k)
        forcing += apply(loop.dither, z)
    if loop.shift is not None:
        forcing += loop.shift

    def step(x: Array, i: Array) -> tuple[Array, Array]:
        return apart(x + (apply(row(loop.change, i), x) + row(forcing, i))), x

    return lax.scan(step, starts(scheme, stream, episodes), jnp.arange(problem.steps + 1))[1], z, noise
