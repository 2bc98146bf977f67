"""Algorithm 1 on an LQ problem in NumPy and SciPy, around a rollout from one of the other baselines."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.linalg

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
RIDGE = 0.015

# From gains [runs, steps, k, n], a batch size and a seed: each run's sum of Z Z' dt and sum of Z dX'.
Rollout = Callable[[np.ndarray, int, int], tuple[np.ndarray, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Chain:
    """The paper's chain with n states, the first k of them driven: Q = I / 10, R = sigma = I and x0 = 0.

    Jumps N(0, jump_std^2 I) arrive at `rate`.
    """

    n: int = 3
    k: int = 3
    rate: float = 0.0
    jump_std: float = 0.5
    steps: int = 100
    horizon: float = 1.5
    q: float = 0.1
    dtype: Any = np.float64

    @property
    def dt(self) -> float:
        return self.horizon / self.steps

    @property
    def theta(self) -> np.ndarray:
        """(A, B) side by side."""
        A = scipy.linalg.toeplitz(np.append([1.01, 0.01], np.zeros(self.n))[: self.n])
        return np.hstack([A, np.eye(self.n, self.k)]).astype(self.dtype)

    @property
    def guess(self) -> np.ndarray:
        """(A0, B0) side by side; for n = 3, the paper's."""
        A0, B0 = np.random.RandomState(1).randn(2, self.n, self.n) * (3 / self.n) ** 0.5
        return np.hstack([A0, B0[:, : self.k]]).astype(self.dtype)

    def problem(self) -> Any:
        """The same problem for jaxlc."""
        import jaxlc as lc

        jumps = lc.CompoundPoisson(self.rate, lc.marks.Normal(0.0, self.jump_std**2)) if self.rate else None
        A, B = np.hsplit(self.theta, [self.n])
        dynamics = lc.Dynamics(A, B, 1.0, jumps=jumps)
        return lc.Problem(dynamics, lc.Cost(self.q, 1.0), self.horizon, steps=self.steps, scheme="euler")


def doubling(first: int, phases: int) -> list[int]:
    """Algorithm 1's batches."""
    return [first << phase for phase in range(phases)]


def riccati(chain: Chain, theta: np.ndarray, steps: int) -> np.ndarray:
    """P [models, steps + 1, n, n] for the models theta [models, n, n + k], by the Hamiltonian's matrix exponential."""
    n = chain.n
    A, B = theta[..., :n], theta[..., n:]
    generator = np.empty((len(theta), 2 * n, 2 * n), theta.dtype)
    generator[:, :n, :n], generator[:, n:, :n] = -A.mT, B @ B.mT
    generator[:, :n, n:], generator[:, n:, n:] = chain.q * np.eye(n), A
    flow = scipy.linalg.expm(generator * (chain.horizon / steps))  # the transpose of the usual one
    upper, lower = np.ascontiguousarray(flow[:, :n]), np.ascontiguousarray(flow[:, n:])
    P = np.zeros((steps + 1, len(theta), n, n), theta.dtype)
    for i in range(steps, 0, -1):
        both = upper + P[i] @ lower
        P[i - 1] = np.linalg.solve(both[..., :n], both[..., n:])
    return P.swapaxes(0, 1)


def gains(chain: Chain, theta: np.ndarray, steps: int) -> np.ndarray:
    """The optimal K [models, steps + 1, k, n]."""
    return -theta[:, None, :, chain.n :].mT @ riccati(chain, theta, steps)


def cost(chain: Chain, K: np.ndarray) -> np.ndarray:
    """J [models] of the gains K [models, 2 steps + 1, k, n], by Runge-Kutta on the second moment."""
    A, B = np.hsplit(chain.theta, [chain.n])
    eye, h = np.eye(chain.n, dtype=K.dtype), chain.horizon / (K.shape[1] // 2)
    noise = (1 + chain.rate * chain.jump_std**2) * eye
    drift, weight = (np.ascontiguousarray(x.swapaxes(0, 1)) for x in (A + B @ K, chain.q * eye + K.mT @ K))
    moment, total = np.zeros_like(drift[0]), np.zeros(len(K))
    for i in range(0, len(drift) - 1, 2):
        stage, change = moment, 0
        for node, share, ahead in (i, 1, 0.5), (i + 1, 2, 0.5), (i + 1, 2, 1.0), (i + 2, 1, 0.0):
            moved = drift[node] @ stage
            slope = moved + moved.mT + noise
            total += share * np.einsum("rij,rij->r", weight[node], stage)
            change = change + share * slope
            stage = moment + ahead * h * slope if ahead else stage
        moment = moment + h / 6 * change
    return total * h / 12


def study(
    chain: Chain, rollout: Rollout, batches: Sequence[int], runs: int, seed: int = 0, pooled: bool = False
) -> dict[str, np.ndarray]:
    """The errors, gap and regret [runs, phases] of greedy least squares, on the last phase or `pooled`."""
    n, truth, p = chain.n, chain.theta, chain.n + chain.k
    optimum = cost(chain, gains(chain, truth[None], 2 * chain.steps))[0]
    theta, gram, cross = np.repeat(chain.guess[None], runs, 0), 0.0, 0.0
    gap, error_A, error_B = np.empty((3, runs, len(batches)))
    for phase, batch in enumerate(batches):
        K = gains(chain, theta, 2 * chain.steps)
        gap[:, phase] = cost(chain, K) - optimum
        for error, part in (error_A, np.s_[..., :n]), (error_B, np.s_[..., n:]):
            error[:, phase] = np.linalg.norm((theta - truth)[part], axis=(1, 2)) / np.linalg.norm(truth[part])
        sums = rollout(np.ascontiguousarray(K[:, :-1:2]), batch, seed << 20 | phase)
        gram, cross = (gram + sums[0], cross + sums[1]) if pooled else sums
        theta = np.linalg.solve(gram + RIDGE * np.eye(p), cross).mT.astype(chain.dtype)
    regret = np.cumsum(gap * np.asarray(batches), axis=1)
    return {"error_A": error_A, "error_B": error_B, "gap": gap, "regret": regret, "optimal_cost": optimum}
