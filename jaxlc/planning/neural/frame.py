"""The network's coordinates, measured from simulated paths so that the problem's units do not matter."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxlc.model.columns import ratio
from jaxlc.numerics.dense import einsum, matmul

_TRAVEL = 0.25  # how much the mean path's movement counts, beside the spread about it
_SHRINK = 0.1  # of the correlations, so that singular noise leaves no direction out
_TOLERANCE = 2.5  # the factor by which a frame may be off before it is replaced


class Frame(NamedTuple):
    """x = centre(t) + axes z, and Y = its affine part + gain inverse' network(t, z). A gain of 0 means no frame."""

    centre: Array  # [steps + 1, n]
    spread: Array  # [n, n]: a factor of the states' covariance
    axes: Array  # [n, n]
    inverse: Array  # [n, n]
    gain: Array

    @classmethod
    def blank(cls, steps: int, n: int) -> Frame:
        return cls(jnp.zeros((steps + 1, n)), jnp.zeros((n, n)), jnp.zeros((n, n)), jnp.zeros((n, n)), jnp.zeros(()))

    def suits(self, other: Frame) -> Array:
        """Whether a network trained in this frame can go on with the paths that `other` was measured on."""
        stretch = jnp.linalg.norm(matmul(self.inverse, other.axes), axis=1)
        factors = jnp.append(stretch, jnp.sqrt(ratio(other.gain, self.gain) / jnp.mean(stretch)))
        shift = jnp.mean(matmul(other.centre - self.centre, self.inverse.T) ** 2, axis=0)
        return jnp.all((factors < _TOLERANCE) & (factors > 1 / _TOLERANCE)) & jnp.all(shift < _TOLERANCE)


def measure(x: Array, Y: Array, curvature: Array, used: Array) -> Frame:
    """The frame of the states x and their costates Y, both [nodes, n, m], at the `used` nodes; blank if they overflow.

    `curvature` [n] is the value's, along each state. It gives a state that never moves a scale.
    """
    n, path = x.shape[1], x.mean(2)
    x, Y, centre = x[used], Y[used], path[used]
    offset, travel = x - centre[..., None], centre - centre.mean(0, keepdims=True)
    covariance = einsum("tim,tjm->ij", offset, offset) / x[:, 0].size + _TRAVEL * matmul(travel.T, travel) / len(x)
    variance = jnp.diagonal(covariance) + 1e-4 * jnp.mean(centre**2, axis=0)
    variance += 1e-2 * ratio(jnp.mean(variance * curvature), jnp.abs(curvature))
    scale = jnp.sqrt(jnp.where(variance > 0, variance, 1.0))
    correlation = (1 - _SHRINK) * covariance / scale[:, None] / scale[None]
    factor = jnp.linalg.cholesky(jnp.where(jnp.eye(n, dtype=bool), 1.0, correlation))
    spread, whiten = scale[:, None] * factor, solve_triangular(factor, jnp.eye(n), lower=True) / scale[None]
    basis, stretch = _balance(einsum("ij,tim->tjm", spread, Y))
    axes, inverse = matmul(spread, matmul(basis / stretch, basis.T)), matmul(matmul(basis * stretch, basis.T), whiten)
    size = jnp.abs(einsum("ij,tim->tjm", axes, Y)).mean()
    frame = Frame(path, spread, axes, inverse, jnp.where(size > 0, size, jnp.mean(scale**2 * curvature) + 1e-30))
    sound = jnp.all(jnp.array([jnp.isfinite(part).all() for part in frame]))
    return Frame(*(jnp.where(sound, part, 0.0) for part in frame))


def _balance(Y: Array) -> tuple[Array, Array]:
    """Directions [n, n], and factors [1, n] that stretch white states along them until they vary as Y then does.

    In white coordinates the costly directions would drown the prices, which lie along those that control keeps cheap.
    """
    Y = ratio(Y, jnp.abs(Y).mean())
    Y /= jnp.sqrt(1 + jnp.mean(Y**2, axis=1, keepdims=True) / 4)
    moments, basis = jnp.linalg.eigh(einsum("tim,tjm->ij", Y, Y))
    stretch = (ratio(moments, moments.mean()) + 1e-3) ** 0.25
    return basis, stretch[None] / jnp.sqrt(jnp.mean(stretch**2))
