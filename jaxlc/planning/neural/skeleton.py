"""The affine part of Y, from a quadratic model of the cost. The network learns only what this leaves."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.convexity import penalty_curvature
from jaxlc.model.functions import at
from jaxlc.model.hamiltonian import penalty_terms, shortest_action
from jaxlc.model.problem import Problem
from jaxlc.numerics.dense import matmul
from jaxlc.planning.time_mesh import middles

_LARGEST = 1e15  # a model too unstable to control keeps the last slope below this


def affine_slopes(problem: Problem, times: Array) -> Array:
    """[P, p] for Y = P (x - x0) + p at the `times`, [nodes, n, n + 1], by a Riccati recursion of second order.

    A step holds the action, which is stable however cheap control is, and pays half of the state's cost at each end.
    The smooth cost is expanded about x0 and the shortest allowed action, and kinks and bounds are left out.
    """
    n, k, cost = problem.n, problem.k, problem.cost
    x0, terms = problem.start_moments()[0], penalty_terms(cost)
    a0, extra = shortest_action(terms, k)[:, 0], penalty_curvature(terms, k) * jnp.eye(k)

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        t, dt = step

        def rate(z: Array) -> Array:
            return cost.smooth_rate(t, z[:n, None], z[n:, None])[0]

        slope, hessian = jax.grad(rate)(jnp.append(x0, a0)), jax.hessian(rate)(jnp.append(x0, a0))
        response = jnp.linalg.inv(hessian[n:, n:] + extra)
        if terms.simplex:
            response -= jnp.outer(response.sum(0), response.sum(0)) / response.sum()
        rows = jnp.column_stack([hessian[:, :n], slope])  # the gradient of f, as a function of (x - x0, 1)
        free = -matmul(response, rows[n:])  # the action at no price
        A, B = at(problem.dynamics.A, t), at(problem.dynamics.B, t)
        drift = problem.dynamics.drift(t, x0[:, None], a0[:, None])
        velocity = jnp.column_stack([A, drift]) + matmul(B, free)
        implicit = jnp.linalg.inv(jnp.eye(n) - dt / 2 * velocity[:, :n])
        moved, B = jnp.eye(n, n + 1) + dt * matmul(implicit, velocity), matmul(implicit, B)
        half = dt / 2 * (rows[:n] + matmul(hessian[:n, n:], free))
        P, p = (later + half)[:, :n], (later + half)[:, n]
        fade = matmul(moved[:, :n].T, jnp.linalg.inv(jnp.eye(n) + dt * matmul(matmul(P, B), matmul(response, B.T))))
        now = matmul(fade, matmul(P, moved).at[:, n].add(p)) + half
        sound = jnp.all(jnp.abs(now) < _LARGEST)
        now = jnp.where(sound, now.at[:, :n].set((now[:, :n] + now[:, :n].T) / 2), later)
        return now, now

    def final(x: Array) -> Array:
        return cost.final(problem.horizon, x[:, None])[0]

    end = jnp.nan_to_num(jnp.column_stack([jax.hessian(final)(x0), jax.grad(final)(x0)]), posinf=0.0, neginf=0.0)
    slopes = lax.scan(back, end, (middles(times), jnp.diff(times)), reverse=True)[1]
    return jnp.concatenate([slopes, end[None]])
