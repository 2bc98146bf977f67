"""The statistics of a batch, drawn exactly in law at a cost that does not depend on its size.

Under an affine policy and Gaussian noise, rotating the m episodes among themselves changes neither the law of the
noise nor the sums. So rotate until only p pseudo-episodes, the rows of the states' triangular factor, are away from 0.
They step as usual. The noise of the other m - p enters only through its Wishart matrix, whose Bartlett factor
stands in for them. Then rotate again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.marks import Normal
from jaxlc.numerics.batching import lanewise
from jaxlc.numerics.dense import psd_factor, row
from jaxlc.numerics.distributions import gamma
from jaxlc.numerics.lanes import product, transpose, triangular_factor
from jaxlc.numerics.random import Stream, counters
from jaxlc.numerics.xla import apart, stored
from jaxlc.simulation.gains import Gains
from jaxlc.simulation.scheme import Scheme
from jaxlc.simulation.statistics import Mismatch, Statistics, action_map, from_noise


def collapsed_statistics(truth: Scheme, gains: Gains, mismatch: Mismatch, stream: Stream, batch: Array) -> Statistics:
    """The statistics of `batch` (a float) episodes under `gains`."""
    problem, sigma = truth.problem, truth.sigma
    assert sigma is not None and problem.dynamics.jumps is None
    n, dt = problem.n, problem.dt
    constant = gains.K.shape[-1] > n or truth.b is not None
    mean, cov = problem.start_moments()
    start = jnp.append(mean, 1.0) if constant else mean
    spread = psd_factor(cov) if isinstance(problem.x0, Normal) else None
    drift = dt * truth.A
    if constant:
        b = jnp.zeros((1, n, 1)) if truth.b is None else dt * truth.b[..., None]
        drift = jnp.concatenate([jnp.broadcast_to(drift, (len(b), n, n)), b], axis=-1)
    sums = lanewise(
        functools.partial(_sums, steps=problem.steps),
        drift,
        dt * truth.B,
        action_map(gains, n, constant),
        sigma,
        mismatch.offset,
        start,
        spread,
        stream,
        batch,
        size=max(n, problem.k),
    )
    return from_noise(sums, mismatch.slope, dt)


def _rotated_noise(stream: Stream, batch: Array, steps: int, moving: int, width: int) -> Callable[[Array], Array]:
    """For each step, the rotated standard normal noise of a batch, [moving + width, width, lanes].

    The first `moving` rows are independent, and the rest are Bartlett's factor. Rows past the batch are 0.
    """
    stream = jax.tree.map(lambda word: word[None, None, None, :], stream)
    shape = (moving + width, width, len(batch))
    line, column = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    left = batch[None, None, None, :] - moving - jnp.arange(width, dtype=batch.dtype)[None, None, :, None]
    zero = jnp.zeros((), jnp.uint32)
    diagonals = jnp.sqrt(2 * gamma(stream.branch(0), counters((steps, 1, width, 1)), zero, jax.nn.relu(left) / 2))

    def at(step: Array) -> Array:
        normals = stream.branch(1).normal_table(jnp.full(len(batch), step), moving + width, width)
        above = jnp.where(line - moving < column, normals, 0.0)
        noise = jnp.where(line - moving == column, row(diagonals, step), above)
        return jnp.where(line.astype(batch.dtype) < batch[None, None, :], noise, 0.0)

    return at


@functools.partial(jax.jit, static_argnames="steps")
def _sums(
    drift: Array,
    push: Array,
    actions: Array,
    sigma: Array,
    offset: Array | None,
    start: Array,
    spread: Array | None,
    stream: Stream,
    batch: Array,
    *,
    steps: int,
) -> Array:
    """sum Z (Z, w)', in lanes. Pseudo-episodes are rows here, of the state v = x or (x, 1)."""
    n, p = drift.shape[1:3]
    dithers = actions.shape[2] - p
    shocks = n if sigma.ndim == 1 else sigma.shape[2]

    def padded(x: Array, rows: int = 0, columns: int = 0) -> Array:
        return jnp.pad(x, [(0, rows), (0, columns), (0, 0)])

    draws = _rotated_noise(stream.branch(0), batch, steps, p, dithers + shocks)
    factor = jnp.sqrt(batch)[None, None, :] * start[None]
    if spread is None:
        factor = padded(factor, rows=p - 1)
    else:
        scatter = product(_rotated_noise(stream.branch(1), batch, 1, 1, n)(jnp.int32(0)), transpose(spread))
        factor = triangular_factor(padded(factor, rows=n) + padded(scatter, columns=p - n))

    def step(carry: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], None]:
        drawn = stored(draws(i))
        z, w = drawn[:, :dithers], drawn[:, dithers:]
        w = sigma[None, None, :] * w if sigma.ndim == 1 else product(w, transpose(row(sigma, i)))
        # Without dither, the pseudo-episodes that sit at 0 take no action and add nothing to the sums.
        moving = jnp.concatenate([padded(carry[0], rows=dithers + shocks), z], axis=1) if dithers else carry[0]
        a, w = stored((product(stored(moving), transpose(row(actions, i))), w))
        residual = w[: len(a)] if offset is None else w[: len(a)] + moving[:, n : n + 1] * transpose(row(offset, i))
        both = stored(jnp.concatenate([moving[:, :n], a, residual], axis=1))
        sums = apart(carry[1] + product(transpose(both[:, :-n]), both))
        change = product(moving[:, :p], transpose(row(drift, i))) + product(a, transpose(row(push, i)))
        top = stored(moving[:, :p] + padded(change + w[: len(a)], columns=p - n))
        moved = jnp.concatenate([top, padded(w[len(a) :], columns=p - n)])
        return (triangular_factor(moved), sums), None

    k = actions.shape[1]
    return lax.scan(step, (factor, jnp.zeros((n + k, 2 * n + k, len(batch)))), jnp.arange(steps))[0][1]
