"""What Y should have been along simulated paths, by the backward equation dY = -(A'Y + d_x f) dt + martingale."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from jaxlc.model.columns import ratio, total
from jaxlc.model.functions import at
from jaxlc.model.hamiltonian import best_action
from jaxlc.numerics.dense import apply, matmul, row
from jaxlc.planning.neural.plan import NeuralPlan
from jaxlc.planning.neural.steps import Paths, Steps

_NUDGE = 0.02  # of an error, for a difference of phi
_MEMORY = 0.4  # residuals further ahead than this share of the horizon fade out

_Later = tuple[Array, Array, Array]  # Y, its force and its error at the next node


def corrections(plan: NeuralPlan, steps: Steps, paths: Paths) -> tuple[Array, Array]:
    """The plan's Y, and what to add to it, at the paths' states; both [nodes, n, m].

    Each step's residual takes the trapezoid rule, and corrects the path for holding the action, so its mean is O(dt^3)
    at the true Y. Subtracting (grad Y) noise removes most of its variance. Later residuals are carried back by the
    adjoint of each path's closed loop, which makes the correction close to a step of policy iteration.
    """
    problem, moments = plan.problem, jax.vmap(plan.moment)(steps.times)
    cost, dynamics = problem.cost, problem.dynamics

    def force(t: Array, x: Array, a: Array, Y: Array) -> Array:
        return matmul(at(dynamics.A, t).T, Y) + jax.grad(lambda x: cost.smooth_rate(t, x, a).sum())(x)

    def back(later: _Later, i: Array) -> tuple[_Later, tuple[Array, Array]]:
        (later_Y, later_force, carried), t, dt = later, steps.readings[i], steps.dt[i]
        x, a, B = row(paths.x, i), row(paths.a, i), at(dynamics.B, t)
        moment = jax.tree.map(lambda table: row(table, i), moments)
        Y, tangent = jax.linearize(lambda x: plan.field(moment, x), x)
        pull = force(t, x, a, Y)
        residual = later_Y + dt / 2 * (later_force + pull) + tangent(row(shifts, i)) - Y
        error = residual + (1 - dt / (_MEMORY * problem.horizon)) * carried
        response = a - best_action(cost, t, x, matmul(B.T, Y + _NUDGE * error))
        push = dt / _NUDGE * matmul(B, response)
        relief = tangent(push)
        # Where control is cheap, the explicit adjoint would overshoot: it may cancel an error, and no more.
        gain = ratio(total(push * relief), total(push * error))
        if cost.N is not None:
            relief += dt / _NUDGE * matmul(at(cost.N, t), response)
        error += dt * matmul(row(steps.A, i).T, error - residual / 2)
        error -= jnp.where(gain > 0, relief / jnp.maximum(gain, 1.0), 0.0)
        return (Y, pull, error), (Y, error)

    changes = apply(steps.B, jnp.diff(paths.a, axis=0, append=paths.a[-1:]))
    shifts = steps.dt[:, None, None] / 2 * changes - paths.noise
    end = jax.grad(lambda x: cost.final(problem.horizon, x).sum())(paths.x[-1])
    return steps.scan(back, (end, jnp.zeros_like(end), jnp.zeros_like(end)), reverse=True)
