import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlc as lc
from jaxlc.model.functions import replace
from jaxlc.studies import sizing
from jaxlc.studies.chunks import Job
from jaxlc.studies.result import FIELDS
from jaxlc.studies.task import task_of
from tests import paper
from tests.studies.small import KEY, LEARNER, A, assert_same_runs, counting, problem, study


def test_run_i_is_learn_with_the_key_folded(x64):
    result = study(key=jax.random.key(7))
    assert type(result.regret) is np.ndarray and result.regret.dtype == np.float64
    assert result.regret.shape == (20, 4) and result.B.shape == (20, 4, 2, 1) and np.ndim(result.optimal_cost) == 0
    for index in 0, 13:
        run = lc.learn(problem(), LEARNER, episodes=60, key=jax.random.fold_in(jax.random.key(7), index))
        for name in FIELDS:
            own = getattr(result, name)
            np.testing.assert_allclose(own[index] if own.ndim else own, getattr(run, name), rtol=1e-9, err_msg=name)
    assert result.engine == run.engine
    assert len(set(result.regret[:, -1])) == 20


def test_runs_do_not_depend_on_chunks_workers_or_their_number():
    whole = study()
    assert_same_runs(whole, study(workers=1))
    assert_same_runs(whole, study(runs=37, workers=3), slice(20))
    assert_same_runs(whole, study(chunk=1, runs=7), slice(7), rtol=1e-9)
    with ThreadPoolExecutor(2) as threads:
        assert_same_runs(whole, study(executor=threads))


def _own_system(key, problem, learner):
    return problem.with_drift(problem.dynamics.A * jax.random.uniform(key), problem.dynamics.B), learner


@pytest.mark.parametrize(("generator", "draw"), [("unsafe_rbg", None), ("rbg", _own_system)])
def test_runs_do_not_depend_on_chunks_with_any_generator(x64, generator, draw):
    key = jax.random.key(7, impl=generator)
    pairs = study(key=key, draw=draw, runs=8, chunk=2)
    with jax.default_prng_impl(generator):
        fours = study(key=jax.random.PRNGKey(7), draw=draw, runs=8, chunk=4)
    assert_same_runs(pairs, fours, rtol=1e-9)
    assert len(set(pairs.regret[:, -1])) == 8
    if draw is None:
        run = lc.learn(problem(), LEARNER, episodes=60, key=jax.random.fold_in(key, 5))
        np.testing.assert_allclose(pairs.regret[5], run.regret, rtol=1e-9)
    else:
        assert len(set(pairs.optimal_cost)) == 8


def test_the_default_key_does_not_depend_on_the_default_generator():
    usual = study(key=None)
    with jax.default_prng_impl("rbg"):
        assert_same_runs(study(key=None, chunk=2), usual, rtol=1e-9)


def test_a_large_run_is_shared_among_spare_workers(monkeypatch):
    options = {"episodes": 20_000, "runs": 2, "engine": "paths", "chunk": 1}
    alone = study(workers=1, **options)
    monkeypatch.setattr(sizing, "_CREW_PHASE", 0.0)
    with counting() as compiled:
        shared = study(workers=6, **options)
    assert "jit(observe)" in compiled
    assert_same_runs(alone, shared, rtol=1e-9)


def test_only_a_large_run_on_a_cpu_gets_a_crew():
    cpu, gpu = (sizing.Machine(platform, 16 * 10**9) for platform in ("cpu", "gpu"))
    small, large = (task_of(problem(), LEARNER, episodes, 1, KEY, "paths", None, None) for episodes in (60, 10**7))
    assert [sizing.crew_size(*case, 8) for case in ((large, cpu), (small, cpu), (large, gpu))] == [8, 1, 1]


def test_default_chunks_compile_one_program_and_grow():
    with counting() as compiled:
        done = []
        many = study(chunk=None, runs=20_000, workers=2, progress=lambda count, total: done.append((count, total)))
        more = study(chunk=None, runs=3001, workers=2)
    assert len(compiled) == 1
    assert done[0] == (0, 20_000) and done[-1] == (20_000, 20_000) and done == sorted(done)
    assert len(done) < 20_000 / 64 / 2
    assert_same_runs(many, more, slice(3001))
    assert_same_runs(many, study(), slice(20), rtol=1e-9)


def test_other_numbers_compile_nothing():
    study()
    with counting() as compiled:
        noisy = [study(problem(sigma=value)).optimal_cost for value in np.linspace(0.1, 2, 20)]
        unstable = [study(problem(A=A + value * np.eye(2))).optimal_cost for value in np.linspace(0, 1, 20)]
    assert not compiled
    assert np.all(np.diff(noisy) > 0) and np.all(np.diff(unstable) > 0)


def _noisier(factors, key, problem, learner):
    """Every run draws its own noise level, and the run whose draw is `factors[0]` has it times `factors[1]`."""
    level = 1 + jax.random.uniform(key)
    sigma = level * jnp.where(jnp.abs(level - factors[0]) < 1e-9, factors[1], 1.0)
    return replace(problem, dynamics=replace(problem.dynamics, sigma=sigma)), learner


def test_one_overflow_is_counted_everywhere_and_touches_no_other_run(x64, tmp_path):
    def drawn(*factors, **options):
        return study(runs=64, draw=jax.tree_util.Partial(_noisier, np.array(factors)), **options)

    sound = drawn(0.0, 1.0)
    assert sound.ok.all() and len(set(sound.optimal_cost)) == 64
    level = 1 + jax.random.uniform(jax.random.fold_in(jax.random.fold_in(KEY, 9), 2**32 - 1))
    result = drawn(level, 1e200, out=tmp_path)
    assert np.flatnonzero(~result.ok).tolist() == [9] and result.status[9] != "ok"
    assert_same_runs(result, sound, result.ok)
    assert_same_runs(result, lc.load(tmp_path))

    assert "1 failed" in repr(result) and "1 failed" in lc.report.summary(result)
    table, dataset = result.to_pandas(), result.to_xarray()
    assert np.isinf(table.query("phase == 3").regret.mean()) and (table.status != "ok").sum() == 4
    for name in "regret", "gap", "error_A", "error_B", "A", "final_B":
        assert np.isinf(dataset[name].mean("run")[-1]).all()


def test_too_few_steps_are_named_and_leave_the_folder_free(tmp_path):
    stiff = replace(problem(A=-1e20 * np.eye(2)), scheme="euler")
    with pytest.raises(ValueError, match="steps=10 is too small"):
        study(stiff, out=tmp_path)
    assert study(out=tmp_path).ok.all()


def test_tables_hold_the_results_numbers():
    result = study()
    dataset, table = result.to_xarray(), result.to_pandas()
    assert dataset.B.dims == ("run", "recorded", "row", "action") and dataset.episodes.values.tolist() == [
        4,
        12,
        28,
        60,
    ]
    assert dataset.gap.sel(run=3, phase=2) == result.gap[3, 2] == table.set_index(["run", "episodes"]).gap[3, 28]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"runs": 0}, ValueError, "runs must be at least 1"),
        ({"runs": 10**10}, ValueError, "runs must be at most 1,000,000,000"),
        ({"runs": 10**9, "episodes": 10**15}, ValueError, r"results need about [\d,.]+ GB"),
        ({"problem": problem().with_steps(10**7), "runs": 10**4, "chunk": 10**4}, ValueError, "GB.*smaller chunk"),
        ({"chunk": 0}, ValueError, "chunk must be"),
        ({"workers": 1.5}, TypeError, "workers must be"),
        ({"executor": "dask"}, TypeError, "executor must be"),
        ({"progress": "yes"}, TypeError, "progress must be"),
        ({"key": 3}, TypeError, "key must be"),
        ({"draw": lambda key, problem, learner: problem}, TypeError, "draw must return a pair"),
    ],
)
def test_bad_arguments_are_refused_before_compiling(options, error, message):
    with counting() as compiled, pytest.raises(error, match=message):
        study(**options)
    assert not compiled


def test_tracing_is_refused():
    with pytest.raises(TypeError, match=r"use jaxlc\.learn"):
        jax.jit(lambda sigma: study(problem(sigma=sigma)))(1.0)


def test_a_worker_takes_the_callers_settings():
    with jax.enable_x64(True):
        job = Job(task_of(problem(), LEARNER, 60, 20, KEY, "auto", None, None), None, 4)
    with ThreadPoolExecutor(1) as thread:
        chunk = thread.submit(job.chunk, 4, 7, jax.devices()[0]).result()
    np.testing.assert_array_equal(chunk.arrays["regret"], study().regret[4:7], strict=True)


def _task(runs, engine="auto"):
    return task_of(paper.paper(), lc.gls(paper.A0, paper.B0), 8188, runs, None, engine, None, None)


@given(st.integers(1, 10**6), st.integers(1, 64), st.sampled_from(["auto", "paths"]))
def test_an_accelerator_is_filled_but_not_overfilled(runs, devices, engine):
    task, memory = _task(runs, engine), 80 * 10**9
    width = sizing.width_for(task, sizing.Machine("gpu", memory), devices, 0)
    assert 1 <= width <= 1.25 * -(-runs // devices) and width * sizing.working_bytes(task) <= memory / 2
    assert width >= min(runs / devices, 50_000 if engine == "auto" else 50)


def test_cores_get_full_lanes_or_equal_shares():
    cpu = sizing.Machine("cpu", 16 * 10**9)
    assert {sizing.width_for(_task(runs), cpu, 2, 0) for runs in (100, 1000, 5000, 10**5)} == {64}
    assert sizing.width_for(_task(1), cpu, 2, 0) == 1
    assert 50 % sizing.width_for(_task(100, "paths"), cpu, 2, 0) == 0


def test_the_gap_falls_like_one_over_n_to_a_trillion_episodes():
    gaps = []
    for double in False, True:
        with jax.enable_x64(double):
            result = lc.study(paper.paper(x0=5.0), lc.gls(paper.A0, paper.B0), episodes=10**12, runs=32, workers=2)
        assert result.engine == "collapsed" and result.episodes[-1] == 10**12 and result.ok.all()
        gaps.append(np.median(result.gap[:, 15:], axis=0))
        assert np.polyfit(np.log(result.episodes[14:-1]), np.log(gaps[-1]), 1)[0] == pytest.approx(-1, abs=0.05)
    np.testing.assert_allclose(*gaps, rtol=0.5)


def test_studying_imports_nothing_for_storage_or_display():
    code = "import sys, jaxlc; jaxlc.study; print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "jaxlc.studies.runner" in loaded
    assert not loaded & {"xarray", "pandas", "h5py", "distributed", "dask", "matplotlib", "rich"}
