"""A study's folder: finished chunks under chunks/, a folder for each case, and the whole result beside them."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import zipfile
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

Identity = dict[str, str]
_CHUNKS, _IDENTITY, _LOCK = "chunks", "identity.json", ".jaxlc.lock"


class Shelf:
    """The stored chunks of one case."""

    def __init__(self, folder: Path, identity: Identity) -> None:
        self.identity = json.dumps(identity, sort_keys=True)
        self._folder = folder / _CHUNKS / digest(self.identity)

    def chunks(self) -> Iterator[Chunk]:
        """Every sound chunk. A damaged one is passed over, and so computed again."""
        for path in sorted(self._folder.glob("*.npz")):
            try:
                with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                    chunk = Chunk(int(stored["first"]), {name: stored[name] for name in (*FIELDS, "engine")})
            except (zipfile.BadZipFile, ValueError, EOFError, KeyError):
                continue
            yield chunk

    def add(self, chunk: Chunk) -> None:
        """Store `chunk`, whole or not at all."""
        if self.is_empty():
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder / _IDENTITY, self.identity.encode())
        with replacing(self._folder / f"{chunk.first:010d}-{chunk.stop:010d}.npz") as file:
            np.savez(file, allow_pickle=False, first=chunk.first, **chunk.arrays)

    def is_empty(self) -> bool:
        """Whether nothing has been stored."""
        return not (self._folder / _IDENTITY).is_file()

    def clear(self) -> None:
        """Remove this case's chunks."""
        shutil.rmtree(self._folder)


@contextlib.contextmanager
def opened(
    folder: str | os.PathLike[str], identities: Sequence[Identity], outputs: Sequence[str] = ()
) -> Iterator[list[Shelf]]:
    """Hold `folder` for these cases, and give a shelf for each.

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
        shelves = [Shelf(folder, identity) for identity in identities]
        written = _require_own(folder, identities, outputs)
        for partial in *folder.glob(f".*{PARTIAL}"), *folder.glob(f"{_CHUNKS}/*/.*{PARTIAL}"):
            partial.unlink()
        if any(Shelf(folder, identity).is_empty() for identity in written):  # chunks/ has been deleted
            for identity, result in zip(written, netcdf.read(folder)):
                Shelf(folder, identity).add(_as_chunk(result))
        yield shelves


def _require_own(folder: Path, identities: Sequence[Identity], outputs: Sequence[str]) -> list[Identity]:
    """Refuse a folder with anything of another study's, and return the identities of the cases in its result file."""
    advice, result = "Choose another folder, or delete this one", folder / netcdf.RESULT
    try:
        written = [json.loads(text) for text in netcdf.read_attribute(result, "identity")] if result.exists() else []
    except ValueError as error:
        raise FileExistsError(f"{error}. Move it away, or choose another folder") from None
    found = written + [json.loads(path.read_bytes()) for path in folder.glob(f"{_CHUNKS}/*/{_IDENTITY}")]
    for other in found:
        if other not in identities:
            changes = min(
                ([name for name in own | other if own.get(name) != other.get(name)] for own in identities), key=len
            )
            raise FileExistsError(f"{folder} holds another study, which differs in: {', '.join(changes)}. {advice}")
    if not found and (taken := [name for name in outputs if (folder / name).exists()]):
        raise FileExistsError(f"{folder} already has a {taken[0]} that is not this study's. Choose another folder")
    return written


def _as_chunk(result: StudyResult) -> Chunk:
    arrays = {name: np.asarray(getattr(result, name)) for name in FIELDS}
    arrays |= {name: np.broadcast_to(arrays[name], result.runs) for name in SHARED}
    return Chunk(0, arrays | {"engine": np.full(result.runs, ENGINES.index(result.engine), np.int8)})
