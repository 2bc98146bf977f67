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
from jaxlc.model.functions import replace
from jaxlc.model.jumps import CompoundPoisson, VarianceGamma
from jaxlc.numerics.dense import apply, inner
from jaxlc.simulation.statistics import Screen, Statistics

_JUMP_SHARE = 1e-3  # of the jumps' covariance that joins the diffusion's as the yardstick, which may be singular
_INTERCEPT_PRIOR = 10.0  # the known compensator counts as much as this many episodes


class JumpRobust(Estimator):
    """Fit `estimator` to the steps whose increment is within reach of the diffusion.

    The steps that remain carry the compensator's drift without the jumps that it compensates. That known drift is
    removed, and a free intercept takes up what the jumps too small to be noticed leave. A step whose increment the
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
        self.threshold = check.scalar("threshold", check.positive("threshold", threshold))

    def check(self, n: int, k: int) -> None:
        self.estimator.check(n, k)

    def penalty(self, state: State) -> Array:
        return self.estimator.penalty(state)

    def screen(self, state: State) -> Screen:
        problem, jumps = state.problem, state.problem.dynamics.jumps
        n, dt, total = problem.n, problem.dt, state.scales.noise
        jump_noise = jnp.zeros((n, n)) if jumps is None else jumps.covariance()
        if problem.dynamics.controlled:
            diffusion = problem.k * (total - jump_noise)[None]  # no action's noise is larger than their sum
        else:
            diffusion = jax.vmap(problem.dynamics.diffusion_covariance)(problem.times[:-1] + dt / 2)
        yardstick = (diffusion + _JUMP_SHARE * total[None]) * dt
        metric = jax.vmap(lambda matrix: regularised_solve(matrix, jnp.zeros(n), jnp.eye(n)))(yardstick)
        rate = jumps.rate if isinstance(jumps, CompoundPoisson) else float(isinstance(jumps, VarianceGamma))
        drift = jnp.zeros(n) if jumps is None else -rate * dt * jumps.marks.moments()[0]
        doubt = dt**2 * (metric * total[None]).sum((1, 2))[:, None, None] * state.uncertainty(self.penalty(state))[None]
        return _Threshold(metric, (n**0.5 + self.threshold) ** 2, drift, doubt)

    def fit(self, state: State, latest: Statistics) -> Array:
        def without_intercept(statistics: Statistics) -> Statistics:
            gram, cross = statistics
            share = gram[:-1, -1:] / (gram[-1, -1] + _INTERCEPT_PRIOR * state.problem.horizon)
            return Statistics(gram[:-1, :-1] - share * gram[-1:, :-1], cross[:-1] - share * cross[-1:])

        return self.estimator.fit(replace(state, pooled=without_intercept(state.pooled)), without_intercept(latest))


class _Threshold(Screen):
    metric: Array  # [steps, n, n]: the inverse covariance of a step's diffusion
    limit: Array
    drift: Array  # [n]: the compensator's, over a step
    doubt: Array  # [steps, n + k, n + k]: z' doubt z is the mean square of the model's own error, in that metric

    def __call__(self, z: Array, residual: Array) -> tuple[Array, Array]:
        screened = (inner(z, apply(self.doubt, z)) < 1)[:, None]
        residual = jnp.where(screened, residual - self.drift[None, :, None], residual)
        dropped = screened & (inner(residual, apply(self.metric, residual)) > self.limit)[:, None]
        z = jnp.concatenate([z, screened.astype(z.dtype)], axis=1)
        return jnp.where(dropped, 0.0, z), jnp.where(dropped, 0.0, residual)
