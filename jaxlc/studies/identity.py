"""Digests that say whether two programs are the same. Those of stored studies are in `resuming`."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxlc.model.functions import Function
from jaxlc.numerics.random import is_typed_key

_FOREIGN = "foreign code"


def digest(*parts: Any) -> str:
    """A short, stable hash of bytes, and of the text of anything else."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part if isinstance(part, bytes) else repr(part).encode()).digest())
    return hashed.hexdigest()[:20]


# Read on import, so that it describes the code that is running.
SOURCE = digest(*sorted(path.read_bytes().replace(b"\r\n", b"\n") for path in Path(__file__).parents[1].rglob("*.py")))


def fingerprint(tree: Any, *, values: bool = True) -> str:
    """A digest of the types, settings and shapes in `tree`, and of its numbers unless `values` is false.

    It says nothing of what users' own functions and classes do; see `is_built_in`.
    """
    return digest(*_described(tree, values))


def is_built_in(tree: Any) -> bool:
    """Whether `tree` holds only numbers and jaxlc's own types, so that its fingerprint fixes what it computes."""
    return not any(part is _FOREIGN for part in _described(tree, False))


def is_library_class(kind: type) -> bool:
    """Whether this class is jaxlc's own."""
    return kind.__module__.startswith("jaxlc.")


def unwrapped(function: Function) -> Any:
    """The callable that `function` was made from."""
    leaves = [other if array is None else array for array, other in zip(function.arrays, function.others)]
    return jax.tree.unflatten(function.structure, leaves)


def _described(node: Any, values: bool) -> Iterator[Any]:
    children: Any = ()
    if is_typed_key(node):
        children = [str(node.dtype), jax.random.key_data(node)]
    elif eqx.is_array(node):
        yield node.shape, str(node.dtype)
        yield np.asarray(node).tobytes() if values else None
    elif node is None or isinstance(node, bool | int | float | str):
        yield (node,)
    elif isinstance(node, Function):
        children = [node.arrays, unwrapped(node)]
    elif isinstance(node, tuple | list | dict):
        yield len(node)
        children = node.items() if isinstance(node, dict) else node
    elif dataclasses.is_dataclass(node) and not isinstance(node, type):
        kind = type(node)
        yield (kind.__module__, kind.__name__) if is_library_class(kind) else _FOREIGN
        children = [getattr(node, field.name) for field in dataclasses.fields(node)]
    else:
        yield _FOREIGN
    for child in children:
        yield from _described(child, values)
