"""A small network for the gradient of a value function, in coordinates where everything is of order 1.

With s(u) = sqrt(1 + u^2), it is L(t) z plus the gradient in z of

    c(t)'s(u) + d(t)'s(v),    u = W z + b(t),    v = U s(u) + e(t).

That gradient is bounded, so far from its data the field is linear in z. Functions of t are sums of `clocks`.
It is always in float32, whose rounding error is far below the fit's.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.numerics.dense import inner, matmul
from jaxlc.numerics.random import Stream, counters
from jaxlc.numerics.xla import apart, stored

CLOCKS = 11  # functions of time
LINEAR_CLOCKS = 5  # of them, those that L(t) is built from
MIXERS = 32  # units in the second layer
_SHARPNESS = 2.0  # how many bends a unit's first direction spans in a standard deviation of z


class Network(NamedTuple):
    """The weights, each of order 1."""

    W: Array  # [width, n]
    bc: Array  # [2 width, CLOCKS]
    U: Array  # [MIXERS, width]
    ed: Array  # [2 MIXERS, CLOCKS]
    L: Array  # [n, LINEAR_CLOCKS n + CLOCKS]

    def __call__(self, clock: Array, z: Array) -> Array:
        """The field [n, m], for columns z [n, m] that each have their own `clock` = `clocks(...)`, [CLOCKS, m]."""
        products = (clock[:LINEAR_CLOCKS, None] * z[None]).reshape(-1, z.shape[1]) / len(z) ** 0.5
        return self.bends(self.biases(clock), z) + matmul(self.L, jnp.concatenate([products, clock]))

    def on(self, inverse: Array) -> Network:
        """The network whose `bends` are a gradient in x, where z = `inverse` x."""
        return self._replace(W=matmul(self.W, inverse.astype(jnp.float32)))

    def affine(self, clock: Array) -> Array:
        """L at one `clock` [CLOCKS, 1], as a matrix [n, n + 1] that acts on (z, 1)."""
        n = len(self.L)
        slopes = inner(self.L[:, :-CLOCKS].reshape(n, -1, n), clock[None, :LINEAR_CLOCKS]) / n**0.5
        return jnp.concatenate([slopes, matmul(self.L[:, -CLOCKS:], clock)], axis=1)

    def biases(self, clock: Array) -> Array:
        """b, c, e and d, stacked, for each column of `clock`."""
        return matmul(jnp.concatenate([self.bc, self.ed]), clock)

    def bends(self, biases: Array, z: Array) -> Array:
        """The field less L z, for `biases` of one column, or of one for each of z."""
        width, n = self.W.shape
        W, U = self.W / n**0.5, self.U / width**0.5
        Wt, Ut = stored((W.T, U.T))  # XLA's quickest products take no transposed factor
        b, c, e, d = biases[:width], biases[width : 2 * width], biases[-2 * MIXERS : -MIXERS], biases[-MIXERS:]
        u = matmul(W, z) + b
        s = (1 + u * u) * lax.rsqrt(1 + u * u)
        v = matmul(U, s) + (e - 2 * U.sum(1, keepdims=True))
        gates = c * (n / width) ** 0.5 + matmul(Ut, apart(3 * d * v * lax.rsqrt(1 + v * v)))
        return matmul(Wt, apart(gates * u * lax.rsqrt(s * s)))  # 1 / s, without a division


def clocks(fraction: Array) -> Array:
    """Functions [CLOCKS, m] of the fractions [m] of the horizon: a layer at its end, and Chebyshev polynomials."""
    x = 2 * jnp.clip(fraction, 0.0, 1.0).astype(jnp.float32) - 1
    rows = [jnp.ones_like(x), x]
    while len(rows) < CLOCKS - 1:
        rows.append(2 * x * rows[-1] - rows[-2])
    return jnp.stack([rows[0], jnp.exp(10 * (x - 1)), *(row / (1 + j / 2) for j, row in enumerate(rows) if j)])


def blank(n: int, width: int) -> Network:
    """The field 0."""
    shapes = (width, n), (2 * width, CLOCKS), (MIXERS, width), (2 * MIXERS, CLOCKS), (n, LINEAR_CLOCKS * n + CLOCKS)
    return Network(*(jnp.zeros(shape, jnp.float32) for shape in shapes))


def initial(directions: Array, stream: Stream) -> Network:
    """The field 0, with first-layer units along `directions` [width, n], or at random where a row is 0."""
    width, n = directions.shape
    draws = stream.normal(counters((width, 1)), counters((1, n + MIXERS + 2)))
    size = jnp.linalg.norm(directions, axis=1, keepdims=True)
    W = jnp.where((size > 0) & (size < jnp.inf), directions / size * n**0.5 * _SHARPNESS, draws[:, :n])
    empty = blank(n, width)
    network = empty._replace(
        W=W,
        U=draws[:, n + 2 :].T,
        bc=empty.bc.at[:width, 0].set(_SHARPNESS * draws[:, n].astype(jnp.float32)),
        ed=empty.ed.at[:MIXERS, 0].set(draws[:MIXERS, n + 1].astype(jnp.float32)),
    )
    return jax.tree.map(lambda weights: weights.astype(jnp.float32), network)
