import contextlib
import logging
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import psutil
import pytest
import threadpoolctl
from distributed import Client, LocalCluster
from jax.experimental.compilation_cache import compilation_cache

import jaxlc as lc
from benchmarks import scaling
from jaxlc.model.functions import replace
from jaxlc.studies import dask_memory, programs
from jaxlc.studies.executors import pool_of
from tests.studies.small import LEARNER, assert_same_runs, problem, study

ON_TWO_DEVICES = """
import sys, jax
from jaxlc.studies.chunks import Job
from tests.studies.small import study

used, chunk = set(), Job.chunk
Job.chunk = lambda job, first, stop, device: used.add(device.id) or chunk(job, first, stop, device)
with jax.default_device(jax.devices()[1]):
    study()
print(sorted(used))
study(out=sys.argv[1], workers=2)
print(sorted(used))
"""


def test_several_devices_agree_with_one_thread(tmp_path):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-c", ON_TWO_DEVICES, tmp_path]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.split("\n")[:2] == ["[1]", "[0, 1]"], done.stderr
    assert_same_runs(lc.load(tmp_path), study(workers=1), rtol=1e-12)


def test_a_cluster_agrees_with_one_thread_though_a_worker_is_killed():
    class Shrunk(lc.estimators.Ridge):  # the workers cannot import this class, nor the function below
        share: jax.Array
        offset: float = eqx.field(static=True)

        def __init__(self, share):
            super().__init__()
            self.share, self.offset = np.float64(share), 0.01

        def fit(self, state, latest):
            return self.share * super().fit(state, latest) + self.offset

    def draw(key, problem, learner):
        return problem.with_drift(problem.dynamics.A * jax.random.uniform(key), problem.dynamics.B), learner

    own = {"learner": replace(LEARNER, estimator=Shrunk(0.9)), "draw": draw, "runs": 200}
    with scaling.local_cluster() as client:
        processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]
        sockets = [socket for process in processes for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        saboteur = scaling.Saboteur(client)
        remote = study(**own, executor=client, progress=saboteur)
        assert 0 < saboteur.killed_at < 200
        assert_same_runs(remote, study(**own, workers=1), rtol=1e-12)
        assert_same_runs(remote, study(**own, executor=client.get_executor(pure=False)), rtol=1e-12)


@contextlib.contextmanager
def _worker_limited_to(memory):
    loopback = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": loopback}
    with (
        LocalCluster(
            n_workers=1, threads_per_worker=1, memory_limit=memory, silence_logs=logging.CRITICAL, **options
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_a_worker_with_no_room_for_jax_is_refused():
    with _worker_limited_to("300MB") as client, pytest.raises(MemoryError, match=r"300 MB.*--memory-limit"):
        study(executor=client)


def test_a_study_keeps_within_a_workers_limit_and_does_not_wait_for_a_paused_one(monkeypatch):
    def hoard(dask_worker):
        spare = 0.87 * dask_worker.memory_manager.memory_limit - dask_worker.monitor.get_process_memory()
        dask_worker.hoard = b"x" * int(spare)

    monkeypatch.setattr(dask_memory, "_PATIENCE", 0.0)
    with _worker_limited_to("600MB") as client:
        assert 0 < pool_of(client, None).machine().memory <= 80e6
        with pytest.raises(ValueError, match=r"one run needs about 192\.0 MB"):
            study(problem().with_steps(250_000), executor=client, chunk=None)
        client.run(hoard)
        while not any(worker.paused for worker in dask_memory._workers(client)):
            time.sleep(0.1)
        with pytest.raises(MemoryError, match=r"paused.*600 MB.*--memory-limit"):
            study(executor=client)


def test_lapack_has_one_thread_while_a_large_study_computes():
    def threads():
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}

    large, seen = lc.Problem(lc.Dynamics(-np.eye(34), np.ones(34), 1.0), lc.Cost(1.0, 1.0), steps=4), []
    learner = lc.gls(0.0, np.ones(34))
    with threadpoolctl.threadpool_limits(2, "blas"):
        result = study(large, learner, episodes=8, runs=2, chunk=None, progress=lambda *_: seen.append(threads()))
        assert result.ok.all() and seen[-1] == {1} and 2 in threads()


def test_a_forking_pool_is_refused():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool, pytest.raises(ValueError, match="spawn"):
        study(executor=pool)


def _scaled(factor, x):
    return factor * x


def test_a_traced_program_is_kept_by_name_and_checked(tmp_path):
    def result(factor, name):
        programs._executables.cache_clear()
        program = programs.Program(_scaled, factor, (((), np.dtype("float32")),), programs.RunSettings.current())
        return program.compiled(jax.devices()[0], lambda: name)(np.float32(1))

    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    try:
        assert result(2.0, "double") == 2
        assert result(3.0, "double") == 2  # not traced again
        (kept,) = (tmp_path / "jaxlc").iterdir()
        kept.write_bytes(kept.read_bytes()[:-1])
        assert result(3.0, "double") == 3
        assert (result(4.0, "other"), result(5.0, None), result(6.0, None)) == (4, 5, 6)
    finally:
        jax.config.update("jax_compilation_cache_dir", before)
        compilation_cache.reset_cache()
