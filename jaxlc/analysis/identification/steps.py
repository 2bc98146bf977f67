"""A log as a table of steps, weighted so that ordinary least squares on it is the paper's estimator."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxlc.analysis.identification.blocks import blocks, each
from jaxlc.analysis.identification.episodes import Rows
from jaxlc.analysis.identification.rounding import ROUNDINGS, SINGLE, epsilon, relative_rounding

GAP = 20  # a step this many times longer than 95% of the steps is a gap in the record
SAMPLE = 128  # how many rows are read for the columns' scales and digits
Basis = Sequence[Callable[[Any], Any]]


@dataclasses.dataclass(frozen=True)
class Steps:
    """N steps, as columns. With z = (x, a, 1) of length p, `data` [p + n, N] holds sqrt(h) z above dx / sqrt(h)."""

    data: np.ndarray
    t: np.ndarray  # [N], when each step starts
    h: np.ndarray  # [N], how long it lasts
    continued: np.ndarray  # [N], whether the next step starts where it ends
    n: int
    regular: bool  # whether all steps are equally long
    gaps: int  # how many steps were left out as gaps
    scale: np.ndarray  # [p], how widely each entry of z ranges
    rounding: np.ndarray  # [p], each one's relative rounding error

    @property
    def p(self) -> int:
        return len(self.data) - self.n

    def only(self, chosen: np.ndarray) -> Steps:
        """The `chosen` steps, each by itself."""
        t, h = self.t[chosen], self.h[chosen]
        return dataclasses.replace(self, data=self.data[:, chosen], t=t, h=h, continued=np.zeros(len(h), bool))


def as_steps(rows: Rows) -> Steps:
    """The steps between the rows, checked."""
    if not len(rows.start) or not rows.x.shape[1]:
        raise ValueError(f"x must hold a state at two or more times of one episode, but has {len(rows.x)} rows")
    t, h = _lengths(rows)
    gaps = 0
    if h.max() > GAP * h.min():
        kept = h <= GAP * np.quantile(h, 0.95, method="lower")
        rows = rows._replace(start=rows.start[kept], stop=rows.stop[kept], action=rows.action[kept])
        t, h, gaps = t[kept], h[kept], int(np.sum(~kept))
    regular = _equal_to_rounding(rows.t, h)
    h = np.broadcast_to(h.mean(), h.shape) if regular else h

    x, a = (table if table.flags.f_contiguous else np.ascontiguousarray(table) for table in (rows.x, rows.a))
    n, p = x.shape[1], x.shape[1] + a.shape[1] + 1
    data = np.empty((p + n, len(h)))

    def fill(part: slice) -> None:
        block, root = data[:, part], np.sqrt(h[part])
        block[:n], block[p:] = _columns(x, rows.start[part]), _columns(x, rows.stop[part])
        block[n : p - 1], block[p - 1] = _columns(a, rows.action[part]), 1.0
        if not np.isfinite(block).all():
            _require_finite(rows, "x", x, rows.start[part], rows.start[part])
            _require_finite(rows, "x", x, rows.stop[part], rows.stop[part])
            _require_finite(rows, "a", a, rows.action[part], rows.start[part])
        block[p:] -= block[:n]
        block[p:] *= 1 / root
        block[:p] *= root

    each(fill, blocks(len(h), p + n))

    # Multiples of the golden ratio spread evenly, and never fall in step with the episodes' length.
    picked = np.unique((np.arange(SAMPLE) * (5**0.5 - 1) / 2 % 1 * len(h)).astype(int))
    samples = x[rows.stop[picked]], a[rows.action[picked]], np.ones((len(picked), 1))
    sample = np.hstack(samples, dtype=float)
    spread, size = sample.std(0), np.abs(sample).max(0)
    scale = np.where(spread > 1e-12 * size, spread, np.where(size > 0, size, 1.0))
    rounding = np.concatenate([relative_rounding(part) for part in samples])
    continued = np.append(rows.stop[:-1] == rows.start[1:], False)
    return Steps(data, t.astype(float, copy=False), h, continued, n, regular, gaps, scale, rounding)


def _columns(table: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Some rows of a table, as columns. `take` would copy the whole of a table that is not in C order."""
    return table.T.take(index, 1) if table.flags.f_contiguous else table.take(index, 0).T


def _lengths(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """When the steps start, and how long they last."""
    if not np.isfinite(rows.t).all():
        everywhere = np.arange(len(rows.t))
        _require_finite(rows, "t", rows.t[:, None], everywhere, everywhere)
    times = rows.t if rows.t.dtype.kind == "i" else rows.t.astype(float, copy=False)
    t = times[rows.start]
    h = (times[rows.stop] - t).astype(float, copy=False)
    if not h.min() > 0:
        start, stop = (index[np.argmax(h <= 0)] for index in (rows.start, rows.stop))
        raise ValueError(
            f"t must increase within an episode, but is {rows.t[start]} in {rows.place(start)} and {rows.t[stop]} in "
            f"{rows.place(stop)}. If the rows belong to different episodes, label them with episode="
        )
    return t, h


def _equal_to_rounding(t: np.ndarray, h: np.ndarray) -> bool:
    spread, latest = np.ptp(h), float(max(abs(t.min()), abs(t.max())))
    if spread <= max(4 * epsilon(t) * latest, 1e-10 * h[0]):
        return True
    return bool(spread <= min(4 * SINGLE * latest, 1e-3 * h[0]) and np.all(t.astype(np.float32) == t))


def _require_finite(rows: Rows, name: str, table: np.ndarray, index: np.ndarray, places: np.ndarray) -> None:
    bad = np.argwhere(~np.isfinite(table[index]))
    if len(bad):
        i, column = bad[0]
        raise ValueError(f"{name} must be finite, but holds {table[index[i], column]} in {rows.place(places[i])}")


def evaluate_basis(basis: Basis, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The functions' values [J, *t.shape], and their relative rounding errors [J]."""
    values, rounding = np.empty((len(basis), t.size)), np.empty(len(basis))
    for j, function in enumerate(basis):
        try:
            value = np.asarray(function(t.ravel()))
        except (TypeError, ValueError):  # it takes one time only, as math.sin does
            value = np.array([function(time) for time in t.ravel().tolist()])
        if value.shape not in ((), (t.size,)) or value.dtype.kind not in "iufb":
            raise ValueError(f"basis[{j}] must return one real number for each time, but returns shape {value.shape}")
        values[j], rounding[j] = value, ROUNDINGS * epsilon(value)
        if not np.isfinite(values[j]).all():
            raise ValueError(
                f"basis[{j}] must be finite, but is not at t = {t.flat[np.argmin(np.isfinite(values[j]))]}"
            )
    return values.reshape(len(basis), *t.shape), rounding
