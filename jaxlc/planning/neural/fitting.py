"""One round's fit of the network, and of the affine part, to the corrections along the paths."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxlc.model.columns import ratio
from jaxlc.numerics.dense import einsum, matmul
from jaxlc.numerics.random import Stream, counters
from jaxlc.planning.neural.frame import Frame
from jaxlc.planning.neural.network import Network, clocks

_BATCH = 256
_UPDATES = 32  # in a round
_RIDGE = 0.05  # on its slopes, in the frame's units, for times at which the paths hardly spread
ADAM = optax.flatten(optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99)))


def fit_network(
    network: Network, adam: Any, count: int | Array, z: Array, Y: Array, step: Array, rate: Array, stream: Stream
) -> tuple[Network, Any]:
    """Adam steps towards the network's present values plus `step`. z, Y and `step` are [nodes, m, n].

    Only the first `count` nodes, which lie before the horizon, are used.
    """
    nodes, m, n = z.shape
    words = stream.words(counters((_UPDATES, _BATCH)), 0)[0]
    picks = (words % jnp.asarray(count * m).astype(words.dtype)).astype(jnp.int32)
    samples = jnp.concatenate([z, step, Y], axis=2).reshape(-1, 3 * n).astype(jnp.float32)
    table = clocks(jnp.arange(nodes, dtype=float) / jnp.asarray(count).astype(float)).T

    def update(carry: tuple[Network, Any], pick: Array) -> tuple[tuple[Network, Any], None]:
        columns, clock = samples[pick].T, table[pick // m].T
        z, step, Y = jnp.split(columns, 3)
        z, step, weight = _weights(z, Y, step, axis=0)
        output, pullback = jax.vjp(lambda network: network(clock, z), carry[0])
        (gradient,) = pullback(weight * (output - network(clock, z) - step) / (_BATCH * n))
        with jax.numpy_dtype_promotion("standard"):  # optax raises a float to its integer count
            direction, adam = ADAM.update(gradient, carry[1])
        return (jax.tree.map(lambda w, d: w - rate.astype(w.dtype) * d, carry[0], direction), adam), None

    return lax.scan(update, (network, adam), picks)[0]


def fit_affine(z: Array, Y: Array, step: Array) -> Array:
    """At each node, the matrix [n, n + 1] on (z, 1) that best gives `step`. z, Y and `step` are [nodes, m, n]."""
    z, step, weight = _weights(z, Y, step, axis=2)
    weight = ratio(weight, weight.sum(1, keepdims=True))
    mean_z, mean_step = ((weight * part).sum(1) for part in (z, step))
    z -= mean_z[:, None]
    gram = einsum("tmi,tmj->tij", weight * z, z) + _RIDGE * jnp.eye(z.shape[2])[None]
    slopes = jnp.linalg.solve(gram, einsum("tmi,tmj->tij", weight * z, step)).mT
    return jnp.concatenate([slopes, mean_step[..., None] - matmul(slopes, mean_z[..., None])], axis=2)


def as_slopes(change: Array, frame: Frame, x0: Array) -> Array:
    """A change from `fit_affine`, in the frame's coordinates, as one of the slopes, which act on (x - x0, 1)."""
    change = einsum("ji,tjl->til", frame.gain * frame.inverse, change)
    slopes = einsum("tij,jl->til", change[..., :-1], frame.inverse)
    offsets = change[..., -1:] + matmul(slopes, (x0[None] - frame.centre)[..., None])
    return jnp.concatenate([slopes, offsets], axis=2)


def _weights(z: Array, Y: Array, step: Array, axis: int) -> tuple[Array, Array, Array]:
    """z and `step`, with 0 for an overflow, and each sample's weight. The states lie along `axis`.

    A large Y or an outsized step counts for less, which tames paths that run away, and an overflow for nothing.
    """
    sound = jnp.all(jnp.abs(jnp.concatenate([z, step, Y], axis)) < 1e6, axis, keepdims=True)
    z, step, Y = (jnp.where(sound, part, 0.0) for part in (z, step, Y))
    weight = jnp.where(sound, 1 / (1 + jnp.mean(Y * Y, axis, keepdims=True) / 4), 0.0)
    return z, step, weight / jnp.maximum(1.0, jnp.sqrt(weight * jnp.mean(step * step, axis, keepdims=True)) / 2)
