"""The grid planner's accuracy and speed, and a nonsmooth study.

`python -m benchmarks.convex [--quick] [SECTION ...]` exits with 1 if a result is wrong. Timings never fail it.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxlc as lc
from benchmarks.baselines import hjb, lq, with_numpy
from benchmarks.convex_cases import CASES, Case, blocks_and_rotation, stacked
from benchmarks.measure import hardware, peak_memory, seconds, table_row, timed

Rows = Iterator[tuple[list[Any], bool]]  # the cells, and whether they are right; the first row is the heading

# The baseline's nodes in half a unit, by the number of states. Every x0 is then a node.
DENSITIES = {1: (2, 3, 4, 5, 6, 8, 10, 12, 16, 20), 2: (1, 2, 3, 4, 5, 6)}


def accuracy(quick: bool) -> Rows:
    """Each case's default plan, against finite differences."""
    yield ["case", "excess cost", "error of `policy.value`", "error of `evaluate`", "its time, warm"], True
    problems: dict[str, Any] = {name: ([case], None, case.problem()) for name, case in CASES.items()}
    blocks, rotation = blocks_and_rotation(3)
    problems["three stacked and rotated"] = blocks, rotation, stacked(blocks, rotation)
    for name in ["fuel_jumps"] if quick else problems:
        blocks, rotation, problem = problems[name]
        policy, value = lc.plan(problem, lc.GridPlanner()), sum(block.value for block in blocks)
        excess, error = hjb.excess_cost(blocks, policy, rotation), float(policy.value) / value - 1
        timing = timed(partial(lc.evaluate, problem, policy), budget=0)
        sampled, stderr = float(timing.result.mean) / value - 1, float(timing.result.stderr) / value
        cells = [name, f"{excess:.4%}", f"{error:+.2%}", f"{sampled:+.2%} ± {stderr:.2%}", seconds(timing.warm)]
        yield cells, excess < 5e-4 and max(abs(error), abs(sampled)) < 5e-3


def _baseline_value(case: Case, density: int) -> float:
    return hjb.solve(case, 0.5 / density).value


def planning(quick: bool) -> Rows:
    """A warm plan, against the coarsest finite-difference solve whose value is as accurate."""
    yield ["case", "jaxlc", "its error", "first call", "NumPy", "its error", "its spacing", "ratio (target 20)"], True
    for name in ["fuel_jumps"] if quick else [name for name in CASES if name != "lq_check"]:
        case, problem = CASES[name], CASES[name].problem()
        densities = DENSITIES[case.n][: 5 if quick else None]
        theirs = [timed(partial(_baseline_value, case, d), 0, compiles=False) for d in densities]
        growth = (densities[-1] / densities[-2]) ** 2
        value = (growth * theirs[-1].result - theirs[-2].result) / (growth - 1)
        ours = timed(partial(lc.plan, problem), budget=0.3)
        error, errors = abs(float(ours.result.value) / value - 1), [abs(one.result / value - 1) for one in theirs]
        equal = next((index for index, found in enumerate(errors) if found <= error), -1)
        ratio = f"{'over ' * (equal < 0)}{theirs[equal].warm / ours.warm:.0f}"
        baseline = [seconds(theirs[equal].warm), f"{errors[equal]:.3%}", f"{0.5 / densities[equal]:.3g}"]
        yield [name, seconds(ours.warm), f"{error:.3%}", seconds(ours.first), *baseline, ratio], error < 5e-3


def _numba_lookup(case: Case) -> Any:
    """An L1 + Box policy for one action, from a bilinear table of prices on an even grid."""
    import numba

    l1, r, box = case.l1, case.r, case.box

    @numba.njit(fastmath=True)
    def act(prices: np.ndarray, spacing: float, x: np.ndarray, out: np.ndarray) -> None:
        last, half = prices.shape[1] - 2, prices.shape[1] // 2
        for step in range(len(x)):
            table = prices[step]
            for path in range(x.shape[2]):
                u, v = x[step, 0, path] / spacing + half, x[step, 1, path] / spacing + half
                i, j = min(max(int(u), 0), last), min(max(int(v), 0), last)
                low = table[i, j] + (v - j) * (table[i, j + 1] - table[i, j])
                high = table[i + 1, j] + (v - j) * (table[i + 1, j + 1] - table[i + 1, j])
                price = low + (u - i) * (high - low)
                out[step, path] = min(max((min(max(price, -l1), l1) - price) / r, -box), box)

    return act


def lookup(quick: bool) -> Rows:
    """The policy's cost for each state of a simulated step. Numba is handed a table for each step."""
    yield ["states at a time", "jaxlc, ns a state", "Numba, ns a state", "mean difference of the actions"], True
    case, problem = CASES["cart_jumps"], CASES["cart_jumps"].problem()
    policy, solution, act = lc.plan(problem), hjb.reference(case), _numba_lookup(case)
    prices = np.ascontiguousarray(solution.prices[: -1 : hjb.SNAPSHOTS // problem.steps, 0])
    ours = jax.jit(lambda policy, x: jax.lax.map(lambda at: policy.act(*at)[0], (problem.times[:-1], x)))
    for m in [256] if quick else [256, 1024, 8192]:
        x = jnp.moveaxis(lc.simulate(problem, policy, key=jax.random.key(0), episodes=m).x[:, :-1], 0, -1)
        states, out = np.asarray(x, float), np.empty((problem.steps, m))
        mine = timed(partial(ours, policy, x), budget=0.2)
        theirs = timed(partial(act, prices, solution.spacing, states, out), budget=0.2)
        difference = float(np.abs(mine.result - out).mean())
        times = [f"{timing.warm / out.size * 1e9:.1f}" for timing in (mine, theirs)]
        yield [m, *times, f"{difference:.4f}"], difference < 0.01


def study(quick: bool) -> Rows:
    """100 runs of 8188 episodes on `cart_jumps`, against the paper's LQ study in NumPy."""
    yield ["study", "warm", "first call", "NumPy's LQ study", "ratio (at most 8)", "final gap", "floor", "memory"], True
    runs = 4 if quick else 100
    problem, learner = CASES["cart_jumps"].problem(), lc.gls([[0.3, 0.6], [0.0, 0.3]], [[0.3], [1.5]])
    ours = timed(lambda: lc.study(problem, learner, episodes=8188, runs=runs))
    memory, result, chain = peak_memory(), ours.result, lq.Chain()
    theirs = timed(
        lambda: lq.study(chain, with_numpy.rollout(chain, cores=1), lq.doubling(4, 11), runs), compiles=False
    )
    gap, floor = (float(np.median(value) / result.optimal_cost) for value in (result.gap[:, -1], result.floor))
    times = [seconds(value) for value in (ours.warm, ours.first, theirs.warm)]
    cells = ["cart_jumps", *times, f"{ours.warm / theirs.warm:.2f}", f"{gap:.3%}", f"{floor:.4%}", f"{memory:.2f} GB"]
    yield cells, bool(np.all(result.ok)) and floor < gap < 0.01


SECTIONS = {section.__name__: section for section in (study, planning, lookup, accuracy)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--quick", action="store_true", help="check one case only")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"sections must be among {', '.join(SECTIONS)}, but got {', '.join(sorted(unknown))}")
    print(hardware())
    right = True
    for name in options.sections or (["planning", "accuracy"] if options.quick else SECTIONS):
        rows = SECTIONS[name](options.quick)
        heading = next(rows)[0]
        print("", table_row(heading), table_row(["---"] * len(heading)), sep="\n")
        for cells, agrees in rows:
            print(table_row(cells) + ("" if agrees else " WRONG"), flush=True)
            right &= agrees
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
