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
from jaxlc.model.timeline import subdivided, three_points
from jaxlc.numerics.batching import lanewise
from jaxlc.numerics.dense import einsum, matmul, psd_factor
from jaxlc.numerics.doubling import LinearFlow, linear_flow
from jaxlc.numerics.moments import HALVES
from jaxlc.simulation.ladder import Ladder, ladder_of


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
    ladder: Ladder | None  # exact scheme with jumps: what carries each to the end of its step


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
    step = _transitions(problem)
    B, b = step.forced[..., : problem.k] / dt, None if dynamics.b is None else step.forced[..., -1] / dt
    B = B if varies(dynamics.A, dynamics.B) else B[:1]
    ladder = None if dynamics.jumps is None else ladder_of(along(dynamics.A, times + dt / 2) * dt)
    return Scheme(problem, step.change / dt, B, b, jax.vmap(psd_factor)(step.covariance), step.average, ladder)


def _flow(F: Array, C: Array) -> LinearFlow:
    fast, smooth = (functools.partial(linear_flow, smooth=flag) for flag in (False, True))
    return lanewise(fast, F, C, jnp.zeros_like(F), size=len(F), smooth=smooth)


def _transitions(problem: Problem) -> _Transition:
    """Each step's exact transition. A part that is the same for every step has a leading axis of length 1."""
    dynamics = problem.dynamics
    first = jax.tree.map(lambda part: part[None], _frozen(*_coefficients(problem, jnp.zeros(()), problem.dt)))
    if not varies(dynamics):
        return first
    steps = _through_timeline(problem)
    if varies(dynamics.A):
        return steps
    covariance = steps.covariance if varies(dynamics.sigma) else first.covariance
    return first._replace(forced=steps.forced, covariance=covariance)


def _coefficients(problem: Problem, t: Array, length: Array) -> tuple[Array, Array, Array]:
    """A, (B, b) and sigma sigma' at t, each times `length`."""
    dynamics = problem.dynamics
    inputs = jnp.column_stack([at(dynamics.B, t)] + ([] if dynamics.b is None else [at(dynamics.b, t)]))
    return length * at(dynamics.A, t), length * inputs, length * dynamics.diffusion_covariance(t)


def _frozen(F: Array, inputs: Array, C: Array) -> _Transition:
    """The transition under constant `_coefficients`."""
    flow = _flow(F, C)
    return _Transition(flow.change, matmul(flow.average, inputs), flow.covariance, flow.average)


def _through_timeline(problem: Problem) -> _Transition:
    """Cut the steps at the timeline's times, cross each piece in two Magnus halves, and join the pieces again."""
    assert problem.timeline is not None
    grid = jnp.asarray(problem.times)
    parts = -(-problem.resolution.intervals // problem.steps)  # a long step is cut evenly, too
    edges = problem.timeline.edges(problem.horizon, subdivided(grid, parts)[1:-1])
    lengths = jnp.diff(edges)
    samples = jax.vmap(jax.vmap(functools.partial(_coefficients, problem), (0, None)))(three_points(edges), lengths)
    mixed = (einsum("hp,tpij->thij", jnp.array(HALVES), values).reshape(-1, *values.shape[2:]) for values in samples)
    halves = jax.vmap(_frozen)(*mixed)
    halves = halves._replace(average=halves.average * jnp.repeat(lengths / (2 * problem.dt), 2)[:, None, None])

    def extend(before: _Transition, piece: tuple[Array, _Transition]) -> tuple[_Transition, _Transition]:
        opens_step, half = piece
        before = jax.tree.map(lambda part: jnp.where(opens_step, 0.0, part), before)
        carry = jnp.eye(problem.n) + half.change
        joined = _Transition(
            half.change + matmul(carry, before.change),
            half.forced + matmul(carry, before.forced),
            half.covariance + matmul(matmul(carry, before.covariance), carry.T),
            half.average + matmul(carry, before.average),
        )
        return joined, joined

    starts = 2 * jnp.searchsorted(edges, grid[:-1])
    opens = jnp.zeros(2 * len(lengths), bool).at[starts].set(True)
    so_far = lax.scan(extend, jax.tree.map(lambda part: part[0], halves), (opens, halves))[1]
    ends = jnp.append(starts[1:], len(opens)) - 1
    return jax.tree.map(lambda part: problem.timeline.guarded(part[ends]), so_far)  # type: ignore[union-attr]
