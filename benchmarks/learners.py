"""Regret of the default learner against Algorithm 1, and what the sparse and jump-robust estimators gain.

Run as `python -m benchmarks.learners [SECTION ...]`. The defaults were tuned on other problems: 36 random LQ ones
with (n, k) = (2, 1), (3, 3) and (4, 2), without jumps.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import jax
import numpy as np

import jaxlc as lc
from benchmarks.baselines.lq import Chain
from benchmarks.convex_cases import CASES
from benchmarks.measure import table_row

EPISODES = 8188
Setting = tuple[str, lc.Problem, np.ndarray, np.ndarray]  # a name, a problem, and the guess


def regrets(problem: lc.Problem, learner: lc.Learner, runs: int) -> np.ndarray:
    """Each run's regret, which is infinite if it failed."""
    return lc.study(problem, learner, episodes=EPISODES, runs=runs, key=jax.random.key(7)).regret[:, -1].astype(float)


def paper() -> None:
    """The paper's problem, over 1000 runs."""
    chain = Chain()
    A0, B0 = np.hsplit(chain.guess, [3])
    learners = {
        "gls": lc.gls(A0, B0),
        "default": lc.Learner(A0, B0),
        "Greedy": lc.Learner(A0, B0, exploration=lc.exploration.Greedy()),
        "Dither": lc.Learner(A0, B0, exploration=lc.exploration.Dither()),
        "Thompson": lc.Learner(A0, B0, exploration=lc.exploration.Thompson()),
        "pege": lc.pege(A0, B0),
    }
    found = {name: regrets(chain.problem(), learner, 1000) for name, learner in learners.items()}
    print(table_row(["learner", "mean regret", "median", "mean / Algorithm 1's"]))
    for name, regret in found.items():
        print(
            table_row(
                [name, *(f"{x:.3g}" for x in (regret.mean(), np.median(regret), regret.mean() / found["gls"].mean()))]
            )
        )


def _random_lq(seed: int, n: int, k: int, horizon: float, jumps: bool = False, growth: float | None = None) -> Setting:
    rng = np.random.default_rng([2027, seed])
    A, B = rng.normal(size=(n, n)) / n**0.5, rng.normal(size=(n, k))
    if growth is not None:
        A += (growth - np.linalg.eigvals(A).real.max()) * np.eye(n)
    law = lc.CompoundPoisson(2.0, lc.marks.Normal(0.2, 0.16)) if jumps else None
    cost = lc.Cost(rng.uniform(0.2, 1.5), rng.uniform(0.3, 1.5), rng.uniform(0, 1))
    problem = lc.Problem(
        lc.Dynamics(A, B, rng.uniform(0.4, 1), jumps=law), cost, horizon, seed % 2 * rng.normal(size=n), 50, "euler"
    )
    near = seed % 3 == 0
    A0, B0 = (near * truth + (0.3 if near else 1) * rng.normal(size=truth.shape) for truth in (A, B))
    return f"n={n}, k={k}, T={horizon:g}{', jumps' * jumps}, {'near' if near else 'random'} guess", problem, A0, B0


def _held_out() -> Iterator[Setting]:
    shapes = [(1, 1, 1), (2, 2, 2), (3, 1, 1.5), (3, 2, 2), (5, 3, 1), (6, 6, 1.5)]
    yield from (_random_lq(seed, *shape) for seed, shape in enumerate(shapes))
    yield from (
        _random_lq(10 + seed, *shape, jumps=True) for seed, shape in enumerate([(2, 1, 2), (3, 2, 1), (3, 2, 2)])
    )
    for seed, name in enumerate(["box", "sparse", "fuel_jumps", "entropy"]):
        case, rng = CASES[name], np.random.default_rng([2028, seed])
        yield name, case.problem(50), *(truth + 0.5 * rng.normal(size=np.shape(truth)) for truth in (case.A, case.B))


def varied() -> None:
    """Problems that the defaults were not tuned on: 1000 runs of the LQ ones, and 200 of the nonsmooth ones."""
    print(table_row(["problem", "Algorithm 1", "default", "ratio"]))
    ratios = []
    for name, problem, A0, B0 in _held_out():
        runs = 1000 if problem.cost.quadratic else 200
        theirs, ours = (regrets(problem, make(A0, B0), runs).mean() for make in (lc.gls, lc.Learner))
        ratios.append(ours / theirs)
        print(table_row([name, f"{theirs:.3g}", f"{ours:.3g}", f"{ratios[-1]:.2g}"]), flush=True)
    capped = np.maximum(ratios, 0.05)
    print(f"geometric mean {np.exp(np.log(capped).mean()):.2f}, counting no ratio below 0.05; worst {max(ratios):.2f}")


def unstable() -> None:
    """Unstable problems with long horizons, over 1000 runs."""
    print(table_row(["problem", "median: Algorithm 1", "default", "99th percentile: Algorithm 1", "default"]))
    for seed, (horizon, growth) in enumerate([(3, 1.0), (3, 0.5), (3.5, 0.8), (4, 0.5), (4, 1.0), (4, 0.7)]):
        name, problem, A0, B0 = _random_lq(20 + seed, 3, 2, horizon, growth=growth)
        both = [regrets(problem, make(A0, B0), 1000) for make in (lc.gls, lc.Learner)]
        cells = [f"{np.quantile(regret, level, method='higher'):.3g}" for level in (0.5, 0.99) for regret in both]
        print(table_row([f"{name}, growth {growth:g}", *cells]), flush=True)


def unexplored() -> lc.Problem:
    """Two actuators, of which the guess B0 = (1, 0) believes the stronger to be dead, so greedy play never tries it."""
    return lc.Problem(lc.Dynamics([[1.0]], [1.0, 2.0], 1.0), lc.Cost(1.0, 1.0, 1.0), steps=50, scheme="euler")


def exploration() -> None:
    """A problem that does not explore by itself, and `fuel_jumps` from a guess under which no action pays."""
    print(lc.analysis.self_exploration(unexplored()))
    for make in lc.gls, lc.Learner:
        result = lc.study(unexplored(), make(1.0, [1.0, 0.0]), episodes=10**6, runs=200)
        late = np.median(result.regret_at([10**4, 10**6]), axis=0)
        slope = np.log10(late[1] / late[0]) / 2
        print(f"{make.__name__}: median regret {late[0]:.3g} at 10^4 and {late[1]:.3g} at 10^6, slope {slope:.2f}")
    for B0 in 1.0, 0.0:
        for make in lc.gls, lc.Learner:
            result = lc.study(CASES["fuel_jumps"].problem(), make(0.8, B0), episodes=EPISODES, runs=200)
            stalled, regret = result.stalled.sum(), result.regret[:, -1].mean()
            print(f"fuel_jumps, B0={B0:g}, {make.__name__}: {stalled} of 200 stalled, mean regret {regret:.3g}")


def sparse_system(n: int) -> lc.Problem:
    """A ring in which each state feels its two neighbours, and every other state has an actuator."""
    shift = np.roll(np.eye(n), 1, axis=1)
    return lc.Problem(
        lc.Dynamics(0.5 * (np.eye(n) + shift - shift.T), np.eye(n)[:, ::2], 1.0),
        lc.Cost(1, 1, 1),
        steps=50,
        scheme="euler",
    )


def estimators() -> None:
    """The jump-robust fit and the LASSO, each against the default ridge."""
    A, B = np.hsplit(Chain().theta, [3])
    jumps = lc.CompoundPoisson(2.0, lc.marks.Normal(1.5, 0.25))
    problem = lc.Problem(lc.Dynamics(A, B, 1.0, jumps=jumps), lc.Cost(0.1, 1.0), 1.5, x0=1.0, scheme="euler")
    errors = []
    for estimator in lc.estimators.Ridge(), lc.estimators.JumpRobust():
        learner = lc.Learner(*np.hsplit(Chain().guess, [3]), estimator=estimator)
        result = lc.study(problem, learner, episodes=EPISODES, runs=200)
        squares = ((result.final_A - A) ** 2).sum((1, 2)) + ((result.final_B - B) ** 2).sum((1, 2))
        errors.append(squares.mean() ** 0.5)
    print(f"RMS error of (A, B): ridge {errors[0]:.3g}, robust {errors[1]:.3g}, ratio {errors[1] / errors[0]:.2f}")
    ridge, lasso = (
        regrets(sparse_system(40), lc.Learner(0.0, np.zeros((40, 20)), estimator=estimator), 8).mean()
        for estimator in (lc.estimators.Ridge(), lc.estimators.Lasso())
    )
    print(f"mean regret with 40 states: ridge {ridge:.3g}, LASSO {lasso:.3g}, ratio {lasso / ridge:.2f}")


if __name__ == "__main__":
    sections = {section.__name__: section for section in (paper, varied, unstable, exploration, estimators)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(sections)}; all by default")
    for name in parser.parse_args().sections or sections:
        print(f"\n{sections[name].__doc__}")
        sections[name]()
