"""Ordinary LQ problems against an independent SciPy solver, with default settings.

python -m benchmarks.ordinary [--seed 0] [--count 300] [--float64]

It prints the worst relative errors of `plan(problem).value`, of `evaluate` for that plan, and of `evaluate` for a fixed
gain, and fails if any is over 0.1%.
"""

from __future__ import annotations

import argparse
import sys
from typing import NamedTuple

import jax
import numpy as np

import jaxlc as lc
from benchmarks.baselines import with_scipy
from benchmarks.measure import hardware, table_row
from benchmarks.ordinary_problems import draw_plain, draw_writing

TOLERANCE = 1e-3
_SHOWN = 5


class Outcome(NamedTuple):
    """One problem, and the relative errors on it."""

    number: int
    description: str
    errors: tuple[float, ...]

    @property
    def worst(self) -> float:
        """The largest error. A refusal or a NaN counts as infinite."""
        return float(np.nan_to_num(np.abs(self.errors), nan=np.inf, posinf=np.inf).max())

    @property
    def row(self) -> str:
        """Its line in the table."""
        return table_row([self.number, self.description, *(f"{error:+.1e}" for error in self.errors)])


def checked(seed: int, number: int) -> Outcome:
    """Draw a problem, write it in a random way, and solve it both ways."""
    rng = np.random.default_rng([seed, number])
    n = int(rng.integers(1, 13))
    k = int(rng.integers(1, n + 1))
    plain, writing = draw_plain(rng, n, k), draw_writing(rng, n, k)
    description = (
        f"n={n}, k={k}, T={plain.horizon:.3g}, R={plain.R[0, 0]:.0e}, origin {np.abs(writing.origin).max():.0f}, "
        f"b {plain.pushes.kind}, target {plain.aims.kind}"
    )
    best, gain = with_scipy.optimum(plain)
    right = writing.cost * np.array([best, best, with_scipy.cost_of(plain, 1.5 * gain)])
    try:
        problem = writing.problem(plain)
        policy = lc.plan(problem)
        found = [policy.value, *(lc.evaluate(problem, each).mean for each in (policy, writing.policy(1.5 * gain)))]
    except (ValueError, FloatingPointError) as error:
        return Outcome(number, f"{description}: {error}", (np.nan,) * 3)
    return Outcome(number, description, tuple(np.array(found, float) / right - 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--quick", action="store_true", help="only the first few problems")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", options.float64)

    outcomes = []
    for number in range(5 if options.quick else options.count):
        outcomes.append(checked(options.seed, number))
        print(outcomes[-1].row, file=sys.stderr, flush=True)
        if number % 20 == 19:
            jax.clear_caches()  # nearly every problem has shapes of its own
    failed = sum(outcome.worst > TOLERANCE for outcome in outcomes)
    print(f"{hardware()}\n\nSeed {options.seed}: {failed} of {len(outcomes)} problems are off by more than 0.1%.\n")
    print(table_row(["number", "problem", "plan.value", "evaluate, the plan", "evaluate, a fixed gain"]))
    print(table_row(["---"] * 5))
    for outcome in sorted(outcomes, key=lambda outcome: -outcome.worst)[:_SHOWN]:
        print(outcome.row)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
