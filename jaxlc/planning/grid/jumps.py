"""The jumps' effect on a table, for any law, as a few matrices along each axis.

The law is replaced by a product of Gauss rules, one for each coordinate's marginal, with weights that restore the
dependence between coordinates. Mean and covariance stay exact, and the operator's norm stays at most 1.
"""

from __future__ import annotations

import string
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.jumps import Jumps
from jaxlc.numerics.dense import apply, einsum, matmul
from jaxlc.planning.grid.frame import Frame
from jaxlc.planning.grid.mesh import Mesh


class Atoms(NamedTuple):
    """A compound Poisson process that carries the fraction `share` of the jumps' covariance."""

    sizes: Array  # [n, m]
    probs: Array  # [m]
    rate: Array
    share: Array

    @classmethod
    def of(cls, jumps: Jumps, count: int, highest_rate: Array) -> Atoms:
        """Past `highest_rate`, fewer, larger jumps keep the third cumulant, and the other variance diffuses."""
        sizes, rates = jumps.atoms(count)
        total = rates.sum()
        growth = jnp.cbrt(jnp.maximum(total / highest_rate, 1.0))
        return cls(sizes * growth, rates / jnp.where(total > 0, total, 1.0), total / growth**3, 1 / growth)


class JumpOperator(NamedTuple):
    """f(z) -> E f(z + jump), for jumps that arrive at `rate` and move z by `drift` [n] a unit of time on average."""

    last: Array  # [n - 1, points, size, size]: a shift by each point of the rule, on every axis but the first
    first: Array  # [points] * (n - 1) + [size, size]: the mean shift on the first axis that goes with those points
    rate: Array
    drift: Array

    @classmethod
    def of(cls, atoms: Atoms, covariance: Array, frame: Frame, mesh: Mesh, points: int) -> JumpOperator:
        """The operator in `frame`, from a rule with an even number of `points` an axis. `covariance` is Cov(L_1)."""
        sizes, probs = apply(frame.inverse, atoms.sizes), atoms.probs
        found = atoms.rate * matmul(sizes * probs[None, :], sizes.T)
        sizes = apply(_transport(found, atoms.share * frame.standard(covariance)), sizes)
        nodes, cardinal = jax.vmap(lambda values: _gauss_rule(values, probs, points))(sizes)
        letters = string.ascii_lowercase[: mesh.n]
        weights = einsum(f"z,{','.join(f'{letter}z' for letter in letters)}->{letters}", probs, *cardinal)
        shifts = mesh.shift(nodes)
        first = einsum("a...,aij->...ij", weights, shifts[0])
        mass = jnp.where(atoms.rate > 0, weights.sum(), 1.0)
        return cls(shifts[1:], first / mass, atoms.rate, atoms.rate * matmul(sizes, probs))

    def after_jump(self, table: Array) -> Array:
        """E f(z + jump) at the nodes."""
        n, size = len(self.drift), self.first.shape[-1]
        subscripts = ["Ii,fi->fI", "bJj,bIi,fij->fIJ", "bJj,cKk,bcIi,fijk->fIJK"][n - 1]
        return einsum(subscripts, *self.last, self.first, table.reshape(-1, *[size] * n)).reshape(table.shape)

    def advance(self, table: Array, duration: Array) -> Array:
        """E f(z + the jumps within `duration`), to second order. The compensator is left to the drift."""

        def term(index: Array, partial: Array) -> Array:
            return table + self.rate * duration / (2 - index.astype(float)) * (self.after_jump(partial) - partial)

        return lax.fori_loop(0, 2, term, table)


def _transport(found: Array, wanted: Array) -> Array:
    """A matrix close to I that takes the second moment `found` to `wanted`. Both may be singular."""
    floor = 1e-5 * jnp.trace(wanted) + 1e-20
    values, vectors = jnp.linalg.eigh(jnp.stack([wanted, found]))
    powers = (jnp.maximum(values, 0.0) + floor) ** jnp.array([[0.5], [-0.5]])
    return matmul(*einsum("sik,sk,sjk->sij", vectors, powers, vectors))


def _gauss_rule(values: Array, probs: Array, points: int) -> tuple[Array, Array]:
    """Nodes [points] for a law on the line, and each node's cardinal function at the atoms, [points, m].

    The rule is Gauss's for polynomials divided by a power of 1 + (value / scale)^2. That leaves it exact for
    parabolas, the fastest that a table grows, and keeps heavy tails from pulling every node outwards.
    """
    first, second = ((probs * jnp.abs(values) ** power).sum() for power in (1, 2))
    scale = jnp.where(second > 0, second / jnp.where(second > 0, first, 1.0), 1.0)
    x = values / scale
    start = (1 + x**2 / points) ** (1 - points // 2)

    def extend(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
        basis, candidate = carry
        for _ in range(2):
            candidate -= matmul(matmul(basis, probs * candidate), basis)
        norm = jnp.sqrt((probs * candidate**2).sum())
        row = jnp.where(norm > 1e-4, candidate / jnp.maximum(norm, 1e-4), 0.0)  # a law with few atoms runs out
        return (basis.at[index].set(row), x * row), None

    basis = lax.scan(extend, (jnp.zeros((points, len(x))), start), jnp.arange(points))[0][0]
    nodes, vectors = jnp.linalg.eigh(matmul(basis * (probs * x)[None, :], basis.T))
    peaked = matmul(vectors.T, basis)
    return scale * nodes, peaked * matmul(peaked, probs)[:, None]
