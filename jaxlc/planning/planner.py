"""What every planner provides."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
from jax import Array

from jaxlc.model.policies import Plan
from jaxlc.model.problem import Problem


class Planner(eqx.Module):
    """A pure map from a problem to its optimal policy, which can be jitted and vmapped over models."""

    warm_starts: ClassVar[bool] = False  # whether the learning loop should hand each phase's plan to the next

    @abc.abstractmethod
    def solve(self, problem: Problem, key: Array, previous: Plan | None = None) -> Plan:
        """The plan for `problem`. `previous` is this planner's plan for a nearby model, with the same structure."""

    def check(self, problem: Problem) -> None:
        """Refuse a problem that this planner cannot solve."""

    def verified(self, found: Plan, solve: Callable[[Planner], Plan], key: Array) -> Plan:
        """What `plan` returns outside `jit` and `vmap`, where it can look at what it `found`, and `solve` again."""
        return found

    def for_learning(self) -> Planner:
        """The planner that replans in every phase of a study, where time counts for more."""
        return self

    def reference(self) -> Planner | None:
        """A more accurate planner, whose plan for the true system measures gaps; None if this one is exact."""
        return None
