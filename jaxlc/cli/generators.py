"""What a study file can generate instead of listing: systems and random matrices."""

from __future__ import annotations

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jax import Array

from jaxlc.learning.learner import Learner
from jaxlc.model import validation as check
from jaxlc.model.functions import replace
from jaxlc.model.problem import Problem
from jaxlc.numerics.random import Stream, counters

MAX_STATES = 2000
TRUTH = "truth"
_DRAWN = ("A", "B", "A0", "B0")


class Random(eqx.Module):
    """A matrix of independent normal entries, about `mean`, which for a guess may be "truth".

    It is drawn once from `seed`, or with `each_run` afresh for every run from the study's own seed.
    """

    mean: Array
    std: Array
    about_truth: bool = eqx.field(static=True)
    each_run: bool = eqx.field(static=True)
    seed: int = eqx.field(static=True)

    def __init__(self, mean: Any = 0.0, std: Any = 1.0, each_run: bool = False, seed: int = 0) -> None:
        self.about_truth = isinstance(mean, str) and mean == TRUTH
        self.mean = check.real("mean", 0.0 if self.about_truth else mean)
        self.std = check.positive("std", std, zero=True)
        self.each_run, self.seed = each_run, check.count("seed", seed, least=0, most=2**32 - 1)

    def example(self, name: str, shape: check.Shape) -> np.ndarray:
        """The draw from `seed`, less the truth if it is about that."""
        law = self.law(name, shape)
        return law.mean + law.std * np.random.RandomState([self.seed, _DRAWN.index(name)]).standard_normal(shape)

    def law(self, name: str, shape: check.Shape) -> Law:
        """The mean and the spread of every entry."""
        std = np.full(shape, self.std) if self.std.ndim == 0 else check.conform(f"{name}'s std", self.std, shape)
        return Law(check.conform(f"{name}'s mean", self.mean, shape), std)


class Law(NamedTuple):
    """Independent normal entries."""

    mean: Any
    std: Any


class Redraw(eqx.Module):
    """The `draw` of a study whose true system or guess is new in every run."""

    laws: dict[str, Law]
    about_truth: tuple[str, ...] = eqx.field(static=True)

    def __call__(self, key: Array, problem: Problem, learner: Learner) -> tuple[Problem, Learner]:
        drawn: dict[str, Any] = {"A": problem.dynamics.A, "B": problem.dynamics.B, "A0": learner.A0, "B0": learner.B0}
        for index, name in enumerate(_DRAWN):
            if (law := self.laws.get(name)) is not None:
                centre = law.mean + drawn[name[0]] if name in self.about_truth else law.mean
                drawn[name] = centre + law.std * Stream.of(key).normal(counters(law.mean.shape), index)
        if self.laws.keys() & {"A", "B"}:
            problem = problem.with_drift(drawn["A"], drawn["B"])
        return problem, replace(learner, A0=drawn["A0"], B0=drawn["B0"])


def _number(name: str, value: Any) -> float:
    return float(check.scalar(name, check.real(name, value)))


def _actuators(sites: int, k: int | None) -> np.ndarray:
    """The columns of I [sites, k] at k evenly spaced sites."""
    k = sites if k is None else check.count("k", k, most=sites)
    return np.eye(sites)[:, np.arange(k) * sites // k]


def chain(n: int, k: int | None = None, diagonal: Any = 1.01, coupling: Any = 0.01) -> tuple[Any, Any]:
    """The paper's chain of n nodes: A is tridiagonal, and k of the nodes (all, by default) have an actuator."""
    n = check.count("n", n, most=MAX_STATES)
    neighbours = np.eye(n, k=1) + np.eye(n, k=-1)
    return _number("diagonal", diagonal) * np.eye(n) + _number("coupling", coupling) * neighbours, _actuators(n, k)


def spring_chain(n: int, k: int | None = None, stiffness: Any = 1.0, damping: Any = 0.1) -> tuple[Any, Any]:
    """n / 2 unit masses between two walls, with forces on k of them. The state is their positions, then velocities."""
    masses, odd = divmod(check.count("n", n, least=2, most=MAX_STATES), 2)
    if odd:
        raise ValueError(f"n must be even, a position and a velocity for each mass, but got {n}")
    eye, forces = np.eye(masses), _actuators(masses, k)
    springs = _number("stiffness", stiffness) * chain(masses, diagonal=-2.0, coupling=1.0)[0]
    A = np.block([[0 * eye, eye], [springs, -_number("damping", damping) * eye]])
    return A, np.vstack([0 * forces, forces])


def random_system(
    n: int, k: int | None = None, shift: Any = 0.0, radius: Any = 1.0, each_run: bool = False, seed: int = 0
) -> tuple[Any, Any]:
    """A = shift I + radius G / sqrt(n), with eigenvalues about `radius` from `shift`, and B = G' / sqrt(k).

    G and G' have independent standard normal entries.
    """
    n = check.count("n", n, most=MAX_STATES)
    k = n if k is None else check.count("k", k, most=MAX_STATES)
    A = Random(_number("shift", shift) * np.eye(n), check.positive("radius", radius) / n**0.5, each_run, seed)
    return A, Random(np.zeros((n, k)), 1 / k**0.5, each_run, seed)
