"""A job as bytes, for workers in other processes."""

from __future__ import annotations

import io
from typing import Any

import cloudpickle

from jaxlc.model.functions import Function
from jaxlc.studies.chunks import Job
from jaxlc.studies.identity import unwrapped


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Function):  # the tree structure of an equinox module does not survive pickling
            return Function, ("function", unwrapped(value))
        return super().reducer_override(value)


def packed(job: Job) -> bytes:
    """`job` for `pickle.loads`, with any of the user's functions and classes that a worker could not import."""
    message = io.BytesIO()
    _Pickler(message).dump(job)
    return message.getvalue()
