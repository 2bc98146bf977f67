"""A problem as a Gymnasium environment. It needs the extra `gym`."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np

from jaxlc.interop.episodes import Episodes, RemoteEpisodes
from jaxlc.model import validation as check
from jaxlc.model.hamiltonian import penalty_terms
from jaxlc.model.problem import Problem, require_problem
from jaxlc.simulation.environment import Environment

try:
    import gymnasium
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("GymEnvironment needs Gymnasium: install jaxlc with its extra, `.[gym]`") from error

_IMPORTED_BY = os.getpid()  # any other process that finds this number is a fork


class GymEnvironment(gymnasium.Env[np.ndarray, np.ndarray]):
    """`Environment` behind Gymnasium's interface. It observes (x, t) in float32, and terminates at the horizon.

    JAX cannot run in a forked process, such as a worker of `AsyncVectorEnv` on Linux. There the episodes are played in
    a further process, with the same numbers. Building a `Problem` from functions runs JAX too, so build such a problem
    before the fork, or give `AsyncVectorEnv` the option `context="spawn"`.

    Args:
        problem: the system and its cost.
        action_bound: bounds the action space wherever the penalty does not, as many agents require.
        render_mode: must be None, since there is nothing to draw.
    """

    def __init__(self, problem: Problem, action_bound: float = np.inf, render_mode: str | None = None) -> None:
        require_problem(problem)
        if render_mode is not None:
            raise ValueError(f"render_mode must be None, since there is nothing to draw, but got {render_mode!r:.60}")
        self.problem, self.render_mode = problem, render_mode
        self._episodes: dict[int, Episodes | RemoteEpisodes] = {}  # by process, so that a fork starts its own
        terms, bound = penalty_terms(problem.cost), check.positive("action_bound", action_bound, infinite=True)
        reach = np.inf if terms.radius is None else terms.radius
        low = np.maximum(-np.inf if terms.low is None else np.ravel(terms.low), 0.0 if terms.simplex else -reach)
        high = np.minimum(np.inf if terms.high is None else np.ravel(terms.high), 1.0 if terms.simplex else reach)
        low, high = np.where(np.isinf(low), -bound, low), np.where(np.isinf(high), bound, high)
        self.action_space = _box(np.broadcast_to(low, problem.k), np.broadcast_to(high, problem.k))
        free, end = np.full(problem.n, np.inf), np.float32(problem.horizon) * 1.000001  # the last time, to rounding
        self.observation_space = _box(np.append(-free, 0.0), np.append(free, end))

    @functools.cached_property
    def environment(self) -> Environment:
        """The same problem as pure JAX functions."""
        return Environment(self.problem)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        process = os.getpid()
        if process not in self._episodes:
            self._episodes[process] = (Episodes if process == _IMPORTED_BY else RemoteEpisodes)(self.problem)
        words = self.np_random.integers(2**32, size=2, dtype=np.uint32)
        return self._episodes[process].reset(words), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        episodes = self._episodes.get(os.getpid())
        if episodes is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        observation, reward, done = episodes.step(check.real("action", action))
        return observation, reward, done, False, {}

    def render(self) -> None:
        """Draw nothing, as Gymnasium asks when `render_mode` is None."""

    def close(self) -> None:
        episodes = self._episodes.pop(os.getpid(), None)
        if isinstance(episodes, RemoteEpisodes):
            episodes.close()


def _box(low: np.ndarray, high: np.ndarray) -> gymnasium.spaces.Box:
    return gymnasium.spaces.Box(low.astype(np.float32), high.astype(np.float32))
