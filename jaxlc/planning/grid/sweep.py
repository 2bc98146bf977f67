"""Dynamic programming from the horizon back to time 0, alternating the noise and the controlled drift.

The noise acts between the drift's steps, for half of each neighbour's length (Strang's splitting), so the error is
of second order in time. Each slice of the frame is cut into as many steps as the closed loop's speed, or the
coefficients', asks for. An empty slice at a break settles the noise on one side before the other side begins.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.dynamics import ControlledDiffusion
from jaxlc.model.functions import at, varies
from jaxlc.model.problem import Problem
from jaxlc.model.timeline import edges_of, inside
from jaxlc.numerics.dense import apply, inner, matmul
from jaxlc.numerics.loops import added
from jaxlc.numerics.xla import stored
from jaxlc.planning.grid.diffusion import diffuse, diffuse_locally, explicit_steps
from jaxlc.planning.grid.frame import Frame
from jaxlc.planning.grid.jumps import JumpOperator
from jaxlc.planning.grid.mesh import Mesh
from jaxlc.planning.grid.transport import Fields, Motion, transport
from jaxlc.planning.time_mesh import intervals_before


@dataclass(frozen=True)
class Pace:
    """A step lasts at most `courant` time constants of the closed loop, but a slice takes at most `most` steps."""

    courant: float
    most: int


class Noise(NamedTuple):
    """How the jumps enter: through an operator, and as a diffusion with this covariance [n, n]."""

    jumps: JumpOperator | None
    covariance: Array


class Slices(NamedTuple):
    """A sweep's record. Y is at the frame's times; the rest describe its slices. All is in the grid's coordinates."""

    Y: Array  # [slices + 1, n, nodes]
    velocity: Array  # [slices, n, nodes], on average over the noise
    push: Array  # [slices, n], the action's part in the velocity at the centre
    covariance: Array  # [slices, n, n], of the diffusion
    steps: Array  # [slices]


class _State(NamedTuple):
    fields: Fields  # which still owe the noise of half the last step
    motion: Motion
    length: Array  # of the last step
    action: Array  # [k, nodes], at the nodes themselves and the time that the last step began


class _Slice(NamedTuple):
    start: Array
    end: Array
    first: Array  # [n], the centre at the start
    last: Array  # [n], and at the end
    rate: Array  # one over the time in which the coefficients change
    needed: Array  # false for the empty slices that fill spare room


class _Crossing(NamedTuple):
    """The progress through one slice."""

    state: _State
    left: Array  # time
    taken: Array  # steps
    kept: Array  # Y at the slice's end
    travel: Array | None  # [n, nodes], the velocity's integral so far, if the problem depends on time


def _slices(problem: Problem, frame: Frame) -> _Slice:
    """The frame's slices. An empty one at the horizon finds the first actions, and one at 0 pays the noise owed."""
    times, centres = (jnp.concatenate([rows[:1], rows, rows[-1:]]) for rows in (frame.times, frame.centres))
    lengths, changes = jnp.diff(times), jnp.zeros_like(times)
    if (timeline := problem.timeline) is not None:
        knots, breaks = (edges_of(problem.horizon, each) for each in (timeline.knots, timeline.breaks))
        changes = intervals_before(knots, times) + 2 * intervals_before(breaks, times)
    rates = jnp.diff(changes) / jnp.where(lengths > 0, lengths, 1.0)
    needed = (lengths > 0) | jnp.append(True, lengths[:-1] > 0)
    return _Slice(times[:-1], times[1:], centres[:-1], centres[1:], rates, needed)


def action_covariances(sigma: ControlledDiffusion, frame: Frame, t: Array, x: Array) -> Array:
    """Each action's covariance [k, n, n, m] in the grid's coordinates, at the columns x."""
    factors = stored(apply(frame.inverse, jnp.moveaxis(stored(sigma.at(t, x)), 2, 0)))
    covariances = added(factors[:, :, :, None] * factors[:, :, None])
    return jnp.broadcast_to(covariances, (*covariances.shape[:3], x.shape[1]))


def _at_start(mesh: Mesh, motion: Motion, later: Motion, length: Array, share: Array) -> Array:
    """A step's actions on the simplex, which belong to the middle of each node's path, carried back to its start.

    Noise under the actions as they are would leave an error of first order. `share` is this step's part of the time
    that it and the `later` one take.
    """
    behind = mesh.read(motion.action, jnp.asarray(mesh.nodes) - length / 2 * motion.velocity)
    action = stored(jax.nn.relu(behind + jnp.where(length > 0, share, 0.0) * (motion.action - later.action)))
    return action / added(action)[None]


def sweep(problem: Problem, mesh: Mesh, frame: Frame, noise: Noise, pace: Pace, valued: bool) -> tuple[Fields, Slices]:
    """The fields at time 0, with V only if `valued`, and the record of every slice."""
    dynamics, z, weights = problem.dynamics, jnp.asarray(mesh.nodes), jnp.asarray(mesh.weights)
    sigma = dynamics.sigma if isinstance(dynamics.sigma, ControlledDiffusion) else None
    middle_node = z.shape[1] // 2
    compensator = jnp.zeros(mesh.n) if noise.jumps is None else noise.jumps.drift

    def covariance(t: Array) -> Array:
        return frame.standard(dynamics.diffusion_covariance(t) + noise.covariance)

    def chosen(t: Array, centre: Array, action: Array, z: Array = z) -> Array:
        assert sigma is not None
        return added(action[:, None, None] * action_covariances(sigma, frame, t, frame.states(centre, z)))

    def spread(fields: Fields, t: Array, centre: Array, action: Array, duration: Array) -> Fields:
        """The fields' means after `duration` of noise."""

        def mean(table: Array) -> Array:
            if sigma is not None:
                local, back = jax.vjp(lambda z: duration * chosen(t, centre, action, z), z)
                sloped = back(mesh.gradient(fields.Y) / 2)[0]
                table = diffuse_locally(mesh, table, stored(local)) + jnp.pad(sloped, ((0, int(valued)), (0, 0)))
            if noise.jumps is not None:
                table = noise.jumps.advance(table, duration)
            if sigma is None or dynamics.jumps is not None:
                table = diffuse(mesh, table, stored(duration * covariance(t)), varies(dynamics.sigma))
            return stored(table)

        return fields.changed(mean)

    def speed(t: Array, centre: Array, motion: Motion) -> Array:
        """One over the shortest time constant: the mean pull of the feedback, plus A's spectral radius or so."""
        A = apply(frame.inverse, apply(at(dynamics.A, t), frame.basis))
        pull = jnp.abs((inner(motion.push, z) * weights).sum()) / float(mesh.weights @ mesh.nodes[0] ** 2)
        fastest = pull + 2 * (apply(A, A) ** 2).sum() ** 0.25
        if sigma is not None:
            fastest = jnp.maximum(fastest, pace.courant * explicit_steps(mesh, chosen(t, centre, motion.action)))
        if varies(dynamics.sigma):  # a burst of noise can be far quicker than the closed loop
            fastest = jnp.maximum(fastest, jnp.trace(covariance(t)) / (2 * mesh.n))
        return fastest if noise.jumps is None else jnp.maximum(fastest, noise.jumps.rate)

    def cross(state: _State, piece: _Slice) -> tuple[_State, tuple[Slices, Array]]:
        start, end, first, last, rate, needed = piece
        course = (last - first) / jnp.where(end > start, end - start, 1.0)
        current = -apply(frame.inverse, course[:, None])[:, 0] - compensator

        def before_end(t: Array) -> Array:
            return inside(t, 0 * end, end)

        def step(crossing: _Crossing) -> _Crossing:
            state, left, taken, kept, travel = crossing
            t, centre = start + left, first + left * course
            fastest = jnp.maximum(speed(before_end(t), centre, state.motion), rate)
            wanted = jnp.nan_to_num(jnp.ceil(left * fastest / pace.courant))
            length = left / jnp.clip(wanted, 1.0, (pace.most - taken).astype(float))
            both = state.length + length
            fields = spread(state.fields, t + (state.length - length) / 4, centre, state.action, both / 2)
            owed = state.length / jnp.where(both > 0, both, 1.0)
            kept = jnp.where(taken == 0, state.fields.Y + owed * (fields.Y - state.fields.Y), kept)
            t, centre, surcharge = before_end(t - length / 2), stored(centre - length / 2 * course), jnp.zeros(())
            if sigma is not None:
                covariances = action_covariances(sigma, frame, t, frame.states(centre, z))
                surcharge = (covariances * mesh.gradient(fields.Y)[None]).sum((1, 2)) / 2
            where = {"t": t, "length": length, "centre": centre, "current": current, "surcharge": surcharge}
            fields, motion = transport(problem, mesh, frame, fields, state.motion.price, **where)
            action = state.action if sigma is None else _at_start(mesh, motion, state.motion, length, 1 - owed)
            travel = None if travel is None else travel + length * motion.velocity
            return _Crossing(_State(fields, motion, length, action), left - length, taken + 1, kept, travel)

        def unfinished(crossing: _Crossing) -> Array:
            return (crossing.left > 0) | (needed & (crossing.taken == 0))

        begun = _Crossing(state, end - start, jnp.int32(0), state.fields.Y, None if problem.timeline is None else 0 * z)
        state, _, taken, kept, travel = lax.while_loop(unfinished, step, begun)
        motion, middle = state.motion, (start + end) / 2
        velocity = motion.velocity if travel is None else travel / jnp.where(end > start, end - start, 1.0)
        diffusion = covariance(middle)
        if sigma is not None:
            diffusion += matmul(chosen(middle, first, motion.action), weights)
        record = Slices(kept, velocity + compensator[:, None], motion.push[:, middle_node], diffusion, taken)
        # V is kept near 0 at the centre. Over a long horizon, its level would swamp its differences.
        level = jnp.zeros(()) if state.fields.V is None else state.fields.V[0, middle_node]
        return state._replace(fields=state.fields.raised(-level)), (record, level)

    V, pull_back = jax.vjp(lambda z: problem.cost.final(problem.horizon, frame.states(frame.centres[-1], z)), z)
    idle = jnp.zeros((problem.k, z.shape[1]))
    Y = pull_back(jnp.ones_like(V))[0]
    fields = Fields(Y, V[None] if valued else None, jnp.abs(Y).max())
    state = _State(fields, Motion(idle, idle, 0 * z, 0 * z), jnp.zeros(()), idle)
    state, records = lax.scan(cross, state, _slices(problem, frame), reverse=True)
    slices, levels = records
    return state.fields.raised(levels.sum()), Slices(slices.Y[:-1], *(rows[1:-1] for rows in slices[1:]))
