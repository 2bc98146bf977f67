"""Simulate under the current network, fit it to the corrected Y, and repeat."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxlc.model.functions import at, replace
from jaxlc.model.marks import Normal
from jaxlc.model.problem import Problem
from jaxlc.numerics.dense import einsum, matmul
from jaxlc.numerics.random import Stream, counters
from jaxlc.planning.neural.frame import Frame, measure
from jaxlc.planning.neural.network import Network, clocks, initial
from jaxlc.planning.neural.plan import NeuralPlan
from jaxlc.planning.neural.targets import corrections
from jaxlc.simulation.rollout import rollout
from jaxlc.simulation.scheme import discretise

_BATCH = 256
_UPDATES = 32  # in a round
_SPREAD = 0.5  # added to the start, in standard deviations, so that the network sees around the optimal paths too
_RESTARTS = 3
_ADAM = optax.flatten(optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99)))


class Budget(NamedTuple):
    """How long and how fast to train."""

    rounds: int  # from nothing
    warm_rounds: int  # from a network whose frame still suits
    episodes: int  # in a round
    rate: Array


class _Progress(NamedTuple):
    frame: Frame
    network: Network
    adam: Any
    done: Array  # rounds since the network was last reset
    resets: Array
    drawn: Array  # rounds in all


def train(
    problem: Problem, slopes: Array, frame: Frame, network: Network, budget: Budget, stream: Stream
) -> tuple[Frame, Network]:
    """Train on from this frame and network, which may be blank.

    The frame is checked against the paths in the first round and again a little later, once the policy has taken
    shape. If it does not suit them, it is replaced and training starts afresh.
    """
    times, (mean, cov) = jnp.asarray(problem.times), problem.start_moments()
    curvature = jnp.diagonal(slopes[:-1], axis1=1, axis2=2).mean(0)

    def rounds(progress: _Progress) -> Array:
        return jnp.where(progress.resets > 0, budget.rounds, budget.warm_rounds)

    def advance(progress: _Progress) -> _Progress:
        frame, own = progress.frame, stream.branch(progress.drawn)
        plan = NeuralPlan(problem, jnp.zeros(()), slopes, frame, progress.network)
        start = replace(Normal(), mean=mean, cov=cov + _SPREAD**2 * matmul(frame.spread, frame.spread.T))
        tile = rollout(discretise(replace(problem, x0=start)), plan, own.branch(0), counters((budget.episodes,)))
        Y, error = corrections(problem, plan, tile)

        def reset(measured: Frame) -> _Progress:
            network = initial(_directions(problem, slopes, measured, len(plan.network.W)), own.branch(1))
            return _Progress(
                measured, network, _ADAM.init(network), 0 * progress.done, progress.resets + 1, progress.drawn
            )

        def fit(_: Frame) -> _Progress:
            z = einsum("ij,tjm->tmi", frame.inverse, tile.x[:-1] - frame.centre[:-1, :, None])
            size, step = (einsum("ji,tjm->tmi", frame.axes / frame.gain, field) for field in (Y, error))
            elapsed = (progress.done.astype(float) + 0.5) / rounds(progress).astype(float)
            rate = budget.rate * jnp.where(progress.resets > 0, 1.0, 0.5) * jnp.minimum(1 - elapsed, 20 * elapsed)
            fitted = _fit(
                progress.network, progress.adam, times[:-1] / problem.horizon, z, size, step, rate, own.branch(2)
            )
            return progress._replace(network=fitted[0], adam=fitted[1], done=progress.done + 1)

        def review() -> tuple[Frame, Array]:
            measured = measure(tile.x, Y + error, curvature)
            return measured, ~frame.suits(measured)

        first = (progress.drawn == 0) | (frame.gain == 0)
        due = (progress.resets < _RESTARTS) & (first | (progress.done == budget.rounds // 8) & (progress.resets > 0))
        measured, stale = lax.cond(due, review, lambda: (frame, jnp.zeros((), bool)))
        return lax.cond(stale, reset, fit, measured)._replace(drawn=progress.drawn + 1)

    def unfinished(progress: _Progress) -> Array:  # paths that overflow leave a blank frame, and nothing to learn from
        return (progress.done < rounds(progress)) & ((progress.frame.gain > 0) | (progress.resets < _RESTARTS))

    zero = jnp.int32(0)
    end = lax.while_loop(unfinished, advance, _Progress(frame, network, _ADAM.init(network), zero, zero, zero))
    return end.frame, end.network


def _directions(problem: Problem, slopes: Array, frame: Frame, width: int) -> Array:
    """Y bends where a price crosses a kink, so most units start along one action's price, at some time."""
    each = max(1, 3 * width // 4 // problem.k)
    nodes = (jnp.arange(each) * problem.steps) // each
    B = jax.vmap(lambda t: at(problem.dynamics.B, t))(jnp.asarray(problem.times)[nodes])
    rows = einsum("tik,tij,jl->tkl", B, slopes[nodes, :, :-1], frame.axes / frame.gain)
    rows = rows.reshape(-1, problem.n)[:width]
    return jnp.pad(rows, ((0, width - len(rows)), (0, 0)))


def _fit(
    network: Network, adam: Any, fractions: Array, z: Array, Y: Array, step: Array, rate: Array, stream: Stream
) -> tuple[Network, Any]:
    """Adam steps towards the network's present values plus `step`. z, Y and `step` are [steps, m, n].

    A large Y or an outsized step counts for less, which tames paths that run away, and an overflow for nothing.
    """
    steps, m, n = z.shape
    picks = (stream.words(counters((_UPDATES, _BATCH)), 0)[0] % (steps * m)).astype(jnp.int32)
    samples = jnp.concatenate([z, step, Y], axis=2).reshape(-1, 3 * n).astype(jnp.float32)
    table = clocks(fractions).T

    def update(carry: tuple[Network, Any], pick: Array) -> tuple[tuple[Network, Any], None]:
        columns, clock = samples[pick].T, table[pick // m].T
        sound = jnp.all(jnp.abs(columns) < 1e6, axis=0, keepdims=True)
        z, step, Y = jnp.split(jnp.where(sound, columns, 0.0), 3)
        weight = jnp.where(sound, 1 / (1 + jnp.mean(Y * Y, axis=0, keepdims=True) / 4), 0.0)
        weight /= jnp.maximum(1.0, jnp.sqrt(weight * jnp.mean(step * step, axis=0, keepdims=True)) / 2)
        output, pullback = jax.vjp(lambda network: network(clock, z), carry[0])
        (gradient,) = pullback(weight * (output - network(clock, z) - step) / (_BATCH * n))
        with jax.numpy_dtype_promotion("standard"):  # optax raises a float to its integer count
            direction, adam = _ADAM.update(gradient, carry[1])
        return (jax.tree.map(lambda w, d: w - rate.astype(w.dtype) * d, carry[0], direction), adam), None

    return lax.scan(update, (network, adam), picks)[0]
