"""The policy of a trained network."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlc.model.policies import Plan
from jaxlc.model.problem import Problem
from jaxlc.model.tables import interpolate
from jaxlc.numerics.dense import matmul, row
from jaxlc.numerics.xla import apart, stored
from jaxlc.planning.neural.frame import Frame
from jaxlc.planning.neural.network import Network, clocks

_MOST_TABULATED = 2**24  # numbers; 4096 steps at most, which float32 times tell apart


class _Moment(NamedTuple):
    """All that the field takes from the time."""

    centre: Array  # [n, 1]
    slope: Array  # [n, n]: of the affine part and the network's own, which act on x - centre
    offset: Array  # [n, 1]
    biases: Array  # [., 1]


class NeuralPlan(Plan):
    """Y(t, x) is an affine part, tabulated at even times, plus a network in the coordinates of `frame`."""

    slopes: Array  # [nodes, n, n + 1], acting on (x - x0, 1)
    frame: Frame
    network: Network

    def costate(self, t: Array, x: Array) -> Array:
        centre, slope, offset, biases = self._moment(t)
        x, network = stored(x - centre), self.network.on(self.frame.inverse)
        learned = network.bends(biases, x.astype(jnp.float32)).astype(x.dtype)
        return apart(matmul(slope, x) + offset + self.frame.gain * learned)

    def for_steps(self, problem: Problem) -> NeuralPlan:
        subclass = type(self) is not NeuralPlan  # which may act otherwise
        if subclass or problem.steps * max(problem.n, 64) ** 2 > _MOST_TABULATED:
            return self
        moments = jax.vmap(self._moment)(jnp.asarray(problem.times[:-1]))
        return _Stepwise(self.problem, self.value, self.slopes, self.frame, self.network, moments, problem.dt)

    def _moment(self, t: Array) -> _Moment:
        fraction, nodes = jnp.asarray(t, float) / self.problem.horizon, jnp.linspace(0.0, 1.0, len(self.slopes))
        slopes, centre = (interpolate(nodes, table, fraction) for table in (self.slopes, self.frame.centre))
        clock, start = clocks(fraction[None]), self.problem.start_moments()[0]
        own = matmul(self.frame.gain * self.frame.inverse.T, self.network.affine(clock).astype(slopes.dtype))
        offset = matmul(slopes[:, :-1], centre - start) + slopes[:, -1] + own[:, -1]
        slope = slopes[:, :-1] + matmul(own[:, :-1], self.frame.inverse)
        return _Moment(centre[:, None], slope, offset[:, None], self.network.biases(clock))


class _Stepwise(NeuralPlan):
    """A plan that is only asked at multiples of `dt`. Looking up its `moments` spares a step many tiny kernels."""

    moments: _Moment  # [steps, ...]
    dt: Array

    def _moment(self, t: Array) -> _Moment:
        step = jnp.round(t / self.dt).astype(jnp.int32)
        return jax.tree.map(lambda table: row(table, step), self.moments)
