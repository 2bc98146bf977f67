"""How the least-squares estimator's error concentrates as the batch grows, and what heavy-tailed jumps do to that."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.analysis.slopes import log_log_slope
from jaxlc.learning.state import regularised_solve
from jaxlc.model import validation as check
from jaxlc.model.callables import as_policy
from jaxlc.model.functions import replace, varies
from jaxlc.model.jumps import CompoundPoisson
from jaxlc.model.marks import Weibull
from jaxlc.model.policies import Policy
from jaxlc.model.problem import Problem, require_problem
from jaxlc.numerics.compiling import entry
from jaxlc.numerics.random import Stream, counters, key_or_default
from jaxlc.planning.dispatch import plan
from jaxlc.simulation.path_engine import MAX_BATCH, path_statistics
from jaxlc.simulation.rollout import tile_size
from jaxlc.simulation.scheme import discretise
from jaxlc.simulation.stability import require_enough_steps
from jaxlc.simulation.statistics import Mismatch, Statistics


@dataclasses.dataclass(frozen=True, eq=False)
class Concentration:
    """The estimator's errors over independent runs.

    Attributes:
        batches: how many episodes each estimate saw, [batches].
        errors: the Frobenius norm of the error in (A, B), [runs, batches]. Infinite where a run overflowed.
    """

    batches: np.ndarray
    errors: np.ndarray

    def quantile(self, level: Any) -> np.ndarray:
        """The error that a share `level` of the runs stay within, [batches], or [levels, batches]."""
        return np.quantile(self.errors, level, axis=0, method="inverted_cdf")

    def exponent(self, level: float = 0.5) -> float:
        """p in quantile = c batch^p, which tends to -1/2."""
        return float(log_log_slope(self.batches, self.quantile(level)))

    def __repr__(self) -> str:
        rows = [f"{'episodes':>10}{'median':>10}{'90%':>10}{'99%':>10}"]
        for batch, errors in zip(self.batches, self.quantile([0.5, 0.9, 0.99]).T):
            rows.append(f"{batch:>10,}" + "".join(f"{error:>10.3g}" for error in errors))
        overflowed = np.isinf(self.errors).any(1).sum()
        return "\n".join([f"Error of (A, B) over {len(self.errors):,} runs, of which {overflowed:,} overflowed", *rows])


def concentration(
    problem: Problem,
    policy: Policy | Callable[[Any, Any], Any] | None = None,
    *,
    batches: Sequence[int] = (4, 16, 64, 256),
    runs: int = 1000,
    ridge: float = 0.015,
    key: Array | None = None,
) -> Concentration:
    """The error of Algorithm 1's estimator on batches of episodes of one policy.

    A run's batches are nested: each adds episodes to the one before. Under `scheme="exact"` the error is that of the
    mean rates over a step, so it holds no bias from the step.

    Args:
        problem: the true system.
        policy: the one played; by default, the optimal one.
        batches: increasing numbers of episodes.
        runs: how many independent estimates to make for each.
        ridge: the estimator's, which shrinks towards 0.
        key: seeds the runs.
    """
    require_problem(problem)
    if varies(problem.dynamics.A, problem.dynamics.B):
        raise ValueError("A and B must be constant to be estimated, but depend on time")
    sizes = np.array([check.count("each of batches", batch, most=MAX_BATCH) for batch in np.ravel(batches)])
    if not len(sizes) or np.any(np.diff(sizes) <= 0):
        raise ValueError(f"batches must list increasing numbers of episodes, but got {batches!r:.60}")
    runs, penalty = check.count("runs", runs), check.magnitude("ridge", ridge)
    policy = as_policy(plan(problem) if policy is None else policy, problem)
    require_enough_steps(problem, policy)
    added = np.diff(sizes, prepend=0).astype(np.uint32)
    tile = tile_size(problem, max(16, int(sizes[-1]) // 8))
    errors = np.asarray(_errors(problem, policy, added, penalty, key_or_default(key), runs=runs, tile=tile), float)
    return Concentration(sizes, np.where(np.isnan(errors), np.inf, errors))


def jump_tails(problem: Problem, shapes: Sequence[float] = (2.0, 0.4), **options: Any) -> dict[str, Concentration]:
    """`concentration` with symmetric Weibull marks for the jumps, P(|mark| > r) = exp(-(r / scale)^shape).

    The rate and each state's variance stay the problem's, so only the tails differ. A shape of 2 is as light as a
    Gaussian, 1 is exponential, and less is heavier.

    Args:
        problem: one with `CompoundPoisson` jumps.
        shapes: of the Weibull laws.
        **options: as for `concentration`.
    """
    require_problem(problem)
    jumps = problem.dynamics.jumps
    if not isinstance(jumps, CompoundPoisson) or not jumps.rate > 0:
        raise ValueError("problem must have CompoundPoisson jumps at a positive rate, whose tails are then varied")
    variance = np.diagonal(np.asarray(jumps.covariance(), float)) / jumps.rate

    def with_tail(shape: float) -> Problem:
        unit = float(Weibull(shape).sized(1).moments()[1][0, 0])
        marks = Weibull(shape, np.sqrt(variance / unit)).sized(problem.n)
        return replace(problem, dynamics=replace(problem.dynamics, jumps=replace(jumps, marks=marks)))

    return {f"Weibull shape {shape:g}": concentration(with_tail(shape), **options) for shape in shapes}


@functools.partial(entry, static=("runs", "tile"))
def _errors(problem: Problem, policy: Policy, added: Array, ridge: Array, key: Array, runs: int, tile: int) -> Array:
    truth, p = discretise(problem), problem.n + problem.k
    theta = jnp.concatenate([truth.A[0], truth.B[0]], axis=1)

    def run(index: Array) -> Array:
        def add(total: Statistics, batch: tuple[Array, Array]) -> tuple[Statistics, Array]:
            stream = Stream.of(key).branch(index).branch(batch[0])
            latest = path_statistics(truth, policy, Mismatch.of(truth, truth), None, stream, (0, batch[1]), tile)
            total = jax.tree.map(jnp.add, total, latest)
            error = regularised_solve(total.gram, jnp.full(p, ridge), total.cross - ridge * theta.T)
            return total, jnp.linalg.norm(error)

        empty = Statistics(jnp.zeros((p, p)), jnp.zeros((p, problem.n)))
        return lax.scan(add, empty, (counters(added.shape), added))[1]

    return lax.map(run, counters((runs,)))
