"""Elementary functions as plain arithmetic, which a CPU runs on whole vectors.

They are right to 4e-7 of their size in float32, and 4e-15 in float64. They must not be differentiated.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_U32 = np.uint32
_TURNS = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)  # 1 / 2 pi, in base 2^32
# tanh(x) / x as a ratio of polynomials in x^2. It is the minimax fit up to x = 9, with a relative error of 2e-8.
_TANH = (
    (1.0, 0.13383980331870327, 0.0034989961526906135, 2.06612639915059e-05, 1.3419824234151603e-08),
    (1.0, 0.46717301813761364, 0.02589020665337485, 0.0003291038504452449, 7.804730249748845e-07),
)


def _estrin(x: Array, coefficients: Sequence[Any]) -> Array:
    """A polynomial by Estrin's scheme, whose short chains of dependent steps suit a kernel that waits on latency."""
    if len(coefficients) == 1:
        return coefficients[0]
    pairs = [high * x + low for low, high in zip(coefficients[::2], coefficients[1::2])]
    return _estrin(x * x, pairs + list(coefficients[2 * len(pairs) :]))


def _horner(x: Array, coefficients: Sequence[Any]) -> Array:
    """The same by Horner's scheme, with the fewest steps, which suits a short kernel."""
    return coefficients[0] if len(coefficients) == 1 else _horner(x, coefficients[1:]) * x + coefficients[0]


@functools.cache
def _fitted(function: Callable[[Any], Any], degree: int, low: float, high: float) -> list[float]:
    """The coefficients of a polynomial that is close to `function` from `low` to `high`."""
    fit = np.polynomial.Chebyshev.interpolate(function, degree, domain=[low, high])
    return [float(c) for c in fit.convert(kind=np.polynomial.Polynomial).coef]


def sine_and_cosine(angle: Array, terms: int) -> tuple[Array, Array]:
    """Their Taylor series, to the powers 2 `terms` - 1 and 2 `terms`."""
    sine = angle * _estrin(angle * angle, [(-1) ** j / math.factorial(2 * j + 1) for j in range(terms)])
    return sine, _estrin(angle * angle, [(-1) ** j / math.factorial(2 * j) for j in range(terms + 1)])


def sin(x: Array, quarters: int = 0) -> Array:
    """The sine of a float32 x plus some `quarters` of a turn. Near its zeros, other than 0, it is off by up to 1e-8."""
    small, turns = jnp.abs(x) < 0.75, _turns(x)
    rest = lax.bitcast_convert_type(turns << _U32(2), jnp.int32).astype(x.dtype) * (2 * math.pi * 2.0**-34)
    quadrant = jnp.where(small, _U32(0), (turns + _U32(2**29)) >> _U32(30)) + _U32(quarters)
    sine, cosine = sine_and_cosine(jnp.where(small, x, rest), 5)
    size = jnp.where(quadrant & _U32(1), cosine, sine)
    return jnp.where(jnp.abs(x) < jnp.inf, jnp.where(quadrant & _U32(2), -size, size), jnp.nan)


def cos(x: Array) -> Array:
    """The cosine of a float32."""
    return sin(x, 1)


def _turns(x: Array) -> Array:
    """x / 2 pi modulo 1, in units of 2^-32, for any float32 of size 1/2 or more (Payne and Hanek's reduction)."""
    bits = lax.bitcast_convert_type(jnp.abs(x), _U32)
    digits, place = bits & _U32(2**23 - 1) | _U32(2**23), (bits >> _U32(23)) - _U32(118)
    words: list[Any] = list(map(_U32, _TURNS[:3]))
    for first in range(1, len(_TURNS) - 2):
        words = [jnp.where(place >= 32 * first, _U32(new), old) for new, old in zip(_TURNS[first:], words)]
    shift = place & _U32(31)
    whole, part = (high << shift | low >> _U32(1) >> (_U32(31) - shift) for high, low in pairwise(words))
    carry = digits.astype(jnp.int32).astype(x.dtype) * (part >> _U32(1)).astype(jnp.int32).astype(x.dtype) * 2.0**-31
    turns = digits * whole + carry.astype(jnp.int32).astype(_U32)
    return jnp.where(x < 0, -turns, turns)


def tanh(x: Array) -> Array:
    """The hyperbolic tangent of a float32, which never passes 1 in size. Selections are quicker than `clip`."""
    x = jnp.where(x > 10, 10, x)
    x = jnp.where(x < -10, -10, x)
    above, below = (_horner(x * x, series) for series in _TANH)
    return x * above / jnp.where(below > jnp.abs(x * above), below, jnp.abs(x * above))


def _atan_ratio(square: np.ndarray) -> np.ndarray:
    return (np.arctan(square**0.5) / square**0.5 - 1) / square


def atan2(y: Array, x: Array | float = 1.0) -> Array:
    """The angle of the point (x, y)."""
    up, along = jnp.abs(y), jnp.abs(x)
    steep = up > along
    slope = jnp.where(steep, along, up) / jnp.where(steep, up, along)
    slope = jnp.where(up == along, jnp.sign(up), slope)
    series = _fitted(_atan_ratio, 8 if y.dtype == jnp.float32 else 20, 0, 1)
    angle = slope + slope * (slope * slope) * _estrin(slope * slope, series)
    angle = jnp.where(steep, math.pi / 2 - angle, angle)
    return jnp.copysign(jnp.where(jnp.signbit(x), math.pi - angle, angle), y)


def positive_log(u: Array) -> Array:
    """log(u) for a positive and finite u."""
    return _logarithm(*_split(u))


def log(u: Array) -> Array:
    """log(u) for any u."""
    return _with_ends(u, positive_log(u))


def log1p(x: Array) -> Array:
    """log(1 + x), with all its digits for a small x."""
    exponent, y = _split(1 + x)
    return _with_ends(1 + x, _logarithm(exponent, jnp.where(exponent == 0, x, y)))


def _split(u: Array) -> tuple[Array, Array]:
    """e and y such that u = 2^e (1 + y), with 1 + y within sqrt(2) of 1."""
    word, digits = np.dtype(f"i{u.dtype.itemsize}"), jnp.finfo(u.dtype).nmant
    bits = lax.bitcast_convert_type(u, word)
    exponent = (bits - np.array(0.5**0.5, u.dtype).view(word)) >> digits
    y = lax.bitcast_convert_type(bits - (exponent << digits), u.dtype) - 1
    return exponent.astype(jnp.int32).astype(u.dtype), y


def _log_ratio(y: np.ndarray) -> np.ndarray:
    return np.log1p(y) / y


def _logarithm(exponent: Array, y: Array) -> Array:
    series = _fitted(_log_ratio, 8 if y.dtype == jnp.float32 else 18, 0.5**0.5 - 1, 2**0.5 - 1)
    return exponent * math.log(2) + y * _estrin(y, series)


def _with_ends(u: Array, logarithm: Array) -> Array:
    return jnp.where(
        u > 0, jnp.where(u < jnp.inf, logarithm, u), jnp.where(u == 0, -jnp.inf, jnp.full_like(u, jnp.nan))
    )
