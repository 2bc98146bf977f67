"""Where chunks run: this machine's cores or devices, a Dask cluster, or any `concurrent.futures` executor."""

from __future__ import annotations

import abc
import functools
import itertools
import pickle
import queue
import sys
import threading
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from typing import Any

import jax

from jaxlc.numerics.blas import serial_blas
from jaxlc.numerics.machine import cores
from jaxlc.studies.chunks import Chunk, Job
from jaxlc.studies.dask_memory import PauseWatch, tightest_worker
from jaxlc.studies.sizing import Machine, crew_size, require_room_to_run, working_bytes

_REMOTE_WINDOW = 32  # chunks on offer even to a cluster with no workers yet, so that an adaptive one grows
_POLL = 2.0  # seconds without a result, after which a cluster is asked whether it still computes
_UNPACKING = threading.Lock()


class Pool(abc.ABC):
    """An executor, and what a study needs to know of it."""

    @abc.abstractmethod
    def machine(self) -> Machine:
        """What the workers compute on."""

    @abc.abstractmethod
    def workers(self) -> int:
        """How many chunks run at once."""

    @abc.abstractmethod
    def start(self, job: Job, blocks: int) -> None:
        """Get ready to compute this many calls of `job`."""

    @abc.abstractmethod
    def submit(self, first: int, stop: int) -> Future[Chunk]:
        """Start on the runs from `first` up to `stop`."""

    def window(self) -> int:
        """How many chunks to keep submitted, so that no worker waits for the next."""
        return 2 * self.workers()

    def finished(self, pending: set[Future[Any]]) -> set[Future[Any]]:
        """Wait for any of these calls to end, and return all that have."""
        return wait(pending, return_when=FIRST_COMPLETED).done

    def description(self) -> str:
        """The devices that compute, in words."""
        workers = self.workers()
        return f"{self.machine().name}, {workers:,} {'thread' if workers == 1 else 'threads'}"


def pool_of(executor: Any, workers: int | None) -> Pool:
    """The pool for `study`'s arguments."""
    if executor is None or isinstance(executor, ThreadPoolExecutor):
        return _Threads(executor, workers)
    if _is_instance(executor, "distributed", "Client"):
        return _Cluster(executor, executor.get_executor(pure=False), workers)
    if _is_instance(executor, "distributed.cfexecutor", "ClientExecutor"):
        return _Cluster(executor._client, executor, workers)
    if not isinstance(executor, Executor):
        raise TypeError(f"executor must be a Dask Client or a concurrent.futures executor, but got {executor!r:.60}")
    context = getattr(executor, "_mp_context", None)
    if isinstance(executor, ProcessPoolExecutor) and context is not None and context.get_start_method() == "fork":
        raise ValueError(
            "executor must not fork, or JAX hangs: give it mp_context=multiprocessing.get_context('spawn')"
        )
    return _Processes(executor, workers)


def _is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing the module of an optional dependency."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _devices() -> list[jax.Device]:
    """The default device if one has been chosen, or else all the local ones."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen) if chosen is None or isinstance(chosen, str) else [chosen]


def _prepare(job: Job, device: jax.Device) -> int:
    """Compile `job` for `device`, and return the bytes that a call needs."""
    needed = _bytes_used(job.compiled(device)) or job.width * working_bytes(job.task)
    require_room_to_run(needed, job.width, Machine.of(device))
    return needed


@functools.lru_cache(maxsize=16)  # asking takes as long as a small study
def _bytes_used(compiled: jax.stages.Compiled) -> int | None:
    usage = compiled.memory_analysis()
    return usage.temp_size_in_bytes + usage.output_size_in_bytes if usage else None


@functools.cache
def _own_threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "jaxlc")


class _Threads(Pool):
    """A thread for each core, or for each accelerator. XLA releases the GIL while it computes."""

    def __init__(self, executor: ThreadPoolExecutor | None, workers: int | None) -> None:
        self._executor, self._devices = executor, _devices()
        self._workers = workers or (cores() if self._devices[0].platform == "cpu" else len(self._devices))

    def machine(self) -> Machine:
        return Machine.of(self._devices[0])

    def workers(self) -> int:
        return self._workers

    def start(self, job: Job, blocks: int) -> None:
        threads, machine = min(self._workers, blocks), self.machine()
        self._members = crew_size(job.task, machine, self._workers // blocks) if job.width == 1 else 1
        if self._members > 1:
            needed = working_bytes(job.task)
        else:
            needed = max(_prepare(job, device) for device in self._devices[:threads])
        if machine.platform == "cpu":
            threads = max(1, min(threads, machine.memory // (2 * needed)))
        self._job, self._executor = job, self._executor or _own_threads(threads)
        self._free: queue.SimpleQueue[jax.Device] = queue.SimpleQueue()
        for device in itertools.islice(itertools.cycle(self._devices), threads):
            self._free.put(device)

    def submit(self, first: int, stop: int) -> Future[Chunk]:
        assert self._executor is not None
        return self._executor.submit(_on_free_device, self._job, first, stop, self._members, self._free)


def _on_free_device(job: Job, first: int, stop: int, members: int, free: queue.SimpleQueue[jax.Device]) -> Chunk:
    device = free.get()
    try:
        if members == 1:
            return job.chunk(first, stop, device)
        with jax.default_device(device):
            return job.chunk_with_crew(first, stop, members)
    finally:
        free.put(device)


class _Processes(Pool):
    """Workers elsewhere, each on its own default device. The job goes to them, and chunks come back, as messages."""

    def __init__(self, executor: Executor, workers: int | None) -> None:
        self._executor, self._workers = executor, workers

    def machine(self) -> Machine:
        (answer,) = self.finished({self._executor.submit(_own_machine)})
        return answer.result()

    def workers(self) -> int:
        return self._workers or cores()

    def window(self) -> int:
        return max(super().window(), _REMOTE_WINDOW)

    def start(self, job: Job, blocks: int) -> None:
        from jaxlc.studies.messages import packed

        self._job: Any = packed(job)

    def submit(self, first: int, stop: int) -> Future[Chunk]:
        return self._executor.submit(_remote_chunk, self._job, first, stop)


class _Cluster(_Processes):
    """Dask schedules the chunks, and runs again those of a worker that dies."""

    def __init__(self, client: Any, executor: Executor, workers: int | None) -> None:
        super().__init__(executor, workers)
        self._client = client

    def machine(self) -> Machine:
        tightest_worker(self._client)  # before a worker that has no room for JAX is killed by loading it
        machine = super().machine()
        worker = tightest_worker(self._client)  # there may have been no workers until now
        if worker is None or machine.platform != "cpu":
            return machine
        return machine._replace(memory=max(0, min(machine.memory, worker.room)), threads=worker.threads)

    def finished(self, pending: set[Future[Any]]) -> set[Future[Any]]:
        from distributed import KilledWorker

        watch = PauseWatch(self._client)
        while not (done := wait(pending, _POLL, FIRST_COMPLETED).done):
            watch.check()
        if all(isinstance(future.exception(), KilledWorker) for future in done):
            raise MemoryError(
                "every Dask worker that took up a chunk died, most likely at its memory limit, as its log will say: "
                "give the workers a higher --memory-limit, or use a smaller chunk"
            ) from done.pop().exception()
        return done

    def workers(self) -> int:
        return self._workers or sum(self._client.nthreads().values()) or 1

    def start(self, job: Job, blocks: int) -> None:
        super().start(job, blocks)
        self._job = self._client.submit(bytes, self._job)  # sent once, and unlike scattered data it outlives a worker


def _own_machine() -> Machine:
    return Machine.of(_devices()[0])


@functools.lru_cache(maxsize=4)
def _unpacked(message: bytes) -> Job:
    """The job in `message`. Unpickling users' functions again would make new ones, and so a new program."""
    job = pickle.loads(message)
    _prepare(job, _devices()[0])
    return job


def _remote_chunk(message: bytes, first: int, stop: int) -> Chunk:
    with _UNPACKING:
        job = _unpacked(message)
    with serial_blas(job.task.problem.n + job.task.problem.k):
        return job.chunk(first, stop, _devices()[0])
