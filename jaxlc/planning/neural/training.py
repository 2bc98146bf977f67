"""Simulate under the current network, fit it to the corrected Y, and repeat.

The network changes only slowly with time. If the problem depends on time, the affine part is refitted too, at each
node by itself, and so follows any schedule.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.functions import at, replace
from jaxlc.model.marks import Normal
from jaxlc.model.problem import Problem
from jaxlc.numerics.dense import einsum, matmul
from jaxlc.numerics.random import Stream, counters
from jaxlc.planning.neural.fitting import ADAM, as_slopes, fit_affine, fit_network
from jaxlc.planning.neural.frame import Frame, measure
from jaxlc.planning.neural.network import Network, initial
from jaxlc.planning.neural.plan import NeuralPlan
from jaxlc.planning.neural.steps import Steps, paths_of
from jaxlc.planning.neural.targets import corrections

_SPREAD = 0.5  # added to the start, in standard deviations, so that the network sees around the optimal paths too
_RESTARTS = 3
_AFFINE_RATE = 0.5  # the share of its error that the affine part takes in a round, at first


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
            return _Progress(slopes, measured, network, ADAM.init(network), *counts)

        def fit(_: Frame) -> _Progress:
            z = einsum("ij,tjm->tmi", frame.inverse, paths.x - frame.centre[:, :, None])
            size, step = (einsum("ji,tjm->tmi", frame.axes / frame.gain, field) for field in (Y, error))
            elapsed = (progress.done.astype(float) + 0.5) / rounds(progress).astype(float)
            rate = budget.rate * jnp.where(progress.resets > 0, 1.0, 0.5) * jnp.minimum(1 - elapsed, 20 * elapsed)
            refitted = progress.slopes
            if problem.timeline is not None:
                change = _AFFINE_RATE * (1 - elapsed) * fit_affine(z, size, step)
                step -= einsum("tij,tmj->tmi", change[..., :-1], z) + change[:, None, :, -1]
                refitted += as_slopes(change, frame, mean)
            network, adam = fit_network(progress.network, progress.adam, steps.last, z, size, step, rate, own.branch(2))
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
    end = lax.while_loop(unfinished, advance, _Progress(slopes, frame, network, ADAM.init(network), zero, zero, zero))
    return end.slopes, end.frame, end.network


def _directions(problem: Problem, steps: Steps, slopes: Array, frame: Frame, width: int) -> Array:
    """Y bends where a price crosses a kink, so most units start along one action's price, at some time."""
    each = max(1, 3 * width // 4 // problem.k)
    nodes = steps.spread(each)
    B = jax.vmap(lambda t: at(problem.dynamics.B, t))(steps.readings[nodes])
    rows = einsum("tik,tij,jl->tkl", B, slopes[nodes, :, :-1], frame.axes / frame.gain)
    rows = rows.reshape(-1, problem.n)[:width]
    return jnp.pad(rows, ((0, width - len(rows)), (0, 0)))
