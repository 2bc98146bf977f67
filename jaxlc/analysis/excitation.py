"""Whether a policy explores by itself: lambda_min(E int Z Z' dt) > 0, for Z = (X, a)."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.evaluation.affine import edges_for
from jaxlc.model import validation as check
from jaxlc.model.callables import as_policy
from jaxlc.model.functions import varying_parts
from jaxlc.model.policies import AffinePolicy, Policy
from jaxlc.model.problem import Problem, require_problem
from jaxlc.model.quadratic import tabulated
from jaxlc.model.timeline import edges_of, just_after, subdivided, timeline_of
from jaxlc.numerics.batching import lanewise
from jaxlc.numerics.compiling import fresh
from jaxlc.numerics.dense import matmul
from jaxlc.numerics.doubling import linear_flow
from jaxlc.numerics.mesh import Mesh, quadrature_weights
from jaxlc.numerics.moments import HALVES
from jaxlc.planning.dispatch import plan
from jaxlc.simulation.gains import gain_table
from jaxlc.simulation.paths import simulate

THRESHOLD = 1e-5  # of the score; float32 cannot tell a smaller one from 0
_SAMPLED_NUMBERS = 2**22  # the default sample holds at most this many

# Each half of the horizon is refined towards its end: a fast loop forgets its start, and gains bend near T.
_HALF = Mesh(32, depth=14)
_EDGES = tuple(np.concatenate([1 - _HALF.nodes[::-4], 1 + _HALF.nodes[4::4]]) / 2)


@dataclasses.dataclass(frozen=True, eq=False)
class SelfExploration:
    """How well one episode of a policy excites every direction of Z = (X, a).

    Attributes:
        smallest: lambda_min of `gram`, the quantity in the paper's assumption. It depends on the units.
        score: the same with each entry of Z measured in its own standard deviations and time in horizons, so that it
            does not. It is near 1 if the entries vary independently, and 0 if one is a combination of the others.
        spectrum: all the eigenvalues in those units, in increasing order, [n + k].
        gram: E int Z Z' dt, [n + k, n + k].
        direction: the combination of Z that is excited least, [n + k], with a largest entry of 1.
        states: n.
        episodes: how many were sampled; None if `gram` comes from the closed loop's moments.
    """

    smallest: float
    score: float
    spectrum: np.ndarray
    gram: np.ndarray
    direction: np.ndarray
    states: int
    episodes: int | None

    @property
    def explores(self) -> bool:
        """Whether the score is distinguishable from 0, so that greedy play can identify A and B."""
        return self.score > THRESHOLD

    def __repr__(self) -> str:
        method = "exact" if self.episodes is None else f"from {self.episodes:,} episodes"
        verdict = "explores by itself" if self.explores else "does not explore by itself"
        return f"{verdict}: lambda_min = {self.smallest:.3g}, unit-free score {self.score:.3g} ({method})"


def self_exploration(
    problem: Problem,
    policy: Policy | Callable[[Any, Any], Any] | None = None,
    *,
    key: Array | None = None,
    episodes: int | None = None,
) -> SelfExploration:
    """Check the assumption under which greedy least squares has sublinear regret. A constant gain fails it.

    An affine policy, such as an LQ plan, needs no sampling: the closed loop's moments are integrated in continuous
    time, jumps included. Any other is simulated on the problem's grid.

    Args:
        problem: the system.
        policy: by default, the optimal one.
        key: seeds the simulation.
        episodes: how many to simulate, if it comes to that. By default 1024, or fewer if they are long.
    """
    require_problem(problem)
    policy = as_policy(plan(problem) if policy is None else policy, problem)
    if policy.affine and not problem.dynamics.controlled:
        episodes = None
        mean, spread = _exact(problem, policy)
    else:
        fitting = _SAMPLED_NUMBERS // (problem.steps * (problem.n + problem.k))
        episodes = check.count("episodes", min(1024, max(16, fitting)) if episodes is None else episodes)
        paths = simulate(problem, policy, key=key, episodes=episodes)
        z = np.concatenate([np.asarray(paths.x)[:, :-1], paths.a], axis=2, dtype=float).reshape(
            -1, problem.n + problem.k
        )
        mean = z.mean(0)
        z -= mean
        spread = z.T @ z / len(z)
    if not np.isfinite(spread).all():
        raise FloatingPointError(f"the policy lets the state's variance overflow {jnp.result_type(float)}")

    second = spread + np.outer(mean, mean)
    size = np.sqrt(np.diagonal(spread).clip(0) + THRESHOLD * mean**2)
    size[size == 0] = 1.0
    values, vectors = np.linalg.eigh(second / np.outer(size, size))
    direction, horizon = vectors[:, 0] / size, float(problem.horizon)
    smallest = 0.0
    if values[0] > 1e-13 * values[-1]:  # through the inverse, which keeps the digits when units differ widely
        smallest = horizon / np.linalg.norm(vectors / np.sqrt(values) / size[:, None], 2) ** 2
    direction /= direction[np.argmax(np.abs(direction))]
    score = float(values[0]) if smallest else 0.0
    return SelfExploration(float(smallest), score, values.clip(0), horizon * second, direction, problem.n, episodes)


def _exact(problem: Problem, policy: Policy) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance of Z at a uniformly random time, in float64."""
    feedback, horizon, n = policy.feedback, problem.horizon, problem.n
    own = timeline_of(varying_parts(feedback), horizon)
    cuts = edges_of(horizon, horizon * np.array(_EDGES), edges_for(problem, feedback, own, tabulated_finely=True))
    edges = np.unique(np.asarray(cuts, float))
    widths = np.repeat(np.diff(edges) / 4, 4)
    weights = quadrature_weights(widths / float(horizon))
    found = _closed_loop(*fresh(problem, feedback, edges, widths))
    change, noise, K, mean, cov = (np.asarray(value, float) for value in found)
    means, covs = [np.append(mean, 1.0)], [cov]
    with np.errstate(over="ignore", invalid="ignore"):
        for flow, added in zip(change + np.eye(n + 1), noise):
            means.append(flow @ means[-1])
            covs.append(flow[:n, :n] @ covs[-1] @ flow[:n, :n].T + added)
        lift = np.concatenate([np.broadcast_to(np.eye(n, n + 1), (len(K), n, n + 1)), K], axis=1)
        z = (lift @ np.array(means[::2])[..., None])[..., 0]
        centred = z - weights @ z
        within = lift[..., :n] @ np.array(covs[::2]) @ lift[..., :n].mT
        return weights @ z, np.tensordot(weights, within, 1) + centred.T * weights @ centred


@jax.jit
def _closed_loop(problem: Problem, policy: AffinePolicy, edges: Array, widths: Array) -> tuple[Array, ...]:
    """The transitions of (x, 1) over each half of each interval, the gains at the nodes, and the start's moments.

    There are four intervals, of these `widths`, between each of the `edges` and the next.
    """
    times = subdivided(edges, 8)
    form, K = tabulated(problem, just_after(times), True), gain_table(policy, times, True, just_after(times))
    lengths = widths[:, None, None, None]
    triples = 2 * np.arange(len(widths))[:, None] + np.arange(3)

    def halves(values: Array) -> Array:
        values = jnp.broadcast_to(values, (len(times), *values.shape[1:]))[triples]
        mixed = lengths * (values[:, None] * np.array(HALVES)[None, :, :, None, None]).sum(2)
        return mixed.reshape(-1, *values.shape[2:])

    def flow(drift: Array, noise: Array) -> tuple[Array, Array]:
        found = linear_flow(drift, noise, jnp.zeros_like(noise), smooth=False)
        return found.change, found.covariance[:-1, :-1]

    drift, noise = halves(form.A + matmul(form.B, K)), halves(form.C)
    change, noise = jax.vmap(lambda *parts: lanewise(flow, *parts, size=problem.n + 1))(drift, noise)
    return change, noise, jnp.broadcast_to(K, (len(times), *K.shape[1:]))[::2], *problem.start_moments()
