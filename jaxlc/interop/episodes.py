"""An `Environment`'s episodes with NumPy in and out, played in this process or in a new one."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any

import jax
import numpy as np

from jaxlc.model.problem import Problem
from jaxlc.numerics.threads import Settings
from jaxlc.simulation.environment import Environment
from jaxlc.studies.messages import packed


class Episodes:
    """Plays one episode after another, and keeps the current one's state."""

    def __init__(self, problem: Problem) -> None:
        self._environment = Environment(problem)
        self._state: Any = None

    def reset(self, words: Any) -> np.ndarray:
        """Start the episode whose Threefry key has these two words, and return its first observation."""
        self._state, observation = self._environment.reset(jax.random.wrap_key_data(words, impl="threefry2x32"))
        return np.array(observation, np.float32)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool]:
        """The next observation, the reward, and whether the episode is done."""
        self._state, observation, reward, done = self._environment.step(self._state, action)
        return np.array(observation, np.float32), float(reward), bool(done)


class RemoteEpisodes:
    """`Episodes` in a new Python process, for a forked one: JAX's threads do not survive a fork.

    It is started with `subprocess`, since `multiprocessing` lets a daemon, such as Gymnasium's worker, have no child.
    It computes on the CPU, so that many of them do not each claim a GPU's memory.
    """

    def __init__(self, problem: Problem) -> None:
        message = packed((problem, Settings.current()))
        self._connection, theirs = Pipe()
        command = [sys.executable, "-m", __name__, str(theirs.fileno())]
        variables = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with theirs:
            self._process = subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()])
        self._connection.send_bytes(message)

    def reset(self, words: Any) -> np.ndarray:
        """See `Episodes.reset`."""
        return self._call("reset", words)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool]:
        """See `Episodes.step`."""
        return self._call("step", np.asarray(action))

    def close(self) -> None:
        """End the process. It also ends by itself when this one does."""
        self._connection.close()
        self._process.terminate()
        self._process.wait()

    def _call(self, method: str, argument: np.ndarray) -> Any:
        try:
            self._connection.send((method, argument))
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"the environment's process ended with status {self._process.wait()}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def _serve(connection: Connection) -> None:
    """Answer the calls of a `RemoteEpisodes` until it hangs up."""
    problem, settings = pickle.loads(connection.recv_bytes())
    episodes = None
    with settings.applied():
        while True:
            method, argument = connection.recv()
            try:
                episodes = episodes or Episodes(problem)
                answer = getattr(episodes, method)(argument)
            except Exception as error:
                answer = error
            connection.send(answer)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])))
