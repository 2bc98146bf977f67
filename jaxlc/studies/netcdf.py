"""The result file: netCDF-4, with one case at its root or several in groups. It holds only arrays and text."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import h5netcdf
import numpy as np

import jaxlc
from jaxlc.studies.files import Patient, replacing
from jaxlc.studies.result import COORDINATES, StudyResult

FORMAT_VERSION = 1
RESULT = "result.nc"
DESCRIPTIONS = ("study", "seed", "label", "learner", "sweep")  # the attributes that only the command knows
_LIBRARIES = ("jax", "jaxlib", "equinox", "numpy")


def write(path: Path, results: Sequence[StudyResult], attrs: Mapping[str, Any]) -> None:
    """Replace the file at `path` with these cases, and with `attrs` at its root."""
    versions = {"jaxlc_version": jaxlc.__version__} | {f"{name}_version": version(name) for name in _LIBRARIES}
    with replacing(path) as disk, Patient(disk) as stream, h5netcdf.File(stream, "w") as file:
        file.attrs.update({"format": "jaxlc", "format_version": FORMAT_VERSION, **versions, **attrs})
        for index, result in enumerate(results):
            _write_case(file if len(results) == 1 else file.create_group(f"case_{index}"), result)


def _write_case(group: h5netcdf.Group, result: StudyResult) -> None:
    variables = result.variables()
    group.attrs.update(result.attrs | {"engine": result.engine})
    group.dimensions = {axis: size for dims, data, _ in variables.values() for axis, size in zip(dims, data.shape)}
    for name, (dims, data, attrs) in variables.items():
        if data.dtype == bool:  # netCDF has no such type; this is xarray's convention
            data, attrs = data.astype(np.int8), attrs | {"dtype": "bool"}
        if "phase" in dims and name not in COORDINATES:
            attrs = attrs | {"coordinates": "episodes"}
        group.create_variable(name, dims, data=data).attrs.update(attrs)


@contextmanager
def _cases(path: Path) -> Iterator[list[tuple[h5netcdf.Group, dict[str, Any]]]]:
    """Each case's group, with its own attributes and the root's."""
    with path.open("rb") as stream:
        try:
            with h5netcdf.File(stream, "r") as file:
                root = _plain(file.attrs)
                if root["format"] == "jaxlc" and root["format_version"] > FORMAT_VERSION:
                    raise ValueError(
                        f"{path} has format version {root['format_version']}, but this jaxlc reads up to "
                        f"{FORMAT_VERSION}: upgrade jaxlc"
                    )
                groups = [file[f"case_{index}"] for index in range(len(file.groups))] or [file]
                yield [(group, root | _plain(group.attrs)) for group in groups]
        except (OSError, KeyError):
            raise ValueError(f"{path} is not a jaxlc result, or is damaged") from None


def _plain(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.item() if isinstance(value, np.generic) else value for name, value in attrs.items()}


def read_attribute(path: Path, name: str) -> list[Any]:
    """One attribute of each case in the file, without its arrays."""
    with _cases(path) as cases:
        return [attrs[name] for _, attrs in cases]


def read(path: str | os.PathLike[str]) -> list[StudyResult]:
    """The cases in a result file, or in that of a folder."""
    path = Path(path, RESULT) if Path(path).is_dir() else Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"there is no {path}. If its study was interrupted, run it again to finish it")
    with _cases(path) as cases:
        return [
            StudyResult.from_variables(
                {name: np.asarray(variable[...]) for name, variable in group.variables.items()},
                attrs.pop("engine"),
                attrs,
            )
            for group, attrs in cases
        ]


def load(path: str | os.PathLike[str]) -> StudyResult | dict[str, StudyResult]:
    """Read what `study(..., out=path)` or `jaxlc run` stored. Nothing is unpickled.

    Args:
        path: the folder, or its result.nc.

    Returns:
        The result. For a study file with several learners or a sweep, a dictionary of results by their labels.
    """
    results = read(path)
    return results[0] if len(results) == 1 else {result.attrs["label"]: result for result in results}
