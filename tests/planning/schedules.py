"""One-state problems whose coefficients vary, with solutions and policy costs that use nothing of jaxlc's planners."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import solve_banded

import jaxlc as lc

_NAMES = ("A", "B", "b", "sigma", "Q", "R", "target", "price")


def window(start, end, inside, outside=0.0):
    """A plain function that is `inside` from start to end."""
    return lambda t: jnp.where((t >= start) & (t < end), inside, outside)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """dX = (A X + B a + b) dt + sigma dW from 0, with f = Q (X - target)^2 / 2 + R a^2 / 2 + price a + l1 |a|.

    Each coefficient is a number or a function of t, and |a| <= box. The references take `steps` even steps, cut at
    the `breaks`, and several from one break to the next.
    """

    horizon: float = 10.0
    A: Any = -0.3
    B: Any = 1.0
    b: Any = 0.0
    sigma: Any = 0.0
    Q: Any = 1.0
    R: Any = 1.0
    target: Any = 0.0
    price: Any = 0.0
    l1: float = 0.0
    box: float = np.inf
    breaks: tuple[float, ...] = ()
    steps: int = 1000

    @property
    def quadratic(self):
        return self.l1 == 0 and self.box == np.inf

    def problem(self, **options):
        running = (lambda t, x, a: self.price(t) * a[0]) if callable(self.price) else None
        penalty = None if self.quadratic else lc.penalties.L1(self.l1) + lc.penalties.Box(-self.box, self.box)
        cost = lc.Cost(self.Q, self.R, target=self.target, running=running, penalty=penalty)
        return lc.Problem(lc.Dynamics(self.A, self.B, self.sigma, self.b), cost, self.horizon, **options)

    def at(self, t):
        """The coefficients, in the order of `_NAMES`."""
        values = (getattr(self, name) for name in _NAMES)
        return jnp.stack([jnp.asarray(value(t) if callable(value) else value, float) for value in values])

    def times(self, refinement=1):
        edges = np.unique([0.0, *self.breaks, self.horizon])
        least = max(8, 256 // len(edges))
        counts = refinement * np.maximum(np.ceil(np.diff(edges) / self.horizon * self.steps), least).astype(int)
        pieces = [np.linspace(*piece, endpoint=False) for piece in zip(edges, edges[1:], counts)]
        return np.append(np.concatenate(pieces), self.horizon)

    def value(self):
        """J*, extrapolated in the step."""
        if self.quadratic:
            return (4 * self._riccati(2) - self._riccati(1)) / 3
        return 2 * self._finite_differences(2) - self._finite_differences(1)

    def _backwards(self, refinement):
        times = self.times(refinement)
        rows = np.asarray(jax.jit(jax.vmap(self.at))((times[1:] + times[:-1]) / 2), float)
        return zip(np.diff(times)[::-1], rows[::-1])

    def _riccati(self, refinement):
        """For V = P x^2 / 2 + p x + c, by the midpoint rule."""

        def slope(y, A, B, b, sigma, Q, R, target, price):
            P, p, _ = y
            pull = (B * p + price) / R
            constant = p * b - R * pull**2 / 2 + (Q * target**2 + sigma**2 * P) / 2
            return np.array([2 * A * P - (B * P) ** 2 / R + Q, A * p + P * (b - B * pull) - Q * target, constant])

        y = np.zeros(3)
        for dt, row in self._backwards(refinement):
            y = y + dt * slope(y + dt / 2 * slope(y, *row), *row)
        return y[2]

    def _finite_differences(self, refinement):
        """The HJB equation on [-4, 4], by implicit steps. It needs noise."""
        x, h = np.linspace(-4, 4, 801, retstep=True)
        V = np.zeros_like(x)
        for dt, (A, B, b, sigma, Q, R, target, price) in self._backwards(refinement):
            total = B * np.gradient(V, h) + price
            a = np.clip(-np.sign(total) * np.maximum(np.abs(total) - self.l1, 0) / R, -self.box, self.box)
            drift, diffusion = (A * x + B * a + b) / h, sigma**2 / (2 * h**2)
            down, up = diffusion - drift / 2, diffusion + drift / 2
            down[0], up[0], down[-1], up[-1] = 0, max(drift[0], 0), max(-drift[-1], 0), 0
            bands = np.array([np.r_[0, -dt * up[:-1]], 1 + dt * (down + up), np.r_[-dt * down[1:], 0]])
            rate = Q * (x - target) ** 2 / 2 + R * a**2 / 2 + price * a + self.l1 * np.abs(a)
            V = solve_banded((1, 1), bands, V + dt * rate)
        return V[len(x) // 2]


def stacked(schedules, rotation):
    """Independent `schedules` with one horizon as one problem, whose state is `rotation` times theirs."""

    def rows(t):
        return dict(zip(_NAMES, jnp.stack([each.at(t) for each in schedules], axis=1)))

    dynamics = lc.Dynamics(
        A=lambda t: rotation @ jnp.diag(rows(t)["A"]) @ rotation.T,
        B=lambda t: rotation @ jnp.diag(rows(t)["B"]),
        sigma=lambda t: rotation @ jnp.diag(rows(t)["sigma"]),
        b=lambda t: rotation @ rows(t)["b"],
    )
    box = np.array([each.box for each in schedules])
    cost = lc.Cost(
        Q=lambda t: rotation @ jnp.diag(rows(t)["Q"]) @ rotation.T,
        R=lambda t: jnp.diag(rows(t)["R"]),
        target=lambda t: rotation @ rows(t)["target"],
        running=lambda t, x, a: rows(t)["price"] @ a,
        penalty=lc.penalties.L1([each.l1 for each in schedules]) + lc.penalties.Box(-box, box),
    )
    return lc.Problem(dynamics, cost, schedules[0].horizon)


def policy_cost(schedules, policy, rotation=None, episodes=2048):
    """The mean cost of a policy on the `stacked` schedules, by Heun's method.

    Paths come in opposite pairs, and the martingale of the policy's own Y is subtracted, which adds no bias.
    """
    breaks = tuple(time for each in schedules for time in each.breaks)
    times = dataclasses.replace(schedules[0], breaks=breaks, steps=max(each.steps for each in schedules)).times(2)
    l1 = np.array([[each.l1] for each in schedules])
    rotation = np.eye(len(schedules)) if rotation is None else rotation

    def step(carry, inputs):
        (x, cost), (start, dt, key) = carry, inputs

        def rates(t, x):
            A, B, b, _, Q, R, target, price = jnp.stack([each.at(t) for each in schedules], axis=1)[:, :, None]
            a = policy.act(t, rotation @ x)
            return A * x + B * a + b, (Q * (x - target) ** 2 / 2 + R * a**2 / 2 + price * a + l1 * jnp.abs(a)).sum(0)

        middle, half = start + dt / 2, jax.random.normal(key, (len(x), episodes // 2))
        sigma = jnp.stack([each.at(middle)[3] for each in schedules])[:, None]
        noise = sigma * jnp.sqrt(dt) * jnp.concatenate([half, -half], axis=1)
        drift, rate = rates(start + 0.1 * dt, x)
        later_drift, later_rate = rates(start + 0.9 * dt, x + dt * drift + noise)
        luck = (rotation.T @ policy.costate(middle, rotation @ x) * noise).sum(0)
        return (x + dt * (drift + later_drift) / 2 + noise, cost + dt * (rate + later_rate) / 2 - luck), None

    inputs = times[:-1], np.diff(times), jax.random.split(jax.random.key(0), len(times) - 1)
    start = jnp.zeros((len(schedules), episodes)), jnp.zeros(episodes)
    return float(jax.lax.scan(step, start, inputs)[0][1].mean())


def _hourly(seed, hours, low, high, hold):
    return lc.Table(np.arange(hours + 1.0), np.random.default_rng(seed).uniform(low, high, hours + 1), hold=hold)


def _daily(t):
    return jnp.cos(2 * jnp.pi * t)


FUEL = {"sigma": 0.2, "l1": 0.2, "box": 0.5}
WEEK = {"horizon": 168.0, "breaks": tuple(range(168)), "steps": 2000}
SCHEDULES = {
    "step in the target": Schedule(target=window(3, 6, 1.0), breaks=(3, 6)),
    "step in b": Schedule(b=window(3, 4, 1.0), breaks=(3, 4)),
    "pulse": Schedule(b=window(3.013, 3.063, 20.0), breaks=(3.013, 3.063)),
    "shortest pulse": Schedule(b=window(3.013, 3.014, 1000.0), breaks=(3.013, 3.014)),
    "smooth pulse": Schedule(
        b=lambda t: 100 * jnp.exp(-(((t - 3) / 0.005) ** 2)), breaks=tuple(np.linspace(2.98, 3.02, 9))
    ),
    "cycles": Schedule(100.0, A=-1.0, sigma=0.1, b=_daily, steps=4000),
    "cheap control": Schedule(R=1e-3, target=window(3, 6, 1.0), breaks=(3, 6), steps=4000),
    "year": Schedule(365.0, A=-1.0, sigma=0.1, target=_daily, R=0.05, steps=15000),
    "fuel, step in the target": Schedule(target=window(3, 6, 1.5), breaks=(3, 6), **FUEL),
    "fuel, shortest pulse": Schedule(b=window(3.013, 3.014, 1500.0), breaks=(3.013, 3.014), **FUEL),
    "fuel, steps in the matrices": Schedule(
        A=window(1, 3, 0.4, -0.3),
        B=window(2, 5, 0.2, 1.0),
        sigma=window(6, 6.001, 20.0, 0.2),
        Q=window(8, 8.001, 3000.0, 1.0),
        R=window(4, 7, 0.1, 1.0),
        target=0.5,
        l1=0.2,
        box=0.5,
        breaks=(1, 2, 3, 4, 5, 6, 6.001, 7, 8, 8.001),
    ),
    "fuel, cycles": Schedule(30.0, A=-1.0, target=_daily, Q=10.0, R=0.2, sigma=0.2, l1=0.2, box=3.0, steps=3000),
    "fuel, hourly target": Schedule(target=_hourly(0, 168, -1, 1, False), R=0.2, **WEEK, **FUEL),
    "fuel, hourly price": Schedule(price=_hourly(1, 168, -1, 1, True), R=0.5, **WEEK, **FUEL),
}
