"""The linear regression of dx / dt on (x, a, 1), and what it can and cannot tell apart."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from jaxlc.analysis.identification.steps import Steps, blocks

OFFSET_LEVEL = 1e-8  # the p-value below which a log is taken to have an offset


class Design(NamedTuple):
    """The regressors phi_j(t) z_c, numbered j p + c. Without a basis, J = 1 and phi = 1."""

    steps: Steps
    phi: np.ndarray | None  # [J, N]
    rounding: np.ndarray  # [J p]

    def blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """The regressors above dx / sqrt(h), [J p + n, some steps], a block at a time."""
        steps = self.steps
        for part in blocks(len(steps.h), len(self.rounding) + steps.n):
            block = steps.data[:, part]
            if self.phi is not None:
                block = np.vstack([*(phi * block[: steps.p] for phi in self.phi[:, part]), block[steps.p :]])
            yield part, block


class Regression(NamedTuple):
    """The fit on the r regressors that are not combinations of earlier ones."""

    theta: np.ndarray  # [n, J p], and 0 for the other regressors
    kept: np.ndarray  # [r]
    inverse: np.ndarray  # [r, r]; its product with its transpose is the inverse of the Gram matrix
    relations: dict[int, np.ndarray]  # each redundant regressor, as a combination [J p] of the kept ones
    offset: bool | None  # whether the constant was fitted; None if it was not, and the log cannot show that it is 0


def triangular(columns: Iterable[np.ndarray]) -> np.ndarray:
    """R [m, m] with R'R = Z Z', from blocks of Z [m, N]. Unlike Z Z', it keeps the digits beside a large mean."""
    factor = None
    for block in columns:
        m = len(block)
        factor = np.zeros((m, m), order="F") if factor is None else factor
        factor = linalg.lapack.dtpqrt(0, min(m, 4 if m < 32 else 8), factor, block.T, overwrite_a=True)[0]
    assert factor is not None
    return factor


def regress(design: Design, offset: bool | None) -> Regression:
    """Least squares. With `offset` None, the constant is a regressor only if the data clearly call for it."""
    factor = triangular(block for _, block in design.blocks())
    width, count = len(design.rounding), len(design.steps.h)
    by_entry = np.arange(width).reshape(-1, design.steps.p).T
    constants, others = by_entry[-1].tolist(), by_entry[:-1].ravel().tolist()
    noise = design.rounding * np.linalg.norm(factor[:, :width], axis=0)
    if offset is None:
        offset = _needs_offset(factor, noise, others, constants, count)
    kept, reduced, inverse = _independent(factor, noise, constants + others if offset else others)
    if not kept:
        raise ValueError("x and a are 0 at the start of every step, so the log says nothing about A or B")
    theta = np.zeros((design.steps.n, width))
    theta[:, kept] = (inverse @ reduced[: len(kept), len(kept) :]).T
    redundant = sorted(set(constants + others if offset else others) - set(kept))
    relations = {column: _relation(factor, noise, kept, inverse, column) for column in redundant}
    return Regression(theta, np.array(kept), inverse, relations, offset)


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


def _needs_offset(
    factor: np.ndarray, noise: np.ndarray, others: list[int], constants: list[int], count: int
) -> bool | None:
    """An F test, for each state, of the constants given the other regressors. None if those add up to a constant."""
    kept, reduced, _ = _independent(factor, noise, others + constants)
    r, extra = len(kept), len(set(kept) & set(constants))
    if count <= r:
        return False
    if not extra:
        return None
    explained, left = (np.sum(part**2, 0) for part in (reduced[r - extra : r, r:], reduced[r:, r:]))
    floor = 1e-10 * np.sum(reduced[:, r:] ** 2, 0) + np.finfo(float).tiny  # rounding errors are not independent
    ratio = explained / extra / (left / (count - r) + floor)
    return bool(special.fdtrc(extra, count - r, ratio.max()) < OFFSET_LEVEL)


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


def summarise(regression: Regression, count: int, parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> Residuals:
    """Sum over `parts`, which are blocks of the regressors [J p, ...] and of the residuals [n, ...].

    The inflation is the ratio of White's sandwich variance to the classical one. A squared residual falls short of
    the noise by its step's leverage l. So it counts 1 + l times, and the share l^2 that is left is made up at the mean
    size, which holds up even where l = 1. The degrees of freedom are Satterthwaite's.
    """
    (n, width), r = regression.theta.shape, len(regression.kept)
    whiten = np.zeros((r, width))
    whiten[:, regression.kept] = regression.inverse.T
    total = np.sum(regression.inverse**2, 1)
    influence = regression.inverse / np.sqrt(total)[:, None]
    products, weighted, shortfall, fourth = np.zeros((n, n)), np.zeros((n, r)), np.zeros(r), np.zeros(r)
    for regressors, residual in parts:
        white = whiten @ regressors[:width]
        leverage, share = np.einsum("rm,rm->m", white, white), influence @ white
        share *= share
        products += residual @ residual.T
        weighted += (residual * residual * (1 + leverage)) @ share.T
        leverage *= leverage
        shortfall += share @ leverage
        share *= share
        fourth += share @ (1 - leverage) ** 2
    covariance = products / max(count - r, 1)
    variance = np.diagonal(covariance)[:, None]
    inflation = weighted / np.where(variance > 0, variance, 1.0) + shortfall
    return Residuals(covariance, inflation, np.minimum(1 / np.maximum(fourth, 1 / count), count - r))
