"""A few representative steps, called cells, that stand for all the steps of a log.

A sum over steps of f(t_i, h_i) v_i equals the sum over cells of f(t_c, h_c) times the cell's share of the v_i.
So an iterative fit reads the log once, however many iterations it takes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from jaxlc.analysis.identification.blocks import blocks, each, total
from jaxlc.analysis.identification.flows import terms
from jaxlc.analysis.identification.steps import Steps

MAX_DEGREE = 48
Columns = Callable[[slice | np.ndarray], np.ndarray]  # gives a vector for each of some steps


class _Panel(NamedTuple):
    """The steps whose lengths lie within `radius` of `centre`."""

    rows: np.ndarray | None  # None for all
    size: int
    centre: float
    radius: float
    to_nodes: np.ndarray  # from Chebyshev's polynomials to Lagrange's
    cells: slice


class Interpolated:
    """Cells for a constant drift, where f depends smoothly on h alone: Chebyshev nodes, with Lagrange's weights.

    `rate` bounds |A|. The lengths are cut into panels of doubling width, each with the nodes that 12 digits take.
    Fewer do if the regression's relative residual, `noise`, is more than the varying lengths can explain: then a
    thousandth of the sampling error is enough.
    """

    def __init__(self, steps: Steps, rate: float, noise: float) -> None:
        self.lengths = h = steps.h
        reach = rate * np.ptp(h)
        tolerance = max(1e-12, 1e-3 * (noise - 2 * reach) / len(h) ** 0.5)
        groups: list[np.ndarray | None] = [None]
        if reach > 4:
            panel = np.log2(1 + rate * (h - h.min()) / 4).astype(int)
            groups = [np.flatnonzero(panel == i) for i in np.flatnonzero(np.bincount(panel))]
        self.panels = []
        nodes: list[float] = []
        for rows in groups:
            lengths = h if rows is None else h[rows]
            radius = np.ptp(lengths) / 2
            centre = lengths.min() + radius
            points = chebyshev.chebpts1(min(terms(min(rate * radius / 2, MAX_DEGREE), tolerance), MAX_DEGREE))
            to_nodes = np.linalg.inv(chebyshev.chebvander(points, len(points) - 1)).T
            cells = slice(len(nodes), len(nodes) + len(points))
            self.panels.append(_Panel(rows, len(lengths), centre, radius or 1.0, to_nodes, cells))
            nodes.extend(centre + radius * points)
        self.h = np.array(nodes)
        self.t = np.zeros_like(self.h)

    def _polynomials(self, panel: _Panel, part: slice) -> tuple[slice | np.ndarray, np.ndarray]:
        """Some of a panel's steps, and Chebyshev's polynomials at their lengths, [nodes, steps]."""
        chosen = part if panel.rows is None else panel.rows[part]
        point = (self.lengths[chosen] - panel.centre) * (1 / panel.radius)
        values, twice = np.empty((len(panel.to_nodes), len(point))), 2 * point
        values[0], values[1:2] = 1.0, point
        for j in range(2, len(values)):
            np.subtract(twice * values[j - 1], values[j - 2], out=values[j])
        return chosen, values

    def moments(self, columns: Columns, s: int) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's share of the steps, [cells], and of sum v v[:s]', [cells, m, s], for the `columns` v [m, N]."""

        def sums(panel: _Panel, part: slice) -> tuple[np.ndarray, np.ndarray]:
            chosen, values = self._polynomials(panel, part)
            v = columns(chosen)
            return values.sum(1), np.stack([v @ (v[:s] * value).T for value in values])

        shares = [
            [
                np.tensordot(panel.to_nodes, part, 1)
                for part in total(functools.partial(sums, panel), blocks(panel.size, 2 * s + 4))
            ]
            for panel in self.panels
        ]
        count, moments = map(np.concatenate, zip(*shares))
        return count, moments

    def apply(self, matrices: np.ndarray, columns: Columns) -> np.ndarray:
        """f(h_i) v_i, [n, N], from the `matrices` f at the cells, [cells, n, m], and the `columns` v [m, N]."""
        _, n, m = matrices.shape
        result = np.empty((n, len(self.lengths)))

        def fill(panel: _Panel, series: np.ndarray, part: slice) -> None:
            chosen, values = self._polynomials(panel, part)
            result[:, chosen] = np.einsum("cm,cnm->nm", values, (series @ columns(chosen)).reshape(len(values), n, -1))

        for panel in self.panels:
            series = np.tensordot(panel.to_nodes.T, matrices[panel.cells], 1).reshape(-1, m)
            each(functools.partial(fill, panel, series), blocks(panel.size, len(series)))
        return result


class Distinct:
    """Cells for a drift that varies in time: one for each distinct step. Episodes on one grid share them."""

    def __init__(self, steps: Steps) -> None:
        distinct, self.cell = np.unique(steps.t + 1j * steps.h, return_inverse=True)
        self.t, self.h = distinct.real, distinct.imag

    def moments(self, columns: Columns, s: int) -> tuple[np.ndarray, np.ndarray]:
        """As `Interpolated.moments`."""
        v = columns(slice(None))
        moments = np.empty((len(self.h), len(v), s))
        for i, j in np.ndindex(len(v), s):
            moments[:, i, j] = np.bincount(self.cell, v[i] * v[j])
        return np.bincount(self.cell), moments

    def apply(self, matrices: np.ndarray, columns: Columns) -> np.ndarray:
        """As `Interpolated.apply`."""
        parts = blocks(len(self.cell), matrices[0].size)
        return np.hstack([np.einsum("inm,mi->ni", matrices[self.cell[part]], columns(part)) for part in parts])
