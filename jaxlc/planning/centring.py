"""Planners that work on deviations from the start, so that a far origin costs them no digits."""

from __future__ import annotations

import abc
from typing import Self

from jax import Array

from jaxlc.model.centre import centred
from jaxlc.model.functions import replace
from jaxlc.model.policies import Plan
from jaxlc.model.problem import Problem
from jaxlc.numerics.compiling import entry, fresh
from jaxlc.planning.planner import Planner


class MovablePlan(Plan):
    """A plan whose Y can be moved to another origin."""

    @abc.abstractmethod
    def moved(self, shift: Array) -> Self:
        """The plan whose Y at x + shift [n] is this one's at x. Its `problem` is left as it is."""


class CentringPlanner(Planner):
    """Solves for the deviation from x0, and moves the plan back. Known numbers are centred on the host in float64."""

    def solve(self, problem: Problem, key: Array | None = None, previous: Plan | None = None) -> Plan:
        """The plan for `problem`, in its own coordinates. `previous` is this planner's plan for a nearby model."""
        self.check(problem)
        (problem,) = fresh(problem)
        deviations, centre = centred(problem)
        return _solve(self.sized(problem, previous), problem, deviations, centre, key, previous)

    def sized(self, problem: Problem, previous: Plan | None) -> Self:
        """This planner with the settings that it chooses before compiling, while the numbers may still be known."""
        return self

    @abc.abstractmethod
    def solve_centred(self, problem: Problem, key: Array | None, previous: Plan | None) -> MovablePlan:
        """The plan for a problem that has been centred, from a `previous` one in the same coordinates."""


def centres_itself(planner: Planner) -> bool:
    """Whether `solve` is a `CentringPlanner`'s, which compiles itself, and not one that a user wrote."""
    return type(planner).solve is CentringPlanner.solve


@entry
def _solve(
    planner: CentringPlanner,
    problem: Problem,
    deviations: Problem,
    centre: Array | None,
    key: Array | None,
    previous: Plan | None,
) -> Plan:
    if centre is None:
        return planner.solve_centred(problem, key, previous)
    if isinstance(previous, MovablePlan):
        previous = previous.moved(-centre)
    return replace(planner.solve_centred(deviations, key, previous).moved(centre), problem=problem)
