"""`identify`: from logged episodes to a model with standard errors."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlc.analysis.identification.episodes import as_rows
from jaxlc.analysis.identification.fit import Coefficients, Combination, Fit, IdentifiabilityWarning
from jaxlc.analysis.identification.irregular import fit_nonlinear
from jaxlc.analysis.identification.regression import Design, regress
from jaxlc.analysis.identification.regular import fit_linear
from jaxlc.analysis.identification.steps import Basis, as_steps, evaluate_basis
from jaxlc.numerics.blas import serial_blas

LARGE = 1000  # unknowns, from which the iterative fit's matrices are worth several threads


def identify(
    t: Any,
    x: Any,
    a: Any = None,
    scheme: str = "exact",
    *,
    episode: Any = None,
    offset: bool | None = True,
    basis: Basis | None = None,
    states: Sequence[str] | None = None,
    actions: Sequence[str] | None = None,
) -> Fit:
    """Fit dX = (A X + B a + b) dt + noise to logged episodes by least squares, with each action held over its step.

    Args:
        t: the times, [rows], or one such array for each episode. They need not be evenly spaced.
        x: the states: [episodes, rows, n], a list of episodes [rows, n] of any lengths, or one episode [rows, n].
        a: the actions, laid out like x, with or without an (unused) one in each episode's last row; or None.
        scheme: "exact" fits the continuous-time system that was sampled. "euler" is the regression of dx / dt on
            (x, a), which is the paper's estimator, and is biased by O(dt) unless the data came from Euler steps.
        episode: a label for each row, [rows], if t, x and a are flat tables. The rows may then come in any order.
        offset: whether to fit b. Pass False only if b is known to be 0, since the fit then depends on the origin.
        basis: functions phi_j of time. The drift is then sum_j phi_j(t) (A_j x + B_j a + b_j).
        states: names for the states, used in messages.
        actions: names for the actions.

    Warns:
        IdentifiabilityWarning: if the log does not determine every coefficient, in which case those entries are NaN.
    """
    if scheme not in ("euler", "exact"):
        raise ValueError(f"scheme must be one of 'euler', 'exact', but got {scheme!r:.60}")
    if offset is not None and not isinstance(offset, bool | np.bool_):
        raise TypeError(f"offset must be True, False or None, but got {offset!r:.60}")
    if basis is not None and not (isinstance(basis, Sequence) and basis and all(map(callable, basis))):
        raise TypeError(f"basis must be a list of functions of time, but got {basis!r:.60}")
    rows = as_rows(t, x, a, episode)
    steps, exact = as_steps(rows), scheme == "exact"
    n, p, count = steps.n, steps.p, len(steps.h)
    states, actions = _names("states", states, "x", n), _names("actions", actions, "a", p - n - 1)
    design = Design(steps, None, steps.rounding)
    if basis is not None:
        basis = tuple(basis)
        phi, rounding = evaluate_basis(basis, steps.t + steps.h / 2 if exact else steps.t)
        design = Design(steps, phi, np.add.outer(rounding, steps.rounding).ravel())

    iterative = exact and (basis is not None or not steps.regular)
    with contextlib.nullcontext() if iterative and n * len(design.rounding) > LARGE else serial_blas():
        regression = regress(design, offset is None or bool(offset))
        solution = fit_nonlinear(design, regression, basis) if iterative else fit_linear(design, regression, exact)

    theta, measured = solution.theta.copy(), count > len(regression.kept)
    stderr, freedom, bias = np.full(theta.shape, np.inf), np.zeros(theta.shape), np.zeros(theta.shape)
    if measured:
        stderr[:, regression.kept], freedom[:, regression.kept] = np.sqrt(solution.variance), solution.freedom
        bias[:, regression.kept] = solution.bias * stderr[:, regression.kept]
    regressors, columns = _labels(states, actions, basis)
    relations, combinations = [], []
    for column, weights in regression.relations.items():
        relations.append(
            f"{regressors[column]} = {_sum([(weights[i], regressors[i]) for i in np.flatnonzero(weights)])}"
        )
    for i in regression.kept:
        if terms := [(weights[i], columns[column]) for column, weights in regression.relations.items() if weights[i]]:
            combinations.append(
                Combination(_sum([(1.0, columns[i]), *terms], ""), theta[:, i].copy(), stderr[:, i].copy())
            )
            theta[:, i], stderr[:, i] = np.nan, np.inf
    theta[:, list(regression.relations)] = np.nan

    def split(table: np.ndarray) -> Coefficients:
        table = table if basis is None else table.reshape(n, -1, p).swapaxes(0, 1)
        return Coefficients(table[..., :n], table[..., n:-1], table[..., -1] if regression.offset else None)

    fit = Fit(
        *split(theta),
        covariance=solution.covariance if measured else np.full((n, n), np.nan),
        stderr=split(stderr),
        freedom=split(freedom),
        bias=split(np.where(np.isnan(theta), 0.0, bias)),
        relations=tuple(relations),
        combinations=tuple(combinations),
        scheme=scheme,
        basis=basis,
        steps=count,
        episodes=rows.episodes,
        gaps=steps.gaps,
        states=states,
        actions=actions,
    )
    if fit.diagnosis():
        warnings.warn(fit.diagnosis(), IdentifiabilityWarning, stacklevel=2)
    return fit


def _names(argument: str, names: Sequence[str] | None, symbol: str, count: int) -> tuple[str, ...]:
    if names is None:
        return (symbol,) if count == 1 else tuple(f"{symbol}[{i}]" for i in range(count))
    if isinstance(names, str) or len(names) != count:
        raise ValueError(f"{argument} must list {count} names, but got {names!r:.60}")
    return tuple(map(str, names))


def _labels(states: Sequence[str], actions: Sequence[str], basis: Basis | None) -> tuple[list[str], list[str]]:
    """The name of each regressor, and of its column of coefficients."""
    regressors, columns = [], []
    for j in [None] if basis is None else range(len(basis)):
        factor, index = ("", "") if j is None else (f"basis[{j}] ", f"[{j}]")
        regressors += [f"{factor}{name}".strip() for name in (*states, *actions, "")]
        for matrix, size in ("A", len(states)), ("B", len(actions)), ("b", 1):
            columns += [f"{matrix}{index}" + (f"[:, {i}]" if size > 1 else "") for i in range(size)]
    return regressors, columns


def _sum(terms: list[tuple[float, str]], times: str = " ") -> str:
    """A linear combination as text, such as "A - 2B"."""
    text = ""
    for weight, name in terms:
        size = f"{abs(weight):.4g}"
        term = name if size == "1" and name else f"{size}{times}{name}".strip()
        text += f" {'-' if weight < 0 else '+'} {term}" if text else f"{'-' if weight < 0 else ''}{term}"
    return text or "0"
