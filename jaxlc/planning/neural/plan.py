"""The policy of a trained network."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxlc.model.policies import Plan, interpolate
from jaxlc.numerics.dense import matmul
from jaxlc.planning.neural.frame import Frame
from jaxlc.planning.neural.network import Network, clocks


class NeuralPlan(Plan):
    """Y(t, x) is an affine part, tabulated at even times, plus a network in the coordinates of `frame`."""

    slopes: Array  # [nodes, n, n + 1], acting on (x - x0, 1)
    frame: Frame
    network: Network

    def costate(self, t: Array, x: Array) -> Array:
        frame, fraction = self.frame, jnp.asarray(t, float) / self.problem.horizon
        nodes = jnp.linspace(0.0, 1.0, len(self.slopes))
        slopes, centre = interpolate(nodes, self.slopes, fraction), interpolate(nodes, frame.centre, fraction)
        z = matmul(frame.inverse, x - centre[:, None]).astype(jnp.float32)
        learned = self.network(clocks(fraction[None]), z).astype(x.dtype)
        affine = matmul(slopes[:, :-1], x - self.problem.start_moments()[0][:, None]) + slopes[:, -1:]
        return affine + matmul(frame.gain * frame.inverse.T, learned)
