"""A problem in discrete time that follows the continuous one to second order, and whose actions are held over steps.

Transitions are exact, and the cost is read at each step's middle, on the path that the state would take without that
step's noise. A policy acts on its own prediction of that middle.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.evaluation.cells import Cells
from jaxlc.evaluation.importance import surplus, weighted_jumps
from jaxlc.evaluation.transition import mean_drift, transition
from jaxlc.model.policies import Policy
from jaxlc.model.problem import Problem
from jaxlc.model.timeline import inside
from jaxlc.numerics.dense import apply
from jaxlc.numerics.random import Stream, counters
from jaxlc.numerics.xla import stored
from jaxlc.simulation.noise import DIFFUSION, JUMPS, normals, starts
from jaxlc.simulation.scheme import Scheme

_EMPTY = 1e-9  # of the horizon: the length that stands in for an empty cell's


class Steps(NamedTuple):
    """A step for each cell. Every array has a leading axis over them."""

    start: Array
    dt: Array
    share: Array  # of the steps that are not empty
    scheme: Scheme

    @classmethod
    def of(cls, problem: Problem, cells: Cells) -> Steps:
        """The problem's steps across these cells."""
        dt = jnp.maximum(cells.widths, _EMPTY * problem.horizon)
        scheme = jax.vmap(lambda t, dt: transition(problem, t, dt))(cells.starts + dt / 2, dt)
        return cls(cells.starts, dt, jnp.where(cells.widths > 0, 1 / cells.number.astype(float), 0.0), scheme)

    @property
    def middle(self) -> Array:
        return self.start + self.dt / 2


class Noise(NamedTuple):
    """The randomness of m episodes, with the jumps drawn by importance sampling."""

    x0: Array  # [n, m]
    added: Array  # [steps, n, m], to the state by each step's end
    weights: Array  # [steps, m]
    surplus: Array  # [m], of the jumps' squares

    @classmethod
    def draw(cls, problem: Problem, steps: Steps, stream: Stream, m: int) -> Noise:
        """m episodes of `stream`."""
        dynamics, episodes = problem.dynamics, counters((m,))
        x0 = starts(Scheme(problem, *[None] * 6), stream, episodes)  # type: ignore[arg-type]
        assert steps.scheme.sigma is not None
        diffusion = apply(
            steps.scheme.sigma[:, 0], normals(stream.branch(DIFFUSION), episodes, len(steps.dt), problem.n)
        )
        if (jumps := dynamics.jumps) is None:
            return cls(x0, diffusion, jnp.ones((len(steps.dt), m)), jnp.zeros(m))

        def in_step(inputs: tuple[Array, Steps]) -> tuple[Array, Array, Array]:
            index, step = inputs
            assert step.scheme.average is not None
            (sums,), (weights,) = weighted_jumps(jumps, step.dt, step.share, stream.branch(JUMPS).branch(index), 1, m)
            return apply(step.scheme.average[0], sums), weights, surplus(dynamics, step.middle, step.dt, sums)

        added, weights, surpluses = lax.map(in_step, (counters(steps.dt.shape), steps))
        return cls(x0, diffusion + added, weights, surpluses.sum(0) / problem.horizon)


class Played(NamedTuple):
    """m episodes under a policy."""

    x: Array  # [steps + 1, n, m]
    a: Array  # [steps, k, m]
    response: Array  # [steps, k, m]: how the action would change if the state had already felt all of it


def play(policy: Policy, steps: Steps, noise: Noise) -> Played:
    """The episodes under this policy."""

    def advance(x: Array, inputs: tuple[Steps, Array]) -> tuple[Array, Played]:
        step, added = inputs
        pushed = step.dt * step.scheme.B[0]

        def act(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            """At the start, then at the middle that this predicts, and then there with that action's effect added."""
            t, first = inputs
            a = stored(policy.act(t, state))
            return jnp.where(first, middles(step, x, a), state + apply(pushed, a)), a

        times = jnp.stack([inside(step.start, step.start, step.start + step.dt), step.middle, step.middle])
        _, a, again = lax.scan(act, x, (times, jnp.arange(3) == 0))[1]
        return x + (step.dt * mean_drift(step.scheme, x, a) + added), Played(x, a, again - a)

    end, played = lax.scan(advance, noise.x0, (steps, noise.added))
    return played._replace(x=jnp.concatenate([played.x, end[None]]))


def middles(step: Steps, x: Array, a: Array) -> Array:
    """The states [n, m] halfway through one step, without its noise."""
    return x + step.dt / 2 * mean_drift(step.scheme, x, a)
