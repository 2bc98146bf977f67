"""The memory limits of Dask's workers.

A worker whose process passes a share of its limit pauses until Dask has moved data to disk. JAX's memory is not Dask's
to move, so such a worker would stay paused for ever.
"""

from __future__ import annotations

import time
from typing import Any, NamedTuple

_RUNTIME = 400 * 10**6  # bytes that a worker holds once it has loaded JAX and compiled a small study
_PATIENCE = 10.0  # seconds for which a paused worker may hold up an otherwise idle cluster


class Worker(NamedTuple):
    """A worker's state. Sizes are in bytes, and a `limit` of 0 is none."""

    threads: int
    limit: int
    pause_fraction: float
    held: int
    paused: bool
    busy: bool

    @property
    def room(self) -> int:
        """The bytes that its runs can take before it pauses."""
        return int(self.pause_fraction * self.limit) - max(self.held, _RUNTIME)


def _workers(client: Any) -> list[Worker]:
    """Ask each worker directly, since a paused one takes no tasks."""

    def state(dask_worker: Any) -> tuple[Any, ...]:  # it is sent by value, so the worker need not import JAX
        memory = dask_worker.memory_manager
        return (
            dask_worker.state.nthreads,
            memory.memory_limit or 0,
            memory.memory_pause_fraction or 0.95,  # where a worker that never pauses is restarted, by default
            dask_worker.monitor.get_process_memory(),
            dask_worker.status.name == "paused",
            dask_worker.state.executing_count > 0,
        )

    return [Worker(*answer) for answer in client.run(state, on_error="ignore").values()]


def tightest_worker(client: Any) -> Worker | None:
    """The worker whose limit leaves the least room for each thread, if any has a limit. No room at all is refused."""
    limited = [worker for worker in _workers(client) if worker.limit]
    for worker in limited:
        if worker.pause_fraction * worker.limit <= _RUNTIME:
            raise MemoryError(
                f"a Dask worker may use {worker.pause_fraction:.0%} of its limit of {worker.limit / 1e6:,.0f} MB, "
                f"but JAX alone takes {_RUNTIME / 1e6:,.0f} MB: give the workers a higher --memory-limit"
            )
    return min(limited, key=lambda worker: worker.room / worker.threads, default=None)


class PauseWatch:
    """Notices when paused workers have brought a cluster to a halt."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._halted_since: float | None = None

    def check(self) -> None:
        """Raise if a worker has been paused, and none has computed, for some time."""
        workers = _workers(self._client)
        paused = [worker for worker in workers if worker.paused]
        if not paused or any(worker.busy for worker in workers):
            self._halted_since = None
        elif self._halted_since is None:
            self._halted_since = time.monotonic()
        elif time.monotonic() - self._halted_since > _PATIENCE:
            raise MemoryError(
                f"a Dask worker has paused, since it holds {paused[0].held / 1e6:,.0f} MB of its limit of "
                f"{paused[0].limit / 1e6:,.0f} MB: give the workers a higher --memory-limit, or use a smaller chunk"
            )
