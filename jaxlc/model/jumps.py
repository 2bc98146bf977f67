"""Compensated (mean-zero) pure-jump Levy processes with a finite variance."""

from __future__ import annotations

import abc
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.model import validation as check
from jaxlc.model.functions import replace
from jaxlc.model.marks import Marks, Normal


class Jumps(eqx.Module):
    """A process L, built on the law `marks`."""

    marks: Marks

    def sized(self, n: int) -> Self:
        """This process in R^n."""
        if self.marks.size not in (None, n):
            raise ValueError(f"jumps must move all {n} states, but their marks have length {self.marks.size}")
        return replace(self, marks=self.marks.sized(n))

    @abc.abstractmethod
    def covariance(self) -> Array:
        """Cov(L_1), of shape [n, n]."""

    @abc.abstractmethod
    def atoms(self, count: int) -> tuple[Array, Array]:
        """Sizes [n, m] and arrival rates [m] that stand in for the Levy measure; see `Marks.atoms`."""


class CompoundPoisson(Jumps):
    """Jumps that arrive at `rate` with independent `marks`, less their mean `rate * E[mark] * t`."""

    rate: Array

    def __init__(self, rate: Any, marks: Marks) -> None:
        if not isinstance(marks, Marks):
            raise TypeError(f"marks must be a law from jaxlc.marks, such as Normal(0, 1), but got {marks!r:.60}")
        self.rate, self.marks = check.magnitude("rate", rate, zero=True), marks

    def covariance(self) -> Array:
        mean, cov = self.marks.moments()
        return self.rate * (cov + mean[:, None] * mean[None, :])

    def atoms(self, count: int) -> tuple[Array, Array]:
        sizes, probs = self.marks.atoms(count)
        return sizes, self.rate * probs


class VarianceGamma(Jumps):
    """L_t = theta (G_t - t) + W(G_t), with infinitely many small jumps.

    W is a Brownian motion with covariance `cov`, run on a gamma clock G with mean t and variance `nu` t.
    """

    nu: Array

    def __init__(self, nu: Any, cov: Any = 1.0, theta: Any = 0.0) -> None:
        self.nu, self.marks = check.magnitude("nu", nu), Normal(check.real("theta", theta), cov)

    def covariance(self) -> Array:
        theta, cov = self.marks.moments()
        return cov + self.nu * theta[:, None] * theta[None, :]

    def atoms(self, count: int) -> tuple[Array, Array]:
        # The clock jumps by nu s at the rate exp(-s) / (nu s) ds, and L then by N(theta nu s, cov nu s).
        s, weights = np.polynomial.laguerre.laggauss(6)
        sizes, probs = self.marks.atoms(count // 2)
        theta, clock = self.marks.moments()[0][:, None, None], (self.nu * s)[None, :, None]
        sizes = theta * clock + (sizes[:, None, :] - theta) * jnp.sqrt(clock)
        return sizes.reshape(len(sizes), -1), (jnp.asarray(weights / (self.nu * s))[:, None] * probs[None, :]).ravel()
