"""Writes that a crash or a full disk cannot leave half done."""

from __future__ import annotations

import contextlib
import io
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

PARTIAL = ".jaxlc-partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
    try:
        with partial.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """Give `path` these contents, or leave it as it was."""
    with replacing(path) as file:
        file.write(data)


class Patient(io.RawIOBase):
    """A view of `file` for HDF5, which does not survive a failed write.

    After a failure it carries on in memory, and raises the error when it is closed.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file: Any = io.FileIO(file.fileno(), "r+", closefd=False)
        self._error: OSError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(buffer)

    def write(self, data: Any) -> int:
        data, done = memoryview(data).cast("B"), 0
        while done < len(data):
            done += self._attempt("write", data[done:])
        return done

    def truncate(self, size: int | None = None) -> int:
        return self._attempt("truncate", size)

    def close(self) -> None:
        error, self._error = self._error, None
        super().close()
        if error is not None:
            raise error

    def _attempt(self, method: str, argument: Any) -> int:
        try:
            return getattr(self._file, method)(argument)
        except OSError as error:
            position = self._file.tell()
            self._file.seek(0)
            self._error, self._file = error, io.BytesIO(self._file.read())
            self._file.seek(position)
            return getattr(self._file, method)(argument)
