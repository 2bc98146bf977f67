"""A problem's units, read from what a learner knows: the noise, the start, the horizon and the cost."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.model.dynamics import ControlledDiffusion
from jaxlc.model.functions import at
from jaxlc.model.hamiltonian import advantage, best_action
from jaxlc.model.problem import Problem

_OCTAVES = 40  # prices are tried this far on either side of a first guess


class Scales(NamedTuple):
    """Typical sizes. They change with the units of states, actions, time and cost, so defaults built on them do not."""

    state: Array  # [n]
    action: Array  # [k]
    price: Array  # [k]: the price that draws an action of that size
    noise: Array  # [n, n]: the noise's covariance, averaged over time
    ridge: Array  # [n + k]: the ridge of a prior under which any state or action moves a state by its size in time T


def scales_of(problem: Problem) -> Scales:
    """The scales of `problem`, with no use of its A and B."""
    horizon, cost, n = problem.horizon, problem.cost, problem.n
    mean, cov = problem.start_moments()
    times = horizon * (np.arange(4) + 0.5) / 4
    noise = jax.vmap(lambda t: _noise(problem, t, mean))(times).mean(0)
    spread = jnp.diagonal(cov) + horizon * jnp.diagonal(noise)
    if problem.dynamics.b is not None:
        spread += ((horizon * problem.on_grid(problem.dynamics.b)) ** 2).mean(0) / 3
    square = spread + mean**2
    if cost.target is not None:
        square += (problem.on_grid(cost.target) ** 2).mean(0)
    # A state that nothing known moves is sized by what it costs, or else like the others.
    weight = jnp.diagonal(at(cost.Q, horizon / 2)) + (0 if cost.G is None else jnp.diagonal(cost.G) / horizon)
    priced = (weight * square).sum() / (n * jnp.where(weight > 0, weight, jnp.inf))
    fallback = jnp.where(priced > 0, priced, jnp.where(square.max() > 0, square.mean(), 1.0))
    state = jnp.sqrt(jnp.where(square > 0, square, fallback))

    action, price = _action_scales(problem, _stake(problem, mean, state))
    share = jnp.maximum((horizon * jnp.diagonal(noise) / state**2).mean(), 1e-6)
    return Scales(state, action, price, noise, share * horizon * jnp.concatenate([state, action]) ** 2)


def _noise(problem: Problem, t: Array, x: Array) -> Array:
    sigma = problem.dynamics.sigma
    if not isinstance(sigma, ControlledDiffusion):
        return problem.dynamics.covariance(t)
    sigmas = sigma.at(t, x[:, None])[..., 0]
    return problem.dynamics.covariance(t) + (sigmas[:, :, None] * sigmas[:, None]).sum(-1).mean(0)


def _stake(problem: Problem, mean: Array, state: Array) -> Array:
    """What a state that is off by its size costs in a unit of time, averaged over the states."""
    cost, horizon, n = problem.cost, problem.horizon, problem.n
    x = mean[:, None] + jnp.concatenate([jnp.diag(state), -jnp.diag(state), jnp.zeros((n, 1))], axis=1)
    rates = cost.smooth_rate(horizon / 2, x, jnp.zeros((problem.k, 2 * n + 1))) + cost.final(horizon, x) / horizon
    stake = rates[:-1].mean() - rates[-1]
    return jnp.where(stake > 0, stake, 1 / horizon)


def _action_scales(problem: Problem, stake: Array) -> tuple[Array, Array]:
    """For each action, the size and the price at which its effort reaches `stake`, or half of the most it can."""
    cost, t, k = problem.cost, problem.horizon / 2, problem.k
    curvature = jnp.diagonal(at(cost.R, t))
    guess = jnp.where(curvature > 0, jnp.sqrt(2 * stake * curvature), stake)
    if cost.penalty is None and cost.running is None:
        return guess / curvature, guess
    prices = guess[:, None] * 2.0 ** np.linspace(-_OCTAVES, _OCTAVES, 8 * _OCTAVES + 1)[None, :]
    axes = (jnp.eye(k)[:, :, None] * prices[None]).reshape(k, -1)
    tried = jnp.concatenate([axes, -axes], axis=1)
    x = jnp.broadcast_to(problem.start_moments()[0][:, None], (problem.n, tried.shape[1]))
    actions = best_action(cost, t, x, tried)
    effort = advantage(cost, t, x, actions, jnp.zeros_like(tried)).reshape(2, k, -1).mean(0)
    effort = jnp.where(jnp.isfinite(effort), effort, 0.0)
    chosen = jnp.argmax(effort >= jnp.minimum(stake, effort.max(1, keepdims=True) / 2), axis=1)
    own = jnp.arange(k)
    up, down = actions.reshape(k, 2, k, -1)[own, :, own, chosen].T
    size = jnp.abs(up - down) / 2
    return jnp.where(size > 0, size, 1.0), prices[own, chosen]
