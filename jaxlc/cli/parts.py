"""A study file's tables as calls of the library's own constructors, whose keywords and checks are the file's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import pydantic

import jaxlc
from jaxlc.cli import generators
from jaxlc.cli.errors import SettingError, blamed, joined, suggestion, validated

Constructor = Callable[..., Any]
_MODULES = {
    "marks": "marks",
    "penalty": "penalties",
    "schedule": "schedules",
    "estimator": "estimators",
    "exploration": "exploration",
}
_NAMES = {
    "jumps": ("CompoundPoisson", "VarianceGamma"),
    "sigma": ("ControlledDiffusion",),
    "x0": ("Gaussian",),
    "learner": ("Learner", "gls", "pege"),
    "planner": tuple(name for name in dir(jaxlc) if name.endswith("Planner") and name != "Planner"),
}
_GENERATED: dict[str, dict[str, Constructor]] = {
    "system": {"chain": generators.chain, "spring_chain": generators.spring_chain, "random": generators.random_system},
}
_GENERATED |= {name: {"random": generators.Random} for name in ("A", "B", "A0", "B0")}
_TIME_DEPENDENT = ("b", "sigma", "Q", "R", "N", "target")
_MASKS = ("known",)


def constructor_of(slot: str, kind: Any, where: str) -> Constructor:
    """What `kind` names, among the things that the keyword `slot` takes."""
    home: ModuleType = getattr(jaxlc, _MODULES[slot]) if slot in _MODULES else jaxlc
    names = [name for name in home.__all__ if _writable(getattr(home, name))] if slot in _MODULES else _NAMES.get(slot)
    names = names or list(_GENERATED.get(slot, ()))
    if not names:
        instead = "{ times = [...], values = [...] }, or " if slot in _TIME_DEPENDENT else ""
        raise SettingError(where, f"cannot be this table; give {instead}a plain value")
    if kind is None:
        raise SettingError(joined(where, "kind"), f"is missing; {suggestion('', names)}")
    if kind not in names:
        raise SettingError(joined(where, "kind"), f"unknown kind {kind!r:.40}; {suggestion(kind, names)}")
    return _GENERATED[slot][kind] if slot in _GENERATED else getattr(home, kind)


def _writable(constructor: Constructor) -> bool:
    """Whether a file can hold every argument that `constructor` needs."""
    needed = [p for p in inspect.signature(constructor).parameters.values() if p.default is p.empty]
    return not inspect.isabstract(constructor) and not any(p.kind is p.VAR_POSITIONAL or _is_code(p) for p in needed)


def _is_code(parameter: inspect.Parameter) -> bool:
    return "Callable" in str(parameter.annotation)


@functools.cache
def _model(constructor: Constructor, without: tuple[str, ...], extra: tuple[str, ...]) -> type[pydantic.BaseModel]:
    """The keys of a table for `constructor`. Numbers are left for it to check."""
    fields: dict[str, Any] = {name: (Any, None) for name in extra}
    for name, parameter in inspect.signature(constructor).parameters.items():
        if name not in without and not _is_code(parameter):
            annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
            kind = {"bool": bool, "str": str}.get(annotation, Any)
            fields[name] = (kind, ... if parameter.default is parameter.empty else None)
    return pydantic.create_model("Table", __config__=pydantic.ConfigDict(extra="forbid", strict=True), **fields)


def arguments(
    constructor: Constructor, table: Any, where: str, without: tuple[str, ...] = (), extra: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The keyword arguments that `table` gives, with their own parts built.

    Args:
        constructor: its signature gives the keys.
        table: as read from the file.
        where: the table's dotted key.
        without: arguments that come from elsewhere.
        extra: further keys that the table may have.
    """
    model = _model(constructor, without, extra)
    validated(model, table, where)
    for name, value in table.items():
        if name not in _MASKS and model.model_fields[name].annotation is not bool and _has_flag(value):
            raise SettingError(joined(where, name), "cannot hold true or false; give a value, or leave it out")
    return {name: part(name, value, joined(where, name)) for name, value in table.items()}


def _has_flag(value: Any) -> bool:
    return any(map(_has_flag, value)) if isinstance(value, list) else isinstance(value, bool)


def call(constructor: Constructor, given: Mapping[str, Any], where: str, keys: Mapping[str, str] | None = None) -> Any:
    """`constructor(**given)`. A complaint is laid at its key in the table `where`, or at one of `keys`."""
    with blamed(where, {name: joined(where, name) for name in given} | dict(keys or {})):
        return constructor(**given)


def part(slot: str, value: Any, where: str) -> Any:
    """The object that `value` describes for the keyword `slot`. Numbers and lists stand for themselves."""
    if slot == "penalty" and isinstance(value, list):
        with blamed(where, {}):
            terms = [part(slot, term, joined(where, index)) for index, term in enumerate(value)]
            return jaxlc.penalties.Sum(*terms) if terms else None
    if not isinstance(value, dict):
        if slot in _MODULES or slot in ("jumps", "planner", "system"):
            raise SettingError(where, f'must be a table, {{ kind = "...", ... }}, but got {value!r:.60}')
        return value
    table = {name: entry for name, entry in value.items() if name != "kind"}
    timed = "kind" not in value and slot in _TIME_DEPENDENT
    if "times" in table and slot in ("A", "B"):
        raise SettingError(where, "must be constant to be learned; give one matrix")
    constructor = jaxlc.Table if timed else constructor_of(slot, value.get("kind"), where)
    return call(constructor, arguments(constructor, table, where), where)
