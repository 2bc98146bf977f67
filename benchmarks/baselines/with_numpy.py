"""Episodes in NumPy, vectorised over as many as stay in the cache, and on every core."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from benchmarks.baselines.lq import CORES, Chain, Rollout

_CACHED = 24576  # state coordinates to step at a time
_POOLS = ThreadpoolController()


def on_every_core(function: Callable[[Any], Any], jobs: Sequence[Any], cores: int = CORES) -> list[Any]:
    """`map` over threads, each with a single-threaded BLAS. NumPy and Numba's kernels release the GIL."""
    if min(cores, len(jobs)) == 1:
        return [function(job) for job in jobs]
    with _POOLS.limit(limits=1, user_api="blas"), ThreadPoolExecutor(cores) as pool:
        return list(pool.map(function, jobs))


def shares(total: int, parts: int) -> list[int]:
    """`total` cut into at most this many nearly equal parts."""
    return [size for part in range(parts) if (size := (total + part) // parts)]


def noise(chain: Chain, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """One step's noise [..., n, episodes]."""
    w = rng.standard_normal(shape, chain.dtype)
    if chain.rate:
        counts = rng.poisson(chain.rate * chain.dt, (*shape[:-2], 1, shape[-1])).astype(chain.dtype)
        w *= np.sqrt(chain.dt + chain.jump_std**2 * counts)  # a sum of normals is normal
    else:
        w *= chain.dt**0.5
    return w


def rollout(chain: Chain, cores: int = CORES) -> Rollout:
    """The sums of a batch for each run."""
    n, p, step = chain.n, chain.n + chain.k, chain.theta * chain.dt

    def sums(K: np.ndarray, batch: int, seed: Sequence[int]) -> np.ndarray:
        rng, total = np.random.default_rng(seed), np.zeros((len(K), p, p + n))
        both = np.zeros((len(K), p + n, batch), chain.dtype)
        x, a, z, dx = both[:, :n], both[:, n:p], both[:, :p], both[:, p:]
        for i in range(chain.steps):
            np.matmul(K[:, i], x, out=a)
            np.matmul(step, z, out=dx)
            dx += noise(chain, rng, x.shape)
            total[..., :p] += z @ z.mT
            total[..., p:] += z @ dx.mT
            x += dx
        return total

    def play(K: np.ndarray, batch: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        group = max(1, _CACHED // (batch * n))
        pieces = shares(batch, max(batch // max(_CACHED // n, 1024), cores if len(K) == 1 and batch > 512 else 1))
        jobs = [(first, part) for first in range(0, len(K), group) for part in range(len(pieces))]
        found = on_every_core(lambda job: sums(K[job[0] : job[0] + group], pieces[job[1]], (seed, *job)), jobs, cores)
        total = np.zeros((len(K), p, p + n))
        for (first, _), part in zip(jobs, found):
            total[first : first + group] += part
        return total[..., :p] * chain.dt, total[..., p:]

    return play


def simulate(
    chain: Chain, policy: Callable[[int, np.ndarray], np.ndarray], episodes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """States, actions and costs under `policy(step, x [n, m]) -> a [k, m]`, as views with the episodes first."""
    A, B = np.hsplit(chain.theta * chain.dt, [chain.n])
    x = np.zeros((chain.steps + 1, chain.n, episodes), chain.dtype)
    a, cost = np.empty((chain.steps, chain.k, episodes), chain.dtype), np.empty(episodes)
    ends = np.cumsum([0, *shares(episodes, max(1, episodes // max(_CACHED // chain.n, 512)))])

    def fill(part: int) -> None:
        rng, own = np.random.default_rng(part), np.s_[..., ends[part] : ends[part + 1]]
        xs, us = x[own], a[own]
        for i in range(chain.steps):
            us[i] = policy(i, xs[i])
            xs[i + 1] = xs[i] + A @ xs[i] + B @ us[i] + noise(chain, rng, xs[i].shape)
        squares = chain.q * np.einsum("tim,tim->m", xs[:-1], xs[:-1]) + np.einsum("tim,tim->m", us, us)
        cost[own] = squares * chain.dt / 2

    on_every_core(fill, range(len(ends) - 1))
    return np.moveaxis(x, -1, 0), np.moveaxis(a, -1, 0), cost


def neural_policy(chain: Chain, plan: Any) -> Callable[[int, np.ndarray], np.ndarray]:
    """A `NeuralPlan` for B = R = I and actions between -1 and 1, with all that is fixed in a step multiplied out."""
    from jaxlc.planning.neural.network import LINEAR_CLOCKS, clocks

    W, bc, U, ed, L = (np.asarray(weights, float) for weights in plan.network)
    (width, n), inverse = W.shape, np.asarray(plan.frame.inverse, float)
    W, U, back = W / n**0.5, U / width**0.5, -float(plan.frame.gain) * inverse.T
    tables = []
    for i, clock in enumerate(np.asarray(clocks(np.arange(chain.steps) / chain.steps), float).T):
        (b, c), (e, d) = np.split(bc @ clock[:, None], 2), np.split(ed @ clock[:, None], 2)
        centre, slopes = np.asarray(plan.frame.centre[i], float)[:, None], np.asarray(plan.slopes[i], float)
        linear = clock[:LINEAR_CLOCKS] @ L[:, : LINEAR_CLOCKS * n].reshape(n, -1, n) @ inverse / n**0.5
        offset = back @ (L[:, LINEAR_CLOCKS * n :] @ clock[:, None] - linear @ centre) - slopes[:, -1:]
        first = W @ inverse, b - W @ inverse @ centre, U, e - 2 * U.sum(1, keepdims=True), 3 * U.T * d.T
        last = c * (n / width) ** 0.5, back @ W.T, back @ linear - slopes[:, :-1], offset
        tables.append([table.astype(np.float32) for table in (*first, *last)])  # the plan's own precision

    def act(i: int, x: np.ndarray) -> np.ndarray:
        W, b, U, e, mixers, c, out, K, offset = tables[i]
        x = x.astype(np.float32, copy=False)
        u = W @ x + b
        s = np.sqrt(1 + u * u)
        v = U @ s + e
        v /= np.sqrt(1 + v * v)
        u /= s
        u *= mixers @ v + c
        return np.clip(out @ u + K @ x + offset, -1, 1)

    return act
