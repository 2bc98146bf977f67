"""The layouts in which users hold episodes, reduced to rows and the pairs of rows that make a step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Rows(NamedTuple):
    """Step i leads from row `start[i]` to row `stop[i]` of t and x, under row `action[i]` of a."""

    t: np.ndarray  # [rows]
    x: np.ndarray  # [rows, n]
    a: np.ndarray  # [action rows, k]
    start: np.ndarray
    stop: np.ndarray
    action: np.ndarray
    episodes: int
    place: Callable[[int], str]  # where a row of x stood in what the user passed


def as_rows(t: Any, x: Any, a: Any, episode: Any) -> Rows:
    """Any of the layouts that `identify` takes."""
    if not _depth(t):
        raise ValueError(f"t must list the time of each row, such as dt * numpy.arange(rows), but got {t!r:.60}")
    if episode is not None:
        return _labelled(t, x, a, episode)
    if not (_depth(x) == 3 or (_depth(x) == 2 and _depth(t) == 2 and np.size(t[:1]) > 1)):
        t, x, a = _times(t), _table("x", x), None if a is None else _table("a", a)
        return _joined(t[None], x[None], None if a is None else a[None], lambda row: f"row {row}")
    shared = _depth(t) == 1
    for name, value in ("t", None if shared else t), ("a", a):
        if value is not None and (_depth(value) < 2 or len(value) != len(x)):
            found = f"{len(value)} entries" if _depth(value) else "none"
            raise ValueError(f"{name} must have an entry for each of the {len(x)} episodes in x, but has {found}")
    x, a = _stack("x", x), None if a is None else _stack("a", a)
    if shared:
        return _joined(np.broadcast_to(_times(t), (len(x), len(t))), x, a)
    return _joined([_times(times) for times in t], x, a)


def chronological(t: np.ndarray, codes: np.ndarray) -> np.ndarray | None:
    """The order that sorts rows by episode and then by time, or None if they are in that order already."""
    if np.all((codes[1:] > codes[:-1]) | ((codes[1:] == codes[:-1]) & (t[1:] > t[:-1]))):
        return None
    order = np.argsort(codes, kind="stable")
    t_sorted, codes_sorted = t[order], codes[order]
    in_time = np.all((codes_sorted[1:] != codes_sorted[:-1]) | (t_sorted[1:] > t_sorted[:-1]))
    return order if in_time else np.lexsort((t, codes))


def _labelled(t: Any, x: Any, a: Any, episode: Any) -> Rows:
    t, x, labels = _times(t), _table("x", x), np.asarray(episode)
    a = np.empty((len(x), 0)) if a is None else _table("a", a)
    for name, value in ("t", t), ("a", a), ("episode", labels):
        if value.shape[:1] != (len(x),) or labels.ndim != 1:
            raise ValueError(f"with episode=, {name} must have the {len(x)} rows of x, but has shape {value.shape}")
    labels = labels.astype(str) if labels.dtype.kind == "O" and not _missing(labels).any() else labels
    if _missing(labels).any():
        raise ValueError(f"episode must label every row, but is missing in row {np.argmax(_missing(labels))}")
    codes = labels if labels.dtype.kind in "iuf" else np.unique(labels, return_inverse=True)[1]
    order = chronological(t, codes)
    codes = codes if order is None else codes[order]
    start = np.flatnonzero(codes[1:] == codes[:-1])
    start, stop = (start, start + 1) if order is None else (order[start], order[start + 1])
    return Rows(t, x, a, start, stop, start, len(x) - len(start), lambda row: f"row {row}")


def _missing(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind == "O":
        return np.isin(labels.astype(str), ("None", "nan", "<NA>"))
    return labels != labels


def _joined(t: Any, x: Any, a: Any, place: Callable[[int], str] | None = None) -> Rows:
    """Episodes end to end. Each argument is a list of episodes, or an array with them on its first axis."""
    (t, times), (x, states) = _end_to_end(t), _end_to_end(x)
    a, actions = (np.empty((len(x), 0)), states) if a is None else _end_to_end(a)
    for name, rows, wrong, wanted in (
        ("t", times, times != states, "a time for each row of x"),
        ("a", actions, (actions != states) & (actions != states - 1), "a row for each step of x, or for each row"),
    ):
        if wrong.any():
            i = np.argmax(wrong)
            where = "" if place else f" in episode {i}"
            raise ValueError(f"{name} must have {wanted}, but has {rows[i]} where x has {states[i]} rows{where}")
    first, steps = np.cumsum(states) - states, np.maximum(states - 1, 0)
    before, count = np.cumsum(steps) - steps, np.arange(steps.sum())
    start, action = (count + np.repeat(np.cumsum(rows) - rows - before, steps) for rows in (states, actions))

    def in_episode(row: int) -> str:
        i = np.searchsorted(first, row, side="right") - 1
        return f"row {row - first[i]} of episode {i}"

    return Rows(t, x, a, start, start + 1, action, len(states), place or in_episode)


def _end_to_end(episodes: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(episodes, list):
        return np.concatenate(episodes), np.array([len(episode) for episode in episodes])
    count, rows, *rest = episodes.shape
    return episodes.reshape(count * rows, *rest), np.full(count, rows)


def _depth(value: Any) -> int:
    """The number of axes of an array or of nested lists, which may be ragged."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1):
        return 1 + (_depth(value[0]) if len(value) else 0)
    return np.ndim(value)


def _stack(name: str, episodes: Any) -> Any:
    """An array [episodes, rows, columns], or a list of tables with the same columns."""
    if not isinstance(episodes, list | tuple) and np.asarray(episodes).ndim > 1:
        array = _numbers(name, episodes)
        if array.ndim > 3:
            raise ValueError(f"{name} must have at most 3 axes, but has shape {array.shape}")
        return array if array.ndim == 3 else array[..., None]
    tables = [_table(f"episode {i} of {name}", episode) for i, episode in enumerate(episodes)]
    widths = {table.shape[1] for table in tables if len(table)}
    if len(widths) > 1:
        raise ValueError(f"every episode of {name} must have the same number of columns, but they have {widths}")
    width = max(widths, default=1)
    return [table.reshape(len(table), width) for table in tables]


def _table(name: str, value: Any) -> np.ndarray:
    array = _numbers(name, value)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (rows,) or (rows, columns), but has shape {array.shape}")
    return array[:, None] if array.ndim == 1 else array


def _times(value: Any) -> np.ndarray:
    stamped = getattr(getattr(value, "dtype", None), "tz", None) is not None  # pandas' times with a zone
    array = np.asarray(value, "datetime64[ns]" if stamped else None)
    if array.dtype.kind in "mM" and array.size:
        array = (array - array.flat[0] if array.dtype.kind == "M" else array) / np.timedelta64(1, "s")
    if array.ndim != 1:
        raise ValueError(f"t must list the times of an episode, but has shape {array.shape}")
    return array.astype(np.int64) if array.dtype.kind in "ub" else _numbers("t", array)


def _numbers(name: str, value: Any) -> np.ndarray:
    """`value` as real numbers, in the type that they came in, since that says how they were rounded."""
    try:
        array = value.astype(float).filled(np.nan) if np.ma.is_masked(value) else np.asarray(value)
        array = array.astype(float) if array.dtype == object else array
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a rectangular array of numbers, but got {value!r:.60}") from None
    if array.dtype.kind not in "iufb":
        raise TypeError(f"{name} must hold real numbers, but has the type {array.dtype}")
    return array
