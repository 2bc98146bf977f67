"""What a learner plays, given its estimate. Whatever exploring costs is counted in the regret."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxlc.learning.state import State
from jaxlc.model import validation as check
from jaxlc.model.policies import Dithered, Plan, Policy
from jaxlc.numerics.dense import apply, einsum, matmul, psd_factor
from jaxlc.numerics.random import Stream, counters

__all__ = ["Cautious", "Dither", "Exploration", "Greedy", "Phased", "Thompson"]

PlanFor = Callable[[Array], Plan]
_PATIENCE = 4.0  # an action counts as unexplored while its share of the prior variance exceeds this / sqrt(episodes)


class Exploration(eqx.Module):
    """Subclass this and write `policy`."""

    @abc.abstractmethod
    def policy(self, state: State, plan: PlanFor, ridge: Array, key: Array) -> Policy:
        """The policy for the next phase.

        Args:
            state: what the learner knows. `state.known` marks the entries of theta that need no exploring.
            plan: gives the optimal policy of a model theta [n, n + k].
            ridge: the estimator's, for `state.uncertainty(ridge)`.
            key: fresh in every phase.
        """

    def batches(self, scheduled: Iterator[int]) -> Iterator[int]:
        """The phases' sizes, given the schedule's."""
        return scheduled


class Greedy(Exploration):
    """No exploration: play the optimal policy of the estimate."""

    def policy(self, state: State, plan: PlanFor, ridge: Array, key: Array) -> Policy:
        return plan(state.theta)


def _price_scale(scale: Array | None, state: State, default: float) -> Array:
    return default * state.scales.price if scale is None else check.conform("scale", scale, (state.problem.k,))


def _informative(state: State) -> Array:
    """1 for each action [k] that could reveal an unknown entry, in its own column of B or in A, and else 0."""
    if state.known is None:
        return jnp.ones(state.problem.k)
    known_A, known_B = jnp.split(state.known, [state.problem.n], axis=1)
    return jnp.where(known_A.all() & known_B.all(0), 0.0, 1.0)


class Dither(Exploration):
    """Perturb the price B'Y at every step by normal noise of size `scale / (1 + episodes so far)^decay`.

    Args:
        scale: a number, or one for each action. By default it follows the problem's units.
        decay: 1/4 gives square-root regret when nothing else explores. At a kink dither costs more, and 1/2 is better.
    """

    scale: Array | None
    decay: Array

    def __init__(self, scale: Any = None, decay: Any = 0.25) -> None:
        self.scale = None if scale is None else check.positive("scale", scale, zero=True)
        self.decay = check.magnitude("decay", decay, zero=True)

    def policy(self, state: State, plan: PlanFor, ridge: Array, key: Array) -> Policy:
        scale = _price_scale(self.scale, state, 0.5) / (1 + state.episodes) ** self.decay
        return Dithered(plan(state.theta), jnp.diag(_informative(state) * scale), Stream.of(key))


class Thompson(Exploration):
    """Play the optimal policy of one model a phase, drawn from the Gaussian posterior with its spread times `scale`.

    Each row of theta is drawn given its known entries, which therefore keep their values.
    """

    scale: Array

    def __init__(self, scale: Any = 1.0) -> None:
        self.scale = check.magnitude("scale", scale, zero=True)

    def policy(self, state: State, plan: PlanFor, ridge: Array, key: Array) -> Policy:
        z = Stream.of(key).normal(counters(state.guess.shape), 0)
        noise = matmul(psd_factor(state.scales.noise), z)
        if state.known is None:
            error = matmul(noise, psd_factor(state.uncertainty(ridge)).T)
        else:
            error = einsum("ipq,iq->ip", jax.vmap(psd_factor)(state.row_uncertainties(ridge)), noise)
        return plan(state.theta + self.scale * error)


class Phased(Exploration):
    """Phased exploration with greedy exploitation (Szpruch, Treetanthiploet and Zhang, arXiv:2112.10264).

    Each greedy batch of the schedule follows a phase of `episodes` that only explore: they ignore the state and
    answer a random price, of size `scale`, at every step. By default that size follows the problem's units.
    """

    scale: Array | None
    episodes: int = eqx.field(static=True)

    def __init__(self, scale: Any = None, episodes: int = 1) -> None:
        self.scale = None if scale is None else check.positive("scale", scale)
        self.episodes = check.count("episodes", episodes)

    def batches(self, scheduled: Iterator[int]) -> Iterator[int]:
        for size in scheduled:
            yield self.episodes
            yield size

    def policy(self, state: State, plan: PlanFor, ridge: Array, key: Array) -> Policy:
        exploring = jnp.where(state.phase % 2 == 0, _informative(state), 0.0)
        scale = exploring * _price_scale(self.scale, state, 1.0)
        return Dithered(plan(state.theta), jnp.diag(scale), Stream.of(key), jnp.diag(1 - exploring))


class Cautious(Exploration):
    """The default: probe the actions whose effect is uncertain, and trust the plan only as far as that effect is known.

    Let U be the share of the prior's variance of B that the data leave. Prices are dithered with covariance U, in the
    problem's units. So dither fades like 1/N where the policy explores by itself, and like 1/sqrt(N) where it does not.
    If an action stays unexplored, as under an L1 cost, its dither grows until it is tried.

    The plan's price is halved in the first phase. Later it shrinks wherever the error in B, times the plan's gain,
    could change the closed loop's growth over the horizon by a factor of e or more.

    Known entries of B add nothing to U or to that error. So an action whose column is known is played as planned.

    Args:
        probe: the dither's size, relative to the price that draws a typical action.
        caution: how much that risk counts.
    """

    probe: Array
    caution: Array

    def __init__(self, probe: Any = 0.3, caution: Any = 0.5) -> None:
        self.probe = check.magnitude("probe", probe)
        self.caution = check.magnitude("caution", caution, zero=True)

    def policy(self, state: State, plan: PlanFor, ridge: Array, key: Array) -> Policy:
        problem, scales, greedy = state.problem, state.scales, plan(state.theta)
        n, horizon = problem.n, problem.horizon
        left, error = _uncertainty_of_B(state)
        shares = jnp.maximum(jnp.diagonal(left), 1e-30)
        size = jnp.minimum(self.probe * jnp.maximum(shares * jnp.sqrt(state.episodes) / _PATIENCE, 1), 2 / shares**0.5)

        nudges = jnp.concatenate([jnp.diag(scales.state), -jnp.diag(scales.state)], axis=1)
        actions = greedy.act(horizon / 4, problem.start_moments()[0][:, None] + nudges)
        gain = (actions[:, :n] - actions[:, n:]) / 2
        risk = horizon**2 * (gain * apply(error, gain)).sum()
        trust = (1 - shares / 2) / jnp.sqrt(1 + self.caution * jnp.where(state.phase > 0, risk, 0.0))
        return Dithered(greedy, (size * scales.price)[:, None] * psd_factor(left), Stream.of(key), jnp.diag(trust))


def _uncertainty_of_B(state: State) -> tuple[Array, Array]:
    """Two means [k, k] over the rows of B.

    Returns:
        The share of the prior's covariance that the data leave, over the entries that are not known.
        The covariance of a row's error, relative to the size of its state.
    """
    scales, n = state.scales, state.problem.n
    root = jnp.sqrt(scales.ridge[n:])
    noise = jnp.diagonal(scales.noise) / scales.state**2
    if state.known is None:
        covariance = state.uncertainty(scales.ridge)[n:, n:]
        return root[:, None] * covariance * root[None, :], noise.mean() * covariance
    covariances = state.row_uncertainties(scales.ridge)[:, n:, n:]
    unknown_rows = jnp.where(state.known[:, n:], 0.0, 1.0).sum(0)
    root /= jnp.sqrt(jnp.maximum(unknown_rows, 1.0))
    return root[:, None] * covariances.sum(0) * root[None, :], (noise[:, None, None] * covariances).mean(0)
