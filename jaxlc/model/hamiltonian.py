"""The minimiser phi of the Hamiltonian H(a) = price'a + f(t, x, a), and an action's advantage over it."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxlc.model.cost import Cost
from jaxlc.model.functions import at
from jaxlc.numerics.dense import apply, inner


def best_action(cost: Cost, t: Array, x: Array, price: Array) -> Array:
    """argmin_a price'a + f(t, x, a), [k, m], for columns x [n, m] and price [k, m]."""
    if cost.N is not None:
        price = price + apply(at(cost.N, t).T, cost.error(t, x))
    return -apply(jnp.linalg.inv(at(cost.R, t)), price)


def advantage(cost: Cost, t: Array, x: Array, a: Array, price: Array) -> Array:
    """H(a) - min H, [m]."""
    excess = a - best_action(cost, t, x, price)
    return inner(excess, apply(at(cost.R, t), excess)) / 2
