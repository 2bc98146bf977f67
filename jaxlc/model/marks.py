"""Laws of a jump's size. A scalar parameter applies to every state."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln, ndtr

from jaxlc.model import validation as check
from jaxlc.model.columns import ratio
from jaxlc.model.functions import Function, replace
from jaxlc.numerics.dense import apply, matmul, psd_factor
from jaxlc.numerics.distributions import gamma
from jaxlc.numerics.random import Stream, counters
from jaxlc.numerics.xla import stored

__all__ = ["Custom", "Discrete", "Laplace", "Marks", "Normal", "Uniform", "Weibull"]


class Marks(eqx.Module):
    """A law on R^n with a finite variance."""

    @property
    @abc.abstractmethod
    def size(self) -> int | None:
        """n, or None while every parameter is a scalar."""

    @abc.abstractmethod
    def sized(self, n: int) -> Self:
        """This law on R^n. The methods below need it."""

    @abc.abstractmethod
    def moments(self) -> tuple[Array, Array]:
        """The mean [n] and the covariance [n, n]."""

    @abc.abstractmethod
    def sample(self, stream: Stream, index: Array) -> Array:
        """Draws [n, m], one for each of the counters `index` [m]."""

    def with_density(self, stream: Stream, index: Array, *, tilted: bool) -> tuple[Array, Array]:
        """Draws [n, m] from this law or from its `tilted` form, and the density [m] of that form relative to this law.

        The tilted form serves importance sampling, and favours whichever rare marks carry the variance. A law with
        light tails is its own.
        """
        return self.sample(stream, index), jnp.ones(index.shape)

    def atoms(self, count: int) -> tuple[Array, Array]:
        """Values [n, m] and probabilities [m] that stand in for the law, as well as `count` quadrature nodes would.

        They are the same at every call. Unless a law knows better, they are a sample.
        """
        size = 16 * count
        return self.sample(Stream.of(jax.random.key(0)), counters((size,))), jnp.full(size, 1 / size)


def _normal_lattice(n: int, count: int) -> tuple[Array, Array]:
    """The trapezoid rule for N(0, I) in R^n, on about `count` nodes within 5.2 of the origin on each axis.

    Past three dimensions a lattice is too large, and a fixed sample takes its place.
    """
    if n > 3:
        size = 16 * count
        return Stream.of(jax.random.key(0)).normal(counters((n, size)), 0), jnp.full(size, 1 / size)
    axis = np.linspace(-5.2, 5.2, max(round(count ** (1 / n)), 9))
    nodes = np.stack(np.meshgrid(*[axis] * n)).reshape(n, -1)
    density = np.exp(-(nodes**2).sum(0) / 2)
    return jnp.asarray(nodes), jnp.asarray(density / density.sum())


class _Moments(Marks):
    """A law that is given with its mean and covariance."""

    mean: Array
    cov: Array

    @property
    def size(self) -> int | None:
        return check.dimension(mean=self.mean, cov=self.cov)

    def sized(self, n: int) -> Self:
        return replace(self, mean=check.conform("mean", self.mean, (n,)), cov=check.conform("cov", self.cov, (n, n)))

    def moments(self) -> tuple[Array, Array]:
        return jnp.asarray(self.mean), jnp.asarray(self.cov)


class Normal(_Moments):
    """N(mean, cov). `cov` is a variance, a vector of variances, or a matrix that may be singular."""

    def __init__(self, mean: Any = 0.0, cov: Any = 1.0) -> None:
        self.mean, self.cov = check.real("mean", mean), check.covariance("cov", cov)
        check.dimension(mean=self.mean, cov=self.cov)

    def sample(self, stream: Stream, index: Array) -> Array:
        z = stored(stream.normal(index[None, :], counters((len(self.mean), 1))))
        return self.mean[:, None] + apply(psd_factor(self.cov), z)

    def atoms(self, count: int) -> tuple[Array, Array]:
        z, probs = _normal_lattice(len(self.mean), count)
        return self.mean[:, None] + apply(psd_factor(self.cov), z), probs


class Custom(_Moments):
    """Any law: `sample(key)` draws one mark [n] with `jax.random`.

    Compensating the jumps and planning need its true `mean` and `cov`.
    """

    sampler: Function

    def __init__(self, sample: Callable[[Array], Array], mean: Any, cov: Any) -> None:
        sampler = Function("sample", sample)
        self.sampler = sampler.read(sampler.traced("sample", jax.eval_shape(jax.random.key, 0)))
        self.mean, self.cov = check.real("mean", mean), check.covariance("cov", cov)

    @property
    def size(self) -> int | None:
        drawn = jax.eval_shape(lambda: jnp.atleast_1d(self.sampler(jax.random.key(0))))
        if drawn.ndim != 1:
            raise ValueError(f"sample(key) must return one mark of shape (n,), but returns shape {drawn.shape}")
        return check.dimension(sample=drawn, mean=self.mean, cov=self.cov)

    def sample(self, stream: Stream, index: Array) -> Array:
        return jax.vmap(lambda key: jnp.atleast_1d(self.sampler(key)), out_axes=1)(stream.keys(index, 0)).astype(float)


class _Independent(Marks):
    """A law with independent coordinates, each a function of one uniform. Every field is a vector [n]."""

    @property
    def size(self) -> int | None:
        return check.dimension(**self._parameters())

    def sized(self, n: int) -> Self:
        return replace(self, **{name: check.conform(name, value, (n,)) for name, value in self._parameters().items()})

    def sample(self, stream: Stream, index: Array) -> Array:
        u = stream.uniform(index[None, :], counters((self.size or 1, 1)))
        return jax.vmap(self.quantile, in_axes=1, out_axes=1)(u)

    def atoms(self, count: int) -> tuple[Array, Array]:
        z, probs = _normal_lattice(self.size or 1, count)
        return jax.vmap(self.quantile, in_axes=1, out_axes=1)(ndtr(z)), probs

    @abc.abstractmethod
    def quantile(self, u: Array) -> Array:
        """Each coordinate's quantile at the levels `u` [n]."""

    def _parameters(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def _two_sided_exponential(u: Array) -> tuple[Array, Array]:
    """The sign and the size of a standard Laplace variable at the level u."""
    return jnp.where(u < 0.5, -1.0, 1.0), -jnp.log(2 * jnp.minimum(u, 1 - u))


class Laplace(_Independent):
    """Independent coordinates with density exp(-|z - mean| / scale) / (2 scale)."""

    mean: Array
    scale: Array

    def __init__(self, mean: Any = 0.0, scale: Any = 1.0) -> None:
        self.mean, self.scale = check.real("mean", mean), check.positive("scale", scale, zero=True)

    def moments(self) -> tuple[Array, Array]:
        return jnp.asarray(self.mean), jnp.diag(2 * self.scale**2)

    def quantile(self, u: Array) -> Array:
        return self.mean + self.scale * math.prod(_two_sided_exponential(u))


class Uniform(_Independent):
    """Uniform on the box from `low` to `high`."""

    low: Array
    high: Array

    def __init__(self, low: Any = -1.0, high: Any = 1.0) -> None:
        self.low, self.high = check.real("low", low), check.real("high", high)
        check.dimension(low=self.low, high=self.high)
        if check.known(self.low, self.high) and np.any(self.low > self.high):
            raise ValueError(f"low must not exceed high, but got low={self.low} and high={self.high}")

    def moments(self) -> tuple[Array, Array]:
        return jnp.asarray(self.low + self.high) / 2, jnp.diag((self.high - self.low) ** 2 / 12)

    def quantile(self, u: Array) -> Array:
        return self.low + (self.high - self.low) * u


class Weibull(_Independent):
    """Independent symmetric coordinates with P(|z| > s) = exp(-(s / scale)^shape). A shape below 1 is heavy-tailed."""

    shape: Array
    scale: Array

    def __init__(self, shape: Any, scale: Any = 1.0) -> None:
        self.shape, self.scale = check.positive("shape", shape), check.positive("scale", scale, zero=True)

    def moments(self) -> tuple[Array, Array]:
        return jnp.zeros(self.scale.shape), jnp.diag(self.scale**2 * jnp.exp(gammaln(1 + 2 / self.shape)))

    def quantile(self, u: Array) -> Array:
        sign, size = _two_sided_exponential(u)
        return self.scale * sign * jnp.maximum(size, 1e-30) ** (1 / self.shape)

    def with_density(self, stream: Stream, index: Array, *, tilted: bool) -> tuple[Array, Array]:
        # |z / scale|^shape is exponential. Weighting one coordinate by z^2 makes that Gamma(1 + 2 / shape).
        n, power = len(self.shape), lax.stop_gradient(2 / self.shape)[:, None]
        each = index[None, :], counters((n, 1))
        sign, size = _two_sided_exponential(stream.uniform(*each))
        if tilted:  # one coordinate at random, in half of the draws
            chosen = (2 * n * stream.branch(0).uniform(index[None, :], 0)).astype(jnp.uint32) == each[1]
            size = jnp.where(chosen, gamma(stream.branch(1), *each, 1 + power), size)
        size = jnp.maximum(size, 1e-30)
        density = (1 + jnp.exp(power * jnp.log(size) - gammaln(1 + power)).mean(0)) / 2
        return self.scale[:, None] * sign * size ** (1 / self.shape[:, None]), density


class Discrete(Marks):
    """The rows of `values` [atoms, n], with probabilities `probs` (equal if omitted).

    A flat list of values moves every state by the same amount.
    """

    values: Array
    probs: Array

    def __init__(self, values: Any, probs: Any = None) -> None:
        values = check.real("values", values)
        if values.ndim > 2:
            raise ValueError(f"values must have shape (atoms, n), but has shape {values.shape}")
        self.values = values if values.ndim else values[None]
        atoms = len(self.values)
        self.probs = check.conform(
            "probs", check.positive("probs", 1 / atoms if probs is None else probs, zero=True), (atoms,)
        )
        if check.known(self.probs) and abs(self.probs.sum() - 1) > check.TOLERANCE:
            raise ValueError(f"probs must sum to 1, but sum to {self.probs.sum():g}")

    @property
    def size(self) -> int | None:
        return self.values.shape[1] if self.values.ndim == 2 else None

    def sized(self, n: int) -> Self:
        values = self.values if self.values.ndim == 2 else self.values[:, None].repeat(n, axis=1)
        return replace(self, values=check.conform("values", values, (len(values), n)))

    def moments(self) -> tuple[Array, Array]:
        mean = matmul(self.probs, self.values)
        centred = self.values - mean[None, :]
        return mean, matmul(centred.T * self.probs[None, :], centred)

    def sample(self, stream: Stream, index: Array) -> Array:
        return jnp.take(self.values.T, _atom(self.probs, stream, index), axis=1, mode="clip")

    def with_density(self, stream: Stream, index: Array, *, tilted: bool) -> tuple[Array, Array]:
        # An even mixture of the law, of its atoms with equal odds, and of each coordinate's shares of the variance.
        probs, values = lax.stop_gradient((self.probs, self.values))
        squares = probs[:, None] * ratio(values, jnp.abs(values).max(0, keepdims=True)) ** 2
        shares = ratio(squares, squares.sum(0, keepdims=True)).sum(1)
        mixture = sum(ratio(part, part.sum()) for part in (probs, (probs > 0).astype(float), shares))
        mixture /= jnp.sum(mixture)
        atom = _atom(mixture if tilted else probs, stream, index)
        return jnp.take(self.values.T, atom, axis=1, mode="clip"), jnp.take(ratio(mixture, probs), atom, mode="clip")

    def atoms(self, count: int) -> tuple[Array, Array]:
        return jnp.asarray(self.values.T), jnp.asarray(self.probs)


def _atom(probs: Array, stream: Stream, index: Array) -> Array:
    """Draws [m] of an atom's number."""
    method = "compare_all" if len(probs) <= 32 else "scan"
    return jnp.searchsorted(jnp.cumsum(probs), stream.uniform(index, 0) * probs.sum(), method=method)
