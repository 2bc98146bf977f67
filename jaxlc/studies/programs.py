"""Compile each program once: in this process by its structure, and between processes on disk."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from jaxlc.numerics.compiling import compiler_options
from jaxlc.studies import cache
from jaxlc.studies.settings import RunSettings

_COMPILING = threading.Lock()  # threads that want one program wait for the first to compile it

Signature = tuple[tuple[tuple[int, ...], Any], ...]  # each argument's shape and dtype


class Program(NamedTuple):
    """`function(static, *arrays)`, for arrays of this `signature`. Programs that are equal compute the same thing."""

    function: Callable[..., Any]
    static: Hashable
    signature: Signature
    settings: RunSettings
    side_by_side: bool = False  # whether copies of it fill every core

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

    def traced(self) -> jax.stages.Traced:
        """The program as JAX sees it, with every constant that it closes over."""
        with self.settings.applied():
            return jax.jit(self._bound()).trace(*self._arguments(None))

    def _bound(self) -> Callable[..., Any]:
        return functools.partial(self.function, self.static)

    def _arguments(self, sharding: jax.sharding.Sharding | None) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype in self.signature]

    def _compile(self, device: jax.Device, name: Callable[[], str | None]) -> jax.stages.Compiled:
        function = self._bound()
        own = name() if cache.folder() else None
        if own and (exported := cache.remembered((own, self.signature, self.settings), self._exported)):
            function = jax.export.deserialize(bytearray(exported)).call
        arguments = self._arguments(jax.sharding.make_single_device_sharding(device))
        return jax.jit(function, compiler_options=compiler_options(self.side_by_side)).lower(*arguments).compile()

    def _exported(self) -> bytes:
        """The traced program, or nothing if it calls back to Python, as diffrax's checks do."""
        try:
            return bytes(jax.export.export(jax.jit(self._bound()))(*self._arguments(None)).serialize())
        except NotImplementedError:
            return b""


@functools.lru_cache(maxsize=64)
def _executables(program: Program) -> dict[jax.Device, jax.stages.Compiled]:
    return {}
