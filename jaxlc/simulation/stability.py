"""Tell a system that really grows from a time step that is too long for it."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.model.functions import at
from jaxlc.model.policies import Dithered, Policy
from jaxlc.model.problem import Problem
from jaxlc.simulation.scheme import discretise

_SUSPICIOUS = 1e3  # growth of the state over an episode that is worth a closer look
_SAMPLES = 32  # steps at which the closed loop is examined


def require_bounded(problem: Problem, policy: Policy, start: float, end: float) -> None:
    """Raise if paths that grew from the size `start` to `end` are the scheme's doing, or are not finite."""
    if end <= _SUSPICIOUS * start < math.inf:
        return
    require_enough_steps(problem, policy)
    if not math.isfinite(end):
        raise FloatingPointError(
            f"the paths are not finite in {jnp.result_type(float)}: the policy returns NaN, or lets the state overflow"
        )


def require_enough_steps(problem: Problem, policy: Policy) -> None:
    """Raise if, near x0, the scheme amplifies the state a hundred times more than the continuous closed loop does."""
    policy = policy.plan if isinstance(policy, Dithered) else policy
    continuous, discrete = (
        np.asarray(rates, np.float64) * float(problem.dt) for rates in _closed_loops(problem, policy)
    )
    if not (np.isfinite(continuous).all() and np.isfinite(discrete).all()):
        return
    modes = np.linalg.eigvals(continuous)
    stepped = np.log(np.abs(1 + np.linalg.eigvals(discrete)).max(-1) + 1e-300)
    if np.maximum(stepped - np.maximum(modes.real.max(-1), 0), 0).mean() * problem.steps > math.log(100):
        fastest = np.abs(modes).max()
        needed = math.ceil(problem.steps * max(2.0, fastest, fastest**2 * problem.steps * (modes.imag != 0).any()))
        raise ValueError(
            f"steps={problem.steps} is too small: the closed loop has a rate of {fastest / float(problem.dt):.3g}, so "
            f"steps of {float(problem.dt):.3g} make the paths explode. Use about {needed:,} steps"
        )


@jax.jit
def _closed_loops(problem: Problem, policy: Policy) -> tuple[Array, Array]:
    """A + B K for the problem and for its scheme, with K the policy's slope at x0, at a sample of the steps."""
    scheme, (mean, _) = discretise(problem), problem.start_moments()
    nudge = 1e-3 * (1 + jnp.abs(mean))

    def rates(i: Array) -> tuple[Array, Array]:
        t = i.astype(float) * problem.dt
        K = (policy.act(t, mean[:, None] + jnp.diag(nudge)) - policy.act(t, mean[:, None])) / nudge[None, :]
        A, B = (table[jnp.minimum(i, len(table) - 1)] for table in (scheme.A, scheme.B))
        return at(problem.dynamics.A, t) + at(problem.dynamics.B, t) @ K, A + B @ K

    return jax.vmap(rates)(jnp.linspace(0, problem.steps - 1, min(problem.steps, _SAMPLES), dtype=jnp.int32))
