"""Simulate under the current network, fit it to the corrected Y, and repeat.

The network changes only slowly with time. If the problem depends on time, the affine part is refitted too, at each
node by itself, and so follows any schedule.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxlc.model.columns import ratio
from jaxlc.model.functions import at, replace
from jaxlc.model.marks import Normal
from jaxlc.model.problem import Problem
from jaxlc.numerics.dense import einsum, matmul
from jaxlc.numerics.random import Stream, counters
from jaxlc.planning.neural.frame import Frame, measure
from jaxlc.planning.neural.network import Network, clocks, initial
from jaxlc.planning.neural.plan import NeuralPlan
from jaxlc.planning.neural.steps import Steps, paths_of
from jaxlc.planning.neural.targets import corrections

_BATCH = 256
_UPDATES = 32  # in a round
_SPREAD = 0.5  # added to the start, in standard deviations, so that the network sees around the optimal paths too
_RESTARTS = 3
_AFFINE_RATE = 0.5  # the share of its error that the affine part takes in a round, at first
_RIDGE = 0.05  # on its slopes, in the frame's units, for times at which the paths hardly spread
_ADAM = optax.flatten(optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99)))


class Budget(NamedTuple):
    """How long and how fast to train."""

    rounds: int  # from nothing
    warm_rounds: int  # from a network whose frame still suits
    episodes: int  # in a round
    rate: Array


class _Progress(NamedTuple):
    slopes: Array
    frame: Frame
    network: Network
    adam: Any
    done: Array  # rounds since the network was last reset
    resets: Array
    drawn: Array  # rounds in all


def train(
    problem: Problem, steps: Steps, slopes: Array, frame: Frame, network: Network, budget: Budget, stream: Stream
) -> tuple[Array, Frame, Network]:
    """Train on from these slopes, and from this frame and network, which may be blank.

    The frame is checked against the paths in the first round and again a little later, once the policy has taken
    shape. If it does not suit them, it is replaced and training starts afresh.
    """
    (mean, cov), times = problem.start_moments(), None if problem.timeline is None else steps.times
    used = steps.spread(len(slopes) - 1)
    curvature = jnp.diagonal(slopes[used], axis1=1, axis2=2).mean(0)

    def rounds(progress: _Progress) -> Array:
        return jnp.where(progress.resets > 0, budget.rounds, budget.warm_rounds)

    def advance(progress: _Progress) -> _Progress:
        frame, own = progress.frame, stream.branch(progress.drawn)
        plan = NeuralPlan(problem, jnp.zeros(()), progress.slopes, frame, progress.network, times=times)
        start = replace(Normal(), mean=mean, cov=cov + _SPREAD**2 * matmul(frame.spread, frame.spread.T))
        paths = paths_of(plan, steps, start, own.branch(0), counters((budget.episodes,)))
        Y, error = corrections(plan, steps, paths)

        def reset(measured: Frame) -> _Progress:
            network = initial(_directions(problem, steps, slopes, measured, len(plan.network.W)), own.branch(1))
            counts = 0 * progress.done, progress.resets + 1, progress.drawn
            return _Progress(slopes, measured, network, _ADAM.init(network), *counts)

        def fit(_: Frame) -> _Progress:
            z = einsum("ij,tjm->tmi", frame.inverse, paths.x - frame.centre[:, :, None])
            size, step = (einsum("ji,tjm->tmi", frame.axes / frame.gain, field) for field in (Y, error))
            elapsed = (progress.done.astype(float) + 0.5) / rounds(progress).astype(float)
            rate = budget.rate * jnp.where(progress.resets > 0, 1.0, 0.5) * jnp.minimum(1 - elapsed, 20 * elapsed)
            refitted = progress.slopes
            if problem.timeline is not None:
                change = _AFFINE_RATE * (1 - elapsed) * _regression(z, size, step)
                step -= einsum("tij,tmj->tmi", change[..., :-1], z) + change[:, None, :, -1]
                refitted += _in_states(change, frame, mean)
            network, adam = _fit(progress.network, progress.adam, steps.count, z, size, step, rate, own.branch(2))
            return progress._replace(slopes=refitted, network=network, adam=adam, done=progress.done + 1)

        def review() -> tuple[Frame, Array]:
            measured = measure(paths.x, Y + error, curvature, used)
            return measured, ~frame.suits(measured)

        first = (progress.drawn == 0) | (frame.gain == 0)
        due = (progress.resets < _RESTARTS) & (first | (progress.done == budget.rounds // 8) & (progress.resets > 0))
        measured, stale = lax.cond(due, review, lambda: (frame, jnp.zeros((), bool)))
        return lax.cond(stale, reset, fit, measured)._replace(drawn=progress.drawn + 1)

    def unfinished(progress: _Progress) -> Array:  # paths that overflow leave a blank frame, and nothing to learn from
        return (progress.done < rounds(progress)) & ((progress.frame.gain > 0) | (progress.resets < _RESTARTS))

    zero = jnp.int32(0)
    end = lax.while_loop(unfinished, advance, _Progress(slopes, frame, network, _ADAM.init(network), zero, zero, zero))
    return end.slopes, end.frame, end.network


def _weights(z: Array, Y: Array, step: Array, axis: int) -> tuple[Array, Array, Array]:
    """z and `step`, with 0 for an overflow, and each sample's weight. The states lie along `axis`.

    A large Y or an outsized step counts for less, which tames paths that run away, and an overflow for nothing.
    """
    sound = jnp.all(jnp.abs(jnp.concatenate([z, step, Y], axis)) < 1e6, axis, keepdims=True)
    z, step, Y = (jnp.where(sound, part, 0.0) for part in (z, step, Y))
    weight = jnp.where(sound, 1 / (1 + jnp.mean(Y * Y, axis, keepdims=True) / 4), 0.0)
    return z, step, weight / jnp.maximum(1.0, jnp.sqrt(weight * jnp.mean(step * step, axis, keepdims=True)) / 2)


def _regression(z: Array, Y: Array, step: Array) -> Array:
    """At each node, the matrix [n, n + 1] on (z, 1) that best gives `step`. z, Y and `step` are [nodes, m, n]."""
    z, step, weight = _weights(z, Y, step, axis=2)
    weight = ratio(weight, weight.sum(1, keepdims=True))
    mean_z, mean_step = ((weight * part).sum(1) for part in (z, step))
    z -= mean_z[:, None]
    gram = einsum("tmi,tmj->tij", weight * z, z) + _RIDGE * jnp.eye(z.shape[2])[None]
    slopes = jnp.linalg.solve(gram, einsum("tmi,tmj->tij", weight * z, step)).mT
    return jnp.concatenate([slopes, mean_step[..., None] - matmul(slopes, mean_z[..., None])], axis=2)


def _in_states(change: Array, frame: Frame, x0: Array) -> Array:
    """A `_regression` in the frame's coordinates, as a change of the slopes, which act on (x - x0, 1)."""
    change = einsum("ji,tjl->til", frame.gain * frame.inverse, change)
    slopes = einsum("tij,jl->til", change[..., :-1], frame.inverse)
    offsets = change[..., -1:] + matmul(slopes, (x0[None] - frame.centre)[..., None])
    return jnp.concatenate([slopes, offsets], axis=2)


def _directions(problem: Problem, steps: Steps, slopes: Array, frame: Frame, width: int) -> Array:
    """Y bends where a price crosses a kink, so most units start along one action's price, at some time."""
    each = max(1, 3 * width // 4 // problem.k)
    nodes = steps.spread(each)
    B = jax.vmap(lambda t: at(problem.dynamics.B, t))(steps.readings[nodes])
    rows = einsum("tik,tij,jl->tkl", B, slopes[nodes, :, :-1], frame.axes / frame.gain)
    rows = rows.reshape(-1, problem.n)[:width]
    return jnp.pad(rows, ((0, width - len(rows)), (0, 0)))


def _fit(
    network: Network, adam: Any, count: int | Array, z: Array, Y: Array, step: Array, rate: Array, stream: Stream
) -> tuple[Network, Any]:
    """Adam steps towards the network's present values plus `step`. z, Y and `step` are [nodes, m, n].

    Only the first `count` nodes, which lie before the horizon, are used.
    """
    nodes, m, n = z.shape
    words = stream.words(counters((_UPDATES, _BATCH)), 0)[0]
    picks = (words % jnp.asarray(count * m).astype(words.dtype)).astype(jnp.int32)
    samples = jnp.concatenate([z, step, Y], axis=2).reshape(-1, 3 * n).astype(jnp.float32)
    table = clocks(jnp.arange(nodes, dtype=float) / jnp.asarray(count).astype(float)).T

    def update(carry: tuple[Network, Any], pick: Array) -> tuple[tuple[Network, Any], None]:
        columns, clock = samples[pick].T, table[pick // m].T
        z, step, Y = jnp.split(columns, 3)
        z, step, weight = _weights(z, Y, step, axis=0)
        output, pullback = jax.vjp(lambda network: network(clock, z), carry[0])
        (gradient,) = pullback(weight * (output - network(clock, z) - step) / (_BATCH * n))
        with jax.numpy_dtype_promotion("standard"):  # optax raises a float to its integer count
            direction, adam = _ADAM.update(gradient, carry[1])
        return (jax.tree.map(lambda w, d: w - rate.astype(w.dtype) * d, carry[0], direction), adam), None

    return lax.scan(update, (network, adam), picks)[0]
