"""Counter-based random numbers: a draw is a pure function of a key and two counters.

The generator is JAX's own Threefry-2x32, bit for bit, with its rounds unrolled so that XLA fuses it into
whatever consumes it. Because a draw is named by its counters (say, episode and step), it does not depend
on how the work is cut into tiles, chunks or workers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlc.numerics.elementary import positive_log, sine_and_cosine
from jaxlc.numerics.xla import on_cpu, separately

_U32 = np.uint32
_VECTOR = 16  # 32-bit words in the widest register
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


@jax.jit
def threefry(k0: Array, k1: Array, x0: Array, x1: Array) -> tuple[Array, Array]:
    """Twenty rounds of Threefry-2x32 on the counters (x0, x1), which have one shape."""
    keys = (k0, k1, k0 ^ k1 ^ _U32(0x1BD11BDA))
    x0, x1 = lax.add(x0, k0), lax.add(x1, k1)
    for group in range(5):
        for r in _ROTATIONS[group % 2]:
            x0 = lax.add(x0, x1)
            x1 = lax.bitwise_or(lax.shift_left(x1, _U32(r)), lax.shift_right_logical(x1, _U32(32 - r)))
            x1 = lax.bitwise_xor(x1, x0)
        x0 = lax.add(x0, keys[(group + 1) % 3])
        x1 = lax.add(x1, lax.add(keys[(group + 2) % 3], _U32(group + 1)))
    return x0, x1


class Stream(NamedTuple):
    """A Threefry key. Its words may be arrays, which broadcast against the counters."""

    k0: Array
    k1: Array

    @classmethod
    def of(cls, key: Array) -> Stream:
        """The stream of a JAX key, typed or raw, of any implementation."""
        words = jax.random.key_data(key)
        stream = cls(words[0], words[1])
        for index in range(2, len(words)):
            stream = stream.branch(words[index])
        return stream

    def branch(self, tag: ArrayLike) -> Stream:
        """An independent stream for each tag. Threefry needs its keys only to be distinct."""
        word = jnp.asarray(tag).astype(_U32) + _U32(1)
        k0 = self.k0 * _U32(0x9E3779B1) + self.k1 + word * _U32(0x85EBCA6B)
        return Stream(k0, self.k1 * _U32(0xC2B2AE35) + (k0 >> _U32(15)) + word)

    def words(self, i: ArrayLike, j: ArrayLike) -> tuple[Array, Array]:
        """Two random 32-bit words for each pair of counters."""
        k0, k1 = self.k0, self.k1
        x0, x1, _ = jnp.broadcast_arrays(jnp.asarray(i).astype(_U32), jnp.asarray(j).astype(_U32), k0)
        if k0.ndim:
            k0, k1 = jnp.broadcast_to(k0, x0.shape), jnp.broadcast_to(k1, x0.shape)
        return threefry(k0, k1, x0, x1)

    def keys(self, i: ArrayLike, j: ArrayLike) -> Array:
        """A JAX key for each pair of counters, for samplers written with `jax.random`."""
        return jax.random.wrap_key_data(jnp.stack(self.words(i, j), axis=-1), impl="threefry2x32")

    def uniform(self, i: ArrayLike, j: ArrayLike) -> Array:
        """Uniform draws strictly inside (0, 1), spaced 2^-31 apart near 0 in either precision."""
        return _unit(self.words(i, j)[0], float)

    def exponential(self, i: ArrayLike, j: ArrayLike) -> Array:
        """Standard exponential draws."""
        return -positive_log(self.uniform(i, j))

    def normal(self, i: ArrayLike, j: ArrayLike) -> Array:
        """Standard normal draws by Box-Muller. They have float32's digits, and so are the same, in either precision."""
        if jnp.result_type(float) == jnp.float32:
            return _normal(self, i, j)
        return separately(_normal, self, i, j).astype(float)

    def normal_table(self, columns: Array, steps: int, rows: int) -> Array:
        """Standard normal draws [steps, rows, m] for the counters `columns` [m]. Two steps share one Box-Muller."""
        if steps == 1:
            return self.normal(columns[None, None, :], counters((1, rows, 1)))
        half, m = -(-steps // 2), len(columns)
        if m > 2 and not self.k0.ndim:  # a ragged end would be drawn one number at a time
            columns = jnp.pad(columns, (0, -m % _VECTOR))
        pairs = _normal_pairs(self, columns[None, None, None, :], counters((half, 1, rows, 1)))[..., :m]
        both = jnp.where(counters((1, 2, 1, 1)) == 0, pairs.real, pairs.imag)
        return both.astype(float).reshape(2 * half, rows, m)[:steps]


def counters(shape: Sequence[int]) -> Array:
    """Every entry's position in an array of this shape."""
    return lax.iota(_U32, math.prod(shape)).reshape(shape)


def _unit(word: Array, dtype: Any) -> Array:
    u = (word >> _U32(1)).astype(jnp.int32).astype(dtype) * 2.0**-31 + 2.0**-32
    return jnp.minimum(u, 1 - jnp.finfo(u.dtype).epsneg)


def _normal(stream: Stream, i: ArrayLike, j: ArrayLike) -> Array:
    return _box_muller(*_uniforms(*stream.words(i, j)))[0]


def _normal_pairs(stream: Stream, i: Array, j: Array) -> Array:
    """Two draws as one complex number, since a fused kernel has only one result.

    A CPU takes two kernels. One would be too long for it to begin the next vector while it waits on this one.
    """

    def uniforms(stream: Stream, i: Array, j: Array) -> Array:
        return lax.complex(*_uniforms(*stream.words(i, j)))

    pairs = separately(uniforms, stream, i, j) if on_cpu() else uniforms(stream, i, j)
    return separately(lambda pairs: lax.complex(*_box_muller(pairs.real, pairs.imag)), pairs)


@jax.jit
def _uniforms(radial: Array, angular: Array) -> tuple[Array, Array]:
    """A float32 in (-1, 1) that is never 0, and an angle in half a turn."""
    angle = (lax.bitcast_convert_type(angular, jnp.int32) | 1).astype(jnp.float32) * (math.pi * 2.0**-32)
    angle = jnp.minimum(angle, math.pi / 2)  # or XLA gathers the factors 2^-32 of its powers, and they underflow
    u = _unit(radial, jnp.float32)
    return jnp.where(radial & _U32(1), u, -u), angle


@jax.jit
def _box_muller(u: Array, angle: Array) -> tuple[Array, Array]:
    """Two independent normals. The size of u sets their radius, and its sign picks the half of the turn."""
    sine, cosine = sine_and_cosine(angle, 6)
    radius = jnp.sqrt(-2 * positive_log(jnp.abs(u)))
    return radius * sine, jnp.where(u > 0, radius, -radius) * cosine


def is_typed_key(value: Any) -> bool:
    """Whether `value` is an array of JAX keys, rather than of their raw words or anything else."""
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def key_or_default(key: Array | None) -> Array:
    """`key`, which must be one JAX key, or the key of seed 0 in its place."""
    if key is None:
        return np.zeros(2, _U32)  # type: ignore[return-value]
    typed = is_typed_key(key)
    if not typed and (getattr(key, "dtype", None) != _U32 or key.ndim == 0):
        raise TypeError(f"key must be a JAX key, such as jax.random.key(0), but got {key!r:.60}")
    if key.ndim != (0 if typed else 1):
        raise ValueError(f"key must be a single key, but has shape {key.shape}: use jax.vmap for several")
    return key
