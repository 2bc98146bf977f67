"""What a run is traced under, in whichever thread or process computes it."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax

from jaxlc.numerics.threads import Settings

THREEFRY = "threefry2x32"
_USERS_CODE = jax.make_user_context(None)  # `jit` keeps separate traces for each value of this


class RunSettings(NamedTuple):
    """The settings of a study.

    Attributes:
        caller: JAX's settings where the study was started.
        users_code: stands for what the methods of the user's own classes compute, which `jit` would not notice.
    """

    caller: Settings
    users_code: Hashable = None

    @classmethod
    def current(cls) -> RunSettings:
        """Those of the calling thread."""
        return cls(Settings.current(), _USERS_CODE.value)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put them in force, with Threefry as the default generator, since the keys made within a run are its own."""
        with self.caller.applied(), jax.default_prng_impl(THREEFRY), _USERS_CODE(self.users_code):
            yield
