"""A few representative steps, called cells, that stand for all the steps of a log.

A sum over steps of f(t_i, h_i) v_i equals the sum over cells of f(t_c, h_c) times the cell's share of the v_i.
So an iterative fit reads the log once, however many iterations it takes.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.polynomial import chebyshev

from jaxlc.analysis.identification.flows import terms
from jaxlc.analysis.identification.steps import Steps, blocks

MAX_DEGREE = 48


class Interpolated:
    """Cells for a constant drift, where f depends smoothly on h alone: Chebyshev nodes, with Lagrange's weights.

    `rate` bounds |A|. The lengths are cut into panels of doubling width, each with the nodes that 11 digits take.
    """

    def __init__(self, steps: Steps, rate: float) -> None:
        self.lengths = h = steps.h
        groups: list[np.ndarray | None] = [None]
        if rate * np.ptp(h) > 4:
            panel = np.log2(1 + rate * (h - h.min()) / 4).astype(int)
            groups = [np.flatnonzero(panel == i) for i in np.flatnonzero(np.bincount(panel))]
        self.panels = []
        nodes: list[float] = []
        for rows in groups:
            lengths = h if rows is None else h[rows]
            centre, radius = (lengths.max() + lengths.min()) / 2, np.ptp(lengths) / 2
            points = chebyshev.chebpts1(min(terms(min(rate * radius, MAX_DEGREE), 1e-11), MAX_DEGREE))
            to_nodes = np.linalg.inv(chebyshev.chebvander(points, len(points) - 1)).T
            self.panels.append((rows, centre, radius or 1.0, to_nodes, slice(len(nodes), len(nodes) + len(points))))
            nodes.extend(centre + radius * points)
        self.h = np.array(nodes)
        self.t = np.zeros_like(self.h)

    def _shares(self, width: int) -> Iterator[tuple[slice | np.ndarray, slice, np.ndarray]]:
        """Blocks of steps, their cells, and the weights [cells, steps]."""
        for rows, centre, radius, to_nodes, cells in self.panels:
            for part in blocks(len(self.lengths if rows is None else rows), width * len(to_nodes) // 2 + 1):
                chosen = part if rows is None else rows[part]
                points = (self.lengths[chosen] - centre) / radius
                yield chosen, cells, to_nodes @ chebyshev.chebvander(points, len(to_nodes) - 1).T

    def moments(self, data: np.ndarray, r: int) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's share of the steps [cells], and of sum v v[:r]', [cells, m, r], for `data` = v [m, N]."""
        count, total = np.zeros(len(self.h)), np.zeros((len(self.h), r, len(data)))
        for chosen, cells, weights in self._shares(r):
            block = data[:, chosen]
            count[cells] += weights.sum(1)
            total[cells] += ((weights[:, None] * block[:r]).reshape(-1, block.shape[1]) @ block.T).reshape(
                -1, r, len(data)
            )
        return count, total.mT

    def apply(self, matrices: np.ndarray, z: np.ndarray) -> np.ndarray:
        """f(h_i) z_i, [n, N], from the `matrices` f at the cells, [cells, n, r], and z [r, N]."""
        _, n, r = matrices.shape
        result = np.empty((n, z.shape[1]))
        for chosen, cells, weights in self._shares(n):
            products = (matrices[cells].reshape(-1, r) @ z[:, chosen]).reshape(len(weights), n, -1)
            result[:, chosen] = np.einsum("cm,cnm->nm", weights, products)
        return result


class Distinct:
    """Cells for a drift that varies in time: one for each distinct step. Episodes on one grid share them."""

    def __init__(self, steps: Steps) -> None:
        distinct, self.cell = np.unique(steps.t + 1j * steps.h, return_inverse=True)
        self.t, self.h = distinct.real, distinct.imag

    def moments(self, data: np.ndarray, r: int) -> tuple[np.ndarray, np.ndarray]:
        """As `Interpolated.moments`."""
        total = np.empty((len(self.h), len(data), r))
        for i, j in np.ndindex(len(data), r):
            total[:, i, j] = np.bincount(self.cell, data[i] * data[j])
        return np.bincount(self.cell), total

    def apply(self, matrices: np.ndarray, z: np.ndarray) -> np.ndarray:
        """As `Interpolated.apply`."""
        parts = blocks(len(self.cell), matrices[0].size)
        return np.hstack([np.einsum("mnr,rm->nm", matrices[self.cell[part]], z[:, part]) for part in parts])
