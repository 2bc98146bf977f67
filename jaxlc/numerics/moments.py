"""The second moment of a linear closed loop, and the quadratic cost that it runs up."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.numerics.batching import lanewise
from jaxlc.numerics.dense import UNROLLED, row
from jaxlc.numerics.doubling import linear_flow, pairing
from jaxlc.numerics.lanes import diagonal, fold, kept_product, norm, product, sum_of_entries, transpose
from jaxlc.numerics.xla import stored

# The commutator-free Magnus method of order 4: an interval is two halves with frozen coefficients, each of them
# this mix of the values at the interval's start, middle and end.
HALVES = ((3 / 12, 4 / 12, -1 / 12), (-1 / 12, 4 / 12, 3 / 12))
_STIFF = 2.0  # past this norm of a half's generator, doubling replaces the series
_TOLERANCE = 1e-7  # the series stops at terms this small; the Magnus method's own error is larger
_STEP_ERROR = 2e-6  # of third order, for a Runge-Kutta step, whose own error is then below that tolerance


class ClosedLoop(NamedTuple):
    """dx = (A + B K) x dt + noise of covariance C dt, at the cost x'(Q + E'RE) x dt.

    Each matrix is given at the ends and middles of consecutive intervals, [2 intervals + 1, ., .], or once, [1, ., .].
    """

    A: Array
    B: Array
    K: Array
    C: Array
    Q: Array | None
    E: Array
    R: Array


def integrate(loop: ClosedLoop, lengths: Array, start: Array, states: int) -> tuple[Array, Array]:
    """The expected cost, and the final E[x x'], from E[x x'] = `start`, over intervals of these `lengths`.

    Coordinates of x past the first `states` must be constant. The result is right however stiff the loop is.
    """
    fast, smooth = (functools.partial(_integrate, states=states, smooth=flag) for flag in (False, True))
    return lanewise(fast, loop, lengths, start, size=max(loop.K.shape[1:]), smooth=smooth)


@functools.partial(jax.jit, static_argnames=("states", "smooth"))
def _integrate(loop: ClosedLoop, lengths: Array, start: Array, *, states: int, smooth: bool) -> tuple[Array, Array]:
    def coefficients(node: Array) -> tuple[Array, ...]:
        A, B, K, C, Q, E, R = jax.tree.map(lambda table: row(table, node), loop)
        weight = product(transpose(E), kept_product(R, E))
        return stored((A + product(B, K), C, weight if Q is None else weight + Q))

    def interval(carry: tuple[Any, Any], index: Array) -> tuple[tuple[Any, Any], None]:
        """Interval -1 is empty, and only brings in the coefficients at time 0."""
        middle, last = coefficients(jnp.maximum(2 * index + 1, 0)), coefficients(2 * index + 2)
        length = jnp.where(index < 0, 0.0, lengths[index])[None, None, None]

        def magnus() -> tuple[Array, Array]:
            generators = tuple([length[0] * value for value in values] for values in zip(carry[1], middle, last))
            return by_magnus(generators, carry[0], lambda F: norm(F[:states, :states]), smooth)

        if smooth or states <= UNROLLED:
            return (magnus(), last), None
        S, cost, rough = _by_runge_kutta((carry[1], middle, last), length[0], carry[0][0], states)
        quick = S, carry[0][1] + cost

        def mended() -> tuple[Array, Array]:
            return jax.tree.map(functools.partial(jnp.where, rough), magnus(), quick)

        return (lax.cond(rough.any(), mended, lambda: quick), last), None

    first = (start, jnp.zeros_like(start[:1, :1])), (jnp.zeros_like(start),) * 3
    intervals = jnp.arange(-1, len(lengths), dtype=jnp.int32)
    end, cost = lax.scan(jax.checkpoint(interval) if smooth else interval, first, intervals)[0][0]
    return cost[0, 0], end


def by_magnus(
    generators: tuple[Any, ...],
    start: tuple[Array, Array],
    size: Callable[[Array], Array],
    smooth: bool,
    degree: int = 0,
) -> tuple[Array, Array]:
    """E[x x'] and the cost so far after one interval, given both at its `start`. All arrays are in lanes.

    Args:
        generators: F, C and W at the interval's start, middle and end, each [3, p, p, lanes] and times its length.
        start: E[x x'] [p, p, lanes], and the cost [1, 1, lanes].
        size: a norm of F's block of the states that move freely. The other coordinates are polynomials in time.
        smooth: make it differentiable in reverse mode.
        degree: of the polynomial that those others alone would make of E[x x'].
    """

    def half(carry: tuple[Array, Array], generator: tuple[Array, ...]) -> tuple[tuple[Array, Array], None]:
        F, C, W = generator
        if smooth:
            S, cost = _by_doubling(F, C, W, carry[0], smooth)
        else:
            rate = stored(size(F))
            S, cost = _by_series(F, C, W, carry[0], rate, degree)

            def mend() -> tuple[Array, Array]:
                doubled = _by_doubling(F, C, W, carry[0], smooth)
                return jnp.where(rate > _STIFF, doubled[0], S), jnp.where(rate > _STIFF, doubled[1], cost)

            S, cost = lax.cond(jnp.any(rate > _STIFF), mend, lambda: (S, cost))
        return (S, carry[1] + cost), None

    mix = jnp.array(HALVES).T[:, :, None, None, None]
    halves = tuple(mix[0] * a[None] + mix[1] * b[None] + mix[2] * c[None] for a, b, c in generators)
    return lax.scan(half, start, halves)[0]


def _slope(F: Array, C: Array, S: Array) -> Array:
    moved = kept_product(F, S)
    return moved + transpose(moved) + C


def _by_runge_kutta(nodes: tuple[Any, ...], length: Array, S: Array, states: int) -> tuple[Array, Array, Array]:
    """A whole interval in half the products of Magnus's method, and whether it is too rough for that.

    The slope at the end, less that of the last stage, gives the error of a method of one order less.
    """
    (F0, C0, W0), (F1, C1, W1), (F2, C2, W2) = nodes
    early = stored(S + length / 2 * _slope(F0, C0, S))
    late = stored(S + length / 2 * _slope(F1, C1, early))
    guess = stored(S + length * _slope(F1, C1, late))
    end = stored(S + ((early - S) + 2 * (late - S) + (guess - S)) / 3 + length / 6 * _slope(F2, C2, guess))
    cost = length / 6 * sum_of_entries(W0 * S + 2 * W1 * (early + late) + W2 * guess)
    error = jnp.abs(length / 3 * fold(lax.add, F2 * (end - guess), -2))
    accurate = fold(lax.max, stored(error - _STEP_ERROR * diagonal(end)), -3) <= 0
    return end, cost, ~(accurate & (length * norm(F1[:states, :states]) < 1 / 2))


def _by_doubling(F: Array, C: Array, W: Array, S: Array, smooth: bool) -> tuple[Array, Array]:
    flow = linear_flow(F, C, W, smooth=smooth)
    moved = stored(S + product(flow.change, S))
    end = moved + product(moved, transpose(flow.change)) + flow.covariance
    return (end + transpose(end)) / 2, pairing(flow.weight, S) + flow.noise_cost


def _by_series(F: Array, C: Array, W: Array, S: Array, rate: Array, degree: int) -> tuple[Array, Array]:
    """Taylor's series of the mean of S over the half, by Horner's rule; its end then follows from the equation."""
    sizes = [(_TOLERANCE * float(np.prod(np.arange(1.0, j + 2)))) ** (1 / j) / 2 for j in (4, 5, 6, 8, 12, 16)]
    terms = jnp.full(rate.shape, 3.0 + degree, rate.dtype)
    for size, more in zip(sizes, (1.0, 1.0, 2.0, 4.0, 4.0, 8.0)):
        terms += jnp.where((rate > size) & (rate <= _STIFF), more, 0.0)

    def refine(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        j, mean = carry
        return j - 1, jnp.where(j <= terms, S + _slope(F, C, mean) / (j + 1), S)

    _, mean = lax.while_loop(lambda carry: carry[0] > 0, refine, (terms.max(), S))
    return S + _slope(F, C, mean), pairing(W, mean)
