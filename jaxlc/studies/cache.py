"""What takes a process long to work out and never changes, kept beside JAX's persistent compilation cache."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from jaxlc.studies.files import write_atomically
from jaxlc.studies.identity import SOURCE, digest

_LIBRARIES = ("jax", "jaxlib", "equinox", "diffrax", "lineax", "optimistix", "optax", "numpy")


def folder() -> Path | None:
    """Where JAX keeps its compiled programs, if it does so in a local folder."""
    path = jax.config.values["jax_compilation_cache_dir"]
    return Path(path) if path and jax.config.values["jax_enable_compilation_cache"] and Path(path).is_dir() else None


def remembered(inputs: tuple[Any, ...], make: Callable[[], bytes]) -> bytes:
    """`make()`, or what it gave for the same `inputs` with the same source, libraries and backend."""
    if (home := folder()) is None:
        return make()
    key = digest(*inputs, SOURCE, jax.default_backend(), [version(library) for library in _LIBRARIES])
    path = home / "jaxlc" / key
    with contextlib.suppress(OSError):
        check, _, data = path.read_bytes().partition(b"\n")
        if check == digest(data).encode():
            return data
    data = make()
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, digest(data).encode() + b"\n" + data)
    return data
