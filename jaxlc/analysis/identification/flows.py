"""Transitions of dx = M z dt with the action held, where z = (x, a, 1) and M = [A, B, b] is [n, p].

A transition is kept as its increment E [n, p], with x(h) = x + E z, so that short steps lose no digits.
"""

from __future__ import annotations

import functools
import math

import numpy as np
from scipy.sparse.linalg import LinearOperator, gmres

MAX_NODES = 32


def compose(later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """The increment over two consecutive spans."""
    return later + earlier + later[..., : later.shape[-2]] @ earlier


def increment(exponent: np.ndarray) -> np.ndarray:
    """The increments [..., n, p] for M h = `exponent`: Taylor's series for a fraction of the step, then doubling."""
    n = exponent.shape[-2]
    norm = math.sqrt(np.einsum("...ij,...ij->...", exponent[..., :n], exponent[..., :n]).max())
    doublings = max(0, math.frexp(norm)[1] + 2)
    result = small = exponent / 2**doublings
    for order in range(terms(norm / 2**doublings, 1e-16), 1, -1):
        result = small + small[..., :n] @ result / order
    for _ in range(doublings):
        result = compose(result, result)
    return result


def terms(size: float, tolerance: float) -> int:
    """The least d for which size^d / d! is below the tolerance."""
    count, term = 1, size
    while term > tolerance:
        count += 1
        term *= size / count
    return count


@functools.cache
def gauss(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def step_quadrature(stiffness: float, least: int = 2) -> tuple[np.ndarray, np.ndarray]:
    """A rule for integrals over a step in which |A| h is at most `stiffness`, good to about four digits."""
    return gauss(min(least + int(2 * stiffness**0.75), MAX_NODES))


def diffusion(flows: np.ndarray, weights: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """The covariance C for which sum_i weights_i flows_i C flows_i' is `observed`, made positive semidefinite.

    That undoes what the drift does to the noise within a step: a step's noise has covariance int Phi C Phi' ds.
    """
    n = len(observed)
    size = np.sqrt(np.diagonal(observed))
    if not size.any():
        return observed
    size = np.maximum(size, 1e-6 * size.max())
    flows, units = flows * size / size[:, None], np.outer(size, size)
    weighted = (weights[:, None, None] * flows).transpose(1, 0, 2).reshape(n, -1)

    def spread(covariance: np.ndarray) -> np.ndarray:
        return (weighted @ (covariance.reshape(n, n) @ flows.mT).reshape(-1, n)).ravel()

    operator = LinearOperator((n * n, n * n), spread, dtype=float)
    covariance = gmres(operator, (observed / units).ravel(), rtol=1e-9, restart=200, maxiter=5)[0].reshape(n, n)
    values, vectors = np.linalg.eigh(covariance + covariance.T)
    return (vectors * np.maximum(values / 2, 0)) @ vectors.T * units
