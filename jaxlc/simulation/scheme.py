"""A problem's dynamics over one step of its grid, by Euler-Maruyama or exactly."""

from __future__ import annotations

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.dynamics import ControlledDiffusion
from jaxlc.model.functions import along, at, varies
from jaxlc.model.problem import Problem
from jaxlc.numerics.batching import lanewise
from jaxlc.numerics.dense import matmul, psd_factor
from jaxlc.numerics.doubling import LinearFlow, linear_flow
from jaxlc.numerics.moments import HALVES

LADDER = 24  # bits of a jump's time within its step


class Scheme(eqx.Module):
    """x_{i+1} = x_i + (A_i x_i + B_i a_i + b_i) dt + sigma_i z_i + jumps, with z_i standard normal.

    Each table has a leading axis over the steps, of length 1 if it is constant. Under the exact scheme A, B and b
    are the mean rates over a step with the action held, which differ from the problem's by O(dt).
    """

    problem: Problem
    A: Array  # [steps, n, n]
    B: Array  # [steps, n, k]
    b: Array | None  # [steps, n]
    sigma: Array | None  # [steps, n, d], or a scalar; None if the action sets the noise
    average: Array | None  # exact scheme: the mean of exp(A s) over a step, [steps, n, n]
    ladder: Array | None  # exact scheme with jumps: exp(A dt / 2^j) - I for j = LADDER + 1, ..., 1; [., steps, n, n]


class _Transition(NamedTuple):
    change: Array  # exp(A dt) - I
    forced: Array  # what a unit of each action, and the offset, add over the step
    covariance: Array
    average: Array


def discretise(problem: Problem) -> Scheme:
    """The problem's one-step transitions."""
    dynamics, times, dt = problem.dynamics, problem.times[:-1], problem.dt
    if problem.scheme == "euler":
        A, B = jnp.asarray(along(dynamics.A, times)), jnp.asarray(along(dynamics.B, times))
        b = None if dynamics.b is None else jnp.asarray(along(dynamics.b, times))
        sigma = dynamics.sigma
        if isinstance(sigma, ControlledDiffusion):
            return Scheme(problem, A, B, b, None, None, None)
        return Scheme(
            problem, A, B, b, jnp.sqrt(dt) * (along(sigma, times) if sigma.ndim else at(sigma, 0.0)), None, None
        )
    step = jax.vmap(functools.partial(_transition, problem))(jnp.asarray(times if varies(dynamics) else times[:1]))
    B, b = step.forced[..., : problem.k] / dt, None if dynamics.b is None else step.forced[..., -1] / dt
    ladder = None if dynamics.jumps is None else _ladder(along(dynamics.A, times + dt / 2) * dt)
    return Scheme(problem, step.change / dt, B, b, jax.vmap(psd_factor)(step.covariance), step.average, ladder)


def _flow(F: Array, C: Array) -> LinearFlow:
    fast, smooth = (functools.partial(linear_flow, smooth=flag) for flag in (False, True))
    return lanewise(fast, F, C, jnp.zeros_like(F), size=len(F), smooth=smooth)


def _transition(problem: Problem, t: Array) -> _Transition:
    """The exact step from t: one flow for constant coefficients, and two Magnus halves for varying ones."""
    dynamics, dt = problem.dynamics, problem.dt

    def coefficients(t: Array) -> tuple[Array, Array, Array]:
        inputs = [at(dynamics.B, t)] + ([] if dynamics.b is None else [at(dynamics.b, t)])
        return dt * at(dynamics.A, t), dt * jnp.column_stack(inputs), dt * dynamics.diffusion_covariance(t)

    def frozen(F: Array, inputs: Array, C: Array) -> _Transition:
        flow = _flow(F, C)
        return _Transition(flow.change, matmul(flow.average, inputs), flow.covariance, flow.average)

    if not varies(dynamics):
        return frozen(*coefficients(t))
    # The ends are read just inside the step, so that a coefficient that switches on the grid is taken exactly.
    inside = 8 * jnp.finfo(t.dtype).eps * problem.horizon
    samples = jax.vmap(coefficients)(t + jnp.stack([inside, dt / 2, dt - inside]))
    halves = jax.vmap(frozen)(*(jnp.tensordot(jnp.array(HALVES), values, 1, precision="highest") for values in samples))
    first, second = (jax.tree.map(lambda both, half=half: both[half], halves) for half in (0, 1))
    carry = jnp.eye(problem.n) + second.change
    return _Transition(
        second.change + matmul(carry, first.change),
        second.forced + matmul(carry, first.forced),
        second.covariance + matmul(matmul(carry, first.covariance), carry.T),
        (second.average + matmul(carry, first.average)) / 2,
    )


def _ladder(F: Array) -> Array:
    smallest = jax.vmap(lambda F: _flow(F, jnp.zeros_like(F)).change)(F * 0.5 ** (LADDER + 1))
    return lax.scan(lambda D, _: (2 * D + matmul(D, D), D), smallest, length=LADDER + 1)[1]
