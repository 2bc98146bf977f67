"""Episodes in fused Numba loops, compiled for the problem's sizes, and on every core."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from benchmarks.baselines.lq import CORES, Chain, Rollout
from benchmarks.baselines.with_numpy import on_every_core, shares

kernel = numba.njit(nogil=True, fastmath=True)
inlined = numba.njit(nogil=True, fastmath=True, inline="always")


def _step(chain: Chain) -> Any:
    """A function that fills dx from z = (x, a), and returns the time of the next jump."""
    n, p, dt, root, theta = chain.n, chain.n + chain.k, chain.dt, chain.dt**0.5, chain.theta * chain.dt
    rate, variance = chain.rate, chain.jump_std**2
    rare, frequent = 0 < rate * dt < 1, rate * dt >= 1

    @inlined
    def step(z: np.ndarray, dx: np.ndarray, i: int, arrival: float, rng: np.random.Generator) -> float:
        spread = root
        if frequent:
            spread = np.sqrt(dt + variance * rng.poisson(rate * dt))
        while rare and arrival < (i + 1) * dt:
            spread = np.sqrt(spread**2 + variance)
            arrival += rng.exponential(1 / rate)
        for row in range(n):
            drift = 0.0
            for column in range(p):
                drift += theta[row, column] * z[column]
            dx[row] = drift + spread * rng.standard_normal()
        return arrival

    return step


def linear(chain: Chain) -> Any:
    """A function that fills in the action of z = (x, a) from gains [steps, k, n]."""
    n, k = chain.n, chain.k

    @inlined
    def act(K: np.ndarray, i: int, z: np.ndarray) -> None:
        for row in range(k):
            action = 0.0
            for column in range(n):
                action += K[i, row, column] * z[column]
            z[n + row] = action

    return act


def rollout(chain: Chain) -> Rollout:
    """The sums of a batch for each run. A single run's batch is shared among the cores."""
    n, p, steps, rate = chain.n, chain.n + chain.k, chain.steps, chain.rate
    act, step = linear(chain), _step(chain)

    @kernel
    def sums(K: np.ndarray, batch: int, rng: np.random.Generator, grams: np.ndarray, crosses: np.ndarray) -> None:
        for run in range(len(K)):
            gains, gram, cross, z, dx = K[run], np.zeros((p, p)), np.zeros((p, n)), np.zeros(p), np.zeros(n)
            for _ in range(batch):
                z[:] = 0.0
                arrival = rng.exponential(1 / rate) if rate else np.inf
                for i in range(steps):
                    act(gains, i, z)
                    arrival = step(z, dx, i, arrival, rng)
                    for row in range(p):
                        for column in range(p):
                            gram[row, column] += z[row] * z[column]
                        for column in range(n):
                            cross[row, column] += z[row] * dx[column]
                    for row in range(n):
                        z[row] += dx[row]
            grams[run], crosses[run] = gram, cross

    def play(K: np.ndarray, batch: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        pieces, ends = shares(batch, max(1, CORES // len(K))), np.cumsum([0, *shares(len(K), CORES)])
        grams, crosses = np.empty((len(pieces), len(K), p, p)), np.empty((len(pieces), len(K), p, n))

        def job(which: tuple[int, int]) -> None:
            piece, runs = which[0], slice(ends[which[1]], ends[which[1] + 1])
            sums(
                K[runs], pieces[piece], np.random.default_rng([seed, *which]), grams[piece, runs], crosses[piece, runs]
            )

        on_every_core(job, list(np.ndindex(len(pieces), len(ends) - 1)))
        return grams.sum(0) * chain.dt, crosses.sum(0)

    return play


def simulator(chain: Chain, act: Any) -> Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """A function from a policy's table, which `act` reads, and a number of episodes to states, actions and costs."""
    n, k, steps, rate, q, dt, step = chain.n, chain.k, chain.steps, chain.rate, chain.q, chain.dt, _step(chain)

    @kernel
    def fill(table: np.ndarray, rng: np.random.Generator, x: np.ndarray, a: np.ndarray, cost: np.ndarray) -> None:
        z, dx = np.zeros(n + k), np.zeros(n)
        for episode in range(len(x)):
            z[:], x[episode, 0], total = 0.0, 0.0, 0.0
            arrival = rng.exponential(1 / rate) if rate else np.inf
            for i in range(steps):
                act(table, i, z)
                arrival = step(z, dx, i, arrival, rng)
                for row in range(k):
                    a[episode, i, row] = z[n + row]
                    total += z[n + row] ** 2
                for row in range(n):
                    total += q * z[row] ** 2
                    z[row] += dx[row]
                    x[episode, i + 1, row] = z[row]
            cost[episode] = total * dt / 2

    def simulate(table: np.ndarray, episodes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        out = (
            np.empty((episodes, steps + 1, n), chain.dtype),
            np.empty((episodes, steps, k), chain.dtype),
            np.empty(episodes),
        )
        ends = np.cumsum([0, *shares(episodes, CORES if episodes > 100 else 1)])
        on_every_core(
            lambda part: fill(table, np.random.default_rng(part), *(y[ends[part] : ends[part + 1]] for y in out)),
            range(len(ends) - 1),
        )
        return out

    return simulate


def bilinear(low: float, spacing: float, points: int) -> Any:
    """A function that fills in one action for two states, from a table [steps, points, points] of clipped actions."""

    @inlined
    def act(table: np.ndarray, i: int, z: np.ndarray) -> None:
        u, v = (z[0] - low) / spacing, (z[1] - low) / spacing
        row, column = min(max(int(u), 0), points - 2), min(max(int(v), 0), points - 2)
        u, v = u - row, v - column
        near = table[i, row, column] + v * (table[i, row, column + 1] - table[i, row, column])
        far = table[i, row + 1, column] + v * (table[i, row + 1, column + 1] - table[i, row + 1, column])
        z[2] = min(max(near + u * (far - near), -1.0), 1.0)

    return act
