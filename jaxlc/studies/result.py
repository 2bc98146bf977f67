"""What a study returns, and the labelled arrays that xarray, pandas and result.nc are made of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import numpy as np

from jaxlc.learning.course import Course
from jaxlc.learning.result import STATUSES, Result
from jaxlc.model.functions import replace

if TYPE_CHECKING:
    import pandas
    import xarray

_LAYOUT = {  # each field's axes after that of the runs, and its description
    "regret": (("phase",), "sum of the gaps of all episodes so far"),
    "gap": (("phase",), "J(policy played) - J*"),
    "error_A": (("phase",), "relative error of the estimate of A that was played"),
    "error_B": (("phase",), "relative error of the estimate of B that was played"),
    "A": (("recorded", "row", "state"), "estimate of A that was played"),
    "B": (("recorded", "row", "action"), "estimate of B that was played"),
    "final_A": (("row", "state"), "estimate of A after the last phase"),
    "final_B": (("row", "action"), "estimate of B after the last phase"),
    "optimal_cost": ((), "J*"),
    "floor": ((), "gap of the planner's own policy for the true system"),
    "code": ((), "status of the run"),
    "stalled": ((), "whether the run stopped acting, though it should have acted"),
}
FIELDS = tuple(_LAYOUT)
SHARED = ("optimal_cost", "floor")  # one number for all runs, unless each draws its own problem
COORDINATES = ("run", "phase", "episodes", "recorded")
_MATRICES = ("A", "B", "final_A", "final_B")


class Variable(NamedTuple):
    """An array with named axes, in the form that xarray takes."""

    dims: tuple[str, ...]
    data: np.ndarray
    attrs: dict[str, Any]


class StudyResult(Result):
    """The `Result` of many runs, as NumPy arrays with a leading axis of runs.

    Attributes:
        details: where the numbers came from; read them as `attrs`.
    """

    details: tuple[tuple[str, Any], ...] = eqx.field(static=True, default=())

    __repr__ = Result.__repr__

    @property
    def runs(self) -> int:
        """How many runs there are."""
        return len(self.code)

    @property
    def attrs(self) -> dict[str, Any]:
        """The key and the precision. A stored result also has the libraries' versions, and the study file if any."""
        return dict(self.details)

    def first(self, runs: int) -> StudyResult:
        """The result of the first `runs` runs alone."""
        fields = {name: getattr(self, name) for name in FIELDS}
        return replace(self, **{name: value[:runs] for name, value in fields.items() if np.ndim(value)})

    def variables(self) -> dict[str, Variable]:
        """Every array with its axes' names. A failed run's matrices are infinite here, since averages skip NaN."""
        variables = {
            "run": Variable(("run",), np.arange(self.runs), {}),
            "phase": Variable(("phase",), np.arange(len(self.episodes)), {}),
            "episodes": Variable(("phase",), self.episodes, {"long_name": "episodes played by the end of the phase"}),
            "recorded": Variable(("recorded",), self.recorded, {"long_name": "phase"}),
            "ok": Variable(("run",), np.asarray(self.ok), {"long_name": "whether the run reached its end"}),
        }
        for name, (axes, meaning) in _LAYOUT.items():
            data = np.asarray(getattr(self, name))
            data = np.where(np.isnan(data), np.inf, data) if name in _MATRICES and not self.ok.all() else data
            variables[name] = Variable(("run", *axes) if data.ndim else (), data, {"long_name": meaning})
        variables["code"].attrs.update(
            flag_values=np.arange(len(STATUSES), dtype=np.int32),
            flag_meanings=" ".join(status.replace(" ", "_") for status in STATUSES),
        )
        return variables

    @classmethod
    def from_variables(cls, arrays: Mapping[str, np.ndarray], engine: str, attrs: Mapping[str, Any]) -> StudyResult:
        """The result that has these `variables`."""
        fields: dict[str, Any] = {name: arrays[name][()] for name in FIELDS}
        fields["stalled"] = fields["stalled"].astype(bool)
        for name in _MATRICES:
            fields[name][np.isinf(fields[name])] = np.nan
        batches, recorded = np.diff(arrays["episodes"], prepend=0), arrays["recorded"]
        course = Course(tuple(batches.tolist()), tuple(recorded.tolist()), engine)
        return cls(**fields, course=course, details=tuple(attrs.items()))

    def to_xarray(self) -> xarray.Dataset:
        """Everything, with the dimensions run, phase, recorded, row, state and action."""
        import xarray

        variables = {name: tuple(variable) for name, variable in self.variables().items()}
        return xarray.Dataset(variables, attrs=self.attrs | {"engine": self.engine}).set_coords(COORDINATES)

    def to_pandas(self) -> pandas.DataFrame:
        """A tidy table with a row for each phase of each run. The matrices are left out."""
        import pandas

        runs, phases = self.gap.shape
        columns: dict[str, Any] = {
            "run": np.repeat(np.arange(runs), phases),
            "phase": np.tile(np.arange(phases), runs),
            "episodes": np.tile(self.episodes, runs),
        }
        columns |= {name: getattr(self, name).ravel() for name in ("regret", "gap", "error_A", "error_B")}
        for name in *SHARED, "stalled":
            columns[name] = np.repeat(np.broadcast_to(getattr(self, name), runs), phases)
        columns["status"] = pandas.Categorical.from_codes(np.repeat(self.code, phases), STATUSES)
        return pandas.DataFrame(columns)
