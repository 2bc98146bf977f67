"""A control problem: dynamics, cost, horizon, start and time grid."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.model import validation as check
from jaxlc.model.cost import Cost
from jaxlc.model.dynamics import Dynamics
from jaxlc.model.functions import Coefficient, Varying, along, replace, varying_parts
from jaxlc.model.marks import Normal
from jaxlc.model.pace import STEPS, Resolution, pace_of, resolution_for, steps_for
from jaxlc.model.probes import LogDiagonal, timed_probes
from jaxlc.model.timeline import Timeline, timeline_of
from jaxlc.numerics.batching import LANE_SIZE
from jaxlc.numerics.machine import is_fork_of_first_caller

Gaussian = Normal
SCHEMES = ("euler", "exact")
MAX_STEPS = 10**7


class Problem(eqx.Module):
    """Minimise E[int f dt + g(X_T)] over feedback policies.

    Args:
        dynamics: the system.
        cost: f and g. Simulating needs none.
        horizon: T.
        x0: the start [n], or `Gaussian(mean, cov)`.
        steps: how many equal steps an episode is simulated and observed in. If `scheme` is omitted too, the default
            is as many as the problem needs, from 100 to 10,000. Otherwise, or if its numbers are traced, it is 100.
        scheme: "exact" (the exact transition, with the action held over the step), or "euler" (Euler-Maruyama).
            The default is "exact", except under a `ControlledDiffusion`.
    """

    dynamics: Dynamics
    cost: Cost
    horizon: Array
    x0: Array | Normal
    steps: int = eqx.field(static=True)
    scheme: str = eqx.field(static=True)
    automatic: bool = eqx.field(static=True, repr=False)  # whether it chose its own steps, which `simulate` then checks
    timeline: Timeline | None = eqx.field(repr=False)  # None if nothing depends on time
    resolution: Resolution = eqx.field(repr=False)

    def __init__(
        self,
        dynamics: Dynamics,
        cost: Cost | None = None,
        horizon: Any = 1.0,
        x0: Any = 0.0,
        steps: int | None = None,
        scheme: str | None = None,
    ) -> None:
        if not isinstance(dynamics, Dynamics):
            raise TypeError(f"dynamics must be a jaxlc.Dynamics, but got {dynamics!r:.60}")
        if cost is not None and not isinstance(cost, Cost):
            raise TypeError(f"cost must be a jaxlc.Cost, but got {cost!r:.60}")
        n = dynamics.n
        self.dynamics, self.cost = dynamics, (Cost() if cost is None else cost).sized(n, dynamics.k)
        self.horizon = check.magnitude("horizon", horizon)
        if isinstance(x0, Normal) and x0.size not in (None, n):
            raise ValueError(f"x0 must have length {n}, but is a Gaussian of length {x0.size}")
        self.x0 = x0.sized(n) if isinstance(x0, Normal) else check.conform("x0", check.real("x0", x0), (n,))
        self.automatic = steps is None and scheme is None
        self.steps = check.count("steps", STEPS[0] if steps is None else steps, most=MAX_STEPS)
        usual = "euler" if dynamics.controlled else "exact"
        self.scheme = check.choice("scheme", usual if scheme is None else scheme, SCHEMES)
        if dynamics.controlled and scheme == "exact":
            raise ValueError("scheme must be 'euler' with a ControlledDiffusion, which has no exact linear transition")

        coefficients = varying_parts(dynamics, self.cost)
        start = self.x0.mean if isinstance(self.x0, Normal) else self.x0
        probes = timed_probes(dynamics, self.cost, start)
        if (coefficients or probes) and is_fork_of_first_caller():
            raise RuntimeError(
                "a problem that depends on time is examined with JAX, which hangs in a forked process: build it "
                "before the fork, or start processes by spawning, as AsyncVectorEnv does with context='spawn'"
            )
        for value in coefficients:
            values = check.real(f"{value.name}(t) on the time grid", along(value, self.horizon * _grid(self.steps)))
            if value.name in ("Q", "R"):
                check.symmetric(f"{value.name}(t)", values)
        self.timeline = timeline_of([*coefficients, *probes], self.horizon, self.steps)
        if self.timeline is not None and isinstance(self.cost.R, Varying):
            self.timeline = self.timeline.with_knots_of(LogDiagonal(self.cost.R), self.horizon)

        # A constant problem with given steps keeps one structure whatever its numbers, and so one compiled program.
        measured = self.automatic or self.timeline is not None
        pace = pace_of(dynamics, self.cost, self.horizon, self.timeline) if measured else None
        self.resolution = resolution_for(pace, self.horizon, self.timeline)
        if self.automatic:
            self.steps = steps_for(pace, self.horizon, self.timeline)

    @property
    def n(self) -> int:
        """The number of states."""
        return self.dynamics.n

    @property
    def k(self) -> int:
        """The number of actions."""
        return self.dynamics.k

    @property
    def dt(self) -> Array:
        """The length of a step."""
        return self.horizon / self.steps

    @property
    def times(self) -> Array:
        """The grid [steps + 1]."""
        return self.horizon * _grid(self.steps)

    @property
    def has_offset(self) -> bool:
        """Whether b or a target makes the optimal LQ policy affine rather than linear."""
        return self.dynamics.b is not None or self.cost.target is not None

    @property
    def worth_float64(self) -> bool:
        """Whether its LQ equations gain from float64: offsets and schedules need it, and small ones pay little."""
        return self.has_offset or self.timeline is not None or self.n <= LANE_SIZE

    def on_grid(self, value: Coefficient) -> Array:
        """A coefficient at the grid's times, on a leading axis that has length 1 if it is constant."""
        return along(value, self.times)

    def start_moments(self) -> tuple[Array, Array]:
        """The mean [n] and the covariance [n, n] of X_0."""
        return self.x0.moments() if isinstance(self.x0, Normal) else (jnp.asarray(self.x0), jnp.zeros((self.n, self.n)))

    def with_drift(self, A: Array, B: Array) -> Problem:
        """This problem for another model (A [n, n], B [n, k])."""
        return replace(self, dynamics=replace(self.dynamics, A=A, B=B))

    def with_steps(self, steps: int) -> Problem:
        """This problem on another time grid."""
        return replace(self, steps=check.count("steps", steps, most=MAX_STEPS), automatic=False)


def _grid(steps: int) -> np.ndarray:
    return np.arange(steps + 1) / steps


def require_problem(problem: Any) -> None:
    """Refuse anything but one `Problem`."""
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a jaxlc.Problem, but got {problem!r:.60}")
    if getattr(problem.horizon, "ndim", 0):
        raise ValueError(f"problem must be one problem, but is a batch of shape {problem.horizon.shape}: use jax.vmap")
