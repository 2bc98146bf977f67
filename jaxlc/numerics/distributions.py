"""Poisson and gamma draws for whole arrays at once, with no rejection loop per path."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jaxlc.numerics.elementary import positive_log
from jaxlc.numerics.random import Stream
from jaxlc.numerics.xla import stored

_PASS = 8  # Poisson probabilities compared in one pass over the draws


def poisson(u: Array, mean: Array) -> Array:
    """Poisson counts (as floats) of one scalar `mean`, by inverting the uniforms `u`.

    The window holds all but 1e-10 of the mass, less than the uniforms resolve, and widens with the mean.
    Probabilities follow their recursion down from its top, so the upper tail keeps its digits.
    """
    mean = jnp.maximum(lax.stop_gradient(mean), 1e-12)
    reach = 6.5 * jnp.sqrt(mean)
    top = jnp.ceil(mean + reach + 6)
    passes = jnp.ceil((top + 1 - jnp.maximum(jnp.floor(mean - reach), 0)) / _PASS).astype(jnp.int32)
    offsets = jnp.arange(_PASS, dtype=u.dtype)

    def weights(index: Array, start: Array) -> tuple[Array, Array, Array]:
        """Counts of one pass, their log-probabilities less that of `top`, and where the next pass starts."""
        counts = top - index.astype(u.dtype) * _PASS - offsets
        ratios = jnp.log(jnp.maximum(counts, 1e-30) / mean)
        after = start + jnp.cumsum(ratios)
        return counts, jnp.where(counts >= 0, after - ratios, -jnp.inf), after[-1]

    def add_mass(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        _, logs, start = weights(index, carry[0])
        peak = jnp.maximum(logs.max(), carry[1])
        return start, peak + jnp.log(jnp.exp(logs - peak).sum() + jnp.exp(carry[1] - peak))

    zero = jnp.zeros((), u.dtype)
    _, log_mass = lax.fori_loop(0, passes, add_mass, (zero, zero - jnp.inf))

    def compare(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        start, tail, drawn = carry
        counts, logs, start = weights(index, start)
        tails = jnp.where(counts > 0, tail + jnp.cumsum(jnp.exp(logs - log_mass)), 2.0)  # P(N >= count)
        for j in range(_PASS):
            drawn = drawn - (u > tails[j]).astype(u.dtype)
        return start, tails[-1], drawn

    return lax.fori_loop(0, passes, compare, (zero, zero, jnp.full_like(u, top)))[2]


def gamma(stream: Stream, i: Array, j: Array, shape: Array) -> Array:
    """Gamma(shape, 1) draws at the counters (i, j) for shape >= 0, by Marsaglia and Tsang's exact method.

    Shapes below 1 are drawn at shape + 1 and scaled by U^(1/shape). The acceptance test switches to a series
    where it would cancel, so that it holds for shapes of 10^12 in float32.
    """
    shape = lax.stop_gradient(shape)
    size = jnp.broadcast_shapes(i.shape, j.shape, shape.shape, stream.k0.shape)
    d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3
    spread, boost = lax.rsqrt(9 * d), jnp.where(shape < 1, 1 / shape, 0.0)

    def propose(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        attempt, drawn = carry
        y = stored(stream.branch(2 * attempt).normal(i, j) * spread)
        series = y**4 * (-1 / 4 + y * (1 / 5 + y * (-1 / 6 + y * (1 / 7 - y / 8))))
        direct = positive_log(jnp.maximum(1 + y, 1e-30)) - y + y**2 / 2 - y**3 / 3
        remainder = jnp.where(jnp.abs(y) < 0.03, series, direct)
        # What is left of the exponential past the threshold is again exponential, and serves as U.
        spare = stored(stream.branch(2 * attempt + 1).exponential(i, j) + 3 * d * remainder)
        value = d * (1 + y) ** 3 * jnp.exp(-spare * boost)
        return attempt + 1, jnp.where((drawn < 0) & ~((spare <= 0) | (y <= -1)), value, drawn)

    return lax.while_loop(lambda carry: jnp.any(carry[1] < 0), propose, (jnp.int32(0), jnp.full(size, -1.0, d.dtype)))[
        1
    ]
