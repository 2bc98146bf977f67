"""Affine policies as tables, the form in which the fast kernels take them."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlc.model.functions import varies
from jaxlc.model.policies import AffinePolicy
from jaxlc.numerics.dense import apply


class Gains(NamedTuple):
    """a = K v + dither z, where v is x or (x, 1) and z is standard normal. A leading axis of 1 means constant."""

    K: Array  # [times, k, n] or [times, k, n + 1]
    dither: Array | None = None  # [times, k, k]


def gain_table(policy: AffinePolicy, times: Array, lifted: bool, nearby: Array | None = None) -> Array:
    """K at `times`, with the offset as a last column if `lifted`; a single row if it is constant.

    A function of t is read at the `nearby` times instead, if they are given, to take it on one side of a jump.
    """

    def row(t: Array, nearby: Array) -> Array:
        K, offset = policy.gains(t, nearby)
        return jnp.column_stack([K, jnp.zeros(len(K)) if offset is None else offset]) if lifted else K

    rows = 1 if policy.times is None and not varies(policy) else len(times)
    return jax.vmap(row)(times[:rows], (times if nearby is None else nearby)[:rows])


def shifted(gains: Array, centre: Array | None) -> Array:
    """`gains` [times, k, n + 1] on (x, 1), as gains on (x - centre, 1)."""
    if centre is None:
        return gains
    return gains.at[..., -1:].add(apply(gains[..., :-1], jnp.asarray(centre)[None, :, None]))
