"""A fit as a study file, so that learners can be tried on the system that was logged."""

from __future__ import annotations

from typing import Any

import numpy as np
import tomli_w

from jaxlc.analysis.identification.fit import Fit
from jaxlc.analysis.logs.reader import Log

MAX_STEPS = 200  # of a study's episode; the horizon of a longer log is cut to this

_PREFACE = """\
# [dynamics] was fitted to a log, with its noise taken as Gaussian. [problem] follows the log's episodes.
# A log says nothing about costs: edit [cost], which weighs each state and action by its size in the log.
# [guess] starts each run from a model that is off by the fit's standard errors.

"""


def study_text(log: Log, fit: Fit, source: str) -> str:
    """The TOML of a study whose true system is `fit`, which was made from the file named `source`."""
    if not fit.identifiable:
        raise ValueError("no study file was written, since the log does not determine the whole model")
    if not fit.actions:
        raise ValueError("no study file was written, since a study needs actions and the log has none")
    within = log.episode[1:] == log.episode[:-1]
    first = np.flatnonzero(np.append(True, ~within))
    steps = int(np.clip(np.median(np.diff(first, append=len(log.t))) - 1, 1, MAX_STEPS))
    horizon = float(f"{steps * np.median(np.diff(log.t)[within]):.6g}")
    starts, target = log.x[first], np.zeros(len(fit.A)) if fit.b is None else log.x.mean(0)
    x0: Any = starts[0].tolist()
    if np.ptp(starts, axis=0).any():
        x0 = {"kind": "Gaussian", "mean": starts.mean(0).tolist(), "cov": np.atleast_2d(np.cov(starts.T)).tolist()}
    dynamics = {"A": fit.A, "B": fit.B, "sigma": fit.sigma}
    cost = {"Q": _weight(log.x - target), "R": _weight(log.a[:-1][within])}
    if fit.b is not None:
        dynamics["b"], cost["target"] = fit.b, target
    description = f"Fitted to {source}: states {', '.join(fit.states)}; actions {', '.join(fit.actions)}"
    study = {
        "description": description.encode(errors="replace").decode(),
        "episodes": 1000,
        "runs": 100,
        "problem": {"horizon": horizon, "steps": steps, "scheme": fit.scheme, "x0": x0},
        "dynamics": {name: value.tolist() for name, value in dynamics.items()},
        "cost": {name: value.tolist() for name, value in cost.items()},
        "guess": {
            name: {"kind": "random", "mean": "truth", "std": stderr.tolist(), "each_run": True}
            for name, stderr in (("A0", fit.stderr.A), ("B0", fit.stderr.B))
        },
    }
    return _PREFACE + tomli_w.dumps(study)


def _weight(values: np.ndarray) -> np.ndarray:
    """Bryson's rule: the diagonal weight under which each column's typical value costs the same."""
    return np.diag([float(f"{1 / square:.3g}") for square in np.mean(values**2, 0)])
