"""The cost of an affine closed loop that follows a target.

A second moment about the origin would lose the small errors of a state that is far from it. So each interval works
on the deviation d from a path that starts at the mean and moves with the target. With s the fraction of the interval
that has passed, (d, 1, s, s^2) is a linear system, and forcing up to a parabola is exact however stiff the loop is.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.numerics.batching import lanewise
from jaxlc.numerics.dense import row
from jaxlc.numerics.lanes import eye, kept_product, norm, product, transpose
from jaxlc.numerics.moments import by_magnus
from jaxlc.numerics.xla import stored

_SWEEPS = 24  # of balancing, enough for units that are 10^12 apart
_DEGREE = 6  # in s, of the second moment of a deviation that only the forcing moves


class AffineLoop(NamedTuple):
    """dx = (A x + B a + b) dt + noise of covariance C dt, with a = K x + offset, at the cost z' weight z dt.

    Here z = (x - target, a). Vectors are columns. Each matrix is given at the ends and middles of consecutive
    intervals, [2 intervals + 1, ., .], or once, [1, ., .].
    """

    A: Array
    B: Array
    b: Array
    C: Array
    K: Array
    offset: Array
    target: Array
    weight: Array


def track(loop: AffineLoop, lengths: Array, mean: Array, covariance: Array) -> tuple[Array, Array, Array]:
    """The expected cost over intervals of these `lengths`, and the state's `mean` [n, 1] and `covariance` after."""
    fast, smooth = (functools.partial(_track, smooth=flag) for flag in (False, True))
    return lanewise(fast, loop, lengths, mean, covariance, size=len(mean) + 3, smooth=smooth)


@functools.partial(jax.jit, static_argnames="smooth")
def _track(loop: AffineLoop, lengths: Array, mean: Array, covariance: Array, *, smooth: bool) -> tuple[Array, ...]:
    n = len(mean)
    ratios = _balanced(lengths.sum(0)[None, None] * (loop.A[0] + product(loop.B[0], loop.K[0])))

    def size(F: Array) -> Array:
        return norm(F[:n, :n] * ratios)

    def interval(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], Array]:
        mean, covariance = carry
        nodes = jax.tree.map(lambda table: jnp.stack([row(table, 2 * index + j) for j in range(3)]), loop)
        generators = _generators(nodes, lengths[index][None, None, None], mean)
        start = _padded(covariance, 3, 3).at[n, n].set(1.0)
        end, cost = by_magnus(generators, (start, jnp.zeros_like(start[:1, :1])), size, smooth, _DEGREE)
        moved = end[:n, n : n + 1]
        travel = nodes.target[2] - nodes.target[0]
        return (mean + (travel + moved), end[:n, :n] - moved * transpose(moved)), cost[0, 0]

    step = jax.checkpoint(interval) if smooth else interval
    (mean, covariance), costs = lax.scan(step, (mean, covariance), jnp.arange(len(lengths), dtype=jnp.int32))
    return costs.sum(0), mean, covariance


def _balanced(F: Array) -> Array:
    """u_j / u_i [n, n, lanes], for units u in which F's rows and columns are alike, and so its norm is not inflated."""
    F = jnp.abs(lax.stop_gradient(F))

    def improve(_: Array, units: Array) -> Array:
        scaled = F * transpose(units) / units
        rows, columns = scaled.sum(1, keepdims=True), transpose(scaled.sum(0, keepdims=True))
        return units * ((1 + rows) / (1 + columns)) ** 0.25

    units = lax.fori_loop(0, _SWEEPS, improve, jnp.ones_like(F[:, :1]))
    return transpose(units) / units


def _generators(nodes: AffineLoop, length: Array, mean: Array) -> tuple[Array, Array, Array]:
    """F, C and W of (d, 1, s, s^2), each times the interval's length, at its three `nodes`."""
    centres = mean[None] + (nodes.target - nodes.target[:1])
    actions = stored(product(nodes.K, centres) + nodes.offset)
    drifts = stored(product(nodes.A, centres) + product(nodes.B, actions) + nodes.b)

    # The derivative of (1, s, s^2) in s.
    clock = jnp.asarray(np.diag([1.0, 2.0], -1))[..., None]
    clock = jnp.broadcast_to(clock, (3, 3, mean.shape[-1]))
    forcing = length[0] * _parabola(drifts) - product(_parabola(nodes.target), clock)
    closed = length * (nodes.A + product(nodes.B, nodes.K))
    F = _blocks(closed, forcing, jnp.zeros((3, 3, *closed.shape[2:]), closed.dtype), clock)

    error = _padded(mean - nodes.target[0], 0, 2)
    outputs = stored(_blocks(jnp.broadcast_to(eye(closed), closed.shape), error, nodes.K, _parabola(actions)))
    W = length * product(transpose(outputs), kept_product(nodes.weight, outputs))
    return stored((F, _padded(length * nodes.C, 3, 3), W))


def _parabola(columns: Array) -> Array:
    """The coefficients [i, 3, lanes] of 1, s and s^2, from `columns` [3, i, 1, lanes] at s = 0, 1/2 and 1."""
    half, whole = columns[1] - columns[0], columns[2] - columns[0]
    return jnp.concatenate([columns[0], 4 * half - whole, 2 * whole - 4 * half], axis=1)


def _blocks(top_left: Array, top_right: Array, bottom_left: Array, bottom_right: Array) -> Array:
    """A matrix of four blocks at each of three nodes. The blocks on the right are the same for all three."""
    halves = (top_left, top_right), (bottom_left, bottom_right)
    return jnp.concatenate([jnp.concatenate([left, jnp.stack([right] * 3)], axis=2) for left, right in halves], axis=1)


def _padded(matrix: Array, rows: int, columns: int) -> Array:
    return jnp.pad(matrix, [(0, 0)] * (matrix.ndim - 3) + [(0, rows), (0, columns), (0, 0)])
