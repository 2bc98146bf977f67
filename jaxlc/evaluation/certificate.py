"""An upper bound on J(policy) - J*, by information relaxation and convex duality.

Let D_i be any noise terms with mean 0 given the past, and L(a) = cost(a) - sum_i D_i'x_{i+1}(a). Two policies on the
same noise differ in mean L exactly as they do in mean cost. A controller who sees the whole noise path can only do
better than the best policy, so

    J(policy) - J*  <=  E[L(policy's actions) - min_a L(a)].

L is convex, so its tangent at any actions bounds that minimum from below. The bound is tight when D_i is the surprise
in the true Y, and stays valid when it is the surprise in any other field: here, that of a `guide` plan.

The steps are those of `holding`, cut at the problem's timeline and short enough to follow the closed loop.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.evaluation.cells import cells_of
from jaxlc.evaluation.curvature import curvature_share
from jaxlc.evaluation.estimate import Estimate
from jaxlc.evaluation.holding import Noise, Played, Steps, middles, play
from jaxlc.evaluation.importance import powers, unseen_error
from jaxlc.evaluation.transition import open_loop
from jaxlc.model import validation as check
from jaxlc.model.columns import ratio
from jaxlc.model.convexity import penalty_curvature
from jaxlc.model.cost import Cost
from jaxlc.model.functions import at, replace
from jaxlc.model.hamiltonian import advantage, penalty_terms
from jaxlc.model.penalties.proximal import minimise
from jaxlc.model.policies import Plan, Policy
from jaxlc.model.problem import Problem
from jaxlc.model.running import reads, running_value
from jaxlc.model.solvers import descend
from jaxlc.numerics.compiling import entry
from jaxlc.numerics.dense import apply
from jaxlc.numerics.random import Stream, counters
from jaxlc.simulation.noise import with_fixed_odds

_TILE = 512
_SAMPLES = 16  # for each conditional mean of Y
_DESCENT_STEPS = 24
_LEAST_PARTS, _MOST_PARTS = 10, 640  # steps in a tenth of the horizon, unless the problem has more
_FINE, _COARSE = 0.5, 1.0  # time constants in a step: past which it is shortened if it can be, and past which it must


class Duality(NamedTuple):
    """`bound` on the policy's gap, `slack`, the same for the guide, and whether the user's functions looked convex."""

    bound: Estimate
    slack: Estimate
    convex: Array


def duality(problem: Problem, policy: Policy | None, guide: Plan, key: Array, episodes: int) -> Duality:
    """The bound for a bound `policy`, or for the guide itself, from at least this many episodes.

    Raises:
        ValueError: the steps cannot be made short enough. Under `jit` they cannot be changed, and the bound is NaN.
    """
    parts = max(-(-problem.steps // 10), _LEAST_PARTS)
    while True:
        found, measured = _duality(problem, policy, guide, key, episodes=episodes, parts=parts)
        if not check.known(measured) or (pace := float(measured)) <= _FINE:
            return found
        if parts < _MOST_PARTS:
            factor = min(2 * pace / _FINE, _MOST_PARTS) if math.isfinite(pace) else 8  # far too long a step overflows
            parts = min(parts << math.ceil(math.log2(factor)), _MOST_PARTS)
        elif pace > _COARSE:
            raise ValueError(
                f"certify cannot follow the closed loop in {10 * parts:,} steps: give the problem more steps, "
                "or leave out its fastest modes"
            )
        else:
            return found


@functools.partial(entry, static=("episodes", "parts"))
def _duality(
    problem: Problem, policy: Policy | None, guide: Plan, key: Array, *, episodes: int, parts: int
) -> tuple[Duality, Array]:
    """The bound with this many steps in each segment, and how many time constants of the closed loop the longest is."""
    problem = with_fixed_odds(problem)
    cells = cells_of(problem, parts)
    steps, stream, size = Steps.of(problem, cells), Stream.of(key), min(episodes, _TILE)
    share = curvature_share(problem, steps)

    def one_tile(index: Array) -> tuple[Array, ...]:
        noise = Noise.draw(problem, steps, stream.branch(0).branch(index), size)
        guided = play(guide, steps, noise)
        surprises = _surprises(guide, steps, guided, noise, stream.branch(1).branch(index))
        relaxed = _Relaxed(problem, steps, guided, surprises)
        own, weight = relaxed.total(guided.x, guided.a), noise.weights.prod(0)
        slack = jnp.maximum(own - relaxed.floor(jnp.maximum(share, 0.0)), 0.0)
        excess = jnp.zeros(size) if policy is None else relaxed.total(*play(policy, steps, noise)[:2]) - own
        return slack, excess, weight, noise.surplus, relaxed.feedback(weight), relaxed.looks_convex()

    slack, excess, weight, surplus, feedback, convex = lax.map(one_tile, counters((-(-episodes // size),)))
    pace = jnp.maximum(feedback.max(), open_loop(problem, steps.dt.max()).fastest)
    # A held action misses the noise of its own step, and with it about this share of what its errors would cost.
    slack *= 1 + 2 * (pace + steps.dt.max() / problem.horizon)
    slack = jnp.where(share >= 0, slack, jnp.inf)
    bounds = (_mean(samples, weight, surplus) for samples in (jnp.where(convex.all(), slack + excess, jnp.inf), slack))
    known = jnp.where(cells.complete & ~(pace > _COARSE), 1.0, jnp.nan)
    bound, own = (Estimate(known * mean, known * stderr) for mean, stderr in bounds)
    return Duality(bound, own, convex.all()), pace


def _mean(samples: Array, weight: Array, surplus: Array) -> Estimate:
    """The weighted mean. It is infinite, with no error, if an action was not allowed or a path overflowed."""
    finite, share = jnp.isfinite(samples).all(), weight / weight.sum()
    mean = (share * samples).sum()
    errors = share * (samples - mean)
    scale = jnp.abs(errors).max()
    stderr = scale * jnp.linalg.norm(ratio(errors, scale))
    stderr = jnp.hypot(stderr, unseen_error(mean, powers(weight * surplus, jnp.ones_like(weight))))
    return Estimate(jnp.where(finite, mean, jnp.inf), jnp.where(finite, stderr, 0.0))


def _surprises(guide: Plan, steps: Steps, played: Played, noise: Noise, stream: Stream) -> Array:
    """D_i = Y(X_{i+1}) less an unbiased estimate of its mean given the past, [steps, n, m].

    The estimate borrows the noise of the other episodes. It favours the large draws, which are the jumps, and
    samples only what Y's tangent misses.
    """
    n, m = noise.x0.shape

    def surprise(inputs: tuple[Array, Array, Array, Array, Array]) -> Array:
        t, landed, added, weights, turn = inputs
        squares = weights[None] * added**2
        aim, size = landed - added, 1 + ratio(squares, squares.mean(1, keepdims=True)).mean(0)
        levels = (jnp.arange(m, dtype=float) / m + turn) % 1.0 * size.sum()
        picks = jnp.minimum(jnp.searchsorted(jnp.cumsum(size), levels), m - 1)
        pool = jnp.concatenate([added, (weights * size.mean() / size)[None]])[:, picks]
        centre, tangent = jax.linearize(lambda x: guide.costate(t, x), aim)

        def add(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            draw, weight = jnp.split(jnp.roll(pool, index * (m // _SAMPLES + 1), axis=1), [n])
            return sums[0] + weight * (guide.costate(t, aim + draw) - centre), sums[1] + weight * draw

        change, drawn = lax.fori_loop(0, _SAMPLES, add, (jnp.zeros_like(aim), jnp.zeros_like(aim)))
        return guide.costate(t, landed) - centre - (change - tangent(drawn)) / _SAMPLES

    turns = stream.uniform(counters(steps.dt.shape), 0)
    return lax.map(surprise, (steps.start + steps.dt, played.x[1:], noise.added, noise.weights, turns))


class _Relaxed(NamedTuple):
    """L, on the noise that the guide has `played`. Actions are [steps, k, m]."""

    problem: Problem
    steps: Steps
    played: Played
    surprises: Array

    def states(self, a: Array) -> Array:
        """The paths [steps + 1, n, m] under other actions."""

        def advance(shift: Array, inputs: tuple[Steps, Array]) -> tuple[Array, Array]:
            step, change = inputs
            return (shift + step.dt * (apply(step.scheme.A[0], shift) + apply(step.scheme.B[0], change)),) * 2

        shifts = lax.scan(advance, jnp.zeros_like(self.played.x[0]), (self.steps, a - self.played.a))[1]
        return self.played.x.at[1:].add(shifts)

    def middles(self, x: Array, a: Array) -> Array:
        """The states [steps, n, m] at which the cost is read."""
        return jax.vmap(middles)(self.steps, x[:-1], a)

    def integral(self, rates: Array) -> Array:
        """Over time, of rates [steps, m]."""
        return (self.steps.dt[:, None] * rates).sum(0)

    def smooth(self, x: Array, a: Array) -> Array:
        """L less the penalty, [m]."""
        cost = self.problem.cost
        running = self.integral(jax.vmap(cost.smooth_rate)(self.steps.middle, self.middles(x, a), a))
        final = cost.final(self.problem.horizon, x[-1])
        return running + final - (self.surprises * (x - self.played.x)[1:]).sum((0, 1))

    def total(self, x: Array, a: Array) -> Array:
        """L [m]."""
        penalty = self.problem.cost.penalty
        return self.smooth(x, a) + (0.0 if penalty is None else self.integral(jax.vmap(penalty.value)(a)))

    def gradient(self, a: Array) -> Array:
        """Of the smooth part."""
        return jax.grad(lambda a: self.smooth(self.states(a), a).sum())(a)

    def floor(self, share: Array) -> Array:
        """A lower bound [m] on min L: the better of those from the guide's actions and from improved ones."""

        def from_tangent(a: Array) -> Array:
            def regret(t: Array, x: Array, a: Array, slope: Array) -> Array:
                cost = _action_cost(self.problem.cost, t, share)
                return advantage(cost, t, x, a, slope - jax.grad(lambda a: cost.smooth_rate(t, x, a).sum())(a))

            x, slopes = self.states(a), self.gradient(a) / self.steps.dt[:, None, None]
            return self.total(x, a) - self.integral(jax.vmap(regret)(self.steps.middle, self.middles(x, a), a, slopes))

        if penalty_terms(self.problem.cost).divergences:  # their Euclidean prox would cost far more than all the rest
            return from_tangent(self.played.a)
        return jnp.fmax(*lax.map(from_tangent, jnp.stack([self.played.a, self._improved()])))

    def feedback(self, weight: Array) -> Array:
        """The part of its own action that the guide's feedback would undo within a step: its gain times the step."""
        weights = self.steps.dt[:, None, None] * self._metric()[None] * weight[None, None]
        return jnp.sqrt(ratio((weights * self.played.response**2).sum(), (weights * self.played.a**2).sum()))

    def looks_convex(self) -> Array:
        """Whether `running` and `terminal` lie below their chords, between each episode's point and its neighbour's."""
        (x, a, _), n, cost = self.played, self.problem.n, self.problem.cost
        pairs, convex = [], jnp.ones((), bool)
        if cost.running is not None:
            rate = jax.vmap(lambda t, z: running_value(cost, t, z[:n], z[n:]))
            pairs.append((functools.partial(rate, self.steps.middle), jnp.concatenate([self.middles(x, a), a], axis=1)))
        if cost.terminal is not None:
            pairs.append((functools.partial(cost.final, self.problem.horizon), x[-1]))
        for function, z in pairs:
            ends, middle = function(z), function((z + jnp.roll(z, 1, -1)) / 2)
            chord = (ends + jnp.roll(ends, 1, -1)) / 2
            convex &= ~jnp.any(middle - chord > 1e-4 * (jnp.abs(chord) + jnp.abs(ends).mean()))
        return convex

    def _metric(self) -> Array:
        """The cost's curvature [k, 1] in each action, roughly."""
        cost, k = self.problem.cost, self.problem.k
        terms = penalty_terms(cost)
        metric = jnp.diagonal(at(cost.R, 0.0))[:, None] + penalty_curvature(terms, k)
        return jnp.where(metric > 0, jnp.broadcast_to(metric.max(), (k, 1)) if terms.customs else metric, 1.0)

    def _improved(self) -> Array:
        """A few descent steps on L. They remove the errors that unstable dynamics would magnify in a tangent."""
        (steps, k, m), terms = self.played.a.shape, penalty_terms(self.problem.cost)
        dt = jnp.repeat(self.steps.dt, k)[:, None]

        def prox(price: Array, d: Array) -> Array:
            price, d = (jnp.moveaxis((array / dt).reshape(steps, k, m), 0, 1).reshape(k, -1) for array in (price, d))
            return jnp.moveaxis(minimise(terms, price, d).reshape(k, steps, m), 0, 1).reshape(-1, m)

        def gradient(a: Array) -> Array:
            return self.gradient(a.reshape(steps, k, m)).reshape(-1, m)

        start, metric = self.played.a.reshape(-1, m), dt * jnp.tile(self._metric(), (steps, 1))
        return descend(gradient, prox, start, metric, adaptive=True, steps=_DESCENT_STEPS).reshape(steps, k, m)


def _action_cost(cost: Cost, t: Array, share: Array) -> Cost:
    """The part of f whose curvature in the action L is sure to have, whatever the state does."""
    return replace(cost, R=share * at(cost.R, t), N=None, running=None if reads(cost).coupled else cost.running)
