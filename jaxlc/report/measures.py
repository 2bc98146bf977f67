"""The quantities that summaries and figures show. A failed run counts in each of them, as infinite."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlc.learning.result import Result


def require_result(result: Any) -> None:
    """Refuse anything but the result of one study or one run."""
    if not isinstance(result, Result) or np.ndim(result.code) > 1:
        raise TypeError(f"result must come from jaxlc.study or jaxlc.learn, but got {result!r:.60}")


def gap_unit(result: Result) -> np.ndarray | None:
    """|J*| as a column, for the relative gap; None if it is ever 0 or not finite."""
    unit = np.abs(np.asarray(result.optimal_cost, float)).reshape(-1, 1)
    return unit if np.all((unit > 0) & np.isfinite(unit)) else None


def measures(result: Result, phases: Any) -> dict[str, np.ndarray]:
    """The errors of A and B, the gap and the regret, in that order and by their titles, [runs, len(phases)]."""
    A, B, gap, regret = (
        np.atleast_2d(np.asarray(values))[:, phases].astype(float)
        for values in (result.error_A, result.error_B, result.gap, result.regret)
    )
    unit = gap_unit(result)
    gaps = {"gap": gap} if unit is None else {"gap / J*": gap / unit}
    return {"error of A": A, "error of B": B, **gaps, "regret": regret}


def quantiles(values: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Quantiles over the first axis. Each is one of the values, since interpolating towards infinity gives NaN."""
    return np.quantile(values, levels, axis=0, method="inverted_cdf")


def setbacks(result: Result) -> str:
    """How many runs failed, and why, and how many stalled."""
    failed = np.atleast_1d(result.status)[~np.atleast_1d(np.asarray(result.ok))]
    causes = ", ".join(f"{count:,} {cause}" for cause, count in zip(*np.unique(failed, return_counts=True)))
    return f"{len(failed):,} failed{f' ({causes})' if causes else ''}, {int(np.sum(result.stalled)):,} stalled"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table as lines: names on the left, and numbers to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]
