"""A fit that sets jumps aside."""

from __future__ import annotations

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxlc.learning.estimators.base import Estimator
from jaxlc.learning.estimators.ridge import Ridge
from jaxlc.learning.state import State, regularised_solve
from jaxlc.model import validation as check
from jaxlc.model.functions import replace, varies
from jaxlc.model.jumps import CompoundPoisson, VarianceGamma
from jaxlc.numerics.dense import weighted_squares
from jaxlc.numerics.xla import stored
from jaxlc.simulation.statistics import Screen, Statistics

_JUMP_SHARE = 1e-3  # of the jumps' covariance that joins the diffusion's as the yardstick, which may be singular
_LEAST_PRIOR = 10.0  # the known compensator counts for at least this many episodes, which settles it on the simplex
_ATOMS = 256  # points that stand for the law of the jumps


class JumpRobust(Estimator):
    """Fit `estimator` to the steps whose increment is within reach of the diffusion.

    The steps that remain carry the compensator's drift without the jumps that it compensates. That known drift is
    removed, and an intercept takes up what the jumps too small to be noticed leave. A step whose increment the
    model cannot yet predict to within the diffusion's scale is kept as it is, so a poor guess is never locked in.

    Args:
        estimator: the fit of what is kept; pooled `Ridge` by default.
        threshold: a step is set aside if its residual exceeds sqrt(n) + threshold standard deviations of the diffusion.
    """

    extra_regressors: ClassVar[int] = 1
    estimator: Estimator
    threshold: Array

    def __init__(self, estimator: Estimator | None = None, threshold: Any = 3.0) -> None:
        if estimator is not None and (not isinstance(estimator, Estimator) or estimator.extra_regressors):
            raise TypeError(f"estimator must be a plain estimator, such as Ridge(), but got {estimator!r:.60}")
        self.estimator = Ridge() if estimator is None else estimator
        self.threshold = check.magnitude("threshold", threshold)

    def check(self, n: int, k: int) -> None:
        self.estimator.check(n, k)

    def penalty(self, state: State) -> Array:
        return self.estimator.penalty(state)

    def known_entries(self) -> Array | None:
        return self.estimator.known_entries()

    def screen(self, state: State) -> _Threshold:
        problem, jumps = state.problem, state.problem.dynamics.jumps
        n, dt, total = problem.n, problem.dt, state.scales.noise
        if problem.dynamics.controlled:  # no action's noise is larger than their sum
            diffusion = problem.k * (total - (0 if jumps is None else jumps.covariance()))[None]
        else:
            middles = problem.times[: problem.steps if varies(problem.dynamics) else 1] + dt / 2
            diffusion = jax.vmap(problem.dynamics.diffusion_covariance)(middles)
        yardstick = (diffusion + _JUMP_SHARE * total[None]) * dt
        metric = jax.vmap(lambda matrix: regularised_solve(matrix, jnp.zeros(n), jnp.eye(n)))(yardstick)
        rate = jumps.rate if isinstance(jumps, CompoundPoisson) else float(isinstance(jumps, VarianceGamma))
        drift = jnp.zeros(n) if jumps is None else -rate * dt * jumps.marks.moments()[0]
        excess = dt * (metric * total[None]).sum((1, 2))[:, None, None]
        doubt = dt * excess * state.uncertainty(self.penalty(state))[None]
        return _Threshold(metric, n**0.5 + self.threshold, drift, doubt, jnp.sqrt(jnp.clip(excess / n, 1.0, 100.0)))

    def fit(self, state: State, latest: Statistics) -> Array:
        prior = self._intercept_prior(state)

        def without_intercept(statistics: Statistics) -> Statistics:
            gram, cross = statistics
            share = gram[:-1, -1:] / (gram[-1, -1] + prior)
            return Statistics(gram[:-1, :-1] - share * gram[-1:, :-1], cross[:-1] - share * cross[-1:])

        return self.estimator.fit(replace(state, pooled=without_intercept(state.pooled)), without_intercept(latest))

    def _intercept_prior(self, state: State) -> Array:
        """How long one must watch before the drift of the jumps that may go unnoticed stands out from the diffusion."""
        problem, screen = state.problem, self.screen(state)
        if problem.dynamics.jumps is None:
            return jnp.array(jnp.inf)
        sizes, rates = problem.dynamics.jumps.atoms(_ATOMS)
        lengths = jnp.sqrt(weighted_squares(screen.metric, sizes[None])).min(0)
        unnoticed = jnp.where(lengths < screen.limit + 3, lengths, screen.limit / _ATOMS)
        time = jnp.maximum(1 / (problem.dt * (rates * unnoticed).sum() ** 2), _LEAST_PRIOR * problem.horizon)
        return time * (screen.boost**2).mean()


class _Threshold(Screen):
    metric: Array  # [steps, n, n]: the inverse covariance of a step's diffusion
    limit: Array  # the longest residual that is kept, in that metric
    drift: Array  # [n]: the compensator's, over a step
    doubt: Array  # [steps, n + k, n + k]: z' doubt z is the mean square of the model's own error, in that metric
    boost: Array  # [steps, 1, 1]: scales a screened step, which is that much less noisy than one with its jumps

    def __call__(self, z: Array, residual: Array) -> tuple[Array, Array]:
        screened = (weighted_squares(self.doubt, z) < 1)[:, None]
        residual = jnp.where(screened, residual - self.drift[None, :, None], residual)
        kept = (weighted_squares(self.metric, residual) <= self.limit**2)[:, None]
        weight = stored(jnp.where(screened, kept.astype(z.dtype) * self.boost, 1.0))
        return weight * jnp.concatenate([z, screened.astype(z.dtype)], axis=1), weight * residual
