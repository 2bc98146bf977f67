"""Jobs and problems as bytes, for other processes."""

from __future__ import annotations

import dataclasses
import io
import types
from typing import Any

import cloudpickle
import equinox as eqx

from jaxlc.model.functions import Function
from jaxlc.studies.identity import unwrapped


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Function):  # the tree structure of an equinox module does not survive pickling
            return Function, ("function", unwrapped(value))
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type) and issubclass(value, eqx.Module):
            static = {field.name: field.metadata.get("static", False) for field in dataclasses.fields(value)}
            return _module_class, (value.__name__, value.__bases__, static), *reduced[2:]
        return reduced


def _module_class(name: str, bases: tuple[type, ...], static: dict[str, bool]) -> type:
    """A class for cloudpickle to fill in. Its own has no fields yet, so equinox would flatten it to nothing."""
    fields = {field: eqx.field(static=flag, kw_only=True) for field, flag in static.items()}
    namespace = fields | {"__annotations__": dict.fromkeys(static, Any)}
    return types.new_class(name, bases, exec_body=lambda body: body.update(namespace))


def packed(value: Any) -> bytes:
    """`value` for `pickle.loads`, with any of the user's functions and classes that a worker could not import."""
    message = io.BytesIO()
    _Pickler(message).dump(value)
    return message.getvalue()
