"""The linear regression of dx / dt on (x, a, 1), and what it can and cannot tell apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxlc.analysis.identification.bias import studentised_bias
from jaxlc.analysis.identification.blocks import blocks, each, grouped, total
from jaxlc.analysis.identification.steps import Steps


class Design(NamedTuple):
    """The regressors phi_j(t) z_c, numbered j p + c. Without a basis, J = 1 and phi = 1."""

    steps: Steps
    phi: np.ndarray | None  # [J, N]
    rounding: np.ndarray  # [J p]

    @property
    def parts(self) -> list[slice]:
        return blocks(len(self.steps.h), len(self.rounding) + self.steps.n)

    def block(self, part: slice) -> np.ndarray:
        """The regressors above dx / sqrt(h) for some steps, [J p + n, steps]."""
        block, p = self.steps.data[:, part], self.steps.p
        return block if self.phi is None else np.vstack([*(phi * block[:p] for phi in self.phi[:, part]), block[p:]])


class Regression(NamedTuple):
    """The fit on the r regressors that are not combinations of earlier ones."""

    theta: np.ndarray  # [n, J p], and 0 for the other regressors
    kept: np.ndarray  # [r]
    inverse: np.ndarray  # [r, r]; its product with its transpose is the inverse of the Gram matrix
    motion: np.ndarray  # [n], the sum of dx^2 / h
    unexplained: float  # the least, over the states, of the residual's size relative to that of dx
    relations: dict[int, np.ndarray]  # each redundant regressor, as a combination [J p] of the kept ones
    offset: bool  # whether the constant is a regressor


def triangular(block: Callable[[slice], np.ndarray], parts: list[slice]) -> np.ndarray:
    """R [m, m] with R'R = Z Z', from blocks of Z [m, N]. Unlike Z Z', it keeps the digits beside a large mean."""

    def factor_of(tables: Iterable[np.ndarray]) -> np.ndarray:
        factor = None
        for table in tables:
            m = table.shape[1]
            factor = np.zeros((m, m), order="F") if factor is None else factor
            factor = linalg.lapack.dtpqrt(0, min(m, 4 if m < 32 else 8), factor, table, overwrite_a=True)[0]
        return np.asarray(factor)

    return factor_of(each(lambda group: factor_of(block(part).T for part in group), grouped(parts)))


def regress(design: Design, offset: bool) -> Regression:
    """Least squares. With an `offset` the constant comes first, so what is kept does not depend on the origin."""
    factor = triangular(design.block, design.parts)
    width = len(design.rounding)
    by_entry = np.arange(width).reshape(-1, design.steps.p).T
    constants, others = by_entry[-1].tolist(), by_entry[:-1].ravel().tolist()
    noise = design.rounding * np.linalg.norm(factor[:, :width], axis=0)
    kept, reduced, inverse = _independent(factor, noise, constants + others if offset else others)
    if not factor[:, others].any():
        raise ValueError("x and a are 0 at the start of every step, so the log says nothing about A or B")
    theta = np.zeros((design.steps.n, width))
    theta[:, kept] = (inverse @ reduced[: len(kept), len(kept) :]).T
    redundant = sorted(set(constants + others if offset else others) - set(kept))
    relations = {column: _relation(factor, noise, kept, inverse, column) for column in redundant}
    motion, left = (np.sum(reduced[first:, len(kept) :] ** 2, 0) for first in (0, len(kept)))
    unexplained = float(np.sqrt(left / np.where(motion > 0, motion, 1.0)).min())
    return Regression(theta, np.array(kept), inverse, motion, unexplained, relations, offset)


def _independent(factor: np.ndarray, noise: np.ndarray, order: list[int]) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The columns that differ from every combination of earlier ones by more than that combination's rounding error.

    Also returns the triangular factor of those columns and the responses, and the inverse of its leading block.
    """
    kept = list(order)
    while True:
        reduced = np.asarray(np.linalg.qr(factor[:, kept + list(range(len(noise), len(factor)))], mode="r"))
        clear = np.abs(np.diagonal(reduced)[: len(kept)]) > noise[kept]
        size = len(kept) if clear.all() else int(np.argmin(clear))
        inverse = linalg.lapack.dtrtri(reduced[:size, :size])[0] if size else np.zeros((0, 0))
        # Column j of the inverse is the combination of columns up to j that leaves a residual of norm 1.
        clear[:size] = np.linalg.norm(noise[kept[:size], None] * inverse, axis=0) < 1
        if clear.all():
            return kept, reduced, inverse
        del kept[int(np.argmin(clear))]


def _relation(factor: np.ndarray, noise: np.ndarray, kept: list[int], inverse: np.ndarray, column: int) -> np.ndarray:
    """`column` as a combination of as few of the kept columns as its rounding error allows."""

    def combine(columns: np.ndarray) -> tuple[np.ndarray, float]:
        weights = np.zeros(len(noise))
        if len(columns):
            q, r = np.linalg.qr(factor[:, columns])
            weights[columns] = linalg.solve_triangular(r, q.T @ factor[:, column])
        return weights, float(np.linalg.norm(factor[:, : len(noise)] @ weights - factor[:, column]))

    full, _ = combine(np.array(kept))
    tolerance = np.hypot(noise[column], np.linalg.norm(full * noise))
    sparse, misfit = combine(np.array(kept)[np.abs(full[kept]) > tolerance * np.linalg.norm(inverse, axis=1)])
    return sparse if misfit <= 2 * tolerance else full


class Residuals(NamedTuple):
    """What the residuals say about the noise, and about the errors of the kept coefficients."""

    covariance: np.ndarray  # [n, n], of a step's noise over sqrt(h), averaged over the steps
    inflation: np.ndarray  # [n, r], the variance of a coefficient over what noise of a constant size would give
    freedom: np.ndarray  # [r], the degrees of freedom of that variance
    bias: np.ndarray  # [n, r], of a coefficient, in standard errors


def summarise(design: Design, regression: Regression, residuals: Callable[[slice], np.ndarray]) -> Residuals:
    """Sum over the log. `residuals` gives those of some steps, [n, steps].

    The inflation is the ratio of White's sandwich variance to the classical one. A squared residual falls short of
    the noise by its step's leverage l. So it counts 1 + l times, and the share l^2 that is left is made up at the mean
    size, which holds up even where l = 1. The degrees of freedom are Satterthwaite's.
    """
    width, r, count = regression.theta.shape[1], len(regression.kept), len(design.steps.h)
    whiten = np.zeros((r, width))
    whiten[:, regression.kept] = regression.inverse.T
    influence = regression.inverse / np.linalg.norm(regression.inverse, axis=1, keepdims=True)

    def sums(part: slice) -> tuple[np.ndarray, ...]:
        residual = residuals(part)
        with_next = whiten @ design.block(slice(part.start, part.stop + 1))[:width]
        white, following = with_next[:, : residual.shape[1]], _following(design.steps, part, with_next)
        lagged = [values[:, : following.shape[1]] @ following.T for values in (white, residual)]
        leverage, share = np.einsum("rm,rm->m", white, white), influence @ white
        share *= share
        weighted = (residual * residual * (1 + leverage)) @ share.T
        leverage *= leverage
        shortfall = share @ leverage
        share *= share
        return residual @ residual.T, weighted, shortfall, share @ (1 - leverage) ** 2, *lagged

    products, weighted, shortfall, fourth, persistence, response = total(sums, design.parts)
    covariance = products / max(count - r, 1)
    variance = np.diagonal(covariance)[:, None]
    inflation = weighted / np.where(variance > 0, variance, 1.0) + shortfall
    freedom = np.minimum(1 / np.maximum(fourth, 1 / count), count - r)
    response = response / count / np.sqrt(np.where(variance > 0, variance, 1.0))
    return Residuals(covariance, inflation, freedom, studentised_bias(persistence, response, influence.T, count))


def _following(steps: Steps, part: slice, with_next: np.ndarray) -> np.ndarray:
    """The regressors of the step after each one in `part`, weighted like that one; 0 where its episode ends."""
    h = steps.h[part.start : part.stop + 1]
    return with_next[:, 1:] * (steps.continued[part][: len(h) - 1] * np.sqrt(h[:-1] / h[1:]))
