"""Try a policy that JAX cannot trace for randomness and memory, since the host calls it for all episodes in turn."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxlc.model import validation as check
from jaxlc.model.functions import at
from jaxlc.model.problem import Problem
from jaxlc.model.replay import MEMORY, refusal, replay
from jaxlc.model.variables import Variables

Action = Callable[[float, np.ndarray], np.ndarray]
Probe = tuple[float, np.ndarray]

_MOST_STEPS = 1000  # of the episode that is rehearsed
_MOST_AXES = 4  # that are probed one by one
_BISECTIONS = 30
_AT_REST = 1e-3  # an episode's actions give no scale if they are smaller than those nearby by this factor


def require_pure_on_host(policy: Callable[[float, np.ndarray], Any], problem: Problem) -> None:
    """Refuse a policy whose actions change from call to call: along an episode, or near or far from its start."""
    variables = Variables(policy)

    def action(t: float, x: np.ndarray) -> np.ndarray:
        try:
            return np.array(policy(t, x.copy()), float).reshape(problem.k)
        except Exception:  # it need not be defined at every probe, and a true fault shows when it is played
            return np.full(problem.k, np.nan)

    try:
        with warnings.catch_warnings(action="ignore"), jax.core.eval_context():
            _rehearse(action, problem, variables)
    except BaseException:
        variables.restore()
        raise
    if not variables.foreign:
        variables.restore()


def _rehearse(action: Action, problem: Problem, variables: Variables) -> None:
    """Compare actions at one time and state, after different calls. Under `jit` the start may be unknown."""
    # A solver from another package repeats its answers less closely, and least so far away.
    reach, tolerance = (3.0, 1e-2) if variables.foreign else (1e3, 1e-3)
    horizon = float(problem.horizon) if check.known(problem.horizon) else 1.0
    start = np.array(problem.start_moments()[0], float) if check.known(problem.x0) else np.zeros(problem.n)
    size = np.where(start == 0, 1.0, np.abs(start))
    directions = [size, *np.diag(size)[: _MOST_AXES if problem.n > 1 else 0]]
    states = [start + distance * way for distance in (0.1, -0.1, 1, -1, reach, -reach) for way in directions]
    around = list(zip(np.linspace(0, horizon, len(states)).tolist(), states))
    episode = list(_episode(action, problem, start)) if check.known(problem.dynamics, problem.horizon) else []
    along = episode[:: 1 + len(episode) // 16]

    pairs = replay("policy", action, variables, around + along, rewind=not variables.foreign)
    for way in directions if variables.changed() else ():
        pairs += _hysteresis(action, horizon / 2, start - reach * way, start + reach * way)

    played, nearby = _largest(action, along), _largest(action, [(0.0, start + size), (0.0, start - size)])
    typical = played if played > _AT_REST * nearby else nearby
    if any(np.abs(first - later).max() > tolerance * max(typical, np.abs(first).max()) for first, later in pairs):
        raise refusal("policy", MEMORY)


def _largest(action: Action, probes: list[Probe]) -> float:
    return np.nan_to_num(np.abs([action(*probe) for probe in probes])).max(initial=0.0)


def _episode(action: Action, problem: Problem, x: np.ndarray) -> Iterator[Probe]:
    """Roughly where the policy leads without noise, by the trapezoidal rule under the dynamics at time 0."""
    dynamics, dt = problem.dynamics, float(problem.dt)
    A, B, b = (np.array(0.0 if part is None else at(part, 0.0), float) for part in (dynamics.A, dynamics.B, dynamics.b))
    step = dt * np.linalg.pinv(np.eye(problem.n) - dt / 2 * A)
    for i in range(min(problem.steps, _MOST_STEPS)):
        yield i * dt, x
        x = x + step @ (A @ x + B @ action(i * dt, x) + b)
        if not np.isfinite(x).all():
            return


def _hysteresis(action: Action, t: float, low: np.ndarray, high: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of actions at one state, reached from either side. Bisection closes in on where the action switches."""
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        below, rising, above, falling = (action(t, x) for x in (low, middle, high, middle))
        yield rising, falling
        switches_below = np.abs(rising - below).max() > np.abs(above - rising).max()
        low, high = (low, middle) if switches_below else (middle, high)
