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
from jaxlc.model.functions import Coefficient, Varying, along, replace
from jaxlc.model.marks import Normal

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
        steps: how many equal steps an episode is simulated and observed in.
        scheme: "euler" (Euler-Maruyama), or "exact" (the exact transition, with the action held over the step).
    """

    dynamics: Dynamics
    cost: Cost
    horizon: Array
    x0: Array | Normal
    steps: int = eqx.field(static=True)
    scheme: str = eqx.field(static=True)

    def __init__(
        self,
        dynamics: Dynamics,
        cost: Cost | None = None,
        horizon: Any = 1.0,
        x0: Any = 0.0,
        steps: int = 100,
        scheme: str = "euler",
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
        self.steps = check.count("steps", steps, most=MAX_STEPS)
        self.scheme = check.choice("scheme", scheme, SCHEMES)
        if dynamics.controlled and scheme == "exact":
            raise ValueError("scheme must be 'euler' with a ControlledDiffusion, which has no exact linear transition")
        for value in (*vars(dynamics).values(), *vars(self.cost).values()):
            if isinstance(value, Varying):
                values = check.real(f"{value.name}(t) on the time grid", self.on_grid(value))
                if value.name in ("Q", "R"):
                    check.symmetric(f"{value.name}(t)", values)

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
        return self.horizon * (np.arange(self.steps + 1) / self.steps)

    @property
    def has_offset(self) -> bool:
        """Whether b or a target makes the optimal LQ policy affine rather than linear."""
        return self.dynamics.b is not None or self.cost.target is not None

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
        return replace(self, steps=check.count("steps", steps, most=MAX_STEPS))


def require_problem(problem: Any) -> None:
    """Refuse anything but one `Problem`."""
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a jaxlc.Problem, but got {problem!r:.60}")
    if getattr(problem.horizon, "ndim", 0):
        raise ValueError(f"problem must be one problem, but is a batch of shape {problem.horizon.shape}: use jax.vmap")
