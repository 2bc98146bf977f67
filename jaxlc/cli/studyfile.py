"""Read a TOML study file into its cases: one for each learner at each point of the sweep."""

from __future__ import annotations

import copy
import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pydantic

from jaxlc.cli.cases import Case, cases_of, described
from jaxlc.cli.catalogue import locate
from jaxlc.cli.errors import SettingError, joined, suggestion, validated
from jaxlc.cli.matrices import SUFFIXES, read_matrix, read_text

MAX_CASES = 10_000
_TABLES = ("problem", "dynamics", "cost", "planner", "guess", "learners")


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True)


class Published(_Strict):
    """Figures from elsewhere, to print beside those of the last phase."""

    source: str
    error_A: float | None = None
    error_B: float | None = None
    relative_gap: float | None = None


class Outline(_Strict):
    """The top level of a study file. The tables are checked by the constructors that they describe."""

    description: str = ""
    episodes: Any
    runs: Any = 100
    seed: int = pydantic.Field(0, ge=0, lt=2**63)
    engine: Literal["auto", "paths", "collapsed"] = "auto"
    precision: Literal["float64", "float32"] = "float64"
    record: Any = None
    problem: dict[str, Any] = {}
    dynamics: dict[str, Any]
    cost: dict[str, Any]
    planner: dict[str, Any] | None = None
    guess: dict[str, Any] = {}
    learners: dict[str, Any] = {}
    sweep: dict[str, Any] = {}
    published: dict[str, Any] | None = None


class StudyFile(NamedTuple):
    """A checked study. Its `document` holds every matrix inline, so it needs no other file."""

    document: dict[str, Any]
    outline: Outline
    published: Published | None
    cases: list[Case]


def read_study(name: str | Path, **overrides: int | None) -> StudyFile:
    """The study in a file, or a bundled one, with any top-level settings replaced by `overrides`."""
    path = locate(name)
    try:
        document = tomllib.loads(read_text(path))
        for table in document.keys() & _TABLES:
            document[table] = _inlined(document[table], path.parent, table)
        if overrides.get("episodes") not in (None, document.get("episodes")):
            document.pop("published", None)
        for key, value in overrides.items():
            if value is not None:
                document[key] = value
                if isinstance(document.get("sweep"), dict):
                    document["sweep"].pop(key, None)
        return study_of(document)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{name}: not valid TOML: {error}") from None
    except RecursionError:
        raise ValueError(f"{name}: its lists or tables are nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def study_of(document: dict[str, Any]) -> StudyFile:
    """The study that a parsed file describes."""
    outline = validated(Outline, document, "")
    published = None if outline.published is None else validated(Published, outline.published, "published")
    axes = dict(_axes(outline.sweep, ""))
    if (count := math.prod(map(len, axes.values())) * max(len(outline.learners), 1)) > MAX_CASES:
        raise SettingError("sweep", f"makes {count:,} cases, but the limit is {MAX_CASES:,}: list fewer values")
    cases = []
    for values in itertools.product(*axes.values()):
        settings, point = dict(zip(axes, values)), document
        for key, value in settings.items():
            point = _with(point, key.split("."), value, key)
        try:
            cases += cases_of(validated(Outline, point, ""), settings)
        except SettingError as error:
            at = f" (where the sweep sets {described(settings)})" if settings else ""
            raise SettingError("", f"{error}{at}") from None
    return StudyFile(document, outline, published, cases)


def _inlined(value: Any, folder: Path, where: str) -> Any:
    """`value` with the contents of matrix files in place of their names."""
    if isinstance(value, dict):
        return {name: _inlined(entry, folder, joined(where, name)) for name, entry in value.items()}
    if isinstance(value, list):
        return [entry if type(entry) is float else _inlined(entry, folder, where) for entry in value]
    if isinstance(value, str) and value.lower().endswith(SUFFIXES):
        try:
            return read_matrix(folder / value.replace("\\", "/")).tolist()
        except ValueError as error:
            raise SettingError(where, str(error)) from None
    return value


def _axes(sweep: Mapping[str, Any], where: str) -> Iterator[tuple[str, list[float]]]:
    """The swept keys and their values. TOML reads an unquoted dotted key as nested tables."""
    for name, values in sweep.items():
        key = joined(where, name)
        if isinstance(values, dict):
            yield from _axes(values, key)
        elif not isinstance(values, list) or not values or any(type(value) not in (int, float) for value in values):
            raise SettingError(f"sweep.{key}", f"must be a list of numbers, such as [1, 2], but got {values!r:.60}")
        elif len(set(values)) < len(values):
            raise SettingError(f"sweep.{key}", "lists a value twice; remove one")
        else:
            yield key, values


def _with(node: Any, path: list[str], value: float, key: str) -> Any:
    """A copy of `node` with `value` at `path`. The tables on the way must exist, apart from top-level ones."""
    if not path:
        return value
    name, *rest = path
    if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
        node = copy.copy(node)
        node[int(name)] = _with(node[int(name)], rest, value, key)
        return node
    if not isinstance(node, dict):
        fix = f"use a position from 0 to {len(node) - 1}" if isinstance(node, list) else "what comes before is no table"
        raise SettingError(f"sweep.{key}", f"there is no {name!r}; {fix}")
    if rest and name not in node and name not in _TABLES:
        raise SettingError(f"sweep.{key}", f"there is no {name!r}; {suggestion(name, node)}")
    return {**node, name: _with(node.get(name, {}), rest, value, key)}
