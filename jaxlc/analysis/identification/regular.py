"""Fits in closed form: Euler's, and the exact one for steps of equal length."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxlc.analysis.identification.flows import diffusion, gauss, increment, step_quadrature
from jaxlc.analysis.identification.regression import Design, Regression, summarise
from jaxlc.analysis.identification.steps import Steps

TOO_COARSE = (
    "A mode of the system decays or oscillates too fast for these steps, or the log is too short to show it. "
    "Sample more often, or use scheme='euler' for a model of the sampled system"
)


class Solution(NamedTuple):
    """The coefficients of the drift, the variances of the kept ones, and the noise."""

    theta: np.ndarray  # [n, J p]
    variance: np.ndarray  # [n, r]
    freedom: np.ndarray  # [r]
    bias: np.ndarray  # [n, r], in standard errors
    covariance: np.ndarray  # [n, n]


def fit_linear(design: Design, regression: Regression, exact: bool) -> Solution:
    """The regression itself or, if `exact`, the system whose transition over one step it is."""
    steps, theta, width = design.steps, regression.theta, regression.theta.shape[1]
    misfit = np.hstack([-theta, np.eye(steps.n)])
    noise, inflation, freedom, bias = summarise(design, regression, lambda part: misfit @ design.block(part))
    if not exact:
        variance = np.outer(np.diagonal(noise), np.sum(regression.inverse**2, 1))
        return Solution(theta, variance * inflation, freedom, bias, noise)

    n, h, scale = steps.n, steps.h[0], steps.scale
    drift = logarithm(steps, theta, h)
    if drift is None:
        values = np.linalg.eigvals(np.eye(n) + h * theta[:, :n])
        raise ValueError(
            f"no continuous-time system fits the log: its transition over a step of {h:g} has the eigenvalue "
            f"{values[_on_cut(values)].real.min():.3g}, so it has no real logarithm. {TOO_COARSE}"
        )
    units = np.outer(scale[:n], scale[:n])
    root = np.zeros((width, len(regression.kept)))
    root[regression.kept] = scale[regression.kept, None] * regression.inverse
    variance = _through_logarithm(h * theta * scale / scale[:n, None], noise / units, root)
    variance = (variance * (scale[:n, None] / scale) ** 2)[:, regression.kept]
    exponent = h * drift[:, :n] * scale[:n] / scale[:n, None]
    nodes, weights = step_quadrature(float(np.linalg.norm(exponent, 2)), least=4)
    flows = np.eye(n) + increment(nodes[:, None, None] * exponent)
    return Solution(drift, variance * inflation, freedom, bias, diffusion(flows, weights, noise / units) * units)


def logarithm(steps: Steps, theta: np.ndarray, h: float) -> np.ndarray | None:
    """The drift [n, p] whose increment over a step h is h `theta`, on the principal branch, if that is real."""
    n, scale = steps.n, steps.scale[: steps.n]
    change = h * theta[:, :n] * scale / scale[:, None]
    values = 1 + np.linalg.eigvals(change)
    if _on_cut(values).any():
        return None
    if np.linalg.norm(change) < 0.5:  # Pade's approximant is exact to rounding here, and several times faster
        nodes, weights = gauss(10)
        inverse_mean = np.tensordot(weights, np.linalg.inv(np.eye(n) + nodes[:, None, None] * change), 1)
    else:
        exponent = linalg.logm(np.eye(n) + change).real
        inverse_mean = np.linalg.inv(increment(np.hstack([exponent, np.eye(n)]))[:, n:])
    return scale[:, None] * (inverse_mean @ (theta / scale[:, None]))


def _on_cut(values: np.ndarray) -> np.ndarray:
    """Which eigenvalues are 0 or negative, to rounding."""
    return (np.abs(values) < 1e-12) | ((values.real < 0) & (np.abs(values.imag) < 1e-7 * np.abs(values)))


def _through_logarithm(change: np.ndarray, noise: np.ndarray, root: np.ndarray) -> np.ndarray:
    """The variances [n, p] of log(I + D), if the error of D = `change` has covariance `noise` kron (root root').

    The derivative is dD -> int_0^1 P dD P ds with P = (I + s D)^-1. Each node of a quadrature gives a Kronecker
    product, so no matrix with (n p)^2 entries is formed. The poles of P set how many nodes it takes.
    """
    n, p = change.shape
    values = np.linalg.eigvals(change[:, :n]).astype(complex)
    poles = -2 / values[np.abs(values) > 1e-3] - 1
    decay = np.arccosh(poles).real.min(initial=5.0)
    nodes, weights = gauss(math.ceil(6 / max(decay, 0.02)))
    resolvent = np.linalg.inv(np.eye(p) + nodes[:, None, None] * np.vstack([change, np.zeros((p - n, p))]))
    left = (weights[:, None, None] * resolvent[:, :n, :n]).transpose(1, 0, 2)
    right = (resolvent.mT @ root).transpose(1, 0, 2)
    return np.maximum((left @ noise @ left.mT).reshape(n, -1) @ (right @ right.mT).reshape(p, -1).T, 0.0)
