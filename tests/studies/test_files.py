import subprocess
import sys

import pytest

SCRIPT = """
import pathlib, resource, sys
import h5netcdf, numpy as np
from jaxlc.studies.files import Patient, replacing

resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
try:
    with replacing(pathlib.Path("result.nc")) as disk, Patient(disk) as stream, h5netcdf.File(stream, "w") as file:
        file.dimensions = {"run": 10_000}
        for name in "abc":
            file.create_variable(name, ("run",), data=np.ones(10_000))
except OSError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("room", [50, 100_000])
def test_a_full_disk_under_hdf5_is_one_error_and_loses_nothing(room, tmp_path):
    (tmp_path / "result.nc").write_text("earlier")
    done = subprocess.run([sys.executable, "-Bc", SCRIPT, str(room)], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and "result.nc" in done.stdout
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
