"""Exact costs and gaps of affine policies on LQ problems, from the moments of the closed loop."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.model.centre import centred
from jaxlc.model.functions import along, at
from jaxlc.model.policies import AffinePolicy
from jaxlc.model.problem import Problem
from jaxlc.model.quadratic import start_moment, tabulated, terminal_weight
from jaxlc.model.timeline import Timeline, edges_of, just_after, just_before, subdivided
from jaxlc.numerics.dense import matmul
from jaxlc.numerics.moments import ClosedLoop, integrate
from jaxlc.numerics.tracking import AffineLoop, track
from jaxlc.simulation.gains import Gains, gain_table, shifted

_EARLY = 12  # ever shorter first intervals, by the end of one of which a state that starts far off has come near


def affine_cost(problem: Problem, policy: AffinePolicy, edges: Array) -> Array:
    """J(policy) in continuous time. Between the `edges`, the problem and the policy must be smooth."""
    lifted = problem.has_offset or policy.offset is not None
    times, lengths = subdivided(edges, 2), jnp.diff(edges)
    K = gain_table(policy, times, lifted, just_after(times))
    problem, centre = centred(problem)
    if lifted:
        return _tracking_cost(problem, shifted(K, centre), just_after(times), lengths)
    form = tabulated(problem, just_after(times), lifted=False)
    Q = form.Q if form.N is None else form.Q + matmul(form.N, K) + matmul(form.N, K).mT
    loop = ClosedLoop(form.A, form.B, K, form.C, Q, K, form.R)
    running, end = integrate(loop, lengths, start_moment(problem, lifted=False), problem.n)
    return (running + (terminal_weight(problem, lifted=False) * end).sum()) / 2


def _tracking_cost(problem: Problem, gains: Array, times: Array, lengths: Array) -> Array:
    """The cost of the `gains` [., k, n + 1] on (x, 1), which are given at `times`."""
    n, k, target = problem.n, problem.k, problem.cost.target
    form = tabulated(problem, times, lifted=False)

    def columns(vector: Any) -> Array:
        return jnp.zeros((1, n, 1)) if vector is None else jnp.asarray(along(vector, times))[..., None]

    parts = form.Q, jnp.zeros((1, n, k)) if form.N is None else form.N, form.R
    Q, N, R = (jnp.broadcast_to(part, (max(map(len, parts)), *part.shape[1:])) for part in parts)
    weight = jnp.block([[Q, N], [N.mT, R]])
    K, offset = gains[..., :n], gains[..., n:]
    loop = AffineLoop(form.A, form.B, columns(problem.dynamics.b), form.C, K, offset, columns(target), weight)
    start, spread = problem.start_moments()
    running, mean, covariance = track(loop, lengths, start[:, None], spread)
    error = mean if target is None else mean - at(target, problem.horizon)[:, None]
    return (running + (terminal_weight(problem, lifted=False) * (covariance + error * error.T)).sum()) / 2


def edges_for(problem: Problem, policy: AffinePolicy, own: Timeline | None, tabulated_finely: bool) -> Array:
    """Times from 0 to the horizon between which everything is smooth and changes little.

    Args:
        problem: the system and cost.
        policy: a bound policy.
        own: the timeline of the policy's functions.
        tabulated_finely: whether the policy's own `times` already follow every smooth change of its gains.
    """
    horizon, timelines = problem.horizon, [each for each in (problem.timeline, own) if each is not None]
    times: list[Any] = [np.zeros(0)]
    for timeline in timelines:
        times += [timeline.breaks, just_before(jnp.asarray(timeline.breaks)), timeline.knots]
    if policy.times is not None:
        times.append(policy.times)
    if timelines or (policy.times is not None and not tabulated_finely):
        times.append(horizon * np.linspace(0, 1, problem.resolution.intervals + 1)[1:-1])
    if problem.has_offset or policy.offset is not None:
        times.append(horizon * 0.25 ** np.arange(1, _EARLY))
    return edges_of(horizon, *times)


def affine_gap(problem: Problem, times: Array, lengths: Array, optimal: Array, played: Gains) -> Array:
    """J(played) - J* = int tr((K - K*)' R (K - K*) S) / 2 dt, where S is the second moment of the state.

    Dither adds its own effort, and, being held over a step, a little noise to the state.

    Args:
        problem: the true system.
        times: the ends and middles of intervals in which the gains are smooth, [2 intervals + 1].
        lengths: of those intervals.
        optimal: K* at the `times`.
        played: the gains at the `times`.
    """
    lifted = played.K.shape[-1] > problem.n
    optimal = jnp.pad(optimal, ((0, 0), (0, 0), (0, played.K.shape[-1] - optimal.shape[-1])))
    problem, centre = centred(problem)
    form = tabulated(problem, just_after(times), lifted)
    C, effort = form.C, jnp.zeros(())
    if played.dither is not None:
        push = matmul(form.B, played.dither)
        C = C + problem.dt * matmul(push, push.mT)
        rates = jnp.broadcast_to((played.dither * matmul(form.R, played.dither)).sum((1, 2)), times.shape)
        effort = (lengths * (rates[:-1:2] + 4 * rates[1::2] + rates[2::2])).sum() / 6  # Simpson's rule
    error = shifted(played.K - optimal, centre)
    loop = ClosedLoop(form.A, form.B, shifted(played.K, centre), C, None, error, form.R)
    return jax.nn.relu(integrate(loop, lengths, start_moment(problem, lifted), problem.n)[0] + effort) / 2
