"""The quantities that summaries and figures show. A failed run counts in each of them, as infinite."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxlc.learning.result import STATUSES, Result


def gap_unit(result: Result) -> np.ndarray | None:
    """|J*| as a column, for the relative gap; None if it is ever 0 or not finite."""
    unit = np.abs(np.asarray(result.optimal_cost, float)).reshape(-1, 1)
    return unit if np.all((unit > 0) & np.isfinite(unit)) else None


def measures(result: Result, phases: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """The errors of A and B, the gap and the regret, in that order and by their titles, [runs, len(phases)].

    Without `phases` they are the last one's. With them, which must end in the last, each gap is the mean over the
    episodes since the phase before in the list, so that no costly phase is passed over.
    """
    A, B, gap, regret = (
        np.atleast_2d(np.asarray(values))[:, [-1] if phases is None else phases].astype(float)
        for values in (result.error_A, result.error_B, result.gap, result.regret)
    )
    if phases is not None and len(phases) < len(result.episodes):
        batches, starts = np.array(result.course.batches, float), np.append(0, phases[:-1] + 1)
        gap = np.add.reduceat(np.atleast_2d(result.gap) * batches, starts, axis=1) / np.add.reduceat(batches, starts)
    unit = gap_unit(result)
    gaps = {"gap": gap} if unit is None else {"gap / J*": gap / unit}
    return {"error of A": A, "error of B": B, **gaps, "regret": regret}


def quantiles(values: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Quantiles over the first axis. Each is one of the values, since interpolating towards infinity gives NaN."""
    return np.quantile(values, levels, axis=0, method="inverted_cdf")


def setbacks(*results: Result) -> str:
    """How many runs failed, and why, and how many stalled."""
    codes = np.concatenate([np.atleast_1d(result.code) for result in results])
    counts, stalled = np.bincount(codes)[1:], sum(int(np.sum(result.stalled)) for result in results)
    causes = ", ".join(f"{count:,} {cause}" for cause, count in zip(STATUSES[1:], counts) if count)
    return f"{counts.sum():,} failed{f' ({causes})' if causes else ''}, {stalled:,} stalled"
