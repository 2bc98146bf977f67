"""What `identify` returns."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import special

from jaxlc.analysis.identification.steps import Basis
from jaxlc.analysis.presentation import aligned, require_level

if TYPE_CHECKING:
    from jaxlc.model.dynamics import Dynamics

_IF_NO_OFFSET = " If b is known to be 0, set the option 'offset' to false."


class IdentifiabilityWarning(UserWarning):
    """The log does not determine every coefficient."""


class Coefficients(NamedTuple):
    """One number for each entry of A, B and b. With a basis of J functions, each has a leading axis of length J."""

    A: np.ndarray  # [n, n]
    B: np.ndarray  # [n, k]
    b: np.ndarray | None  # [n], or None if no offset was fitted


class Combination(NamedTuple):
    """A combination of columns of A, B and b that the log determines, though it does not determine its terms."""

    name: str  # such as "A - 2B"
    value: np.ndarray  # [n]
    stderr: np.ndarray  # [n]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The system dX = (A X + B a + b) dt + noise that fits a log best.

    An entry that the log does not determine is NaN, and its standard error is infinite.

    Attributes:
        A: [n, n], or [J, n, n] with a basis, where A(t) = sum_j basis[j](t) A[j]. Likewise B and b.
        B: [n, k].
        b: [n], or None if no offset was fitted.
        covariance: C [n, n], the noise's covariance per unit of time, diffusion and jumps together.
        stderr: the standard errors, as `stderr.A`, `stderr.B` and `stderr.b`.
        freedom: the degrees of freedom of each standard error.
        bias: the median error of least squares on a log this short. `interval` allows for it.
        relations: the linear relations that hold throughout the log, such as "a = -2 x". Empty if there is none.
        combinations: what can be identified in spite of them.
        scheme: "exact" or "euler".
        basis: the functions of time, if any.
        steps: how many steps were fitted.
        episodes: how many episodes they came from.
        gaps: how many steps were left out, as gaps in the record.
        states: the states' names.
        actions: the actions' names.
    """

    A: np.ndarray
    B: np.ndarray
    b: np.ndarray | None
    covariance: np.ndarray
    stderr: Coefficients
    freedom: Coefficients
    bias: Coefficients
    relations: tuple[str, ...]
    combinations: tuple[Combination, ...]
    scheme: str
    basis: Basis | None
    steps: int
    episodes: int
    gaps: int
    states: tuple[str, ...]
    actions: tuple[str, ...]

    @property
    def identifiable(self) -> bool:
        """Whether the log determines every coefficient."""
        return not self.relations

    @property
    def sigma(self) -> np.ndarray:
        """A matrix [n, n] with sigma sigma' = `covariance`."""
        if not np.isfinite(self.covariance).all():
            raise ValueError(f"the noise is unknown: the log's {self.steps} steps leave no residual to measure it by")
        size = np.sqrt(np.diagonal(self.covariance))
        units = np.where(size > 0, size, 1.0)
        values, vectors = np.linalg.eigh(self.covariance / np.outer(units, units))
        return size[:, None] * (vectors * np.sqrt(np.maximum(values, 0.0))) @ vectors.T

    def interval(self, level: float = 0.95) -> tuple[Coefficients, Coefficients]:
        """The lower and the upper ends of each coefficient's confidence interval, about its value less its `bias`."""
        require_level(level)

        def end(sign: int, value: Any, bias: Any, stderr: Any, freedom: Any) -> Any:
            if value is None:
                return None
            reach = special.stdtrit(np.maximum(freedom, 1), (1 + level) / 2) * stderr
            return np.nan_to_num(value) - bias + sign * reach

        parts = list(zip((self.A, self.B, self.b), self.bias, self.stderr, self.freedom))
        return Coefficients(*(end(-1, *part) for part in parts)), Coefficients(*(end(1, *part) for part in parts))

    def diagnosis(self) -> str:
        """What the log fails to determine and why, or "" if it determines everything."""
        if self.identifiable:
            return ""
        names = [combination.name for combination in self.combinations]
        what = "their columns of the model are not identifiable"
        if names:
            what = f"only {_listed(names)} {'is' if len(names) == 1 else 'are'} identifiable, not the terms separately"
        involves_offset = self.b is not None and np.isnan(self.b).any()
        return (
            f"Throughout the log, to within rounding, {_listed(self.relations)}. So {what}. "
            "Log more steps in which they vary independently, for example with noise added to the actions."
            + (_IF_NO_OFFSET if involves_offset else "")
        )

    def dynamics(self) -> Dynamics:
        """The fitted system, with Gaussian noise. A basis must be written with `jax.numpy` for this."""
        from jaxlc.model.dynamics import Dynamics

        if not self.identifiable:
            raise ValueError(f"the fit is not a complete model. {self.diagnosis()}")

        def coefficient(value: np.ndarray | None) -> Any:
            if value is None or not value.size:
                return None
            basis = self.basis
            return value if basis is None else lambda t: sum(f(t) * term for f, term in zip(basis, value))

        return Dynamics(coefficient(self.A), coefficient(self.B), self.sigma, coefficient(self.b))

    def __repr__(self) -> str:
        episodes = f"{self.episodes:,} episode{'' if self.episodes == 1 else 's'}"
        lines = [f"Fit of {self.steps:,} steps in {episodes}, scheme {self.scheme!r}: estimate +- standard error"]
        if self.gaps:
            lines.append(f"Gaps in the record, left out: {self.gaps:,}")
        columns = {"A": self.states, "B": self.actions, "b": ("",)}
        for name, values, errors in zip(columns, (self.A, self.B, self.b), self.stderr):
            if values is not None and errors is not None and values.size:
                shape = (-1, len(self.states), len(columns[name]))
                for j, (value, error) in enumerate(zip(values.reshape(shape), errors.reshape(shape))):
                    title = name if self.basis is None else f"{name}[{j}]"
                    lines += ["", *_table(title, self.states, columns[name], value, error)]
        lines += ["", *_table("covariance", self.states, self.states, self.covariance, None)]
        if self.diagnosis():
            lines += ["", self.diagnosis()]
        for name, value, error in self.combinations:
            lines += ["", *_table(name, self.states, ("",), value[:, None], error[:, None])]
        return "\n".join(lines)


def _listed(items: Any) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def _table(title: str, rows: Any, columns: Any, value: np.ndarray, error: np.ndarray | None) -> list[str]:
    def entry(i: int, j: int) -> str:
        if np.isnan(value[i, j]):
            return "unknown"
        return f"{value[i, j]:.5g}" + ("" if error is None else f" +- {error[i, j]:.2g}")

    cells = [[title, *columns], *([row, *(entry(i, j) for j in range(len(columns)))] for i, row in enumerate(rows))]
    return aligned(cells)
