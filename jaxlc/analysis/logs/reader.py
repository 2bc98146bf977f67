"""`read_log`: from a file to arrays, or to a message that names the row and the cause."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlc.analysis.identification.episodes import chronological
from jaxlc.analysis.identification.estimator import identify
from jaxlc.analysis.identification.fit import Fit
from jaxlc.analysis.logs.columns import has_decimal_comma, labels, numbers, seconds
from jaxlc.analysis.logs.table import Table, read_table


class Log(NamedTuple):
    """The rows of a log, sorted by episode and then by time."""

    t: np.ndarray  # [rows]; timestamps become seconds since the earliest
    x: np.ndarray  # [rows, n]
    a: np.ndarray  # [rows, k]; NaN where an episode's last row has no action
    episode: np.ndarray  # [rows], numbered from 0
    states: tuple[str, ...]  # the names of x's columns
    actions: tuple[str, ...]  # the names of a's columns
    time_unit: str  # "second" for timestamps, else "unit of" the time column
    unused: tuple[str, ...]  # the names of the columns that were not read

    def identify(self, scheme: str = "exact", **options: Any) -> Fit:
        """Fit this log. The options are `offset` and `basis`, as in `jaxlc.identify`."""
        names: dict[str, Any] = {"states": self.states, "actions": self.actions}
        return identify(self.t, self.x, self.a, scheme, episode=self.episode, **names | options)


def read_log(
    path: str | os.PathLike[str],
    *,
    time: str | None = None,
    states: str | Sequence[str] | None = None,
    actions: str | Sequence[str] | None = None,
    episode: str | None = None,
    decimal: str | None = None,
    time_format: str | None = None,
) -> Log:
    """Read a table of times, states and actions from a text file of at most 1 GiB.

    Names match whatever their case, padding and trailing unit, and may be patterns such as "temp*".

    Args:
        path: a table in UTF-8, separated by commas, semicolons, tabs, bars or spaces.
        time: the time column. By default `t`, `time` or `timestamp`.
        states: the state columns, in order. By default `x1, x2, ...` or `state1, ...`.
        actions: the action columns, or [] for none. By default `a1, ...`, `u1, ...` or `action1, ...`, if any.
        episode: the column that labels the episodes, or "" for none. By default `episode`, `run` or `trial`, if any.
        decimal: "." or ",". Needed only if the numbers leave it open, as 1,500 does.
        time_format: a `strptime` format, for timestamps that are not ISO 8601.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', but got {decimal!r:.60}")
    given = {"time": time, "states": states, "actions": actions, "episode": episode}
    wanted = {role: ([names] if names else []) if isinstance(names, str) else names for role, names in given.items()}
    try:
        return _as_log(read_table(Path(path), wanted, decimal), decimal is not None, time_format)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _as_log(table: Table, certain: bool, time_format: str | None) -> Log:
    (_, _, names, columns, _), frame, decimal = table
    (time,), states, actions = columns["time"], columns["states"], columns["actions"]
    stamps = seconds(frame[time], time_format)
    numeric = states + actions + ([time] if stamps is None else [])
    written = (cell for i in numeric if frame[i].dtype.kind == "O" for cell in frame[i].to_numpy(object))
    unsure = decimal == "." and not certain and any(frame[i].dtype.kind == "O" for i in numeric)
    if unsure and not any(_has_fractions(frame[i]) for i in numeric):
        decimal = "," if has_decimal_comma(cell for cell in written if isinstance(cell, str) and "," in cell) else "."
    values = {i: numbers(frame[i], decimal, certain) for i in numeric} | ({} if stamps is None else {time: stamps})

    def cell(row: int, column: int) -> str:
        text = frame.at[row, column]
        return "" if pd.isna(text) else str(text).strip()

    def require(column: int, bad: np.ndarray) -> None:
        if bad.any():
            row = rows[bad].min()
            expected = "a time" if column == time else "a finite number"
            found = f"holds {cell(row, column)!r:.60}" if cell(row, column) else "is empty"
            advice = _advice(cell(row, column), column == time, column in actions, decimal)
            raise ValueError(f"row {row}, column {names[column]!r} must hold {expected}, but {found}{advice}")

    rows = frame.index.to_numpy()
    label = next(iter(columns["episode"]), None)
    codes = np.full(len(rows), -1) if label is None else labels(frame[label])
    if (timeless := np.isnan(values[time])).any():
        filled, rest = ~timeless, frame.loc[timeless, [time, *states, *actions]]
        filled[timeless] = (rest.notna() & rest.map(lambda text: bool(str(text).strip()))).any(axis=1)
        rows, codes, values = rows[filled], codes[filled], {i: column[filled] for i, column in values.items()}
    if len(rows) < 2:
        raise ValueError(f"a log needs two or more rows of data, but there {'is one' if len(rows) else 'are none'}")
    for column in time, *states:
        require(column, ~np.isfinite(values[column]))

    t = values[time]
    codes = _restarts(t, rows) if label is None or codes.max() < 0 else _filled_down(codes, rows, names[label])
    if (order := chronological(t, codes)) is not None:
        rows, codes, values = rows[order], codes[order], {i: column[order] for i, column in values.items()}
    t, continued = values[time], np.append(codes[1:] == codes[:-1], False)
    if (repeats := np.flatnonzero(continued[:-1] & (t[1:] == t[:-1]))).size:
        i = repeats[np.argmin(rows[repeats])]
        where = "" if label is None else f" in episode {cell(rows[i], label)!r:.60}"
        raise ValueError(f"rows {rows[i]} and {rows[i + 1]} have the same time, {cell(rows[i], time)}{where}")
    for column in actions:
        require(column, continued & ~np.isfinite(values[column]))

    x, a = (np.array([values[i] for i in chosen], float).reshape(-1, len(t)).T for chosen in (states, actions))
    used = {i for chosen in columns.values() for i in chosen}
    unused = tuple(name for i, name in enumerate(names) if name and i not in used)
    unit = f"unit of {names[time]!r}" if stamps is None else "second"
    return Log(t, x, a, codes, tuple(names[i] for i in states), tuple(names[i] for i in actions), unit, unused)


def _has_fractions(column: pd.Series) -> bool:
    """Whether pandas has read a decimal point in the column."""
    return column.dtype.kind == "f" and bool((column % 1 > 0).any())


def _advice(text: str, time: bool, action: bool, decimal: str) -> str:
    if re.fullmatch(r"[-+]?\d+[.,]\d+", text):
        return f". The decimal mark was taken to be '{decimal}': use one throughout, or give the option 'decimal'"
    if time and re.search(r"\d[-/.: ]\w+[-/.: ,]+\d|\d:\d", text):
        return ". Write dates as 2024-01-31 13:05:00, or give the option 'time_format', such as '%d/%m/%Y %H:%M:%S'"
    return ". Only the last row of an episode may lack an action" if action and not text else ""


def _filled_down(codes: np.ndarray, rows: np.ndarray, name: str) -> np.ndarray:
    """Episode codes for every row. Merged cells leave a label in each episode's first row only."""
    labelled = codes >= 0
    if labelled.all():
        return codes
    if not labelled[0] or np.bincount(codes[labelled]).max() > 1:
        raise ValueError(f"row {rows[np.argmin(labelled)]}, column {name!r} must name an episode, but is empty")
    return codes[labelled][np.cumsum(labelled) - 1]


def _restarts(t: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Episode codes for a log without labels: one starts whenever the clock falls back to the log's first time."""
    falls = np.append(False, t[1:] < t[:-1])
    if falls[1:].all():  # newest first
        return np.zeros(len(t), int)
    if (unexplained := falls & (t != t[0])).any():
        i = np.argmax(unexplained)
        raise ValueError(
            f"the time goes back between rows {rows[i - 1]} and {rows[i]}. If a new episode starts there, add a column "
            "named 'episode', or choose one with the option 'episode'. Otherwise sort the rows by time"
        )
    return np.cumsum(falls)
