"""One backward step of the problem without its noise, by the implicit midpoint rule along each node's path."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlc.model.functions import at
from jaxlc.model.hamiltonian import best_action
from jaxlc.model.problem import Problem
from jaxlc.numerics.dense import apply, inner
from jaxlc.planning.grid.frame import Frame
from jaxlc.planning.grid.mesh import Mesh


class Fields(NamedTuple):
    """The value function on the grid, at one time."""

    Y: Array  # [n, nodes], the gradient in the grid's coordinates
    V: Array | None  # [1, nodes]


class Motion(NamedTuple):
    """What each node did in a step."""

    price: Array  # [k, nodes]
    action: Array  # [k, nodes]
    velocity: Array  # [n, nodes], relative to the grid
    push: Array  # [n, nodes], the action's part in the velocity


class _Trial(NamedTuple):
    """Where an action leads, and what it meets there."""

    action: Array
    velocity: Array
    landed: Array  # Y at the end of the step
    midway: Array  # Y halfway


def transport(
    problem: Problem,
    mesh: Mesh,
    frame: Frame,
    fields: Fields,
    guess: Array,
    *,
    t: Array,
    length: Array,
    centre: Array,
    current: Array,
    surcharge: Array | float,
) -> tuple[Fields, Motion]:
    """The fields at the start of a step, from those at its end.

    The best action depends on where it leads. It is found by one secant step between the actions for the price
    `guess` and for the price that this one meets, which is exact for one action on an LQ problem, however stiff.

    Args:
        guess: the last step's prices [k, nodes].
        t: the middle of the step.
        length: the step's length.
        centre: the grid's centre [n] at t.
        current: a velocity [n] to add to every node's, in the grid's coordinates.
        surcharge: a cost [k, nodes] of each action, on top of the running cost.
    """
    dynamics, cost, z = problem.dynamics, problem.cost, jnp.asarray(mesh.nodes)
    A, B = apply(frame.inverse, apply(at(dynamics.A, t), frame.basis)), apply(frame.inverse, at(dynamics.B, t))
    resting = apply(frame.inverse, dynamics.drift(t, centre[:, None], jnp.zeros((problem.k, 1)))) + current[:, None]
    implicit = _inverse(jnp.eye(mesh.n) - length / 2 * A)
    flow, gain, resting = (apply(implicit, matrix) for matrix in (A, B, resting))

    def halfway(velocity: Array) -> Array:
        return frame.states(centre, z + length / 2 * velocity)

    def attempt(action: Array) -> _Trial:
        velocity = apply(flow, z) + resting + apply(gain, action)
        landed = mesh.read(fields.Y, z + length * velocity)
        slope = jax.grad(lambda x: cost.smooth_rate(t, x, action).sum())(halfway(velocity))
        return _Trial(action, velocity, landed, apply(implicit.T, landed + length / 2 * apply(frame.basis.T, slope)))

    first = attempt(best_action(cost, t, frame.states(centre, z), guess))
    met = apply(B.T, first.midway) + surcharge
    second = attempt(best_action(cost, t, halfway(first.velocity), met))
    change = second.action - first.action
    own = jnp.abs(inner(change, guess - met))
    ahead = jnp.maximum(inner(apply(B, change), second.midway - first.midway), 0.0)
    part = jnp.where(ahead > 0, own / jnp.where(ahead > 0, own + ahead, 1.0), 1.0)[None]
    best = jax.tree.map(lambda a, b: a + part * (b - a), first, second)

    end = z + length * second.velocity
    Y = 2 * best.midway - best.landed - _interpolation_error(mesh, fields.Y, end)
    motion = Motion(guess + part * (met - guess), best.action, best.velocity, apply(gain, best.action))
    if fields.V is None:
        return Fields(Y, None), motion
    V = read_value(mesh, fields, end, second.landed)
    V += length * inner(best.landed + second.landed, best.velocity - second.velocity) / 2
    return Fields(Y, (V + length * cost.rate(t, halfway(best.velocity), best.action))[None]), motion


def read_value(mesh: Mesh, fields: Fields, z: Array, Y: Array) -> Array:
    """V [m] at the columns z, where the gradient is Y. V - z'Y/2 is what is interpolated: it is linear if V is LQ."""
    assert fields.V is not None
    return mesh.read(fields.V - inner(jnp.asarray(mesh.nodes), fields.Y)[None] / 2, z)[0] + inner(z, Y) / 2


def _interpolation_error(mesh: Mesh, table: Array, z: Array) -> Array:
    """The leading error of reading a table at z [n, nodes], near each node. Left in, it would act as extra noise."""
    _, fraction, width = mesh.locate(z)
    variance = jnp.clip(fraction * (1 - fraction) * width**2, 0.0, mesh.at_nodes(mesh.widths) ** 2 / 4)
    errors = (variance[axis][None] / 2 * mesh.along(axis, table, mesh.derivative(2)) for axis in range(mesh.n))
    return sum(errors, jnp.zeros_like(table))


def _inverse(matrix: Array) -> Array:
    """The inverse of a matrix of up to three rows, by Cayley and Hamilton, in a form that XLA fuses."""
    adjugate = identity = jnp.eye(len(matrix))
    for order in range(1, len(matrix)):
        product = apply(matrix, adjugate)
        adjugate = product - jnp.trace(product) / order * identity
    return adjugate / (matrix[0] * adjugate[:, 0]).sum()
