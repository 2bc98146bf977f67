"""How fast a problem moves under its optimal policy, and how finely time must be cut to follow it.

These are estimates from the coefficients, made on the host. Each result that rests on one is checked afterwards.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from jaxlc.model import validation as check
from jaxlc.model.cost import Cost
from jaxlc.model.dynamics import Dynamics
from jaxlc.model.functions import Varying, along
from jaxlc.model.timeline import Timeline
from jaxlc.numerics.blas import serial_blas

STEPS = (100, 200, 500, 1000, 2000, 5000, 10_000)  # the choices, when a problem leaves them open
INTERVALS = 96  # even ones, in the coarsest table of a plan
_STEP = 0.07  # time constants in a step, which biases the simulated cost by about as much
_TURN = 0.4  # radians of a lightly damped mode in an interval of a plan's table
_MOST_INTERVALS = 2**17
_MOST_LAYERS, _MOST_DEPTH = 24, 50
_SPECTRAL = 100  # states, past which eigenvalues would take longer than the plan, and a norm stands in


class Pace(NamedTuple):
    """Rates, each multiplied by the horizon."""

    fastest: float  # of the closed loop's modes
    turning: float  # the highest frequency of its lightly damped modes
    feedback: float  # how fast the actions alone would correct an error
    final: float  # how fast they do at the horizon, against the terminal weight


class Resolution(eqx.Module):
    """How finely plans are tabulated and scored. It does not depend on the grid that episodes are simulated on.

    Attributes:
        intervals: the least number of even intervals.
        layers: how often the intervals halve towards each break. The optimal action changes quickly just before one.
        parts: into how many equal parts the even intervals and those between knots are cut, if the problem varies.
        splits: into how many every interval is then cut, once a first table has proved too coarse.
        depth: how often they must halve towards the horizon, if that has been measured.
        steps: how many steps follow the optimal closed loop, if that has been measured.
        convex: whether the cost is known to be convex, so that no blow-up need be looked for.
    """

    intervals: int = eqx.field(static=True, default=INTERVALS)
    layers: int = eqx.field(static=True, default=10)
    parts: int = eqx.field(static=True, default=1)
    splits: int = eqx.field(static=True, default=1)
    depth: int | None = eqx.field(static=True, default=None)
    steps: int = eqx.field(static=True, default=0)
    convex: bool = eqx.field(static=True, default=False)


def pace_of(dynamics: Dynamics, cost: Cost, horizon: Any, timeline: Timeline | None) -> Pace | None:
    """The pace of the quadratic part of a problem, or None if that is being traced."""
    matrices = dynamics.A, dynamics.B, cost.Q, cost.R, cost.N
    if not check.known(matrices, cost.G, horizon, timeline):
        return None
    times: Any = np.zeros(1)
    if timeline is not None and any(isinstance(matrix, Varying) for matrix in matrices):
        edges = np.sort(np.concatenate([np.linspace(0, horizon, 9), timeline.breaks, timeline.knots]))
        times = ((edges[:-1] + edges[1:]) / 2)[np.linspace(0, len(edges) - 2, 32).astype(int)]
    with jax.core.eval_context():
        A, B, Q, R, N = (0.0 if each is None else np.asarray(along(each, times), np.float64) for each in matrices)
    with serial_blas(dynamics.n), np.errstate(all="ignore"):
        return Pace._make(float(horizon) * rate for rate in _rates(A, B, Q, R, N, cost.G))


def _rates(A: Any, B: Any, Q: Any, R: Any, N: Any, G: Any) -> tuple[float, float, float, float]:
    """The rates of a `Pace`, for coefficients with a leading axis of times. The closed loop's are the Hamiltonian's."""
    unit = np.sqrt(np.abs(np.diagonal(R, axis1=1, axis2=2)))
    unit = np.where(unit > 0, unit, 1.0)
    units = unit[:, :, None] * unit[:, None, :]
    inverse = np.linalg.pinv(R / units, hermitian=True) / units
    S = B @ inverse @ B.mT
    if np.ndim(N):
        A, Q = A - B @ inverse @ N.mT, Q - N @ inverse @ N.mT
    feedback = math.sqrt(_radius(S @ Q))
    final = 0.0 if G is None else _radius(S[-1:] @ np.asarray(G, float))
    if A.shape[-1] > _SPECTRAL:
        return math.hypot(_radius(A), feedback), 0.0, feedback, final
    A, S, Q = np.broadcast_arrays(A, S, Q)
    modes = np.linalg.eigvals(np.nan_to_num(np.block([[A, -S], [-Q, -A.mT]])))
    turning = np.where(np.abs(modes.imag) > 3 * np.abs(modes.real), np.abs(modes.imag), 0.0)
    return np.abs(modes).max(), turning.max(), feedback, final


def _radius(matrices: np.ndarray) -> float:
    """About the largest eigenvalue of any of these matrices, whatever the units of their coordinates."""
    largest = np.abs(matrices).max()
    if not 0 < largest < np.inf:
        return 0.0
    if matrices.shape[-1] <= _SPECTRAL:
        return np.abs(np.linalg.eigvals(matrices)).max()
    return largest * np.abs(np.linalg.matrix_power(matrices / largest, 8)).sum(-1).max() ** (1 / 8)


def steps_for(pace: Pace | None, horizon: Any, timeline: Timeline | None) -> int:
    """The fewest of `STEPS` in which holding the optimal action changes its cost by only a few per cent."""
    needed = 0.0 if pace is None else max(pace.fastest / _STEP, 2.5 * pace.final)
    if timeline is not None and check.known(timeline, horizon):
        gaps = np.diff(np.unique([0.0, *timeline.breaks, horizon])) / horizon
        needed = max(needed, 2 * len(timeline.knots), 10 / gaps[gaps > 1e-6].min())
    return next((steps for steps in STEPS if steps >= needed), STEPS[-1])


def resolution_for(pace: Pace | None, horizon: Any, timeline: Timeline | None) -> Resolution:
    """The resolution at which a table costs far less than 0.1% more than the policy that it stands for."""
    if pace is None:
        return Resolution()
    intervals = INTERVALS * _power_of_two(min(pace.turning / _TURN, _MOST_INTERVALS) / INTERVALS)
    if timeline is None:
        return Resolution(intervals)
    longest = min(np.diff([0.0, *timeline.breaks, horizon]).max() / horizon, 1 / 16)
    layers = min(math.ceil(math.log2(max(2 * pace.fastest * longest, 1))), _MOST_LAYERS)
    layers = min(layers, _MOST_INTERVALS // max(len(timeline.breaks), 1))

    # Cheap control follows a moving target closely, so it pays dearly for a table that cuts the target's corners.
    knots = len(timeline.knots)
    wanted = math.sqrt(pace.feedback * max(knots, 1)) / (knots + intervals / 2)
    room = _MOST_INTERVALS / (intervals + knots)
    return Resolution(intervals, layers, _power_of_two(min(wanted, room / 2)))


def depth_for(pace: Pace) -> int:
    """How often a 48th of the horizon must halve, to be an eighth of the shortest time constant at the horizon."""
    return math.ceil(math.log2(min(max(pace.fastest / 6, pace.final / 6, 1), 2**_MOST_DEPTH)))


def _power_of_two(least: float) -> int:
    return 1 << max(math.ceil(least) - 1, 0).bit_length()
