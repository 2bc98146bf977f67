"""The neural planner on stacked and rotated one-state problems: accuracy, certificate, time and memory."""

from __future__ import annotations

import argparse
import functools

import jaxlc as lc
from benchmarks.baselines import lq, with_numpy
from benchmarks.baselines.hjb import excess_cost
from benchmarks.convex_cases import blocks_and_rotation, stacked
from benchmarks.measure import hardware, peak_memory, seconds, table_row, timed

ALLOWED_EXCESS = {4: 0.005, 12: 0.005, 48: 0.01}


def check(n: int, excess: float, value_error: float) -> None:
    """Exit unless the plan agrees with the finite-difference solution."""
    if not (excess <= ALLOWED_EXCESS[n] and abs(value_error) <= 0.005):
        raise SystemExit(f"n = {n}: the excess cost is {excess:.3%}, and the value is off by {value_error:.3%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="check one small plan, and time nothing")
    if parser.parse_args().quick:
        blocks, rotation = blocks_and_rotation(4)
        policy = lc.plan(stacked(blocks, rotation), lc.NeuralPlanner(rounds=48))
        excess = excess_cost(blocks, policy, rotation, episodes=200)
        check(4, excess, float(policy.value) / sum(block.value for block in blocks) - 1)
        print(f"n = 4 agrees with finite differences: the excess cost is {excess:.3%}")
        return
    rollout = with_numpy.rollout(lq.Chain(), cores=1)
    yardstick = timed(lambda: lq.study(lq.Chain(), rollout, lq.doubling(4, 11), 100), compiles=False).warm
    print(f"{hardware()}\nThe paper's study in NumPy takes {seconds(yardstick)}.\n")
    print(
        table_row(["n", "excess cost", "value's error", "certificate", "first call", "warm", "/ NumPy", "peak so far"])
    )
    print(table_row(["---"] * 8))
    for n in 12, 48:
        blocks, rotation = blocks_and_rotation(n)
        problem, optimal = stacked(blocks, rotation), sum(block.value for block in blocks)
        first, warm, policy = timed(functools.partial(lc.plan, problem))
        memory, bound = peak_memory(), lc.certify(problem, policy)
        excess, value_error = excess_cost(blocks, policy, rotation), float(policy.value) / optimal - 1
        accuracy = f"{excess:.3%}", f"{value_error:+.2%}", f"{bound.mean / optimal:.3%} ± {bound.stderr / optimal:.3%}"
        speed = seconds(first), seconds(warm), f"{warm / yardstick:.2g}x", f"{memory:.2f} GB"
        print(table_row([n, *accuracy, *speed]), flush=True)
        check(n, excess, value_error)


if __name__ == "__main__":
    main()
