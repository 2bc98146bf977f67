"""The controlled system dX = (A X + B a + b) dt + sigma dW + dL."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxlc.model import validation as check
from jaxlc.model.functions import Coefficient, Function, Varying, at, coefficient, replace, shaped
from jaxlc.model.jumps import Jumps
from jaxlc.numerics.dense import apply, matmul


class ControlledDiffusion(eqx.Module):
    """Noise with covariance sum_i a_i s_i s_i', for an action a on the simplex.

    `sigmas` has shape [k, n, d], or is a function of (t, x) that returns it. A flat list of k numbers
    means those multiples of I.
    """

    sigmas: Array | Function

    def __init__(self, sigmas: Any) -> None:
        self.sigmas = Function("sigmas", sigmas) if callable(sigmas) else check.real("sigmas", sigmas)

    def sized(self, n: int, k: int) -> ControlledDiffusion:
        """This noise for n states and k actions."""
        sigmas = self.sigmas
        if not isinstance(sigmas, Function) and sigmas.ndim == 1:
            sigmas = sigmas[:, None, None] * check.library(sigmas).eye(n)[None]
        sigmas, shape = sigmas.fitted("sigmas", (), (n,)) if isinstance(sigmas, Function) else (sigmas, sigmas.shape)
        if len(shape) != 3 or shape[:2] != (k, n):
            raise ValueError(f"sigmas must have shape ({k}, {n}, d), one matrix an action, but has shape {shape}")
        return replace(self, sigmas=sigmas)

    def at(self, t: ArrayLike, x: Array) -> Array:
        """The matrices [k, n, d, m] at the states x [n, m]. The last axis has length 1 if they are constant."""
        if not isinstance(self.sigmas, Function):
            return jnp.asarray(self.sigmas)[..., None]
        function = self.sigmas
        return jax.vmap(lambda state: jnp.asarray(function(t, state)).astype(float), in_axes=1, out_axes=3)(x)


class Dynamics(eqx.Module):
    """dX = (A X + B a + b) dt + sigma dW + dL, with a state in R^n and an action in R^k.

    A, B, b and sigma may be functions of t. Whatever is omitted is 0, and a scalar matrix is that multiple of I.

    Args:
        A: [n, n].
        B: [n, k]. A flat list is one column, or one row if n = 1.
        sigma: [n, d], singular or not, or a `ControlledDiffusion`.
        b: [n].
        jumps: the compensated process L, a `CompoundPoisson` or a `VarianceGamma`.
    """

    A: Coefficient
    B: Coefficient
    sigma: Coefficient | ControlledDiffusion  # a constant scalar stays a scalar
    b: Coefficient | None
    jumps: Jumps | None
    n: int = eqx.field(static=True)
    k: int = eqx.field(static=True)

    def __init__(
        self, A: Any = 0.0, B: Any = None, sigma: Any = 0.0, b: Any = None, jumps: Jumps | None = None
    ) -> None:
        if jumps is not None and not isinstance(jumps, Jumps):
            raise TypeError(f"jumps must be a CompoundPoisson or a VarianceGamma, but got {jumps!r:.60}")
        omitted = B is None
        A, B = coefficient("A", A), coefficient("B", 0.0 if omitted else B)
        b = None if b is None else coefficient("b", b)
        controlled = isinstance(sigma, ControlledDiffusion)
        sigma = sigma if controlled else coefficient("sigma", sigma)
        given = [value for value in (A, B, b, None if controlled else sigma) if value is not None]
        sizes = [value.shape[0] for value in given if value.ndim]
        self.n = n = sizes[0] if sizes else (jumps is not None and jumps.marks.size) or 1
        self.k = k = 1 if omitted else _columns(B, n)
        self.A, self.B = shaped("A", A, (n, n)), shaped("B", B, (n, k))
        self.b = None if b is None else shaped("b", b, (n,))
        if controlled:
            self.sigma = sigma.sized(n, k)
        else:
            constant_scalar = sigma.ndim == 0 and not isinstance(sigma, Varying)
            self.sigma = sigma if constant_scalar else shaped("sigma", sigma, (n, _columns(sigma, n)))
        self.jumps = None if jumps is None else jumps.sized(n)

    @classmethod
    def from_state_space(cls, system: Any, sigma: Any = 0.0, b: Any = None, jumps: Jumps | None = None) -> Dynamics:
        """The dynamics of a continuous-time python-control or SciPy state-space model. Its outputs are not used."""
        if not (hasattr(system, "A") and hasattr(system, "B")):
            raise TypeError(f"system must be a state-space model with A and B, but got a {type(system).__name__}")
        if getattr(system, "dt", None):
            raise ValueError(f"system must be in continuous time, but it is sampled with dt={system.dt}")
        return cls(system.A, system.B, sigma, b, jumps)

    @property
    def controlled(self) -> bool:
        """Whether the action sets the noise."""
        return isinstance(self.sigma, ControlledDiffusion)

    def drift(self, t: ArrayLike, x: Array, a: Array) -> Array:
        """A x + B a + b, for columns x [n, m] and a [k, m]."""
        drift = apply(at(self.A, t), x) + apply(at(self.B, t), a)
        return drift if self.b is None else drift + at(self.b, t)[:, None]

    def diffusion_covariance(self, t: ArrayLike) -> Array:
        """sigma sigma' [n, n], for the noise that the action does not set."""
        if isinstance(self.sigma, ControlledDiffusion):
            return jnp.zeros((self.n, self.n))
        sigma = at(self.sigma, t)
        return sigma**2 * jnp.eye(self.n) if sigma.ndim == 0 else matmul(sigma, sigma.T)

    def covariance(self, t: ArrayLike) -> Array:
        """C = sigma sigma' + Cov(L_1), for the noise that the action does not set."""
        diffusion = self.diffusion_covariance(t)
        return diffusion if self.jumps is None else diffusion + self.jumps.covariance()


def _columns(matrix: Coefficient, n: int) -> int:
    """How many columns a matrix with n rows has, however it was written."""
    if matrix.ndim == 1:
        return matrix.shape[0] if n == 1 else 1
    return matrix.shape[1] if matrix.ndim else n
