"""Costs of a plain LQ problem by SciPy's LSODA in float64, restarted at every break. It shares no code with jaxlc."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from scipy.integrate import solve_ivp

from benchmarks.ordinary_problems import Plain


def optimum(plain: Plain) -> tuple[float, np.ndarray]:
    """J*, and the optimal gain at time 0."""
    return _backwards(plain, None)


def cost_of(plain: Plain, K: np.ndarray) -> float:
    """The cost of the policy a = K x."""
    return _backwards(plain, K)[0]


def _backwards(plain: Plain, fixed: np.ndarray | None) -> tuple[float, np.ndarray]:
    """The cost to go is x'Px / 2 + q'x + v, under the `fixed` gain or else the best affine policy."""
    A, B, Q, R, C, n = plain.A, plain.B, plain.Q, plain.R, plain.covariance, len(plain.A)
    response, upper = -np.linalg.solve(R, B.T), np.triu_indices(n)

    def unpacked(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        P = np.empty((n, n))
        P[upper] = P.T[upper] = y[: -n - 1]
        return P, y[-n - 1 : -1]

    def slope(t: float, y: np.ndarray) -> np.ndarray:
        (P, q), target = unpacked(y), plain.aim * plain.aims(t)
        K, offset = (response @ P, response @ q) if fixed is None else (fixed, np.zeros(len(R)))
        closed, drift = A + B @ K, plain.push * plain.pushes(t) + B @ offset
        dP = closed.T @ P + P @ closed + Q + K.T @ R @ K
        dq = closed.T @ q + P @ drift - Q @ target + K.T @ R @ offset
        dv = q @ drift + (target @ Q @ target + offset @ R @ offset + np.vdot(C, P)) / 2
        return np.concatenate([dP[upper], dq, [dv]])

    target = plain.aim * plain.aims(plain.horizon)
    y = np.concatenate([plain.G[upper], -plain.G @ target, [target @ plain.G @ target / 2]])
    for end, start in pairwise(plain.breaks[::-1]):
        y = _across(slope, y, start, end)
    P, q = unpacked(y)
    return plain.x0 @ P @ plain.x0 / 2 + q @ plain.x0 + y[-1], response @ P


def _across(slope: Callable[[float, np.ndarray], np.ndarray], y: np.ndarray, start: float, end: float) -> np.ndarray:
    def inside(to_go: float, y: np.ndarray) -> np.ndarray:
        return slope(min(max(end - to_go, start + 1e-13 * end), end - 1e-13 * end), y)

    found = solve_ivp(inside, (0, end - start), y, "LSODA", t_eval=[end - start], rtol=1e-8, atol=1e-11)
    if not found.success:
        raise RuntimeError(f"the reference failed: {found.message}")
    return found.y[:, -1]
