import os
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import matplotlib.image
import numpy as np
import pandas as pd
import pytest
import xarray
from packaging.requirements import Requirement
from typer.testing import CliRunner

import jaxlc as lc
from benchmarks import scaling
from jaxlc.cli import session
from jaxlc.cli.catalogue import examples
from jaxlc.cli.main import app
from jaxlc.cli.studyfile import read_study
from tests.studies.small import assert_same_runs, counting

ONE_STATE = """
episodes = 28
runs = 6
problem = { steps = 10, x0 = 1 }
dynamics = { A = 0.2, B = 1, sigma = 1, jumps = { kind = "CompoundPoisson", rate = 1, marks.kind = "Normal" } }
cost = { Q = 1, R = 0.5 }
guess = { A0 = { kind = "random", each_run = true }, B0 = 0.5 }
learners.'=mine $\\a$ [/b]' = { kind = "gls" }
"""


@pytest.fixture
def jaxlc(tmp_path, monkeypatch):
    """The command, run in this process and in an empty folder, where it leaves JAX's settings alone."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(session, "_cache_compiled_programs", lambda: None)
    (tmp_path / "one.toml").write_text(ONE_STATE)

    def call(*arguments, code=0):
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert done.exit_code == code, done.output
        if code == 1:
            assert done.stderr.startswith("Error: ") and done.stderr.count("\n") == 1
        return done.stderr if code else done.stdout

    return call


def test_help_imports_no_jax():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "jaxlc", "--help"], capture_output=True, text=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert all(name in done.stdout for name in ("run", "examples", "init", "report", "identify"))
    assert "typer" in imported and not imported & {"jax", "numpy"}


@pytest.mark.parametrize("command", ["run", "report", "identify"])
def test_help_and_a_missing_argument_are_explained(jaxlc, command):
    assert f"{command} [OPTIONS]" in jaxlc(command, "--help")
    assert "Missing argument" in jaxlc(command, code=2)


def test_no_typer_that_fails_with_the_newest_click_is_allowed():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (typer,) = (needed for needed in map(Requirement, project["dependencies"]) if needed.name == "typer")
    assert list(typer.specifier.filter(["0.15.0", "0.16.1", "0.18.0"])) == ["0.18.0"]


def test_examples_and_init(jaxlc, tmp_path):
    assert [line.split()[0] for line in jaxlc("examples").splitlines()] == list(examples())
    jaxlc("init", "paper")
    assert (tmp_path / "paper.toml").read_bytes() == examples()["paper"].read_bytes()
    assert "exists already" in jaxlc("init", "paper", "one.toml", code=1)
    assert (tmp_path / "one.toml").read_text() == ONE_STATE


def test_mistakes_are_one_line(jaxlc, tmp_path):
    (tmp_path / "bad.toml").write_text("episodes = = 3")
    (tmp_path / "huge.toml").write_text(ONE_STATE.replace("runs = 6", "runs = 1e9").replace("= 28", "= 1e17"))
    assert "bad.toml: not valid TOML" in jaxlc("run", "bad.toml", code=1)
    assert "there is no file gone.toml" in jaxlc("run", "gone.toml", code=1)
    assert "no bundled study is named papre; they are" in jaxlc("run", "papre", code=1)
    assert "huge.toml: the results need about" in jaxlc("run", "huge.toml", code=1)
    assert "there is no" in jaxlc("report", tmp_path, code=1)
    assert "gone.csv" in jaxlc("identify", "gone.csv", code=1)
    assert not (tmp_path / "results").exists()
    (tmp_path / "regret.png").write_text("mine")
    assert "already has a regret.png" in jaxlc("run", "one.toml", "--out", ".", code=1)


def test_run_is_the_librarys_study_and_records_how_it_was_made(jaxlc, tmp_path):
    printed, folder = jaxlc("run", "one.toml", "--seed", 3), tmp_path / "results" / "one"
    assert printed.index("explores by itself") < printed.index("6 runs of 28 episodes") < printed.index("regret slope")
    assert f"Device: {jax.default_backend().upper()}" in printed
    assert "0 failed, 0 stalled" in printed and matplotlib.image.imread(folder / "regret.png").std() > 0
    (case,) = read_study("one.toml").cases
    with jax.enable_x64(True):
        own = lc.study(case.problem, case.learner, episodes=28, runs=6, key=jax.random.key(3), draw=case.draw)
    assert_same_runs(lc.load(folder), own)
    with xarray.open_dataset(folder / "result.nc") as dataset:
        assert dataset.regret.dtype == np.float64 and dataset.attrs["seed"] == 3
        assert dataset.attrs["jaxlc_version"] == lc.__version__
        assert tomllib.loads(dataset.attrs["study"]) == tomllib.loads(ONE_STATE) | {"seed": 3}
    before = (folder / "result.nc").read_bytes()
    assert "holds another study, which differs in: seed" in jaxlc("run", "one.toml", code=1)
    assert (folder / "result.nc").read_bytes() == before


def test_a_smaller_run_with_a_new_learner_keeps_every_stored_run(jaxlc, tmp_path):
    jaxlc("run", "one.toml", "--out", "out")
    jaxlc("report", "out")
    whole = lc.load("out")
    shutil.rmtree(tmp_path / "out" / "chunks")
    (tmp_path / "one.toml").write_text(ONE_STATE + 'learners.other = { kind = "gls", ridge = 1 }')
    printed = jaxlc("run", "one.toml", "--out", "out", "--runs", 2)
    assert printed.count("2 runs of 28 episodes") == 2 and "already had 6 runs" in printed
    kept, added = lc.load("out").values()
    assert_same_runs(kept, whole)
    assert added.runs == 2 and len(pd.read_csv("out/result.csv")) == (6 + 2) * 3
    assert "over 2 runs on common noise" in jaxlc("report", "out")


def test_the_library_extends_the_commands_folder_and_keeps_its_study_file(jaxlc):
    jaxlc("run", "one.toml", "--out", "out")
    (case,), before = read_study("one.toml").cases, lc.load("out")
    with jax.enable_x64(True):
        lc.study(case.problem, case.learner, episodes=28, runs=12, draw=case.draw, out="out")
    assert lc.load("out").runs == 12 and lc.load("out").attrs == before.attrs


def test_a_sweep_compiles_once_can_be_extended_and_is_exported(jaxlc, tmp_path):
    rates = np.linspace(0.5, 10, 20).tolist()

    def sweep(values):
        more = f'learners.other = {{ kind = "gls", ridge = 1 }}\nsweep."dynamics.jumps.rate" = {values}'
        (tmp_path / "one.toml").write_text(ONE_STATE + more)

    sweep(rates[:1])
    jaxlc("run", "one.toml", "--out", "out")
    sweep(rates)
    with counting() as compiled:
        printed = jaxlc("run", "one.toml", "--out", "out")
    assert not compiled and printed.count("== comparison") == 20 and "== =mine $\\a$ [/b], " in printed
    results = lc.load("out")
    costs = [results[f"other, dynamics.jumps.rate={rate}"].optimal_cost[0] for rate in rates]
    assert len(results) == 40 and np.diff(costs).min() > 0 and np.abs(np.diff(costs, 2)).max() < 1e-9  # linear in it

    (tmp_path / "out" / "sweep.png").unlink()
    assert jaxlc("report", "out").split("\n\nWrote")[0] in printed and (tmp_path / "out" / "sweep.png").exists()
    table = pd.read_csv("out/result.csv")
    assert len(table) == 40 * 6 * 3 and set(table.learner) == {"'=mine $\\a$ [/b]", "other"}
    last = table[(table.learner == "other") & (table["dynamics.jumps.rate"] == 10)]
    np.testing.assert_allclose(last.regret, results["other, dynamics.jumps.rate=10.0"].regret.ravel())
    sweep(rates[1:])
    assert "holds another study" in jaxlc("run", "one.toml", "--out", "out", code=1)


def test_a_convex_study_draws_its_policy_and_reports_its_floor(jaxlc, tmp_path):
    (tmp_path / "one.toml").write_text("""
        episodes = 12
        runs = 2
        precision = "float32"
        problem = { steps = 10, x0 = 1 }
        dynamics = { A = 0.2, B = 1, sigma = 1 }
        cost = { Q = 1, R = 0.5, penalty = { kind = "Box", low = -1, high = 1 } }
        guess = { A0 = 0, B0 = 0.5 }
        learners.gls.kind = "gls"
    """)
    printed, result = jaxlc("run", "one.toml", "--out", "out"), lc.load("out")
    assert result.regret.dtype == np.float32 and 0 < result.floor < 0.01 * result.optimal_cost
    assert f"floor on the gap is {result.floor:.3g}" in printed and (tmp_path / "out" / "policy.png").exists()


def test_a_scheduler_gives_the_same_result(jaxlc):
    with scaling.local_cluster(1) as client:
        printed = jaxlc("run", "one.toml", "--out", "far", "--scheduler", client.scheduler.address)
    assert "threads so far: 1" in printed and f"Device: {jax.default_backend().upper()}" in printed
    jaxlc("run", "one.toml", "--out", "near")
    assert_same_runs(lc.load("far"), lc.load("near"), rtol=1e-9)


def test_the_paper_survives_kills_and_reuses_its_program(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    command = [*scaling.COMMAND, "run", "paper", "--runs", "16000"]
    printed = subprocess.run([*command, "--out", tmp_path / "calm"], capture_output=True, text=True, check=True).stdout
    rows = {line[:10].strip(): line[10:].replace("%", "").split() for line in printed.splitlines()}
    assert rows["error of B"][-1] == "24.9" and float(rows["error of B"][1]) == pytest.approx(23.2, abs=0.8)
    assert float(rows["regret"][1]) == pytest.approx(173, rel=0.04)
    cached = set((tmp_path / "cache").rglob("*"))

    for how in signal.SIGKILL, signal.SIGINT:
        with subprocess.Popen([*command, "--out", tmp_path / "killed"], stderr=subprocess.PIPE, text=True) as process:
            stored = process.stderr.readline()
            process.send_signal(how)
            said = process.stderr.read()
        assert stored.endswith("of 16,000 runs\n") and "Traceback" not in said
        assert not (tmp_path / "killed" / "result.nc").exists()
    assert process.returncode == 130 and "the same command resumes" in said
    kept = {path: os.stat(path).st_ino for path in tmp_path.glob("killed/chunks/*/*.npz")}
    subprocess.run([*command, "--out", tmp_path / "killed"], capture_output=True, check=True)
    assert kept and all(os.stat(path).st_ino == inode for path, inode in kept.items())
    assert_same_runs(lc.load(tmp_path / "killed"), lc.load(tmp_path / "calm"))
    assert set((tmp_path / "cache").rglob("*")) == cached and any("jit_call" in path.name for path in cached)
