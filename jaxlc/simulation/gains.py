"""Affine policies as tables, the form in which the fast kernels take them."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.model.functions import varies
from jaxlc.model.policies import AffinePolicy


class Gains(NamedTuple):
    """a = K v + dither z, where v is x or (x, 1) and z is standard normal. A leading axis of 1 means constant."""

    K: Array  # [times, k, n] or [times, k, n + 1]
    dither: Array | None = None  # [times, k, k]

    def at(self, index: np.ndarray) -> Gains:
        """The rows `index` of each table."""
        return jax.tree.map(lambda table: table if len(table) == 1 else table[index], self)


def gain_table(policy: AffinePolicy, times: Array, lifted: bool) -> Array:
    """K at `times`, with the offset as a last column if `lifted`; a single row if it is constant."""

    def row(t: Array) -> Array:
        K, offset = policy.gains(t)
        return jnp.column_stack([K, jnp.zeros(len(K)) if offset is None else offset]) if lifted else K

    return jax.vmap(row)(times[:1] if policy.times is None and not varies(policy) else times)
