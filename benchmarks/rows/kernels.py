"""Workloads of one call: `riccati`, `plan`, `evaluate`, `simulate` and `identify`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.baselines import lq, with_numpy
from benchmarks.baselines.lq import Chain
from benchmarks.rows.row import Builder, Findings, Program, Row, exactly, on_average


def _in(precision: str, chain: Chain) -> Chain:
    return dataclasses.replace(chain, dtype=np.dtype(precision).type)


def riccati(n: int, models: int) -> Row:
    """Many Riccati solves. diffrax's tolerance gives the accuracy of the others: 1e-6, or 1e-11 in float64."""
    chain = Chain(n, n)
    thetas = chain.theta + 0.3 / n**0.5 * np.random.default_rng(0).normal(size=(models, n, 2 * n))

    def findings(P: Any) -> Findings:
        return exactly(*np.trace(P[-3:, 0], axis1=1, axis2=2), P[0, 50, 0, 0], tolerance=2e-5)

    def ours(precision: str) -> Program:
        import jaxlc as lc

        return Program(
            lambda: lc.riccati(thetas[..., :n], thetas[..., n:], chain.q, 1.0, horizon=chain.horizon), findings
        )

    def in_numpy(precision: str) -> Program:
        parts = np.array_split(thetas.astype(precision), lq.CORES)
        solve = lambda: with_numpy.on_every_core(lambda part: lq.riccati(chain, part, chain.steps), parts)  # noqa: E731
        return Program(solve, lambda found: findings(np.concatenate(found)), False)

    def in_diffrax(precision: str) -> Program:
        from benchmarks.baselines import with_jax

        solve = with_jax.riccati(chain, 1e-6 if precision == "float32" else 1e-11)
        return Program(lambda: solve(thetas), findings)

    return Row(
        f"`riccati`: n={n}, {models:,} models", ours, {"NumPy": in_numpy, "diffrax": in_diffrax}, ("NumPy", "diffrax")
    )


def plan(n: int) -> Row:
    """The optimal gains and the optimal cost."""
    chain = Chain(n, n)

    def ours(precision: str) -> Program:
        import jaxlc as lc

        problem = chain.problem()
        return Program(lambda: lc.plan(problem), lambda policy: exactly(policy.value, policy.K[0, 0, 0]))

    def in_numpy(precision: str) -> Program:
        theta = _in(precision, chain).theta

        def solve() -> tuple[float, np.ndarray]:
            P = lq.riccati(chain, theta[None], chain.steps)[0]
            traces = np.trace(P, axis1=1, axis2=2)
            return (traces[:-1:2] + 4 * traces[1::2] + traces[2::2]).sum() * chain.dt / 6, -theta[:, n:].T @ P

        return Program(solve, lambda found: exactly(found[0], found[1][0, 0, 0]), False)

    return Row(f"`plan`: n={n}", ours, {"NumPy": in_numpy}, ("NumPy",))


def evaluate(n: int) -> Row:
    """The exact cost of the gains that are optimal for the guess, given on the grid."""
    chain = Chain(n, n)

    def table() -> np.ndarray:
        return lq.gains(chain, chain.guess[None], chain.steps)[0]

    def ours(precision: str) -> Program:
        import jaxlc as lc

        problem, policy = chain.problem(), lc.AffinePolicy(table())
        return Program(lambda: lc.evaluate(problem, policy).mean, exactly)

    def in_numpy(precision: str) -> Program:
        K = table().astype(precision)

        def cost() -> float:
            halves = np.repeat(K, 2, axis=0)
            return lq.cost(_in(precision, chain), (halves[None, 1:] + halves[None, :-1]) / 2)[0]

        return Program(cost, exactly, False)

    return Row(f"`evaluate`: n={n}", ours, {"NumPy": in_numpy}, ("NumPy",))


def _paths(found: Any) -> Findings:
    x, _, cost = found[-3:]
    return on_average(cost, 0.5 * float(cost.mean())) + on_average(np.square(x[:, -1]).mean(1), 1.0)


def _simulated(problem: Callable[[], Any], policy: Callable[[Any], Any], episodes: int) -> Builder:
    def ours(precision: str) -> Program:
        import jaxlc as lc

        built = problem()
        played = policy(built)
        return Program(lambda: lc.simulate(built, played, episodes=episodes), _paths)

    return ours


def _planned(problem: Any) -> Any:
    import jaxlc as lc

    return lc.plan(problem)


def _bounded(chain: Chain) -> Any:
    """The chain's problem, with actions between -1 and 1."""
    import jaxlc as lc

    cost = lc.Cost(chain.q, 1.0, penalty=lc.penalties.Box(-1.0, 1.0))
    return lc.Problem(chain.problem().dynamics, cost, chain.horizon, steps=chain.steps, scheme="euler")


def simulate(chain: Chain, episodes: int, jax_too: bool = False) -> Row:
    """Paths, actions and costs under the optimal linear policy."""

    def baseline(name: str) -> Builder:
        def build(precision: str) -> Program:
            case = _in(precision, chain)
            K = np.ascontiguousarray(lq.gains(case, case.theta[None], case.steps)[0, :-1])
            if name == "NumPy":
                return Program(lambda: with_numpy.simulate(case, lambda i, x: K[i] @ x, episodes), _paths, False)
            from benchmarks.baselines import with_jax, with_numba

            if name == "Numba":
                fused = with_numba.simulator(case, with_numba.linear(case))
                return Program(lambda: fused(K, episodes), _paths)
            mapped = with_jax.simulator(case, with_jax.by_diffrax, episodes)
            return Program(lambda: mapped(K), _paths)

        return build

    names = ("NumPy", "Numba", *["diffrax"] * jax_too)
    title = f"`simulate`: n={chain.n}, k={chain.k}{', jumps' * bool(chain.rate)}, {episodes:,} episodes"
    return Row(title, _simulated(chain.problem, _planned, episodes), {name: baseline(name) for name in names}, names)


def simulate_grid(episodes: int) -> Row:
    """Paths under a grid plan for two states and one bounded action. Numba looks the same policy up in a table."""
    chain, reach, points = Chain(2, 1, q=1.0), 12.0, 97
    problem = functools.partial(_bounded, chain)

    def in_numba(precision: str) -> Program:
        from benchmarks.baselines import with_numba

        policy, axis = _planned(problem()), np.linspace(-reach, reach, points)
        nodes = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1)
        table = np.array([policy(i * chain.dt, nodes)[..., 0] for i in range(chain.steps)], precision)
        fused = with_numba.simulator(_in(precision, chain), with_numba.bilinear(-reach, axis[1] - axis[0], points))
        return Program(lambda: fused(table, episodes), _paths)

    title = f"`simulate`, grid policy: n=2, k=1, {episodes:,} episodes"
    return Row(title, _simulated(problem, _planned, episodes), {"Numba": in_numba}, ("Numba",))


def simulate_neural(n: int, episodes: int, rounds: int = 40) -> Row:
    """Paths under a neural plan for bounded actions. NumPy evaluates the same weights."""
    chain = Chain(n, n, q=1.0)
    problem = functools.partial(_bounded, chain)

    def trained(problem: Any) -> Any:
        import jaxlc as lc

        return lc.plan(problem, lc.NeuralPlanner(rounds))

    def in_numpy(precision: str) -> Program:
        case = _in(precision, chain)
        policy = with_numpy.neural_policy(case, trained(problem()))
        return Program(lambda: with_numpy.simulate(case, policy, episodes), _paths, False)

    title = f"`simulate`, neural plan: n={n}, {episodes:,} episodes"
    return Row(title, _simulated(problem, trained, episodes), {"NumPy": in_numpy}, ("NumPy",))


def simulate_function(name: str, chain: Chain, build: Callable[[Any, str], Any], episodes: int) -> Row:
    """Paths under the caller's own policy, which `build` makes from a library, NumPy or jax.numpy, and a precision."""

    def ours(precision: str) -> Program:
        import jax.numpy as jnp

        return _simulated(chain.problem, lambda _: build(jnp, precision), episodes)(precision)

    def in_numpy(precision: str) -> Program:
        policy = build(np, precision)
        return Program(lambda: with_numpy.simulate(_in(precision, chain), policy, episodes), _paths, False)

    title = f"`simulate`, the caller's own {name}: n={chain.n}, k={chain.k}, {episodes:,} episodes"
    return Row(title, ours, {"NumPy": in_numpy}, ("NumPy",))


def identify(n: int, episodes: int) -> Row:
    """Euler's least squares on a log. jaxlc also gives standard errors and checks what can be identified."""

    def log() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        from benchmarks.identification import log_of

        return log_of(n, n, episodes, 0.0)

    def ours(precision: str) -> Program:
        import jaxlc as lc

        t, x, a = log()
        return Program(
            lambda: lc.identify(t[0], x, a[:, :-1], "euler", offset=False), lambda fit: exactly(*fit.A[0, :2])
        )

    def in_numpy(precision: str) -> Program:
        from benchmarks.identification import by_lstsq

        data = log()
        return Program(lambda: by_lstsq(*data), lambda theta: exactly(*theta[0, :2]), False)

    return Row(f"`identify`: n={n}, {100 * episodes:,} rows", ours, {"NumPy": in_numpy})
