"""The steps of a training episode, which may be uneven, and the paths that take them.

A step holds the action, and takes the rest of the drift by the implicit midpoint rule, so that an oscillator neither
grows nor fades. A break in the coefficients is an empty step, whose two ends read them on its two sides.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.dynamics import ControlledDiffusion
from jaxlc.model.functions import along, replace
from jaxlc.model.hamiltonian import best_action
from jaxlc.model.marks import Normal
from jaxlc.model.problem import Problem
from jaxlc.model.timeline import inside
from jaxlc.numerics.dense import apply, matmul, row
from jaxlc.numerics.random import Stream
from jaxlc.numerics.xla import apart, stored
from jaxlc.planning.neural.plan import NeuralPlan
from jaxlc.planning.time_mesh import middles
from jaxlc.simulation.noise import DIFFUSION, START, free_noise, normals
from jaxlc.simulation.scheme import discretise

T = TypeVar("T")


class Steps(NamedTuple):
    """x' = x + dt (A x + B a + b) + implicit noise. A table has a row for each node, or one row if it is constant.

    Each node begins a step, and the one at the horizon an empty step.
    """

    times: Array  # [nodes]
    readings: Array  # [nodes], the times moved to the side of any break on which the node lies
    dt: Array  # [nodes]
    last: int | Array  # the first node at the horizon; any others are spare
    implicit: Array  # [nodes, n, n], the inverse of I - A dt / 2, which the next three include
    A: Array
    B: Array
    b: Array | None

    @classmethod
    def of(cls, problem: Problem, times: Array) -> Steps:
        """The steps between the `times` of a `time_mesh`."""
        dynamics, dt = problem.dynamics, jnp.diff(times, append=times[-1:])
        readings = jnp.where(dt > 0, inside(times, times, times + dt), inside(times, 0 * times, times))
        even = problem.timeline is None
        last = len(times) - 1 if even else jnp.sum(times < times[-1], dtype=jnp.int32)
        halfway, halves = times + dt / 2, (dt[:1] if even else dt)[:, None, None] / 2
        A, B = (jnp.asarray(along(matrix, halfway)) for matrix in (dynamics.A, dynamics.B))
        implicit = jnp.linalg.inv(jnp.eye(problem.n)[None] - halves * A)
        b = None if dynamics.b is None else matmul(implicit, jnp.asarray(along(dynamics.b, halfway))[..., None])
        return cls(times, readings, dt, last, implicit, matmul(implicit, A), matmul(implicit, B), b)

    def scan(self, body: Callable[[T, Array], tuple[T, Any]], carry: T, reverse: bool = False) -> Any:
        """The outputs of `body(carry, node)` for each node. Spare nodes take no work, and repeat the horizon's."""
        nodes = jnp.arange(len(self.times), dtype=jnp.int32)
        if isinstance(self.last, int):
            return lax.scan(body, carry, nodes, reverse=reverse)[1]

        def visit(index: Array, state: tuple[T, Any]) -> tuple[T, Any]:
            node = self.last - index if reverse else index
            carry, outputs = body(state[0], node)
            return carry, jax.tree.map(lambda table, output: table.at[node].set(output), state[1], outputs)

        shapes = jax.eval_shape(body, carry, nodes[0])[1]
        tables = jax.tree.map(lambda shape: jnp.zeros((len(nodes), *shape.shape), shape.dtype), shapes)
        tables = lax.fori_loop(jnp.int32(0), self.last + 1, visit, (carry, tables))[1]
        return jax.tree.map(lambda table: table[jnp.minimum(nodes, self.last)], tables)

    def spread(self, rows: int) -> Array:
        """This many nodes, evenly among those before the horizon."""
        return jnp.arange(rows, dtype=jnp.int32) * self.last // rows


class Paths(NamedTuple):
    """m episodes, as columns."""

    x: Array  # [nodes, n, m]
    a: Array  # [nodes, k, m]
    noise: Array  # [nodes, n, m]: each increment less its drift


def paths_of(plan: NeuralPlan, steps: Steps, start: Normal, stream: Stream, episodes: Array) -> Paths:
    """The `episodes` [m] of the plan's problem, from this `start`."""
    problem, moments = plan.problem, jax.vmap(plan.moment)(steps.times)
    noise, B = _noise(problem, steps, stream, episodes), jnp.asarray(along(problem.dynamics.B, steps.readings)).mT

    def step(x: Array, i: Array) -> tuple[Array, tuple[Array, Array]]:
        Y = plan.field(jax.tree.map(lambda table: row(table, i), moments), x)
        a = stored(best_action(problem.cost, steps.readings[i], x, apply(row(B, i), Y)))
        drift = apply(row(steps.A, i), x) + apply(row(steps.B, i), a)
        if steps.b is not None:
            drift += row(steps.b, i)
        return apart(x + (steps.dt[i] * drift + row(noise, i))), (x, a)

    x, a = steps.scan(step, start.sample(stream.branch(START), episodes))
    return Paths(x, a, noise)


def _noise(problem: Problem, steps: Steps, stream: Stream, episodes: Array) -> Array:
    """What the noise adds to the state in each step, [nodes, n, m]."""
    given, count = problem.dynamics.sigma, len(steps.times) - 1
    assert not isinstance(given, ControlledDiffusion)
    sigma = jnp.asarray(along(given, middles(steps.times)) if given.ndim else given)
    draws = normals(stream.branch(DIFFUSION), episodes, count, sigma.shape[-1] if sigma.ndim else problem.n)
    noise = jnp.sqrt(steps.dt[:-1, None, None]) * apply(sigma, draws)
    if problem.dynamics.jumps is not None:
        even = discretise(replace(problem, steps=count, scheme="euler"))
        jumps = free_noise(replace(even, sigma=None), stream, episodes)
        if problem.timeline is not None:  # they are drawn on even steps, and each goes to the uneven one that holds it
            holders = jnp.searchsorted(steps.times, middles(jnp.asarray(even.problem.times))) - 1
            jumps = jnp.zeros_like(jumps).at[holders].add(jumps)
        noise += jumps
    return stored(apply(steps.implicit, jnp.pad(noise, ((0, 1), (0, 0), (0, 0)))))
