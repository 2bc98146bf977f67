"""Compile each program once: in this process by its structure, and between processes on disk."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxlc.numerics.xla import compiler_options
from jaxlc.studies.files import write_atomically
from jaxlc.studies.identity import SOURCE, digest

_TRACED_LIBRARIES = ("jax", "jaxlib", "equinox", "diffrax", "lineax", "optimistix", "optax", "numpy")
_COMPILING = threading.Lock()  # threads that want one program wait for the first to compile it

Signature = tuple[tuple[tuple[int, ...], Any], ...]  # each argument's shape and dtype


class Settings(NamedTuple):
    """JAX's thread-local settings, which a worker does not inherit. Each field is named after its context manager."""

    enable_x64: bool
    numpy_rank_promotion: str
    numpy_dtype_promotion: str
    default_matmul_precision: str | None
    threefry_partitionable: bool

    @classmethod
    def current(cls) -> Settings:
        """Those of the calling thread."""
        values = (getattr(jax.config, f"jax_{name}") for name in cls._fields)
        return cls._make(getattr(value, "value", value) for value in values)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put them in force in the calling thread."""
        with contextlib.ExitStack() as stack:
            for name, value in zip(self._fields, self):
                stack.enter_context(getattr(jax, name)(value))
            yield


class Program(NamedTuple):
    """`function(static, *arrays)`, for arrays of this `signature`. Programs that are equal compute the same thing."""

    function: Callable[..., Any]
    static: Hashable
    signature: Signature
    settings: Settings

    def compiled(self, device: jax.Device, name: Callable[[], str | None]) -> jax.stages.Compiled:
        """The executable for `device`.

        While JAX's persistent cache is on, the traced program is kept beside it, since tracing takes longer than
        loading. `name()` must then give a digest that fixes `function` and `static` in any process, or None.
        """
        with _COMPILING:
            known = _executables(self)
            if device not in known:
                with self.settings.applied():
                    known[device] = self._compile(device, name)
            return known[device]

    def lowered_text(self) -> str:
        """The program in StableHLO, with every constant that it closes over."""
        with self.settings.applied():
            return jax.jit(self._bound()).lower(*self._arguments(None)).as_text()

    def _bound(self) -> Callable[..., Any]:
        return functools.partial(self.function, self.static)

    def _arguments(self, sharding: jax.sharding.Sharding | None) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype in self.signature]

    def _compile(self, device: jax.Device, name: Callable[[], str | None]) -> jax.stages.Compiled:
        function, folder = self._bound(), jax.config.jax_compilation_cache_dir
        if folder and jax.config.jax_enable_compilation_cache and Path(folder).is_dir() and (own := name()):
            versions = [version(library) for library in _TRACED_LIBRARIES]
            key = digest(own, self.signature, self.settings, device.platform, jax.default_backend(), SOURCE, versions)
            function = self._exported(Path(folder, "jaxlc", key)).call
        arguments = self._arguments(jax.sharding.SingleDeviceSharding(device))
        return jax.jit(function, compiler_options=compiler_options()).lower(*arguments).compile()

    def _exported(self, path: Path) -> jax.export.Exported:
        """The traced program from `path`, where it follows its own digest, or else traced now and left there."""
        with contextlib.suppress(OSError):
            check, _, data = path.read_bytes().partition(b"\n")
            if check == digest(data).encode():
                return jax.export.deserialize(bytearray(data))
        data = bytes(jax.export.export(jax.jit(self._bound()))(*self._arguments(None)).serialize())
        with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, digest(data).encode() + b"\n" + data)
        return jax.export.deserialize(bytearray(data))


@functools.lru_cache(maxsize=64)
def _executables(program: Program) -> dict[jax.Device, jax.stages.Compiled]:
    return {}
