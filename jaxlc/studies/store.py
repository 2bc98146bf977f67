"""A study's folder: finished chunks under chunks/, a folder for each case, and the whole result beside them.

A run is stored if it is in a sound chunk or in the result file. Either may be missing.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import numpy as np

from jaxlc.learning.course import ENGINES
from jaxlc.studies import netcdf
from jaxlc.studies.chunks import Chunk
from jaxlc.studies.files import PARTIAL, replacing, write_atomically
from jaxlc.studies.identity import digest
from jaxlc.studies.result import FIELDS, SHARED, StudyResult
from jaxlc.studies.resuming import Identity, obstacle

_CHUNKS, _IDENTITY, _LOCK = "chunks", "identity.json", ".jaxlc.lock"
_CHUNK_NAME = re.compile(r"\d{10}-(?P<stop>\d{10})\.npz")


class StoredCase:
    """The runs of one case that a folder holds.

    Attributes:
        identity: the case's, as JSON.
        folder: where its chunks are.
        finished: its part of the result file, if it has one, until `chunks` has handed that over.
    """

    def __init__(self, folder: Path, identity: Identity) -> None:
        self.identity = json.dumps(identity, sort_keys=True)
        self.folder = folder / _CHUNKS / digest(self.identity)
        self.finished: StudyResult | None = None

    def extent(self) -> int:
        """How many runs a result needs to take in every stored one."""
        names = (_CHUNK_NAME.fullmatch(path.name) for path in self.folder.glob("*.npz"))
        stops = [int(name["stop"]) for name in names if name]
        return max([0 if self.finished is None else self.finished.runs, *stops])

    def chunks(self) -> Iterator[Chunk]:
        """Every stored run. A damaged chunk is passed over."""
        if self.finished is not None:
            yield _as_chunk(self.finished)
            self.finished = None  # a large result is not held twice
        for path in sorted(self.folder.glob("*.npz")):
            if (chunk := _read_chunk(path)) is not None:
                yield chunk

    def add(self, chunk: Chunk) -> None:
        """Store `chunk`, whole or not at all."""
        if not (self.folder / _IDENTITY).is_file():
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self.folder / _IDENTITY, self.identity.encode())
        with replacing(self.folder / f"{chunk.first:010d}-{chunk.stop:010d}.npz") as file:
            np.savez(file, allow_pickle=False, first=chunk.first, **chunk.arrays)

    def clear(self) -> None:
        """Remove this case's chunks."""
        shutil.rmtree(self.folder, ignore_errors=True)


@contextlib.contextmanager
def opened(
    folder: str | os.PathLike[str], identities: Sequence[Identity], outputs: Sequence[str] = ()
) -> Iterator[list[StoredCase]]:
    """Hold `folder` for these cases, and give what it stores of each.

    The folder is refused if another process holds it, if it has the results of any other case, or if files named
    like the `outputs` are there with no study to account for them.
    """
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, but the results need a folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / _LOCK).acquire(blocking=False)  # the system frees it when a process dies
    except filelock.Timeout:
        raise BlockingIOError(
            f"another process is writing to {folder}: wait for it, or choose another folder"
        ) from None
    with held:
        cases = [StoredCase(folder, identity) for identity in identities]
        _share_out_result(folder, cases, identities)
        _require_own_chunks(folder, cases, identities)
        taken = [name for name in outputs if (folder / name).exists()]
        if taken and not any(case.extent() for case in cases):
            raise FileExistsError(f"{folder} already has a {taken[0]} that is not this study's. Choose another folder")
        for partial in *folder.glob(f".*{PARTIAL}"), *folder.glob(f"{_CHUNKS}/*/.*{PARTIAL}"):
            partial.unlink()
        yield cases


def _share_out_result(folder: Path, cases: Sequence[StoredCase], identities: Sequence[Identity]) -> None:
    """Give each case its part of the result file. Refuse a file with any other part, which rewriting would lose."""
    if not (folder / netcdf.RESULT).exists():
        return
    try:
        written = netcdf.read_attribute(folder / netcdf.RESULT, "identity")
        for other in map(json.loads, written):
            if other not in identities:
                raise FileExistsError(f"{folder} {obstacle(other, identities)}")
        results = netcdf.read(folder)
    except ValueError as error:
        raise FileExistsError(f"{error}. Move it away, or choose another folder") from None
    longest = {result.attrs["identity"]: result for result in sorted(results, key=lambda result: result.runs)}
    for case in cases:
        case.finished = longest.get(case.identity)


def _require_own_chunks(folder: Path, cases: Sequence[StoredCase], identities: Sequence[Identity]) -> None:
    """Refuse a folder with another case's chunks. A case's own are known by their folder's name."""
    own = {case.folder for case in cases}
    for other in sorted({path.parent for path in folder.glob(f"{_CHUNKS}/*/*.npz")} - own):
        try:
            reason = obstacle(json.loads((other / _IDENTITY).read_bytes()), identities)
        except (OSError, ValueError):
            reason = f"holds another study's runs, in {other}. Choose another folder"
        raise FileExistsError(f"{folder} {reason}")


def _read_chunk(path: Path) -> Chunk | None:
    """The chunk in this file, or None if it is damaged."""
    contents = path.read_bytes()
    try:
        with np.load(io.BytesIO(contents), allow_pickle=False) as stored:
            if stored.zip.testzip() is not None:
                return None
            return Chunk(int(stored["first"]), {name: stored[name] for name in (*FIELDS, "engine")})
    except Exception:  # which error a damaged archive raises depends on the byte that was hit
        return None


def _as_chunk(result: StudyResult) -> Chunk:
    arrays = {name: np.asarray(getattr(result, name)) for name in FIELDS}
    arrays |= {name: np.broadcast_to(arrays[name], result.runs) for name in SHARED}
    return Chunk(0, arrays | {"engine": np.full(result.runs, ENGINES.index(result.engine), np.int8)})
