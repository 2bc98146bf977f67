"""`simulate` under policies that the caller writes: for jaxlc on one state, and for NumPy on columns of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.baselines.lq import Chain
from benchmarks.rows.kernels import simulate_function
from benchmarks.rows.row import Row

_Function = Callable[[Any, Any], Any]  # of the library, NumPy or jax.numpy, and an array
_ACTIVATIONS: dict[str, _Function] = {
    "tanh": lambda xp, u: xp.tanh(u),
    "relu": lambda xp, u: xp.maximum(u, 0),
    "softplus": lambda xp, u: xp.log1p(xp.exp(u)),
    "sine": lambda xp, u: xp.sin(u),
}


def network(chain: Chain, hidden: tuple[int, ...], activation: str, episodes: int) -> Row:
    """A network with these hidden layers."""
    rng, sizes = np.random.default_rng(0), (chain.n, *hidden, chain.k)
    layers = [rng.normal(size=(rows, columns)) / columns**0.5 for columns, rows in itertools.pairwise(sizes)]

    def build(xp: Any, precision: str) -> _Function:
        *inner, last = (xp.asarray(layer, precision) for layer in layers)

        def policy(t: Any, x: Any) -> Any:
            for layer in inner:
                x = layer @ x  # which frees the last layer; with three alive, NumPy keeps fetching fresh memory
                x = _ACTIVATIONS[activation](xp, x)
            return last @ x

        return policy

    return simulate_function(f"network, {' x '.join(map(str, hidden))} {activation}", chain, build, episodes)


def radial_basis(chain: Chain, count: int, episodes: int) -> Row:
    """Gaussian bumps. NumPy expands the squared distances, so that it needs only a product."""
    rng = np.random.default_rng(0)
    tables = rng.normal(size=(count, chain.n)), rng.normal(size=(chain.k, count)) / count**0.5

    def build(xp: Any, precision: str) -> _Function:
        centres, weights = (xp.asarray(table, precision) for table in tables)
        if xp is not np:
            return lambda t, x: weights @ xp.exp(-((x[None] - centres) ** 2).sum(1))
        twice, squares = 2 * centres, (centres**2).sum(1, keepdims=True)
        return lambda t, x: weights @ np.exp(twice @ x - (x * x).sum(0) - squares)

    return simulate_function(f"radial basis of {count}", chain, build, episodes)


def formula(name: str, function: _Function, episodes: int) -> Row:
    """A function of four states with no weights."""
    return simulate_function(name, Chain(4, 4), lambda xp, _: lambda t, x: function(xp, x), episodes)


def rows() -> list[Row]:
    """More kinds of policy than the main table has room for."""
    return [
        network(Chain(3, 1), (64, 64), "tanh", 10_000),
        network(Chain(6, 2), (32, 32), "relu", 10_000),
        network(Chain(24, 8), (256, 256), "relu", 3000),
        network(Chain(2, 1), (16, 16), "softplus", 10_000),
        network(Chain(4, 4), (32,), "sine", 10_000),
        radial_basis(Chain(4, 4), 32, 10_000),
        formula("arctangent", lambda xp, x: -xp.arctan(x), 10_000),
        formula("fractional power", lambda xp, x: -xp.sign(x) * xp.abs(x) ** 0.7, 10_000),
        formula("sort", lambda xp, x: -xp.sort(x, axis=0), 10_000),
    ]
