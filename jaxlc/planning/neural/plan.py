"""The policy of a trained network."""

from __future__ import annotations

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxlc.model.functions import replace
from jaxlc.model.problem import Problem
from jaxlc.model.tables import interpolate
from jaxlc.numerics.dense import matmul, row
from jaxlc.numerics.xla import apart, stored
from jaxlc.planning.centring import MovablePlan
from jaxlc.planning.neural.frame import Frame
from jaxlc.planning.neural.network import Network, clocks

_MOST_TABULATED = 2**24  # numbers; 4096 steps at most, which float32 times tell apart


class Moment(NamedTuple):
    """All that the field takes from the time."""

    centre: Array  # [n, 1]
    slope: Array  # [n, n]: of the affine part and the network's own, which act on x - centre
    offset: Array  # [n, 1]
    biases: Array  # [., 1]


class NeuralPlan(MovablePlan):
    """Y(t, x) is an affine part, tabulated at `times`, plus a network in the coordinates of `frame`."""

    slopes: Array  # [nodes, n, n + 1], acting on (x - x0, 1)
    frame: Frame
    network: Network
    times: Array | None = eqx.field(default=None, kw_only=True)  # [nodes]; even ones if nothing depends on time

    def moved(self, shift: Array) -> NeuralPlan:
        return replace(self, frame=self.frame._replace(centre=self.frame.centre + shift[None, :]))

    def costate(self, t: Array, x: Array) -> Array:
        return self.field(self.moment(t), x)

    def field(self, moment: Moment, x: Array) -> Array:
        """Y [n, m] at one `moment`, for columns x [n, m]."""
        centre, slope, offset, biases = moment
        x, network = stored(x - centre), self.network.on(self.frame.inverse)
        learned = network.bends(biases, x.astype(jnp.float32)).astype(x.dtype)
        return apart(matmul(slope, x) + offset + self.frame.gain * learned)

    def for_steps(self, problem: Problem) -> NeuralPlan:
        subclass = type(self) is not NeuralPlan  # which may act otherwise
        if subclass or problem.steps * max(problem.n, 64) ** 2 > _MOST_TABULATED:
            return self
        moments = jax.vmap(self.moment)(jnp.asarray(problem.times[:-1]))
        parts = self.slopes, self.frame, self.network, moments, problem.dt
        return _Stepwise(self.problem, self.value, *parts, times=self.times)

    def moment(self, t: Array) -> Moment:
        """What `field` needs of the time t. The network's clocks count nodes, so they run faster where those crowd."""
        t, nodes = jnp.asarray(t, float), jnp.arange(len(self.slopes), dtype=float)
        times = self.problem.horizon * (nodes / nodes[-1]) if self.times is None else self.times
        slopes, centre, node = (interpolate(times, table, t) for table in (self.slopes, self.frame.centre, nodes))
        fraction = node / jnp.sum(times < times[-1]).astype(float)
        clock, start = clocks(fraction[None]), self.problem.start_moments()[0]
        own = matmul(self.frame.gain * self.frame.inverse.T, self.network.affine(clock).astype(slopes.dtype))
        offset = matmul(slopes[:, :-1], centre - start) + slopes[:, -1] + own[:, -1]
        slope = slopes[:, :-1] + matmul(own[:, :-1], self.frame.inverse)
        return Moment(centre[:, None], slope, offset[:, None], self.network.biases(clock))


class _Stepwise(NeuralPlan):
    """A plan that is only asked at multiples of `dt`. Looking up its `moments` spares a step many tiny kernels."""

    moments: Moment  # [steps, ...]
    dt: Array

    def moment(self, t: Array) -> Moment:
        step = jnp.round(t / self.dt).astype(jnp.int32)
        return jax.tree.map(lambda table: row(table, step), self.moments)
