"""Choosing the frame: plan coarsely, see where that plan takes the state, and repeat.

Every length here comes from the problem, so the frame follows any change of units.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.model.dynamics import ControlledDiffusion
from jaxlc.model.functions import at
from jaxlc.model.hamiltonian import best_action, penalty_terms, shortest_action
from jaxlc.model.problem import Problem
from jaxlc.model.tables import interpolate
from jaxlc.numerics.dense import apply, einsum, matmul, psd_factor
from jaxlc.planning.grid.frame import Frame, axes
from jaxlc.planning.grid.mesh import Mesh
from jaxlc.planning.grid.sweep import Noise, Pace, Slices, sweep
from jaxlc.planning.time_mesh import added_intervals, middles, time_average, time_mesh

_SLICES = 16  # of a pilot plan, besides those that follow the timeline
_PATHS = 65  # the first has no noise, and the others come in opposite pairs
_DRAWS = 61  # steps before the noise repeats
_GAIN_ERROR = 0.15  # of each path's actuators, which gives a plan room on both sides even without noise
_STRIDE = 3.5  # the longest route for the centre, in units of the spread, for each slice
_TRAVEL = 0.07  # the least spread, as a fraction of how far the centre strays


class Slicing(NamedTuple):
    """How time is cut."""

    own: int  # slices that go where the plan changes
    per_knot: int  # more, from each knot of the timeline to the next
    room: int  # for all the slices, those at the timeline's breaks included

    def times(self, problem: Problem, clock: Array) -> tuple[Array, Array]:
        """The times [room + 1] for a domain's `clock`, and whether there was room to follow the problem."""
        ticks = jnp.interp(jnp.linspace(0, 1, self.own + 1), jnp.linspace(0, 1, len(clock)), clock)
        return time_mesh(problem, _times(problem, ticks), self.per_knot, self.room)


class Domain(NamedTuple):
    """Where the state goes, and when the plan changes."""

    clock: Array  # [_SLICES + 1], from 0 to 1; see `_times`
    times: Array  # [slices + 1]
    centres: Array  # [slices + 1, n]
    spread: Array  # [n, n], a covariance about the centre
    follows: Array  # whether the centre is the path without noise

    def frame(self, problem: Problem, times: Array, diffusion: Array) -> Frame:
        """A frame with these times, whose axes make sigma sigma' + `diffusion` diagonal on average."""
        mean = time_average(times, jax.vmap(problem.dynamics.diffusion_covariance)(middles(times)))
        return Frame(times, interpolate(self.times, self.centres, times), *axes(self.spread, mean + diffusion))


def _times(problem: Problem, clock: Array) -> Array:
    """The times of a clock that slows down towards the horizon, where a large terminal weight changes Y fastest."""
    return problem.horizon * (1 - (1 - clock) ** 2 * (1 + clock))


def find_domain(problem: Problem, mesh: Mesh, passes: int, pace: Pace, most: int) -> Domain:
    """The domain after `passes` coarse plans on `mesh`, of at `most` so many slices, with jumps as diffusion."""
    slicing = Slicing(_SLICES, 1, min(_SLICES + added_intervals(problem, 1), max(most, _SLICES)))
    problem = lax.stop_gradient(problem)  # where the grid lies does not change the value
    jumps = problem.dynamics.jumps
    noise = Noise(None, jnp.zeros((problem.n, problem.n)) if jumps is None else jumps.covariance())

    def improve(domain: Domain, _: None) -> tuple[Domain, None]:
        frame = domain.frame(problem, slicing.times(problem, domain.clock)[0], noise.covariance)
        slices = sweep(problem, mesh, frame, noise, pace, valued=False)[1]
        better = _observed(problem, mesh, frame, slices, domain)
        finite = jnp.isfinite(better.centres.sum() + better.spread.sum() + better.clock.sum())
        return jax.tree.map(lambda new, old: jnp.where(finite, new, old), better, domain), None

    return lax.scan(improve, _first_guess(problem, slicing), length=passes)[0]


def quiet_path(mesh: Mesh, frame: Frame, slices: Slices, x0: Array) -> Array:
    """The path [slices + 1, n] without noise, in the grid's coordinates, that a sweep's velocities give."""
    return _follow(mesh, frame, slices, x0[:, None], lambda *_: 0.0)[..., 0]


def _first_guess(problem: Problem, slicing: Slicing) -> Domain:
    """The start, widened towards the target. Too narrow is safer than too wide, since tables extend linearly."""
    dynamics, cost, clock = problem.dynamics, problem.cost, jnp.linspace(0, 1, _SLICES + 1)
    times, (x0, start) = slicing.times(problem, clock)[0], problem.start_moments()

    def average(function: Callable[[Array], Array]) -> Array:
        return time_average(times, jax.vmap(function)(middles(times)))

    rate = average(dynamics.covariance)
    if isinstance(dynamics.sigma, ControlledDiffusion):
        factors = dynamics.sigma.at(times[0], x0[:, None])
        rate += einsum("kidm,kjdm->ij", factors, factors) / problem.k
    A = average(lambda t: jnp.abs(at(dynamics.A, t)))
    memory = 1 / (1 / problem.horizon + jnp.sqrt((A * A.T).sum()))
    # A target means nothing to a state that has no weight: its distance is then only the origin's.
    weighted = jnp.diagonal(average(lambda t: at(cost.Q, t))) != 0
    if cost.G is not None:
        weighted |= jnp.diagonal(cost.G) != 0
    distances = jnp.where(weighted, average(lambda t: cost.error(t, x0[:, None])[:, 0] ** 2), 0.0)

    def passed_on(variances: Array) -> Array:
        for _ in range(problem.n - 1):  # A passes a spread on to the states that have none of their own
            variances += matmul((memory * A) ** 2, variances) / 4
        return variances

    variances = passed_on(jnp.diagonal(start + memory * rate) + distances / 9)
    drifted = passed_on(average(lambda t: (memory * _greedy_drift(problem, t, memory)) ** 2) / 9)
    variances = jnp.where(variances > 0, variances, jnp.where((drifted > 0) & jnp.isfinite(drifted), drifted, 1.0))
    return Domain(clock, times, jnp.broadcast_to(x0, (len(times), problem.n)), jnp.diag(variances), jnp.array(False))


def _greedy_drift(problem: Problem, t: Array, memory: Array) -> Array:
    """The drift [n] at the start, under the best action if the state were to stay there for the time `memory`.

    This sets a length for a state that has neither noise nor a target.
    """
    cost, x0 = problem.cost, problem.start_moments()[0][:, None]
    idle = shortest_action(penalty_terms(cost), problem.k)
    Y = jax.grad(lambda x: (memory * cost.smooth_rate(t, x, idle) + cost.final(problem.horizon, x))[0])(x0)
    action = best_action(cost, t, x0, apply(at(problem.dynamics.B, t).T, Y))
    return problem.dynamics.drift(t, x0, action)[:, 0]


def _observed(problem: Problem, mesh: Mesh, frame: Frame, slices: Slices, old: Domain) -> Domain:
    """The domain of paths that follow a sweep's velocities."""
    z = _paths(problem, mesh, frame, slices)
    centres = frame.centres + matmul(z[:, :, 0], frame.basis.T)
    shares = jnp.diff(frame.times) / problem.horizon
    spread = _robust_covariance(z[1:, :, 1:] - z[1:, :, :1], shares)
    spread = matmul(matmul(frame.basis, spread), frame.basis.T)
    if (jumps := problem.dynamics.jumps) is not None:  # a rare jump, too, should land on the grid
        spread += jumps.covariance() / jnp.maximum(jumps.atoms(1)[1].sum(), 1e-30) / 36
    strayed = centres - matmul(shares, centres[1:])[None]
    least = (_TRAVEL * jnp.abs(strayed).max(0)) ** 2 + (1e-5 * centres[0]) ** 2
    spread += jnp.diag(jnp.maximum(least - jnp.diagonal(spread), 0.0))
    # A state that nothing moves keeps its old scale.
    still = jnp.diagonal(spread) < 1e-8 * jnp.diagonal(old.spread)
    spread += jnp.diag(jnp.where(still, jnp.diagonal(old.spread), 0.0))
    # A centre that swings to and fro would smear the tables between their times, so the grid covers the swing instead.
    route = jnp.linalg.norm(jnp.diff(centres, axis=0) / jnp.sqrt(jnp.diagonal(spread))[None], axis=1).sum()
    longest = _STRIDE * jnp.maximum((shares > 0).sum(), _SLICES).astype(float)
    swing = (1 - (longest / jnp.maximum(route, longest)) ** 2) * strayed
    centres, spread = centres - swing, spread + matmul(swing[1:].T * shares[None], swing[1:])

    def size(tables: Array) -> Array:
        return jnp.sqrt(matmul((tables**2).sum(1), mesh.weights))

    sizes = size(slices.Y)
    change = size(jnp.diff(slices.Y, axis=0)) / (sizes[1:] + sizes[:-1] + matmul(shares, sizes[:-1]) + 1e-30)
    change += jnp.linalg.norm(matmul(jnp.diff(centres, axis=0), frame.inverse.T), axis=1) / 8
    changed = jnp.append(0.0, jnp.cumsum(change)) / jnp.maximum(change.sum(), 2.0)
    effort = old.clock + interpolate(frame.times, changed, _times(problem, old.clock))
    clock = interpolate(effort / effort[-1], old.clock, jnp.linspace(0, 1, _SLICES + 1)).at[-1].set(1.0)
    return Domain(clock, frame.times, centres, spread, route <= longest)


def _paths(problem: Problem, mesh: Mesh, frame: Frame, slices: Slices) -> Array:
    """Paths [slices + 1, n, _PATHS] in the grid's coordinates, under Gaussian noise that is the same at every call."""
    half = np.random.default_rng(0).standard_normal((_DRAWS + 2, problem.n, _PATHS // 2))
    draws = jnp.asarray(np.concatenate([0 * half[..., :1], half, -half], axis=-1))
    # A schedule can take thousands of steps, over which repeated noise would add up like a drift.
    signs = jnp.asarray(np.ones(1) if problem.timeline is None else np.random.default_rng(1).choice([-1.0, 1.0], 1021))
    x0, start = problem.start_moments()
    factors = jax.vmap(psd_factor)(jnp.concatenate([frame.standard(start)[None], slices.covariance]))

    def kick(piece: Array, step: Array, dt: Array) -> Array:
        error = _GAIN_ERROR * slices.push[piece][:, None] * draws[-2, :1]
        draw = signs[step // _DRAWS % len(signs)] * draws[step % _DRAWS]
        return dt * error + jnp.sqrt(dt) * apply(factors[piece + 1], draw)

    return _follow(mesh, frame, slices, x0[:, None] + apply(frame.basis, apply(factors[0], draws[-1])), kick)


def _follow(mesh: Mesh, frame: Frame, slices: Slices, x: Array, kick: Callable[..., Any]) -> Array:
    """Paths [slices + 1, n, m] from the columns x, with the sweep's own steps and `kick(slice, step, dt)` in each."""

    def cross(carry: tuple[Array, Array], piece: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        (z, done), (number, velocity, steps, dt) = carry, piece
        z = lax.fori_loop(done, done + steps, lambda i, z: z + dt * mesh.read(velocity, z) + kick(number, i, dt), z)
        return (z, done + steps), z

    z = apply(frame.inverse, x - frame.centres[0][:, None])
    dt = jnp.diff(frame.times) / jnp.maximum(slices.steps, 1).astype(float)
    pieces = (jnp.arange(len(dt)), slices.velocity, slices.steps, dt)
    return jnp.concatenate([z[None], lax.scan(cross, (z, jnp.int32(0)), pieces)[1]])


def _robust_covariance(deviations: Array, shares: Array) -> Array:
    """The time average of the covariance of deviations [slices, n, m], in which runaway paths count for little."""
    distance = jnp.linalg.norm(deviations, axis=1) + 1e-15
    moving = jnp.where(distance.max(1) > 1e-3 * distance.min(1).max(), shares, 0.0)
    typical = jnp.exp(matmul(moving, jnp.log(distance).mean(1)) / moving.sum())
    clipped = deviations * jnp.minimum(1.0, 4 * typical / distance)[:, None, :]
    return einsum("s,sim,sjm->ij", shares, clipped, clipped) / deviations.shape[-1]
