"""The problem and the learners that a study file describes, at one point of its sweep."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlc.cli.errors import SettingError, blamed, joined
from jaxlc.cli.generators import TRUTH, Law, Random, Redraw
from jaxlc.cli.parts import arguments, call, constructor_of, part
from jaxlc.learning.course import Record, course_of
from jaxlc.learning.learner import Learner
from jaxlc.model import validation as check
from jaxlc.model.cost import Cost
from jaxlc.model.dynamics import Dynamics
from jaxlc.model.policies import Plan
from jaxlc.model.problem import Problem
from jaxlc.planning.dispatch import plan

if TYPE_CHECKING:
    from jaxlc.cli.studyfile import Outline


class Case(NamedTuple):
    """One call of `study`. If there is a `draw`, the problem and the learner are examples of what it gives."""

    name: str
    settings: dict[str, float]
    problem: Problem
    learner: Learner
    draw: Redraw | None
    episodes: int
    runs: int
    seed: int
    engine: str
    record: Record

    @property
    def point(self) -> str:
        """The swept settings, in words."""
        return described(self.settings)

    @property
    def label(self) -> str:
        """The learner's name, and the swept settings."""
        return f"{self.name}, {self.point}" if self.settings else self.name

    def optimal_policy(self) -> Plan:
        """The plan for the true system, by the learner's planner."""
        return plan(self.problem, self.learner.planner)


def described(settings: dict[str, float]) -> str:
    """A point of a sweep, in words."""
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def cases_of(outline: Outline, settings: dict[str, float]) -> list[Case]:
    """A checked case for each learner."""
    dynamics, laws = _dynamics(outline.dynamics)
    keys = {name: f"cost.{name}" for name in ("Q", "R", "G", "N", "target", "penalty")}
    keys |= {name: f"dynamics.{name}" for name in outline.dynamics} | {name: name for name in ("episodes", "runs")}
    problem = _problem(outline, dynamics, keys)
    shared = arguments(lambda A0=None, B0=None: None, outline.guess, "guess")
    if outline.planner is not None:
        shared["planner"] = part("planner", outline.planner, "planner")
    cases = []
    for name, table in (outline.learners or {"default": {}}).items():
        where = joined("learners", name)
        if not isinstance(table, dict):
            raise SettingError(where, "must be in a named learner's table, such as [learners.mine]")
        places = keys | {"A0": "guess.A0", "B0": "guess.B0", "record": "record"}
        places |= {key: joined(where, key) for key in table}
        learner, draw = _learner(table, where, shared, places, problem, laws)
        with blamed("", places):
            episodes = sum(course_of(problem, learner, outline.episodes, outline.engine, outline.record).batches)
            runs = check.count("runs", outline.runs)
        cases.append(
            Case(name, settings, problem, learner, draw, episodes, runs, outline.seed, outline.engine, outline.record)
        )
    return cases


def _dynamics(table: dict[str, Any]) -> tuple[Dynamics, dict[str, Law]]:
    """The true system, and the laws of the matrices that every run draws afresh."""
    given = arguments(Dynamics, table, "dynamics", extra=("system",))
    if "system" in given:
        if given.keys() & {"A", "B"}:
            raise SettingError("dynamics.system", "sets A and B; remove either it or them")
        given["A"], given["B"] = given.pop("system")
    if "B" not in given:
        raise SettingError("dynamics.B", "is missing; add B = ..., or a system")
    random = {name: given[name] for name in ("A", "B") if isinstance(given.get(name), Random)}
    dynamics = call(Dynamics, given | {name: matrix.mean for name, matrix in random.items()}, "dynamics")
    laws: dict[str, Law] = {}
    for name, matrix in random.items():
        if matrix.about_truth:
            raise SettingError(f"dynamics.{name}.mean", f"cannot be {TRUTH!r}, which is for a guess; give a matrix")
        with blamed(f"dynamics.{name}", {}):
            shape = getattr(dynamics, name).shape
            given[name] = matrix.example(name, shape)
            laws |= {name: matrix.law(name, shape)} if matrix.each_run else {}
    return (call(Dynamics, given, "dynamics") if random else dynamics), laws


def _problem(outline: Outline, dynamics: Dynamics, keys: dict[str, str]) -> Problem:
    cost = call(Cost, arguments(Cost, outline.cost, "cost"), "cost")
    given = arguments(Problem, outline.problem, "problem", without=("dynamics", "cost"), extra=("dt",))
    if "dt" in given:
        if "steps" in given:
            raise SettingError("problem.dt", "sets the steps; remove either it or problem.steps")
        given["steps"] = call(_steps, {"horizon": given.get("horizon", 1.0), "dt": given.pop("dt")}, "problem")
    penalty_keys = dict.fromkeys(("weight", "low", "high", "reference"), "cost.penalty")
    return call(Problem, given | {"dynamics": dynamics, "cost": cost}, "problem", keys | penalty_keys)


def _steps(horizon: Any, dt: Any) -> int:
    horizon, dt = (float(check.magnitude(name, x)) for name, x in (("horizon", horizon), ("dt", dt)))
    steps = min(horizon / dt, 1e18)
    if not math.isclose(steps, round(steps), rel_tol=1e-6):
        raise ValueError(f"dt must divide the horizon, but {horizon:g} / {dt:g} = {steps:g}: give steps instead")
    return round(steps)


def _learner(
    table: dict[str, Any],
    where: str,
    shared: dict[str, Any],
    keys: dict[str, str],
    problem: Problem,
    truth: dict[str, Law],
) -> tuple[Learner, Redraw | None]:
    """The learner, and what draws each run's system and guess, given the laws of the `truth`."""
    constructor = constructor_of("learner", table.get("kind", "Learner"), where)
    own = {name: value for name, value in table.items() if name != "kind"}
    given = shared | arguments(constructor, own, where, without=("A0", "B0"), extra=("A0", "B0"))
    laws, about_truth = dict(truth), []
    for name in "A0", "B0":
        if name not in given:
            raise SettingError(keys[name], f"is missing; add {name} = ... under [guess]")
        true = np.asarray(getattr(problem.dynamics, name[0]))
        guess = Random(TRUTH, 0.0) if given[name] == TRUTH else given[name]
        if isinstance(guess, Random):
            with blamed(keys[name], {}):
                example = guess.example(name, true.shape)
            given[name] = true + example if guess.about_truth else example
            if guess.each_run or (guess.about_truth and name[0] in truth):
                laws[name] = guess.law(name, true.shape) if guess.each_run else Law(example, 0 * example)
                about_truth += [name] * guess.about_truth
        with blamed(keys[name], {}):
            given[name] = check.conform(name, check.real(name, given[name]), true.shape)
    return call(constructor, given, where, keys), Redraw(laws, tuple(about_truth)) if laws else None
