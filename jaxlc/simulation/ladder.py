"""exp(A s) for any part s of a step, which carries a jump from its own time to the end of its step.

A Taylor series covers a short part. A longer one is first split into halves, quarters and so on of the step, whose
transitions are the rungs of a ladder. Most steps are short enough to need no rung.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlc.numerics.dense import apply, einsum, matmul
from jaxlc.numerics.loops import repeat
from jaxlc.numerics.xla import float_bytes, stored

_RUNGS = 24  # the bits of a time within its step
_SQUARINGS = 56  # from a part of the step so short that one Taylor term is exact
_SHORT = 0.25  # the norm of A s up to which the series is used
_TERMS = {4: 5, 8: 11}  # that make it exact to rounding there, by the bytes in a float


class Ladder(NamedTuple):
    """The transitions over parts of each step. The axis of steps has length 1 if A is constant."""

    rungs: Array  # [_RUNGS, steps, n, n]: exp(A dt / 2^j) - I for j = 1, 2, ...
    height: Array  # how many of them are needed, as a float
    rest: Array  # [steps, n, n]: A dt / 2^height


def ladder_of(F: Array) -> Ladder:
    """The ladder of F = A dt, [steps, n, n]."""
    norm = lax.stop_gradient(jnp.abs(F).sum(-1).max())
    needed = jnp.ceil(jnp.log2(jnp.maximum(norm / _SHORT, 1.0)))
    height = jnp.minimum(needed, _RUNGS)

    def squared(D: Array, _: None) -> tuple[Array, Array]:
        return 2 * D + matmul(D, D), D

    def rungs() -> Array:
        lowest = lax.scan(lambda D, _: (squared(D, _)[0], None), F * 0.5**_SQUARINGS, length=_SQUARINGS - _RUNGS)[0]
        return lax.scan(squared, lowest, length=_RUNGS, reverse=True)[1]

    found = lax.cond(height > 0, rungs, lambda: jnp.zeros((_RUNGS, *F.shape), F.dtype))
    return Ladder(found, height, jnp.where(needed > _RUNGS, 0.0, F / _power_of_two(height)))


def carried(ladder: Ladder, step: Array, left: Array, marks: Array) -> Array:
    """exp(A left dt) marks [n, m], where `left` [m] is the fraction that remains of each one's `step` [m or 1]."""
    step = jnp.minimum(step, len(ladder.rest) - 1)
    left = jnp.minimum(left, 1 - jnp.finfo(left.dtype).epsneg) * _power_of_two(ladder.height)
    whole, height = jnp.floor(left), ladder.height.astype(jnp.int32)

    def times(matrices: Array, columns: Array) -> Array:
        if len(matrices) == 1:
            return apply(matrices[0], columns)
        return apply(matrices[step[0]], columns) if len(step) == 1 else einsum("mij,jm->im", matrices[step], columns)

    def climb(j: Array, marks: Array) -> Array:
        bit = (whole.astype(jnp.int32) >> jnp.maximum(height - 1 - j, 0)) & 1
        return jnp.where(((bit == 1) & (j < height))[None], marks + times(ladder.rungs[j], marks), marks)

    marks = lax.cond(height > 0, lambda: repeat(height, climb, marks, _RUNGS), lambda: marks)
    series = marks
    for order in range(_TERMS[float_bytes()], 0, -1):
        series = stored(marks + ((left - whole) / order)[None] * times(ladder.rest, series))
    return series


def _power_of_two(exponent: Array) -> Array:
    return (1 << exponent.astype(jnp.int32)).astype(exponent.dtype)
