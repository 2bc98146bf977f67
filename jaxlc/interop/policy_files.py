"""Policies in files, without pickle: a NumPy archive of arrays, and a JSON description of how they fit together."""

from __future__ import annotations

import dataclasses
import importlib
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxlc.model.functions import Function, replace
from jaxlc.model.pace import Resolution
from jaxlc.model.piecewise import holds_functions
from jaxlc.model.policies import Plan, Policy
from jaxlc.model.problem import Problem, require_problem
from jaxlc.studies.files import replacing

FORMAT, VERSION = "jaxlc-policy", 2
MAX_BYTES = 2**32
_PACKAGES = ("jaxlc.model.", "jaxlc.planning.", "jaxlc.numerics.")


# The fields that a type has gained since version 1, with the values that leave a stored policy as it was.
_ADDED: dict[str, dict[str, Any]] = {
    "Problem": {"automatic": False, "timeline": None, "resolution": Resolution()},
    "LQPlan": {"nodes": None},
    "NeuralPlan": {"times": None},
}


def save_policy(path: str | os.PathLike[str], policy: Policy) -> None:
    """Write a plan, or an `AffinePolicy` of numbers, to `path`. An existing file is replaced only if it is a policy.

    Functions are never stored. If the plan's problem has any, `load_policy` needs that problem back.
    """
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a plan or an AffinePolicy, but got {policy!r:.60}")
    path = Path(path)
    arrays: dict[str, np.ndarray] = {}
    if path.exists():
        try:
            _read(path)
        except ValueError:
            raise FileExistsError(f"{path} exists and is not a jaxlc policy: choose another name") from None

    def described(node: Any) -> Any:
        if eqx.is_array(node):
            arrays[name := f"array_{len(arrays)}"] = np.asarray(node)
            return {"array": name}
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if type(node) in (list, tuple):
            return {type(node).__name__: [described(item) for item in node]}
        if isinstance(node, Problem) and holds_functions(node):
            return {"problem": [node.n, node.k]}
        if isinstance(node, Function) or not _is_ours(type(node)):
            raise TypeError("policy holds your own functions or classes, which are not stored: give it tables instead")
        fields = {name: described(getattr(node, name)) for name in _fields(type(node))}
        return {"module": type(node).__module__, "type": type(node).__name__, "fields": fields}

    text = json.dumps({"format": FORMAT, "version": VERSION, "policy": described(policy)})
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, description=np.array(text), **arrays)


def load_policy(path: str | os.PathLike[str], problem: Problem | None = None) -> Policy:
    """Read what `save_policy` wrote. `problem` is needed only if the plan's own had functions in it."""
    description, arrays = _read(Path(path))
    if description["version"] > VERSION:
        raise ValueError(f"{path} is a policy of format version {description['version']}: upgrade jaxlc to read it")

    def built(node: Any) -> Any:
        match node:
            case {"array": name}:
                return arrays[name]
            case {"list": items}:
                return [built(item) for item in items]
            case {"tuple": items}:
                return tuple(built(item) for item in items)
            case {"problem": sizes}:
                if problem is None:
                    raise ValueError(f"{path} was planned for a problem with functions in it: pass it as problem=")
                require_problem(problem)
                if [problem.n, problem.k] != sizes:
                    raise ValueError(f"problem must have {sizes[0]} states and {sizes[1]} actions, as {path} does")
                return problem
            case {"module": module, "type": name, "fields": fields}:
                kind: Any = module.startswith(_PACKAGES) and getattr(importlib.import_module(module), name, None)
                values = _ADDED.get(name, {}) | {field: built(value) for field, value in fields.items()}
                if not _is_ours(kind) or set(values) != set(_fields(kind)):
                    raise ValueError(f"{path} describes a {module}.{name} that this version of jaxlc does not have")
                return kind(**values) if issubclass(kind, tuple) else replace(object.__new__(kind), **values)
        return node

    policy = built(description["policy"])
    return jax.tree.map(jnp.asarray, policy) if isinstance(policy, Plan) else policy


def _read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_BYTES:
            raise ValueError(f"it unpacks to {size:,} bytes, and the limit is {MAX_BYTES:,}")
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        description = json.loads(str(arrays.pop("description")))
        if description["format"] != FORMAT:
            raise ValueError(f"its format is {description['format']!r}")
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a policy written by save_policy: {error}") from None
    return description, arrays


def _is_ours(kind: Any) -> bool:
    record = isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"))
    return record and kind.__module__.startswith(_PACKAGES)


def _fields(kind: Any) -> list[str]:
    return list(kind._fields) if issubclass(kind, tuple) else [field.name for field in dataclasses.fields(kind)]
