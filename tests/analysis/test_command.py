"""`jaxlc identify`, and the study file that it writes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxlc as lc
from jaxlc.cli.main import app
from jaxlc.cli.studyfile import read_study
from tests.analysis.sampled import sample, times

T = times("regular", 30)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write_log(header="episode,t,x1,x2,u", **system):
    x, a = sample(T, 8, **system)
    columns = np.arange(8).repeat(31), np.tile(T, 8), x.reshape(-1, 2), np.pad(a, ((0, 0), (0, 1), (0, 0))).ravel()
    np.savetxt("log.csv", np.column_stack(columns), "%.17g", ",", header=header, comments="")
    return x, a


def jaxlc(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_the_command_prints_the_fit_of_the_columns_named():
    x, a = write_log("lap,s,[red]angle,rate,torque")
    options = "--time", "S", "--states", "[red]angle, rate", "--episode", "lap", "--scheme", "euler"
    done = jaxlc("identify", "log.csv", *options, "--actions", "torque")
    assert done.exit_code == 0
    assert repr(lc.identify(T, x, a, "euler", states=["[red]angle", "rate"], actions=["torque"])) in done.stdout
    assert "Columns not used: 'torque'" in jaxlc("identify", "log.csv", *options).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.csv"], "No such file"),
        (["."], "must be a file"),
        (["log.csv", "--states", "angle"], "Choose with --states"),
        (["log.csv", "--scheme", "rk4"], "scheme must be one of"),
        (["log.csv", "--actions", "", "--study", "fit.toml"], "a study needs actions"),
        (["log.csv", "--study", "log.csv", "--force"], "it is the log itself"),
        (["log.csv", "--study", "nowhere/fit.toml"], "nowhere"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, folder):
    write_log()
    done = jaxlc("identify", *arguments)
    assert done.exit_code == 1 and message in done.stderr.splitlines()[-1]
    assert [path.name for path in folder.iterdir()] == ["log.csv"]


def test_an_incomplete_fit_is_explained_and_not_written(folder):
    write_log(gain=[[-2.0, 0.0]], dither=0.0)
    done = jaxlc("identify", "log.csv", "--study", "fit.toml")
    assert "u = -2 x1. So only A[:, 0] - 2B is identifiable" in done.stdout
    assert done.exit_code == 1 and not (folder / "fit.toml").exists()


def test_an_offset_that_the_log_cannot_show_is_explained_with_the_flag(folder):
    (folder / "log.csv").write_text("t,x,u\n0,0,1\n1,0.6,1\n2,0.87,1\n3,0.95,1\n4,0.99,1\n")
    assert "If b is known to be 0, use --no-offset" in jaxlc("identify", "log.csv").stdout
    assert "not identifiable" not in jaxlc("identify", "log.csv", "--no-offset").stdout


def test_a_study_file_is_replaced_only_on_request(folder):
    write_log()
    (folder / "fit.toml").write_text("mine")
    assert "--force" in jaxlc("identify", "log.csv", "--study", "fit.toml").stderr
    assert (folder / "fit.toml").read_text() == "mine"
    assert jaxlc("identify", "log.csv", "--study", "fit.toml", "--force").exit_code == 0
    assert "[dynamics]" in (folder / "fit.toml").read_text()


def test_the_study_file_holds_the_fit():
    x, a = write_log('episode,t,"x1 (""m"")",x2,u', b=np.array([3.0, -2.0]))
    assert jaxlc("identify", "log.csv", "--study", "fit.toml").exit_code == 0
    fit, problem = lc.identify(T, x, a), read_study("fit.toml").cases[0].problem
    for name in "A", "B", "b", "sigma":
        assert_allclose(getattr(problem.dynamics, name), getattr(fit, name), rtol=1e-9)
    assert (problem.horizon, problem.steps, problem.scheme) == (3.0, 30, "exact")


@pytest.mark.slow
def test_the_study_file_runs(folder):
    write_log()
    jaxlc("identify", "log.csv", "--study", "fit.toml")
    done = jaxlc("run", "fit.toml", "--runs", "4", "--episodes", "20", "--out", "out")
    assert done.exit_code == 0 and (folder / "out" / "result.nc").exists()
