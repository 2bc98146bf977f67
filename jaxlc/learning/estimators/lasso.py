"""The LASSO, for sparse systems."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.learning.estimators.ridge import Ridge
from jaxlc.learning.state import State
from jaxlc.model import validation as check
from jaxlc.numerics.dense import matmul
from jaxlc.simulation.statistics import Statistics


class Lasso(Ridge):
    """Row-wise LASSO for sparse systems: `Ridge` centred on 0, plus an L1 penalty on every entry that is not known.

    The penalty on entry (i, j) is `weight * sqrt(2 log(n + k) C_ii gram_jj)`, the size that noise alone reaches,
    so it follows the problem's units and the amount of data. With `adaptive`, the fit is then repeated with the
    penalty lifted from the entries that stood well clear of it, which removes their shrinkage.

    Args:
        weight: multiplies the penalty. 1 finds the zeros, and a little less controls better.
        adaptive: reweight as above.
        ridge: see `Ridge`.
        pooled: see `Ridge`.
        known: see `Ridge`.
    """

    weight: Array
    adaptive: bool = eqx.field(static=True)

    def __init__(
        self, weight: Any = 0.6, *, adaptive: bool = True, ridge: Any = None, pooled: bool = True, known: Any = None
    ) -> None:
        super().__init__(ridge, pooled=pooled, centre="zero", known=known)
        self.weight = check.magnitude("weight", weight, zero=True)
        self.adaptive = bool(adaptive)

    def fit(self, state: State, latest: Statistics) -> Array:
        gram, ridge, right = self.normal_equations(state, latest)
        free = True if self.known is None else self.known == 0
        scale = lax.rsqrt(jnp.maximum(jnp.diagonal(gram) + ridge, 1e-30))
        unit = (gram + jnp.diag(ridge)) * scale[:, None] * scale[None, :]
        start, pull = state.theta / scale[None, :], right.T * scale[None, :]
        level = self.weight * jnp.sqrt(2 * np.log(len(gram)) * jnp.diagonal(state.scales.noise))[:, None]
        level = level * jnp.sqrt(jnp.diagonal(gram))[None, :] * scale[None, :]
        change = _shrunk(unit, pull, start, level, free, jnp.zeros_like(start))
        for _ in range(2 * self.adaptive):
            change = _shrunk(unit, pull, start, level / (1 + (start + change) ** 2 / (level**2 + 1e-30)), free, change)
        return jnp.where(change == -start, 0.0, state.theta + change * scale[None, :])


def _shrunk(gram: Array, pull: Array, start: Array, level: Array, free: Any, change: Array) -> Array:
    """Row by row, argmin_d d gram d'/2 - pull d' + level |start + d|_1, by FISTA with restarts, from `change`."""
    step = 1 / jnp.abs(gram).sum(1)[None, :]  # gram is below this diagonal

    def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, change, ahead, momentum, _ = carry
        moved = ahead + step * (pull - matmul(ahead, gram))
        new = jnp.where(free, jnp.clip(-start, moved - step * level, moved + step * level), 0.0)
        momentum = jnp.where(((ahead - new) * (new - change) / step).sum(1, keepdims=True) > 0, 0.0, momentum + 1)
        unsettled = (jnp.abs(new - ahead) > 1e-5 * (step * level + jnp.abs(new))).any()
        return count + 1, new, new + momentum / (momentum + 3) * (new - change), momentum, unsettled

    first: tuple[Array, ...] = (jnp.int32(0), change, change, jnp.zeros((len(change), 1)), jnp.bool_(True))
    return lax.while_loop(lambda carry: carry[4] & (carry[0] < 5000), iterate, first)[1]
