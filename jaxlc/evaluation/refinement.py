"""Halving the time step until a simulated cost stops changing."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlc.evaluation.transition import OpenLoop
from jaxlc.evaluation.walk import Walk
from jaxlc.model.columns import ratio

_TOLERANCE = {2: 0.004, 1: 0.02}  # the relative change that settles it, by the order of the bias
_ROUGH = 0.05  # the relative change at the shortest step, past which the cost is unknown
_QUIET_STRIDES = 200  # the least number of double steps for paths that hardly differ


class Refinement(NamedTuple):
    """What the steps that were tried last have shown."""

    done: Array
    mean: Array  # the cost; infinite if that is certain, and NaN if the steps are too long to tell
    scale: Array  # its mean size
    bias: Array  # what is left of the step's error after extrapolation
    change: Array  # the fine cost less the coarse one
    error: Array  # the standard error of that
    infinite: Array  # whether a cost became infinite while both step sizes agreed

    @classmethod
    def first(cls) -> Refinement:
        """Before any steps are tried."""
        no, zero = jnp.zeros((), bool), jnp.zeros(())
        return cls(no, zero, zero + 1, zero, zero, zero + jnp.inf, no)

    def after(self, walk: Walk, costs: Array, strides: Array, order: int, modes: OpenLoop, last: Array) -> Refinement:
        """The verdict on steps half as long as before.

        Args:
            walk: at the horizon.
            costs: its whole fine and coarse costs, [2, m].
            strides: how many double steps it took.
            order: of the bias, in the step.
            modes: how far the open loop moves in a step.
            last: whether they cannot be halved again.
        """
        weight, tolerance = walk.weight / walk.weight.mean(), _TOLERANCE[order]
        scale = jnp.abs(weight * costs[0]).mean()
        fine, coarse = ratio(costs, scale)  # so that no square overflows
        mean, change = (weight * fine).mean(), (weight * (fine - coarse)).mean()
        error = (weight * (fine - coarse - change)).std() / len(weight) ** 0.5

        # A mode that dies within a step leaves an error of first order, which the extrapolation does not remove.
        follows, stiff = modes.missed <= 1, modes.fastest > 1
        plausible = jnp.hypot(change, error)
        small = jnp.abs(change) <= jnp.clip(2 * error, tolerance, 2 * tolerance)
        settled = follows & jnp.where(stiff, plausible <= tolerance / 3, small)
        # Without noise to smooth them the errors are erratic, and two long steps can agree by chance.
        settled &= ((weight * (fine - mean)).std() > 0.2) | (strides >= _QUIET_STRIDES)
        usable = follows & (jnp.abs(change) <= _ROUGH + 3 * error) & (jnp.abs(change) < 1)

        # Steps that are too long for the gain blow up too, but not alike at two sizes, and twice running.
        infinite = (~jnp.isfinite(costs[0]) & (walk.agreed > 0)).any()
        hopeless = infinite & self.infinite

        # How far the extrapolated cost moved, beyond chance. That is large if the order is lower than it should be.
        moved = jnp.abs(2**order * change * scale - self.change) - 2 * jnp.hypot(2**order * error * scale, self.error)
        bias = jnp.fmax(jnp.abs(change) * scale / 10, moved / 3)
        bias = jnp.where(settled, jnp.where(stiff, 2 / 3 * plausible * scale, bias), plausible * scale)
        rounding = strides.astype(float) * jnp.finfo(scale.dtype).eps / 8 * scale
        return Refinement(
            done=settled | hopeless | last,
            mean=jnp.where(hopeless, jnp.inf, jnp.where(usable, mean * scale, jnp.nan)),
            scale=jnp.where(scale > 0, scale, 1.0),
            bias=bias + rounding,
            change=change * scale,
            error=jnp.where(usable, error * scale, jnp.inf),
            infinite=infinite,
        )
