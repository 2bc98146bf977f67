"""Ridge regression, on one phase or on all."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxlc.learning.estimators.base import Estimator
from jaxlc.learning.state import State, regularised_solve, restricted_solve
from jaxlc.model import validation as check
from jaxlc.simulation.statistics import Statistics

_CENTRES = ("zero", "guess", "last")


class Ridge(Estimator):
    """theta' = (sum Z Z' dt + ridge)^-1 (sum Z (dX - b dt)' + ridge centre').

    Args:
        ridge: a number, or one for each of the n + k regressors. By default it follows the problem's units.
        pooled: use every phase so far, rather than the last alone.
        centre: what the ridge shrinks towards: "zero", "guess", the "last" estimate, or a pair (A, B).
        known: a pair of boolean masks, for A and for B, of the entries that keep their value in the guess.
            Exploration spends nothing on them.
    """

    ridge: Array | None
    prior: Array | None
    known: Array | None
    pooled: bool = eqx.field(static=True)
    centre: str = eqx.field(static=True)

    def __init__(self, ridge: Any = None, *, pooled: bool = True, centre: Any = "guess", known: Any = None) -> None:
        self.ridge = None if ridge is None else check.positive("ridge", ridge, zero=True)
        self.pooled = bool(pooled)
        self.prior = None if isinstance(centre, str) else _side_by_side("centre", centre)
        self.centre = check.choice("centre", centre, _CENTRES) if self.prior is None else "given"
        self.known = None if known is None else _side_by_side("known", known)

    def check(self, n: int, k: int) -> None:
        if self.ridge is not None:
            check.conform("ridge", self.ridge, (n + k,))
        for name, pair in ("centre", self.prior), ("known", self.known):
            if pair is not None and pair.shape != (n, n + k):
                raise ValueError(
                    f"{name} must be a pair of shapes ({n}, {n}) and ({n}, {k}), but joins to {pair.shape}"
                )

    def penalty(self, state: State) -> Array:
        return super().penalty(state) if self.ridge is None else jnp.broadcast_to(self.ridge, state.guess.shape[1:])

    def known_entries(self) -> Array | None:
        return None if self.known is None else self.known != 0

    def normal_equations(self, state: State, latest: Statistics) -> tuple[Array, Array, Array]:
        """The gram matrix, the ridge and the right-hand side [n + k, n] that the change in theta solves."""
        gram, cross = state.pooled if self.pooled else latest
        ridge = self.penalty(state)
        centre: Any = {"zero": 0.0, "guess": state.guess, "last": state.theta, "given": self.prior}[self.centre]
        return gram, ridge, cross + ridge[:, None] * (centre - state.theta).T

    def fit(self, state: State, latest: Statistics) -> Array:
        gram, ridge, right = self.normal_equations(state, latest)
        if self.known is None:
            return state.theta + regularised_solve(gram, ridge, right).T

        def row(free: Array, right: Array) -> Array:
            return restricted_solve(free, gram, ridge, right[:, None])[:, 0]

        return state.theta + jax.vmap(row)(self.known == 0, right.T)


def _side_by_side(name: str, pair: Any) -> Array:
    """A pair of matrices, for A and for B, as one [n, n + k]."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair of matrices, one for A and one for B, but got {pair!r:.60}")
    A, B = (check.real(name, matrix) for matrix in pair)
    if A.ndim != 2 or A.shape[0] != A.shape[1] or B.size % len(A):
        raise ValueError(f"{name} must be a pair of shapes (n, n) and (n, k), but has {A.shape} and {B.shape}")
    return check.library((A, B)).concatenate([A, B.reshape(len(A), -1)], axis=1)
