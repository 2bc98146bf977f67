"""Functions of the time and the state, as functions of the time alone, which a timeline can search."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.model.cost import Cost
from jaxlc.model.dynamics import ControlledDiffusion, Dynamics
from jaxlc.model.functions import Function, Varying, floats

_SIZES = (0.0, 0.01, 0.3, -1.0, 3.0, -100.0)  # of the departures at which a function is read


class Probe(eqx.Module):
    """t -> function(t, *arguments), for a few fixed values of the arguments, which are their rows."""

    function: Any
    arguments: tuple[Array, ...]

    def __call__(self, t: Array) -> Array:
        values = jax.vmap(lambda *arguments: self.function(t, *arguments))(*self.arguments)
        return jnp.nan_to_num(values, posinf=0.0, neginf=0.0)


class LogDiagonal(eqx.Module):
    """t -> the logarithm of a weight's diagonal. Its inverse bends wherever that does, even along a straight ramp."""

    weight: Varying

    def __call__(self, t: Array) -> Array:
        return jnp.log(jnp.abs(jnp.diagonal(self.weight(t))))


def around(point: Array) -> Array:
    """A few rows [., n] at various distances from a point [n]."""
    directions = np.cos(np.arange(len(_SIZES))[:, None] * np.arange(len(point))[None, :])
    return point[None, :] + np.array(_SIZES)[:, None] * directions


def timed_probes(dynamics: Dynamics, cost: Cost, start: Array) -> list[Probe]:
    """A probe for `running`, and for a controlled diffusion's matrices, if they read the time."""
    sigmas = dynamics.sigma.sigmas if isinstance(dynamics.sigma, ControlledDiffusion) else None
    probes = []
    if cost.running is not None:
        probes.append(Probe(cost.running, (around(start), around(np.zeros(dynamics.k)))))  # type: ignore[arg-type]
    if isinstance(sigmas, Function):
        probes.append(Probe(sigmas, (around(start),)))
    return [probe for probe in probes if reads_time(probe.function, *(rows.shape[1:] for rows in probe.arguments))]


def reads_time(function: Function, *shapes: tuple[int, ...]) -> bool:
    """Whether `function(t, ...)`, with other arguments of these shapes, makes any use of t."""
    program = jax.make_jaxpr(lambda *arguments: function(*arguments))(*floats((), *shapes)).jaxpr
    used = [*program.outvars, *(operand for equation in program.eqns for operand in equation.invars)]
    return any(operand is program.invars[0] for operand in used)
