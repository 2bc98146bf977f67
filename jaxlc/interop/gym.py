"""A problem as a Gymnasium environment. It needs the extra `gym`."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxlc.model import validation as check
from jaxlc.model.hamiltonian import penalty_terms
from jaxlc.model.problem import Problem
from jaxlc.simulation.environment import Environment, Episode

try:
    import gymnasium
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("GymEnvironment needs Gymnasium: install jaxlc with its extra, `.[gym]`") from error


class GymEnvironment(gymnasium.Env[np.ndarray, np.ndarray]):
    """`Environment` behind Gymnasium's interface. It observes (x, t) in float32, and terminates at the horizon.

    Args:
        problem: the system and its cost.
        action_bound: bounds the action space wherever the penalty does not, as many agents require.
    """

    def __init__(self, problem: Problem, action_bound: float = np.inf) -> None:
        self.environment = Environment(problem)
        self._state: Episode | None = None
        terms, bound = penalty_terms(problem.cost), check.positive("action_bound", action_bound, infinite=True)
        reach = np.inf if terms.radius is None else terms.radius
        low = np.maximum(-np.inf if terms.low is None else np.ravel(terms.low), 0.0 if terms.simplex else -reach)
        high = np.minimum(np.inf if terms.high is None else np.ravel(terms.high), 1.0 if terms.simplex else reach)
        low, high = np.where(np.isinf(low), -bound, low), np.where(np.isinf(high), bound, high)
        self.action_space = _box(np.broadcast_to(low, problem.k), np.broadcast_to(high, problem.k))
        free, end = np.full(problem.n, np.inf), np.float32(problem.horizon) * 1.000001  # the last time, to rounding
        self.observation_space = _box(np.append(-free, 0.0), np.append(free, end))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        words: Any = self.np_random.integers(2**32, size=2, dtype=np.uint32)
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        self._state, observation = self.environment.reset(key)
        return np.array(observation, np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        self._state, observation, reward, done = self.environment.step(self._state, check.real("action", action))
        return np.array(observation, np.float32), float(reward), bool(done), False, {}


def _box(low: np.ndarray, high: np.ndarray) -> gymnasium.spaces.Box:
    return gymnasium.spaces.Box(low.astype(np.float32), high.astype(np.float32))
