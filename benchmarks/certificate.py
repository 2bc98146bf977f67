"""How tightly `certify` bounds the gap of the default planner's policy, on the cases with known optimal costs."""

from __future__ import annotations

import argparse

import jaxlc as lc
from benchmarks.convex_cases import CASES
from benchmarks.measure import table_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="check one case")
    names = ["sparse"] if parser.parse_args().quick else list(CASES)
    print(table_row(["case", "states", "bound / J*", "standard error"]) + "\n" + table_row(["---"] * 4))
    for name in names:
        case, problem = CASES[name], CASES[name].problem()
        if problem.dynamics.controlled:
            continue
        mean, stderr = (float(part) / case.value for part in lc.certify(problem, lc.plan(problem)))
        print(table_row([f"`{name}`", case.n, f"{mean:.3%}", f"{stderr:.4%}"]), flush=True)
        if not 0 <= mean < 0.02:
            raise SystemExit(f"{name}: the bound is not within 2% of the optimal cost")


if __name__ == "__main__":
    main()
