"""The HJB equation of a one- or two-state `Case` by finite differences in NumPy, and a score for any policy.

Central differences in space, Heun's method in time at the stability limit, and jumps as one matrix an axis.
Nothing here uses jaxlc, so it also serves as an independent check.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.special import xlogy

if TYPE_CHECKING:
    from benchmarks.convex_cases import Case

Array = np.ndarray
HALF_WIDTH = 9.0
SNAPSHOTS = 200


def minimiser(case: Case, price: Array) -> Array:
    """argmin_a price'a + action_cost(a), with the actions on the first axis."""
    if case.entropy:
        weights = np.exp((price.min(0) - price) / case.entropy)
        return weights / weights.sum(0)
    a = np.clip((np.clip(price, -case.l1, case.l1) - price) / case.r, -case.box, case.box)
    if case.l2 or case.ball < np.inf:
        length = np.sqrt((a * a).sum(0)) + 1e-300
        a *= np.clip(length - case.l2 / case.r, 0, case.ball) / length
    return a


def action_cost(case: Case, a: Array) -> Array:
    """r|a|^2/2 + h(a) for allowed actions."""
    if case.entropy:
        return case.entropy * xlogy(a, a).sum(0)
    squared = (a * a).sum(0)
    return case.r / 2 * squared + case.l1 * np.abs(a).sum(0) + (case.l2 * np.sqrt(squared) if case.l2 else 0.0)


def allowed(case: Case, a: Array) -> bool:
    """Whether every action meets the constraints, to single precision."""
    if case.entropy:
        return bool(np.all(a >= 0) and np.allclose(a.sum(0), 1, atol=1e-5, rtol=0))
    return bool(np.all(np.abs(a) <= case.box + 1e-5) and np.all(np.linalg.norm(a, axis=0) <= case.ball + 1e-5))


class Solution(NamedTuple):
    """The optimal cost, and the prices [SNAPSHOTS + 1, k, *grid] from time 0 to the horizon."""

    case: Case
    spacing: float
    value: float
    prices: Array

    def price(self, t: float, x: Array) -> Array:
        """The prices [k, m] at the snapshot nearest to t, for columns x [n, m]."""
        return _multilinear(self.prices[round(t / self.case.horizon * SNAPSHOTS)], x, self.spacing)

    def __call__(self, t: float, states: Array) -> Array:
        """The optimal actions [m, k] for states [m, n]."""
        return minimiser(self.case, self.price(t, states.T)).T


def _multilinear(table: Array, x: Array, spacing: float) -> Array:
    position = x / spacing + table.shape[1] // 2
    cell = np.clip(np.floor(position), 0, table.shape[1] - 2).astype(int)
    total = np.zeros((len(table), x.shape[1]))
    for corner in np.ndindex((2,) * len(x)):
        offset = np.array(corner)[:, None]
        total += np.where(offset, position - cell, 1 + cell - position).prod(0) * table[:, *(cell + offset)]
    return total


def _stencil(size: int, weights: Any) -> Array:
    """The matrix of a centred stencil, for a function that goes on past both ends as a parabola."""
    reach = len(weights) // 2
    ghosts = np.linalg.solve(np.vander(np.arange(3.0)).T, np.vander(np.arange(-reach, 0.0), 3).T).T
    extended = np.pad(np.eye(size), ((reach, reach), (0, 0)))
    extended[:reach, :3], extended[-reach:, -3:] = ghosts, ghosts[::-1, ::-1]
    return sum(weight * extended[shift : shift + size] for shift, weight in enumerate(weights))


def solve(case: Case, spacing: float) -> Solution:
    """Solve on [-9, 9]^n with this distance between nodes."""
    n, half = case.n, round(HALF_WIDTH / spacing)
    size, B = 2 * half + 1, np.array(case.B)
    x = spacing * (np.indices((size,) * n) - half)
    drift = np.tensordot(case.A, x, 1) - case.jump_rate * case.jump_mean
    squared, variance = (x * x).sum(0), np.square(case.sigma)
    first, second = _stencil(size, [-0.5, 0, 0.5]) / spacing, _stencil(size, [1, -2, 1]) / spacing**2
    # Central differences leave the shortest waves undamped; a sixth difference damps them and little else.
    linear = _stencil(size, [(-1) ** j * math.comb(6, j) / 64 for j in range(7)]) / spacing
    if not variance.ndim:
        linear += variance / 2 * second
    if case.jump_rate:
        reach = math.ceil((abs(case.jump_mean) + 6 * case.jump_std) / spacing)
        density = np.exp(-(((spacing * np.arange(-reach, reach + 1) - case.jump_mean) / case.jump_std) ** 2) / 2)
        jump = _stencil(size, density / density.sum())

    def on_axes(matrix: Array, V: Array) -> list[Array]:
        return [matrix @ V] if n == 1 else [matrix @ V, V @ matrix.T]

    def rate(V: Array) -> tuple[Array, Array]:
        gradient = np.array(on_axes(first, V))
        price = (B.T @ gradient.reshape(n, -1)).reshape(-1, *V.shape)
        if variance.ndim:
            price += np.multiply.outer(variance / 2, sum(on_axes(second, V)))
        a = minimiser(case, price)
        change = case.q / 2 * squared + action_cost(case, a) + (price * a).sum(0) + (drift * gradient).sum(0)
        if case.jump_rate:
            change += case.jump_rate * ((jump @ V if n == 1 else jump @ V @ jump.T) - V)
        return change + sum(on_axes(linear, V)), price

    limit = 1.5 * n * variance.max() / spacing**2 + 2 * (np.abs(drift).sum(0).max() + 4) / spacing
    between = math.ceil(case.horizon * limit / SNAPSHOTS)
    dt, V, prices = case.horizon / (SNAPSHOTS * between), case.g / 2 * squared, []
    for step in range(SNAPSHOTS * between):
        slope, price = rate(V)
        if step % between == 0:
            prices.append(price)
        V = V + dt / 2 * (slope + rate(V + dt * slope)[0])
    prices.append(rate(V)[1])
    value = _multilinear(V[None], np.array(case.x0, float)[:, None], spacing).item()
    return Solution(case, spacing, value, np.array(prices[::-1]))


@functools.cache
def reference(case: Case) -> Solution:
    """A solution that is fine enough to score policies with."""
    return solve(case, 0.05 if case.n == 1 else 0.125)


def excess_cost(
    blocks: Sequence[Case], policy: Callable[[float, Array], Any], rotation: Array | None = None, episodes: int = 2000
) -> float:
    """J(policy) / J* - 1, as the mean integral of the policy's advantage. An action that is not allowed gives inf.

    The blocks, which share a horizon, run side by side as one problem. `policy(t, states)` maps the states
    [episodes, n], multiplied by `rotation` if it is given, to actions [episodes, k].
    """
    rng, dt, gap = np.random.default_rng(1), blocks[0].horizon / SNAPSHOTS, 0.0
    states = [np.outer(case.x0, np.ones(episodes)) for case in blocks]
    for t in dt * np.arange(SNAPSHOTS):
        seen = np.vstack(states) if rotation is None else rotation @ np.vstack(states)
        actions = np.split(np.asarray(policy(t, seen.T), float).T, np.cumsum([case.k for case in blocks]))
        for case, x, a in zip(blocks, states, actions):
            if not allowed(case, a):
                return math.inf
            price = reference(case).price(t, x)
            best = minimiser(case, price)
            gap += dt * np.mean((price * (a - best)).sum(0) + action_cost(case, a) - action_cost(case, best))
            jumps = rng.poisson(case.jump_rate * dt, episodes)
            diffusion = np.square(case.sigma) @ a if np.ndim(case.sigma) else case.sigma**2
            x += dt * (case.A @ x + case.B @ a) + case.jump_mean * (jumps - case.jump_rate * dt)
            x += np.sqrt(diffusion * dt + jumps * case.jump_std**2) * rng.standard_normal(x.shape)
    return float(gap / sum(reference(case).value for case in blocks))
