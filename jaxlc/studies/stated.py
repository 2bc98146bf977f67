"""What a user stated: the arguments that a problem or a learner was built from, however jaxlc keeps them."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from jaxlc.learning.schedules import Schedule
from jaxlc.model.functions import Function, Varying
from jaxlc.numerics.random import is_typed_key
from jaxlc.studies.identity import digest, is_built_in, is_library_class, unwrapped

USERS_CLASS = "an object of the user's own class"
_STORED_APART = {"Ridge": ["prior"]}  # further fields that hold an argument: here, a `centre` of matrices


class UsersFunction(NamedTuple):
    """One of the user's own functions, and its `role`: the field that holds it, or "coefficient"."""

    role: str
    function: Function


@functools.cache
def stated_fields(kind: type) -> list[str]:
    """The fields of one of jaxlc's classes that hold its constructor's arguments. The others are derived from them."""
    fields = {field.name for field in dataclasses.fields(kind)}
    _, *arguments = inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    if not fields.issuperset(arguments):  # it keeps them under other names, so any field may hold one
        return sorted(fields)
    return sorted(arguments + _STORED_APART.get(kind.__name__, []))


def stated(node: Any, role: str = "") -> Iterator[Any]:
    """The names, numbers and arrays in `node`, with a `UsersFunction` or `USERS_CLASS` wherever it has users' code."""
    if is_typed_key(node):
        yield from (str(node.dtype), jax.random.key_data(node))
    elif node is None or eqx.is_array(node) or isinstance(node, bool | int | float | str):
        yield node
    elif type(node) is Varying:
        yield from stated(node.function, "coefficient")
    elif isinstance(node, Function) and is_built_in(node):
        yield from stated(unwrapped(node))
    elif isinstance(node, Function):
        yield UsersFunction(role, node)
        yield from stated(node.arrays)
    elif isinstance(node, tuple | list):
        yield len(node)
        for item in node:
            yield from stated(item)
    elif isinstance(node, dict):
        yield from stated(list(node.items()))
    elif isinstance(node, Schedule):
        yield "schedule"  # it only sets the batches, which are an entry of the identity by themselves
    elif not dataclasses.is_dataclass(node) or isinstance(node, type):
        yield USERS_CLASS
    elif is_library_class(type(node)):
        yield type(node).__name__
        yield from _arguments(node, stated_fields(type(node)))
    else:
        yield USERS_CLASS
        yield from _arguments(node, [field.name for field in dataclasses.fields(node)])


def _arguments(node: Any, names: list[str]) -> Iterator[Any]:
    """The named fields. Those that are None are left out, so that a new optional argument changes nothing."""
    given = [name for name in names if getattr(node, name) is not None]
    yield " ".join(given)
    for name in given:
        yield from stated(getattr(node, name), name)


def stated_digest(items: Iterable[Any]) -> str:
    """A digest of what `stated` gave. It says nothing of what users' code computes."""
    return digest(*map(_plain, items))


def _plain(item: Any) -> Any:
    """`item` in a form that is the same whether a number is held by Python, NumPy or JAX."""
    if isinstance(item, UsersFunction):
        return "a function"
    if not eqx.is_array(item):
        return item
    array = np.asarray(item)
    if array.ndim == 0:
        return array.item()
    if array.dtype.kind == "f":
        array = array.astype("<f8")
    return array.shape, array.dtype.name, digest(array.tobytes())
