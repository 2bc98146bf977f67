"""The squared error of the exact transition, sum |dx - E(t, h) z|^2 / h, with its derivatives, summed over cells."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxlc.analysis.identification.cells import Distinct, Interpolated
from jaxlc.analysis.identification.flows import compose, gauss, increment, step_quadrature
from jaxlc.analysis.identification.steps import Basis, Steps, evaluate_basis


class Coordinates(NamedTuple):
    """The log in units where each entry of z ranges over about 1, with regressors that are orthonormal."""

    transform: np.ndarray  # [s + n, p + n], from a step's data to its whitened z above dx / sqrt(h)
    colour: np.ndarray  # [p, s], which gives z back
    whiten: np.ndarray  # [r, J p]; the unknowns u [n, r] move the drift by u @ whiten
    weight: np.ndarray  # [n], of each state's squared error
    at_rest: float  # the weighted squared error with no drift


class Linearised(NamedTuple):
    """Some cells under one drift. A change u moves their `rates` by sum_q w_q flows_q @ u @ regressors_q."""

    part: slice
    rates: np.ndarray  # [cells, n, s], the predicted dx / h for each whitened z
    flows: np.ndarray  # [cells, nodes, n, n], from a node of the quadrature to the step's end
    regressors: np.ndarray  # [cells, nodes, r, s], at the node


class Objective:
    """The squared error as a function of the drift theta [n, J p], valid while |A| is below `rate`."""

    def __init__(self, steps: Steps, coordinates: Coordinates, basis: Basis | None, rate: float, noise: float) -> None:
        self.coordinates, self.varying = coordinates, basis is not None
        self.cells = cells = Distinct(steps) if self.varying else Interpolated(steps, rate, noise)
        s = coordinates.colour.shape[1]
        self.count, moments = cells.moments(lambda chosen: coordinates.transform @ steps.data[:, chosen], s)
        self.gram, self.cross = moments[:, :s], moments[:, s:]
        nodes, self.weights = step_quadrature(rate * cells.h.max(), least=4 if self.varying else 2)
        edges = np.concatenate([[0.0], nodes, [1.0]])
        self.spans = np.diff(edges)
        # The nodes cut a step into pieces. Each is crossed by Magnus's method of order 4, which reads two points.
        points = np.concatenate([nodes, *(edges[:-1] + point * self.spans for point in gauss(2)[0])])
        times = cells.t[:, None] + cells.h[:, None] * points
        phi = np.ones((1, *times.shape)) if basis is None else evaluate_basis(basis, times)[0]
        self.phi = np.split(np.moveaxis(phi, 0, -1), [len(nodes), 2 * len(nodes) + 1], axis=1)

    def linearise(self, theta: np.ndarray) -> Iterator[Linearised]:
        """The cells under the drift theta, a block at a time."""
        colour, whiten = self.coordinates.colour, self.coordinates.whiten
        n, p, nodes = len(theta), len(colour), len(self.weights)
        drifts = theta.reshape(n, -1, p).transpose(1, 0, 2)
        size = max(1, 2**21 // (nodes * max(whiten.shape[1], n)) ** 2)
        for first in range(0, len(self.count), size):
            part = slice(first, first + size)
            h = self.cells.h[part, None, None]
            spans = h[..., None] * self.spans[:, None, None]
            exponents = early = spans * np.tensordot(self.phi[1][part], drifts, 1)
            if self.varying:
                late = spans * np.tensordot(self.phi[2][part], drifts, 1)
                exponents = (early + late) / 2 + 3**0.5 / 12 * (late[..., :n] @ early - early[..., :n] @ late)
            pieces = increment(exponents).swapaxes(0, 1)
            *so_far, whole = itertools.accumulate(pieces, lambda earlier, later: compose(later, earlier))
            to_come = list(itertools.accumulate(pieces[:0:-1, ..., :n], compose))[::-1]
            z = np.tile(colour, (len(h), nodes, 1, 1))
            z[:, :, :n] += np.stack(so_far, 1) @ colour
            regressors = (self.phi[0][part, ..., None, None] * z[:, :, None]).reshape(len(h), nodes, -1, z.shape[-1])
            yield Linearised(part, whole @ colour / h, np.eye(n) + np.stack(to_come, 1), whiten @ regressors)

    def error(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The weighted squared error, and half its slope downhill in the unknowns, [n, r]."""
        weight = self.coordinates.weight[:, None]
        value, slope = self.coordinates.at_rest, np.zeros((len(theta), len(self.coordinates.whiten)))
        for part, rates, flows, regressors in self.linearise(theta):
            misfit = self.cross[part] - rates @ self.gram[part]
            value -= np.sum(weight * rates * (self.cross[part] + misfit))
            pulled = self.weights[:, None, None] * flows.mT @ (weight * misfit)[:, None]
            slope += np.tensordot(pulled, regressors, ((0, 1, 3), (0, 1, 3)))
        return value, slope

    def curvature(self, theta: np.ndarray, middle: np.ndarray) -> np.ndarray:
        """sum J' middle J over the steps, [n r, n r], for the Jacobians J and `middle` [n, n] or [cells, n, n]."""
        n, r, nodes = len(theta), len(self.coordinates.whiten), len(self.weights)
        total = np.zeros((n * n, r * r))
        for part, _, flows, regressors in self.linearise(theta):
            flows = (self.weights[:, None, None] * flows.mT).reshape(len(flows), -1, n)
            regressors = regressors.reshape(len(flows), nodes * r, -1)
            left = flows @ (middle if middle.ndim == 2 else middle[part]) @ flows.mT
            right = regressors @ self.gram[part] @ regressors.mT
            left, right = (
                pairs.reshape(-1, nodes, m, nodes, m).swapaxes(2, 3).reshape(-1, m * m)
                for pairs, m in ((left, n), (right, r))
            )
            total += left.T @ right
        return total.reshape(n, n, r, r).swapaxes(1, 2).reshape(n * r, n * r)
