"""What Y should have been along simulated paths, by the backward equation dY = -(A'Y + d_x f) dt + martingale."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.columns import ratio, total
from jaxlc.model.functions import at
from jaxlc.model.hamiltonian import best_action
from jaxlc.model.policies import Plan
from jaxlc.model.problem import Problem
from jaxlc.numerics.dense import matmul
from jaxlc.simulation.rollout import Tile

_NUDGE = 0.02  # of an error, for a difference of phi
_MEMORY = 0.4  # residuals further ahead than this share of the horizon fade out


def corrections(problem: Problem, plan: Plan, tile: Tile) -> tuple[Array, Array]:
    """The plan's Y, and what to add to it, at the tile's states before the horizon; both [steps, n, m].

    Each step's residual takes the trapezoid rule, and corrects the Euler path to Heun's, so its mean is O(dt^3) at
    the true Y. Subtracting (grad Y) noise removes most of its variance. Later residuals are carried back by the
    adjoint of each path's closed loop, which makes the correction close to a step of policy iteration.
    """
    dt, times, cost, dynamics = problem.dt, jnp.asarray(problem.times), problem.cost, problem.dynamics

    def force(t: Array, x: Array, a: Array, Y: Array) -> Array:
        return matmul(at(dynamics.A, t).T, Y) + jax.grad(lambda x: cost.smooth_rate(t, x, a).sum())(x)

    def back(carry: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        (ahead, error), (t, x, a, shift) = carry, inputs
        Y, tangent = jax.linearize(lambda x: plan.costate(t, x), x)
        half, A, B = dt / 2 * force(t, x, a, Y), at(dynamics.A, t), at(dynamics.B, t)
        error = ahead + half + tangent(shift) - Y + (1 - 1 / (_MEMORY * problem.steps)) * error
        response = a - best_action(cost, t, x, matmul(B.T, Y + _NUDGE * error))
        push = dt / _NUDGE * matmul(B, response)
        relief = tangent(push)
        # Where control is cheap, the explicit adjoint would overshoot: it may cancel an error, and no more.
        gain = ratio(total(push * relief), total(push * error))
        if cost.N is not None:
            relief += dt / _NUDGE * matmul(at(cost.N, t), response)
        error += dt * matmul(A.T, error) - jnp.where(gain > 0, relief / jnp.maximum(gain, 1.0), 0.0)
        return (Y + half, error), (Y, error)

    drift = jax.vmap(dynamics.drift)(times[:-1], tile.x[:-1], tile.a)
    shift = dt / 2 * jnp.diff(drift, axis=0, prepend=drift[:1]) - tile.noise
    end = jax.grad(lambda x: cost.final(problem.horizon, x).sum())(tile.x[-1])
    last = end + dt / 2 * force(times[-1], tile.x[-1], tile.a[-1], end), jnp.zeros_like(end)
    return lax.scan(back, last, (times[:-1], tile.x[:-1], tile.a, shift), reverse=True)[1]
