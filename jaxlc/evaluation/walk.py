"""Paths for estimating a continuous-time cost: two coupled step sizes, and control variates.

A step predicts with the action held, then repeats with the mean of the actions at both ends (Heun's method, with
the linear part exact). That is of second order in the mean, or of first if the action sets the noise.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.evaluation.importance import surplus, weighted_jumps
from jaxlc.evaluation.surrogate import Surrogate
from jaxlc.evaluation.transition import mean_drift, transition
from jaxlc.model.dynamics import ControlledDiffusion
from jaxlc.model.functions import varies
from jaxlc.model.policies import Dithered, Plan, Policy
from jaxlc.model.problem import Problem
from jaxlc.numerics.dense import apply, inner, matmul, weighted_squares
from jaxlc.numerics.loops import added
from jaxlc.numerics.random import Stream
from jaxlc.numerics.xla import apart, separately, stored
from jaxlc.simulation.noise import normals, starts
from jaxlc.simulation.scheme import Scheme

VARIATES = 6


class Path(NamedTuple):
    """m paths at one step size."""

    x: Array  # [n, m]
    cost: Array  # [m], so far


class Walk(NamedTuple):
    """The same noise, taken in single and in double steps."""

    fine: Path
    coarse: Path
    noise: Array  # [n, m], summed
    variates: Array  # [VARIATES, m], each with mean 0
    weight: Array  # [m], of importance sampling
    surplus: Array  # [m], of the jumps' squares
    agreed: Array  # [m], 1 where the two costs were alike when last both were finite


class Stride(NamedTuple):
    """A double step."""

    t: Array  # its start
    dt: Array  # half its length
    share: Array  # each half's, of all the steps
    scheme: Scheme | None  # each half's transition, if it is already known


class _Draws(NamedTuple):
    """The random numbers of one step."""

    z: Array  # standard normal: [n, m], or [k, d, m] for the noise that the action sets
    jumps: Array | None  # [n, m], compensated


class _Step(NamedTuple):
    """One step's transition and draws."""

    scheme: Scheme
    noise: Array  # [n, m], that no action sets
    covariance: Array  # [n, n], of that noise
    draws: Array | None  # [k, d, m], for the noise that the action sets


class _Move(NamedTuple):
    """A step of Heun's method."""

    path: Path  # after it
    a: Array  # the first action
    rate: Array  # of the cost under that action
    noise: Array
    guess: Array  # the predicted state


def begin(problem: Problem, stream: Stream, episodes: Array) -> Walk:
    """The `episodes` [m] at time 0."""
    x, zero = starts(Scheme(problem, *[None] * 6), stream, episodes), jnp.zeros(len(episodes))  # type: ignore[arg-type]
    path = Path(x, zero)
    return Walk(path, path, jnp.zeros_like(x), jnp.zeros((VARIATES, len(episodes))), zero + 1, zero, zero)


def totals(problem: Problem, walk: Walk) -> Array:
    """The whole costs [2, m] of the fine and the coarse paths, once they have reached the horizon."""
    return jnp.stack([path.cost + problem.cost.final(problem.horizon, path.x) for path in (walk.fine, walk.coarse)])


def double_step(
    problem: Problem, policy: Policy, stream: Stream, episodes: Array, surrogate: Surrogate, stride: Stride, walk: Walk
) -> Walk:
    """The walk after this `stride`. `stream` is the stride's own."""
    dynamics, (t, dt, share, scheme) = problem.dynamics, stride
    middles = t + dt * jnp.array([0.5, 1.5, 1.0])  # of the two fine steps, and of the coarse one
    draws = _Draws(jax.vmap(lambda half: _normals(problem, stream.branch(half), episodes))(jnp.arange(2)), None)
    if dynamics.jumps is not None:
        sums, weights = weighted_jumps(dynamics.jumps, dt, share, stream.branch(2), 2, len(episodes))
        squares = surplus(dynamics, t + dt, dt, sums[0]) + surplus(dynamics, t + dt, dt, sums[1])
        walk = walk._replace(
            weight=walk.weight * weights[0] * weights[1], surplus=walk.surplus + squares / problem.horizon
        )
        draws = draws._replace(jumps=sums)

    if varies(dynamics):
        schemes = jax.vmap(lambda t: transition(problem, t, dt))(middles)
        own, scheme = jax.tree.map(lambda each: each[:2], schemes), jax.tree.map(lambda each: each[2], schemes)
        steps = stored(jax.vmap(lambda scheme, draws: _step(problem, scheme, dt, draws))(own, draws))
    else:
        scheme = transition(problem, t, dt) if scheme is None else scheme
        steps = stored(jax.vmap(lambda draws: _step(problem, scheme, dt, draws))(draws))

    # The coarse path knows no more than one long step would: the coefficients at its middle, and the sum of its jumps.
    spread = None if draws.jumps is None else (draws.jumps[0] + draws.jumps[1]) / 2
    halves = stored([_step(problem, scheme, dt, _Draws(draws.z[half], spread)) for half in range(2)])
    coarse = _heun(problem, policy, middles[2], dt, walk.coarse, halves).path

    def single(walk: Walk, inputs: tuple[Array, _Step]) -> tuple[Walk, None]:
        t, step = inputs
        path, a, rate, noise, guess = _heun(problem, policy, t, dt, walk.fine, [step])
        covariance = _covariance(problem, t, dt, step, walk.fine.x, a)
        variates = _variates(policy, surrogate, t + dt / 2, stored(guess - noise), noise, covariance)
        agreed = jnp.where(~jnp.isfinite(rate) & (walk.fine.cost == 0), 1.0, walk.agreed)  # no step is to blame
        return walk._replace(
            fine=path, noise=walk.noise + noise, variates=walk.variates + variates, agreed=agreed
        ), None

    walk = lax.scan(single, walk, (middles[:2], steps))[0]
    difference = jnp.abs(walk.fine.cost - coarse.cost)
    alike = difference <= 0.75 * jnp.maximum(jnp.abs(walk.fine.cost), jnp.abs(coarse.cost))
    return walk._replace(coarse=coarse, agreed=jnp.where(jnp.isfinite(difference), alike.astype(float), walk.agreed))


def _normals(problem: Problem, stream: Stream, episodes: Array) -> Array:
    if isinstance(sigma := problem.dynamics.sigma, ControlledDiffusion):
        columns = jax.eval_shape(sigma.at, jnp.zeros(()), jnp.zeros((problem.n, 1))).shape[2]
        return normals(stream.branch(0), episodes, problem.k, columns)
    return separately(lambda own: normals(own, episodes, 1, problem.n)[0], stream.branch(0))


def _step(problem: Problem, scheme: Scheme, dt: Array, draws: _Draws) -> _Step:
    assert scheme.sigma is not None and scheme.average is not None
    dynamics, factor, average = problem.dynamics, scheme.sigma[0], scheme.average[0]
    noise = jnp.zeros((problem.n, draws.z.shape[-1])) if dynamics.controlled else apply(factor, draws.z)
    covariance = matmul(factor, factor.T)
    if dynamics.jumps is not None and draws.jumps is not None:
        noise += apply(average, draws.jumps)
        covariance += dt * matmul(matmul(average, dynamics.jumps.covariance()), average.T)
    return _Step(scheme, noise, covariance, draws.z if dynamics.controlled else None)


def _heun(problem: Problem, policy: Policy, t: Array, dt: Array, path: Path, steps: Sequence[_Step]) -> _Move:
    """Take `steps` of length dt as one, whose middle is t."""
    a, noises = stored(policy.act(t, path.x)), [step.noise for step in steps]
    if isinstance(sigma := problem.dynamics.sigma, ControlledDiffusion):
        factors = _chosen_factors(sigma, t, dt, path.x, a)
        noises = [step.noise + added(added(factors * step.draws[:, :, None])) for step in steps]  # type: ignore[index]

    def land(a: Array) -> Array:
        x = path.x
        for step, noise in zip(steps, noises):
            x += dt * mean_drift(step.scheme, x, a) + noise
        return stored(x)

    guess = land(a)
    later, rate = stored(policy.act(t, guess)), problem.cost.rate(t, path.x, a)
    cost = len(steps) * dt * (rate + problem.cost.rate(t, guess, later)) / 2
    return _Move(Path(land((a + later) / 2), apart(path.cost + cost)), a, rate, noises[-1], guess)


def _chosen_factors(sigma: ControlledDiffusion, t: Array, dt: Array, x: Array, a: Array) -> Array:
    """The columns of sqrt(a_i dt) s_i, [k, d, n, m]."""
    return stored(jnp.sqrt(dt * jnp.maximum(a, 1e-30))[:, None, None] * jnp.swapaxes(sigma.at(t, x), 1, 2))


def _covariance(problem: Problem, t: Array, dt: Array, step: _Step, x: Array, a: Array) -> Array:
    """Of a step's whole noise, [n, n, m or 1]."""
    if not isinstance(sigma := problem.dynamics.sigma, ControlledDiffusion):
        return step.covariance[..., None]
    factors = _chosen_factors(sigma, t, dt, x, a)
    return stored(step.covariance[..., None] + added(added(factors[:, :, :, None] * factors[:, :, None])))


def _variates(policy: Policy, surrogate: Surrogate, t: Array, mean: Array, noise: Array, covariance: Array) -> Array:
    """Control variates [VARIATES, m], of which some combination is close to what `noise` adds to the cost to go."""
    centre, inverse_scale, slope, curvature, size = surrogate
    offset = mean - centre[:, None]
    first = stored(inner(slope[:, None] + apply(curvature, offset), noise))
    second = stored(
        weighted_squares(curvature, noise) - inner(curvature.reshape(-1, 1), covariance.reshape(curvature.size, -1))
    )
    standard = offset * inverse_scale[:, None]
    far = 1 - 1 / (1 + inner(standard, standard) / (4 * len(mean)))
    plan = policy.plan if isinstance(policy, Dithered) else policy
    planned = inner(plan.costate(t, mean), noise) if isinstance(plan, Plan) else first * far**2
    # A fast closed loop forgets its state within a segment, which leaves the surrogate little to fit.
    plain = inner(noise**2 - jnp.diagonal(covariance).T, inverse_scale[:, None] ** 2)
    return jnp.stack([planned, first, second, first * far, second * far, size * plain])
