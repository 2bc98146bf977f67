"""One backward step of the problem without its noise, by the implicit midpoint rule along each node's path."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.functions import at
from jaxlc.model.hamiltonian import best_action
from jaxlc.model.problem import Problem
from jaxlc.numerics.dense import apply, inner
from jaxlc.numerics.xla import stored
from jaxlc.planning.grid.frame import Frame
from jaxlc.planning.grid.mesh import Mesh

_GROWTH = 1e6  # of Y, over what the costs have put into it


class Fields(NamedTuple):
    """The value function on the grid, at one time."""

    Y: Array  # [n, nodes], the gradient in the grid's coordinates
    V: Array | None  # [1, nodes]; a rough sweep, which only places the grid, has none
    source: Array  # how large the costs alone could have made Y by now

    def raised(self, level: Array) -> Fields:
        """These fields with a constant added to V."""
        return self if self.V is None else self._replace(V=self.V + level)

    def changed(self, change: Callable[[Array], Array]) -> Fields:
        """These fields after a map that treats each row of a table alike."""
        if self.V is None:
            return self._replace(Y=change(self.Y))
        table = change(stored(jnp.concatenate([self.Y, self.V])))
        return Fields(table[:-1], table[-1:], self.source)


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
    earned: Array  # what the running cost adds to Y
    midway: Array  # Y halfway
    met: Array  # the price there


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
    drift = stored(jnp.concatenate([A, B, resting], axis=1))
    implicit = _inverse(jnp.eye(mesh.n) - length / 2 * drift[:, : mesh.n])
    B, drift = drift[:, mesh.n : -1], stored(apply(implicit, drift))
    flow, gain, resting = drift[:, : mesh.n], drift[:, mesh.n : -1], drift[:, -1:]

    def halfway(velocity: Array) -> Array:
        return frame.states(centre, z + length / 2 * velocity)

    def attempt(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], _Trial]:
        price, velocity = carry
        action = stored(best_action(cost, t, halfway(velocity), price))
        velocity = stored(apply(flow, z) + resting + apply(gain, action))
        landed = stored(mesh.read(fields.Y, z + length * velocity))
        slope = jax.grad(lambda x: cost.smooth_rate(t, x, action).sum())(halfway(velocity))
        earned = stored(length * apply(frame.basis.T, slope))
        midway = stored(apply(implicit.T, landed + earned / 2))
        met = apply(B.T, midway) + surcharge
        return (met, velocity), _Trial(action, velocity, landed, earned, midway, met)

    trials = lax.scan(attempt, (guess, jnp.zeros_like(z)), length=2)[1]
    first, second = (_Trial(*(rows[index] for rows in trials)) for index in range(2))
    change = second.action - first.action
    own, ahead = jnp.abs(inner(change, guess - first.met)), jnp.maximum(inner(change, second.met - first.met), 0.0)
    part = jnp.where(ahead > 0, own, 1.0)[None] / jnp.where(ahead > 0, own + ahead, 1.0)[None]
    best = _Trial(*(a + part * (b - a) for a, b in zip(first, second)))
    motion = Motion(guess + part * (first.met - guess), best.action, best.velocity, apply(gain, best.action))

    end = stored(z + length * second.velocity)
    error_Y, error_V = _interpolation_error(mesh, fields.Y, end)
    Y = 2 * best.midway - best.landed - error_Y
    if fields.V is None:
        return _capped(Fields(Y, None, fields.source), first.earned), motion
    V = read_value(mesh, fields, end, second.landed) - error_V
    V += length * inner(best.landed + second.landed, best.velocity - second.velocity) / 2
    V += length * cost.rate(t, stored(halfway(best.velocity)), stored(best.action))
    return _capped(Fields(Y, V[None], fields.source), first.earned), motion


def _capped(fields: Fields, earned: Array) -> Fields:
    """Stop the growth at nodes that no action can bring back, before it swamps the others or overflows."""
    Y, source = stored(fields.Y), fields.source + jnp.abs(earned).max()
    size = functools.reduce(jnp.maximum, jnp.abs(Y))[None]
    factor = jnp.where(size > _GROWTH * source, _GROWTH * source / size, 1.0)
    return Fields(factor * Y, None if fields.V is None else factor * fields.V, source)


def read_value(mesh: Mesh, fields: Fields, z: Array, Y: Array) -> Array:
    """V [m] at the columns z, where the gradient is Y. V - z'Y/2 is what is interpolated: it is linear if V is LQ."""
    assert fields.V is not None
    return mesh.read(stored(fields.V - inner(jnp.asarray(mesh.nodes), fields.Y)[None] / 2), z)[0] + inner(z, Y) / 2


def _interpolation_error(mesh: Mesh, Y: Array, z: Array) -> tuple[Array, Array]:
    """The leading errors of reading Y and V at z [n, nodes], near each node. Left in, they act as extra noise."""
    _, fraction, width = mesh.locate(z)
    variance = jnp.clip(fraction * (1 - fraction) * width**2, 0.0, mesh.at_nodes(mesh.widths) ** 2 / 4)
    variance, errors = stored(variance), []
    for axis in range(mesh.n):
        behind, ahead = (stored(mesh.difference(axis, Y, matrix)) for matrix in mesh.slopes)
        # Beside a steep rise the gentler side sets the limit, or the correction would send ripples upstream.
        limit = 2 * jnp.minimum(*(functools.reduce(jnp.maximum, jnp.abs(side)) for side in (behind, ahead)))[None]
        bend = jnp.clip(ahead - behind, -limit, limit) * mesh.at_nodes(1 / mesh.widths)[axis][None]
        errors.append(stored(variance[axis][None] / 2 * bend))
    skew = stored((2 * fraction - 1) * width / 6)
    return sum(errors[1:], errors[0]), inner(skew, jnp.stack([error[axis] for axis, error in enumerate(errors)]))


def _inverse(matrix: Array) -> Array:
    """The inverse of a matrix of up to three rows, by Cayley and Hamilton, in a form that XLA fuses."""
    adjugate = identity = jnp.eye(len(matrix))
    for order in range(1, len(matrix)):
        product = apply(matrix, adjugate)
        adjugate = product - jnp.trace(product) / order * identity
    return adjugate / (matrix[0] * adjugate[:, 0]).sum()
