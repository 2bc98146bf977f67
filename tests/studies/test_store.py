import errno
import os
import shutil
from pathlib import Path

import h5netcdf
import jax
import numpy as np
import pytest
import xarray

import jaxlc as lc
from jaxlc.studies import runner, store
from jaxlc.studies.chunks import Job
from jaxlc.studies.identity import fingerprint, is_built_in
from tests.studies.small import KEY, LEARNER, A, assert_same_runs, problem, study

VERSION_1 = Path(__file__).with_name("version_1.nc")


@pytest.fixture
def computed(monkeypatch):
    """The runs that are computed from now on."""
    runs, chunk = [], Job.chunk

    def watched(self, first, stop, device):
        runs.extend(range(first, stop))
        return chunk(self, first, stop, device)

    monkeypatch.setattr(Job, "chunk", watched)
    return runs


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.stat().st_size}


def test_what_is_stored_loads_and_opens_in_xarray(tmp_path):
    result = study(out=tmp_path / "new" / "folder")
    loaded = lc.load(tmp_path / "new" / "folder")
    assert_same_runs(loaded, result)
    assert_same_runs(loaded, study())
    assert loaded.attrs.items() >= {"format_version": 1, "jax_version": jax.__version__, "precision": "float64"}.items()
    with xarray.open_dataset(tmp_path / "new" / "folder" / "result.nc") as dataset:
        xarray.testing.assert_equal(dataset, result.to_xarray())
        assert dataset.ok.dtype == bool


def test_a_study_can_record_no_matrices(tmp_path):
    result = study()
    bare = lc.StudyResult.from_variables(
        {name: v.data[:, :0] if name in "AB" else v.data for name, v in result.variables().items()}
        | {"recorded": np.zeros(0, int)},
        result.engine,
        {},
    )
    store.netcdf.write(tmp_path / "result.nc", [bare], {})
    assert_same_runs(lc.load(tmp_path), bare)


def test_an_interrupted_study_resumes(tmp_path):
    def interrupt(done, total):
        if done >= 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        study(out=tmp_path, progress=interrupt)
    with pytest.raises(FileNotFoundError, match="run it again"):
        lc.load(tmp_path)
    done = []
    assert_same_runs(study(out=tmp_path, progress=lambda count, total: done.append(count)), study())
    assert done == [8, 12, 16, 20]


@pytest.mark.parametrize("writes", [0, 1, 3, 6])
def test_a_full_disk_loses_nothing(tmp_path, monkeypatch, writes):
    room, fsync = iter(range(writes)), os.fsync

    def filling(descriptor):
        if next(room, None) is None:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"No space left.*{tmp_path.name}"):
        patch.setattr(os, "fsync", filling)
        study(out=tmp_path)
    kept = contents(tmp_path)
    assert len(kept) == writes
    study(out=tmp_path)
    assert contents(tmp_path).items() >= kept.items()
    assert_same_runs(lc.load(tmp_path), study())


def test_only_missing_runs_are_computed(tmp_path, computed):
    def fresh(runs):
        computed.clear()
        assert study(out=tmp_path, runs=runs).runs == runs
        return sorted(computed)

    assert fresh(10) == list(range(10))
    assert fresh(21) == list(range(10, 21))
    assert fresh(5) == fresh(21) == []
    damaged, cut = sorted(tmp_path.glob("chunks/*/*.npz"))[:2]
    data = bytearray(damaged.read_bytes())
    data[data.index(lc.load(tmp_path).regret[0].tobytes())] ^= 1
    damaged.write_bytes(data)
    cut.write_bytes(cut.read_bytes()[:200])
    (tmp_path / "result.nc").unlink()
    assert fresh(21) == list(range(8))
    shutil.rmtree(tmp_path / "chunks")
    assert fresh(3) == [] and fresh(22) == [21]
    assert_same_runs(lc.load(tmp_path), study(runs=22), rtol=1e-12)


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("nothing", None),
        ("chunks", shutil.rmtree),
        ("result.nc", os.remove),
        ("chunks/*/*.npz", os.remove),
        ("chunks/*/0000000004-*.npz", os.remove),
        ("chunks/*/identity.json", os.remove),
        ("chunks/*/*", lambda path: path.write_bytes(b"")),
        ("chunks/*/*", lambda path: path.write_bytes(path.read_bytes()[::-1])),
    ],
)
def test_asking_for_fewer_runs_loses_none(tmp_path, computed, pattern, harm):
    whole = study(out=tmp_path)
    for path in list(tmp_path.glob(pattern)):
        harm(path)
    computed.clear()
    fewer = study(out=tmp_path, runs=3, chunk=2)
    assert fewer.runs == 3 and not computed
    assert_same_runs(fewer, whole, slice(3))
    assert_same_runs(lc.load(tmp_path), whole)


def test_no_damaged_byte_of_a_chunk_is_believed(tmp_path):
    study(out=tmp_path, runs=4)
    (path,) = tmp_path.glob("chunks/*/*.npz")
    sound, data = store._read_chunk(path), path.read_bytes()
    for position in range(0, len(data), 7):
        path.write_bytes(data[:position] + bytes([data[position] ^ 5]) + data[position + 1 :])
        if (chunk := store._read_chunk(path)) is not None:
            np.testing.assert_equal(chunk, sound)


def test_an_interrupted_extension_of_a_bare_result_file_keeps_every_run(tmp_path, computed):
    def interrupt(done, total):
        if done >= 28:
            raise KeyboardInterrupt

    study(out=tmp_path)
    shutil.rmtree(tmp_path / "chunks")
    with pytest.raises(KeyboardInterrupt):
        study(out=tmp_path, runs=100, workers=1, progress=interrupt)
    assert lc.load(tmp_path).runs == 20
    last = max(int(path.stem.split("-")[1]) for path in tmp_path.glob("chunks/*/*.npz"))
    study(out=tmp_path, runs=2)
    assert last >= 28
    assert_same_runs(lc.load(tmp_path), study(runs=last))


def test_a_failed_first_run_does_not_clear_the_others(tmp_path, monkeypatch):
    def first_overflows(key, problem, learner):
        first = jax.random.fold_in(jax.random.fold_in(KEY, 0), 2**32 - 1)
        factor = jax.numpy.where((jax.random.key_data(key) == first).all(), 1e200, 1.0)
        return problem.with_drift(factor * problem.dynamics.A, problem.dynamics.B), learner

    def too_few_steps(*_):
        raise ValueError("steps is too small")

    monkeypatch.setattr(runner, "require_enough_steps", too_few_steps)
    whole = study(out=tmp_path, draw=first_overflows)
    (tmp_path / "result.nc").unlink()
    assert not study(out=tmp_path, draw=first_overflows, runs=1).ok[0] and whole.ok[1:].all()
    assert_same_runs(lc.load(tmp_path), whole)


def test_a_smaller_comparison_keeps_each_learners_runs(tmp_path):
    learners = [LEARNER, lc.gls(np.zeros((2, 2)), [0.5, 0.5], ridge=1.0)]
    with jax.enable_x64(True):
        whole = lc.compare(problem(), learners, episodes=60, runs=12, chunk=4, out=tmp_path)
        shutil.rmtree(tmp_path / "1" / "chunks")
        fewer = lc.compare(problem(), learners, episodes=60, runs=4, chunk=4, out=tmp_path)
    for index in 0, 1:
        assert fewer[f"learner {index}"].runs == 4
        assert_same_runs(lc.load(tmp_path / str(index)), whole[f"learner {index}"])


def test_unlabelled_chunks_of_another_study_are_refused(tmp_path):
    study(out=tmp_path)
    for path in tmp_path / "result.nc", *tmp_path.glob("chunks/*/identity.json"):
        path.unlink()
    with pytest.raises(FileExistsError, match="holds another study's runs"):
        study(out=tmp_path, episodes=59)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"problem": problem(A=A + 1e-12)}, "problem"),
        ({"problem": problem().with_steps(11)}, "problem"),
        ({"learner": lc.gls(np.zeros((2, 2)), [0.5, 0.5], ridge=0.02)}, "learner"),
        ({"key": jax.random.key(8)}, "seed"),
        ({"episodes": 59}, "episodes or schedule"),
        ({"engine": "paths"}, "engine"),
        ({"record": 2}, "record"),
    ],
)
@pytest.mark.parametrize("left", ["result.nc", "chunks"])
def test_another_studys_folder_is_refused_untouched(tmp_path, change, named, left):
    study(out=tmp_path)
    shutil.rmtree(tmp_path / "chunks") if left == "result.nc" else (tmp_path / "result.nc").unlink()
    before = contents(tmp_path)
    with pytest.raises(
        FileExistsError, match=f"holds another study, which differs in: {named}. Choose another folder$"
    ):
        study(out=tmp_path, **change)
    assert contents(tmp_path) == before


def test_a_strangers_file_is_not_overwritten(tmp_path):
    xarray.Dataset({"rain": ("day", [1.0])}).to_netcdf(tmp_path / "result.nc", engine="h5netcdf")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="not a jaxlc result"):
        study(out=tmp_path)
    with pytest.raises(NotADirectoryError, match="need a folder"):
        study(out=tmp_path / "result.nc")
    assert contents(tmp_path) == before


def test_a_folder_in_use_is_refused(tmp_path):
    with store.opened(tmp_path, []), pytest.raises(BlockingIOError, match="another process is writing"):
        study(out=tmp_path)
    assert study(out=tmp_path).runs == 20


def test_a_callback_cannot_be_stored(tmp_path):
    def on_the_host(key, problem, learner):
        return problem.with_drift(jax.pure_callback(np.sin, problem.dynamics.A, A), problem.dynamics.B), learner

    with pytest.raises(ValueError, match="JAX callback"):
        study(draw=on_the_host, out=tmp_path)


def test_users_code_is_never_taken_for_built_in():
    class Ridge(lc.estimators.Ridge):
        pass

    assert is_built_in((problem(penalty=lc.penalties.L1(1.0) + lc.penalties.Box(-1, 1)), lc.Learner(0, 0)))
    assert not is_built_in(lc.Learner(0, 0, estimator=Ridge()))
    assert not is_built_in(problem(terminal=lambda x: x @ x))
    assert fingerprint(lc.penalties.L2(1.0)) != fingerprint(lc.penalties.SquaredL1(1.0))


def test_version_1_still_loads():
    result = lc.load(VERSION_1)
    assert result.attrs["format_version"] == 1 and result.engine == "paths"
    assert result.episodes.tolist() == [4, 12, 28] and result.A.shape == (2, 3, 3, 3) and result.ok.all()
    assert result.optimal_cost == pytest.approx(0.522996, abs=1e-6)
    np.testing.assert_allclose(result.regret_at(4), 4 * 5.73227, rtol=1e-4)
    np.testing.assert_array_equal(result.A[1, 0], np.random.RandomState(1).randn(3, 3))


def test_a_folder_from_before_the_numerics_had_a_version_is_left_whole(tmp_path):
    shutil.copy(VERSION_1, tmp_path / "result.nc")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="release of jaxlc that computes other numbers") as refusal:
        study(out=tmp_path)
    assert "delete" not in str(refusal.value) and contents(tmp_path) == before
    assert_same_runs(lc.load(tmp_path), lc.load(VERSION_1))


def test_a_later_version_or_a_damaged_file_is_refused(tmp_path):
    path = shutil.copy(VERSION_1, tmp_path / "result.nc")
    with h5netcdf.File(path, "a") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(ValueError, match=r"format version 2.*upgrade"):
        lc.load(path)
    path.write_bytes(VERSION_1.read_bytes()[:3000])
    with pytest.raises(ValueError, match="damaged"):
        lc.load(path)
