"""The limits of containers and batch jobs, on control groups that are laid out in a temporary folder."""

import os

import psutil
import pytest

from jaxlc.numerics import machine
from jaxlc.studies.executors import pool_of
from tests.studies.small import study

GB = 10**9
VERSION_2 = "30 25 0:26 / {0}/unified rw,nosuid shared:4 - cgroup2 cgroup2 rw"
VERSION_1 = (
    "31 25 0:27 {1} {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 25 0:28 {1} {0}/memory rw - cgroup cgroup rw,memory\n"
    "33 25 0:29 / {0}/elsewhere rw - ext4 /dev/sda1 rw"
)


@pytest.fixture
def confine(tmp_path, monkeypatch):
    """Put this process in some groups, on a machine with 8 cores and 64 GB of which it holds 1 GB."""
    memory, usage = psutil.virtual_memory(), psutil.Process().memory_info()
    held = usage._replace(rss=GB + getattr(usage, "shared", 0))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(total=64 * GB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: held)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)

    def lay_out(groups, mounts, files, root="/"):
        for name, text in ({"cgroup": groups, "mountinfo": mounts.format(tmp_path, root)} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return lay_out


def test_without_control_groups_the_machine_is_the_limit(confine):
    assert (machine.cores(), machine.free_memory()) == (8, 63 * GB)


def test_the_tightest_of_nested_groups_binds(confine):
    files = {
        "unified/jobs/memory.max": 9 * GB,
        "unified/jobs/cpu.max": "250000 100000",
        "unified/jobs/7/memory.high": 3 * GB,
        "unified/jobs/7/step/memory.max": "max",
        "unified/jobs/7/step/cpu.max": "max 100000",
        "unified/jobs/8/memory.max": GB,
    }
    confine("0::/jobs/7/step", VERSION_2, files)
    assert (machine.cores(), machine.free_memory()) == (3, 2 * GB)


@pytest.mark.parametrize(("root", "job"), [("/", "docker/abc/"), ("/docker/abc", "")])
def test_version_1_binds_on_a_host_and_inside_a_container(confine, root, job):
    files = {
        f"memory/{job}memory.limit_in_bytes": 5 * GB,
        f"memory/{job}task/memory.limit_in_bytes": 2**63 - 4096,
        f"cpu/{job}cpu.cfs_quota_us": 50_000,
        f"cpu/{job}cpu.cfs_period_us": 100_000,
        f"cpu/{job}task/cpu.cfs_quota_us": -1,
        f"cpu/{job}task/cpu.cfs_period_us": 100_000,
    }
    confine("4:memory:/docker/abc/task\n2:cpu,cpuacct:/docker/abc/task\n0::/", VERSION_1, files, root)
    assert (machine.cores(), machine.free_memory()) == (1, 4 * GB)


def test_a_study_keeps_to_the_limits(confine):
    confine("0::/", VERSION_2, {"unified/memory.max": GB + 50_000_000, "unified/cpu.max": "200000 100000"})
    assert pool_of(None, None).workers() == 2
    with pytest.raises(ValueError, match=r"but 50\.0 MB is free"):
        study(runs=10**6)
