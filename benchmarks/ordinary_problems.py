"""Random LQ problems as people have them, and the many ways in which one problem can be written."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.stats import ortho_group

import jaxlc as lc

SCHEDULES = ("constant", "step", "pulse", "cycle", "held table", "linear table")


class Schedule(NamedTuple):
    """A number of order 1 that changes over time. A step, a pulse or a cycle is written as a plain function."""

    kind: str = "constant"
    times: Any = ()  # at which it switches, or a table's
    values: Any = 1.0  # its height, a cycle's angular frequency, or a table's values

    def __call__(self, t: Any, xp: Any = np, unit: float = 1.0) -> Any:
        """Its value at the time t, if a unit of its own time is `unit` units of t."""
        if self.kind == "cycle":
            return xp.sin(self.values / unit * t)
        if self.kind in ("step", "pulse"):
            return xp.where((t >= self.times[0] * unit) & (t < self.times[1] * unit), self.values, 0.0)
        if self.kind == "held table":
            return self.values[np.searchsorted(self.times * unit, t, "right") - 1]
        return np.interp(t, self.times * unit, self.values) if self.kind == "linear table" else self.values

    def written(self, base: np.ndarray, direction: np.ndarray, unit: float) -> Any:
        """base + direction * schedule(t), as a user would give it."""
        if self.kind == "constant":
            return base + self.values * direction
        if self.kind.endswith("table"):
            values = base + np.multiply.outer(self.values, direction)
            return lc.Table(self.times * unit, values, hold=self.kind == "held table")
        return lambda t: base + direction * self(t, jnp, unit)


@dataclasses.dataclass(frozen=True)
class Plain:
    """A problem near the origin, in units where a state's spread and its time constant are about 1."""

    A: np.ndarray
    B: np.ndarray
    Q: np.ndarray
    R: np.ndarray
    G: np.ndarray
    sigma: np.ndarray
    jump_rate: float
    jump_cov: np.ndarray
    x0: np.ndarray
    horizon: float
    push: np.ndarray  # b(t) = push * pushes(t)
    pushes: Schedule
    aim: np.ndarray  # target(t) = aim * aims(t)
    aims: Schedule

    @property
    def covariance(self) -> np.ndarray:
        """Of all the noise, in a unit of time."""
        return self.sigma @ self.sigma.T + self.jump_rate * self.jump_cov

    @property
    def breaks(self) -> np.ndarray:
        """0, the horizon, and the times in between at which a schedule switches."""
        return np.unique(np.clip([0.0, *self.pushes.times, *self.aims.times, self.horizon], 0, self.horizon))


class Writing(NamedTuple):
    """The written state is `states @ (x + origin)`. Actions, time and cost are multiplied by their factors."""

    states: np.ndarray
    origin: np.ndarray
    actions: np.ndarray
    time: float = 1.0
    cost: float = 1.0

    @classmethod
    def plain(cls, n: int, k: int) -> Writing:
        """The problem as it is."""
        return cls(np.eye(n), np.zeros(n), np.ones(k))

    def problem(self, plain: Plain, **settings: Any) -> lc.Problem:
        """The `plain` problem, written this way. Its costs are `cost` times the plain ones."""
        forth, back, rate = self.states, np.linalg.inv(self.states), self.cost / self.time
        marks = lc.marks.Normal(0.0, forth @ plain.jump_cov @ forth.T)
        dynamics = lc.Dynamics(
            A=forth @ plain.A @ back / self.time,
            B=forth @ plain.B / self.actions / self.time,
            sigma=forth @ plain.sigma / self.time**0.5,
            b=plain.pushes.written(
                -forth @ plain.A @ self.origin / self.time, forth @ plain.push / self.time, self.time
            ),
            jumps=lc.CompoundPoisson(plain.jump_rate / self.time, marks) if plain.jump_rate else None,
        )
        cost = lc.Cost(
            Q=rate * back.T @ plain.Q @ back,
            R=rate * plain.R / np.outer(self.actions, self.actions),
            G=self.cost * back.T @ plain.G @ back,
            target=plain.aims.written(forth @ self.origin, forth @ plain.aim, self.time),
        )
        return lc.Problem(dynamics, cost, plain.horizon * self.time, forth @ (plain.x0 + self.origin), **settings)

    def policy(self, K: np.ndarray) -> lc.AffinePolicy:
        """The plain policy a = K x, written this way."""
        K = self.actions[:, None] * K
        return lc.AffinePolicy(K @ np.linalg.inv(self.states), -K @ self.origin)


def draw_plain(rng: np.random.Generator, n: int, k: int) -> Plain:
    """Horizons of 0.1 to 300 time constants, R from 1e-4 to 100, and noise from none to large."""
    A = rng.normal(size=(n, n)) / n**0.5
    A += (rng.uniform(-1.0, 0.3) - np.linalg.eigvals(A).real.max()) * np.eye(n)
    outputs = rng.normal(size=(rng.integers(1, n + 1), n)) / n**0.5
    Q = outputs.T @ outputs + (rng.random() < 0.7) * 0.3 * np.eye(n)
    horizon = _log_uniform(rng, 0.1, 300)
    return Plain(
        A=A,
        B=rng.normal(size=(n, k)),
        Q=Q,
        R=_log_uniform(rng, 1e-4, 1e2) * np.diag(rng.uniform(0.5, 2, k)),
        G=(rng.random() < 0.5) * _log_uniform(rng, 0.1, 10) * Q,
        sigma=(rng.random() < 0.8) * _log_uniform(rng, 0.01, 3) * rng.normal(size=(n, n)) / n**0.5,
        jump_rate=(rng.random() < 0.4) * _log_uniform(rng, 0.01, 10),
        jump_cov=_log_uniform(rng, 0.01, 1) * np.eye(n),
        x0=rng.normal(size=n),
        horizon=horizon,
        push=(rng.random() < 0.7) * rng.normal(size=n),
        pushes=draw_schedule(rng, horizon),
        aim=rng.normal(size=n),
        aims=draw_schedule(rng, horizon),
    )


def draw_schedule(rng: np.random.Generator, horizon: float, kind: str | None = None) -> Schedule:
    """Half are constant. A pulse lasts from 1/10,000 of the horizon, and a cycle or a table repeats up to 365 times."""
    kind = kind or rng.choice(SCHEDULES, p=[0.5, *[0.1] * 5])
    start = rng.uniform(0.05, 0.9) * horizon
    if kind == "step":
        return Schedule(kind, (start, 2 * horizon))
    if kind == "pulse":
        share = _log_uniform(rng, 1e-4, 0.1)
        return Schedule(kind, (start, start + share * horizon), share**-0.5)
    if kind == "cycle":
        return Schedule(kind, (), 2 * np.pi * _log_uniform(rng, 1, 365) / horizon)
    if kind == "constant":
        return Schedule()
    rows = round(_log_uniform(rng, 3, 365))
    return Schedule(kind, horizon * np.arange(rows) / rows, rng.normal(size=rows))


def draw_writing(rng: np.random.Generator, n: int, k: int) -> Writing:
    """An origin up to 10,000 spreads away, a rotation, and units from 1e-4 to 1e4, each for most problems."""

    def units(size: int | None = None) -> Any:
        return 10 ** ((rng.random() < 0.7) * rng.uniform(-4, 4, size))

    rotation = ortho_group.rvs(n, random_state=rng) if n > 1 else np.eye(1)
    origin = (rng.random() < 0.8) * _log_uniform(rng, 1, 1e4) * rng.uniform(-1, 1, n)
    return Writing(units(n)[:, None] * rotation, origin, units(k), units(), units())


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
