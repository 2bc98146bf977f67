"""Mistakes in a study file, each as one line that names the key and the fix."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import pydantic

M = TypeVar("M", bound=pydantic.BaseModel)


class SettingError(ValueError):
    """A mistake at a dotted `key` of a study file."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(f"{key}: {message}" if key else message)


def joined(where: str, *names: Any) -> str:
    """The dotted key of `names` within the table `where`."""
    return ".".join(map(str, (where, *names) if where else names))


def suggestion(given: Any, options: Iterable[str]) -> str:
    """The option that `given` was probably meant to be, or all of them."""
    options = list(options)
    lowered = {option.lower(): option for option in options}
    close = difflib.get_close_matches(str(given).lower(), lowered, n=1, cutoff=0.7)
    return f"did you mean {lowered[close[0]]!r}?" if close else f"use one of {', '.join(options) or 'none'}"


def validated(model: type[M], table: Any, where: str) -> M:
    """`table` as a `model`, or the first mistake in it. A misspelt key comes before the key that it leaves missing."""
    try:
        return model.model_validate(table)
    except pydantic.ValidationError as errors:
        error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
    key = joined(where, *error["loc"][:1])
    if error["type"] == "extra_forbidden":
        raise SettingError(key, f"unknown key; {suggestion(error['loc'][0], model.model_fields)}")
    if error["type"] == "missing":
        raise SettingError(key, f"is missing; add {error['loc'][0]} = ...")
    expected = error["msg"].replace("Input should", "must").replace("a valid ", "a ").replace("a integer", "an integer")
    raise SettingError(key, f"{re.sub('dictionary.*', 'table', expected)}, but got {error['input']!r:.60}")


@contextlib.contextmanager
def blamed(where: str, keys: Mapping[str, str]) -> Iterator[None]:
    """Give the library's complaint a place in the file: the key of the argument that it starts with, or `where`."""
    try:
        yield
    except SettingError:
        raise
    except (ValueError, TypeError) as error:
        first = re.split(r"\W", str(error), maxsplit=1)[0]
        raise SettingError(keys.get(first, where), str(error)) from None
