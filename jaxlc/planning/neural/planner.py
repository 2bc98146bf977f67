"""The neural planner's settings, and its entry point."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.evaluation.monte_carlo import sampled_cost
from jaxlc.model import validation as check
from jaxlc.model.functions import along, replace
from jaxlc.model.pace import pace_of
from jaxlc.model.policies import Plan
from jaxlc.model.problem import Problem
from jaxlc.numerics.batching import one_by_one
from jaxlc.numerics.random import Stream, key_or_default
from jaxlc.numerics.tracing import with_closure
from jaxlc.planning.centring import CentringPlanner
from jaxlc.planning.neural.frame import Frame
from jaxlc.planning.neural.network import MIXERS, Network, blank
from jaxlc.planning.neural.plan import NeuralPlan
from jaxlc.planning.neural.skeleton import affine_slopes
from jaxlc.planning.neural.steps import Steps
from jaxlc.planning.neural.training import Budget, train
from jaxlc.planning.planner import Planner
from jaxlc.planning.time_mesh import added_intervals, middles, require_room, time_mesh

MAX_STEPS = 2**14  # in a training episode
MAX_STATE_STEPS = 2**17  # likewise, times the number of states
_FEWEST, _USUAL = 64, 400  # the range that the problem's own steps are held to
_TURN = 0.4  # radians of a lightly damped mode in a step


class NeuralPlanner(CentringPlanner):
    """Learns Y = grad V by regression on the backward equation along simulated paths, in any dimension.

    Args:
        rounds: how often to simulate fresh episodes and refit.
        episodes: in each round.
        width: units in the first layer. By default 8 for each state or action, and at least 64.
        steps: even ones in each training episode, to which coefficients that vary add. By default the problem's,
            but from 64 to 400, or more if the dynamics need them.
        warm_rounds: the rounds that follow a plan for a nearby model. By default a fifth of `rounds`.
        learning_rate: Adam's largest step, in coordinates that do not depend on the problem's units.
    """

    warm_starts: ClassVar[bool] = True
    rounds: int = eqx.field(static=True)
    episodes: int = eqx.field(static=True)
    width: int | None = eqx.field(static=True)
    steps: int | None = eqx.field(static=True)
    warm_rounds: int = eqx.field(static=True)
    learning_rate: Array

    def __init__(
        self,
        rounds: int = 160,
        episodes: int = 128,
        width: int | None = None,
        steps: int | None = None,
        warm_rounds: int | None = None,
        learning_rate: Any = 0.02,
    ) -> None:
        self.rounds, self.episodes = check.count("rounds", rounds), check.count("episodes", episodes, least=8)
        self.width = None if width is None else check.count("width", width, least=MIXERS)
        self.steps = None if steps is None else check.count("steps", steps, least=8)
        self.warm_rounds = check.count("warm_rounds", -(-self.rounds // 5) if warm_rounds is None else warm_rounds)
        self.learning_rate = check.magnitude("learning_rate", learning_rate)

    def check(self, problem: Problem) -> None:
        if problem.dynamics.controlled:
            raise ValueError(
                "NeuralPlanner needs noise that the action does not set, but sigma is a ControlledDiffusion"
            )
        steps, most = self.steps or _even_steps(problem), _most_steps(problem)
        limit = f"NeuralPlanner trains on at most {most:,} for {problem.n} states: shorten the horizon"
        if self.steps is None and steps > most:
            raise ValueError(f"the dynamics are too quick for this horizon: they need {steps:,} steps, but {limit}")
        require_room(problem, steps + _added_steps(problem), most, limit)

    def verified(self, found: Plan, solve: Callable[[Planner], Plan], key: Array) -> Plan:
        """Refuse a plan whose `steps` were too few for the dynamics."""
        if isinstance(found, NeuralPlan) and np.isnan(found.value):
            even = found.problem.with_steps(len(found.slopes) - 1).times
            if _skips_turns(found.problem, even if found.times is None else found.times):
                raise ValueError(f"steps={self.steps} is too few, since A turns by more than a radian in one: omit it")
        return found

    def for_learning(self) -> NeuralPlanner:
        return replace(self, rounds=-(-self.rounds // 3), warm_rounds=-(-self.warm_rounds // 2))

    def reference(self) -> NeuralPlanner:
        return replace(self, rounds=2 * self.rounds)

    def sized(self, problem: Problem, previous: Plan | None) -> NeuralPlanner:
        """With its `steps` chosen. Those of `previous` are kept, so that its network can be trained on."""
        if self.steps is None and isinstance(previous, NeuralPlan) and len(previous.slopes) <= _most_steps(problem):
            return replace(self, steps=max(len(previous.slopes) - 1 - _added_steps(problem), 8))
        return replace(self, steps=self.steps or _even_steps(problem))

    def solve_centred(self, problem: Problem, key: Array | None, previous: Plan | None) -> NeuralPlan:
        assert self.steps is not None
        n, stream = problem.n, Stream.of(key_or_default(key))
        room = max(self.steps, min(self.steps + _added_steps(problem), _most_steps(problem)))
        start = Frame.blank(room, n), blank(n, self.width or max(8 * max(n, problem.k), 64))
        if previous is not None:
            if not isinstance(previous, NeuralPlan) or not _same_shapes(start, (previous.frame, previous.network)):
                raise ValueError("previous must be a NeuralPlanner's plan, with the same states, steps and width")
            start = previous.frame, previous.network
        even = jnp.asarray(problem.with_steps(self.steps).times)
        times, followed = time_mesh(*lax.stop_gradient((problem, even)), problem.resolution.parts, room)

        def trained() -> tuple[Array, Frame, Network]:
            budget = Budget(self.rounds, self.warm_rounds, self.episodes, self.learning_rate)
            slopes = affine_slopes(problem, times)
            return train(problem, Steps.of(problem, times), slopes, *start, budget, stream.branch(0))

        # J* has no first-order dependence on the policy, so holding that fixed gives `value` the right derivative.
        slopes, frame, network = one_by_one(lambda train: train(), lax.stop_gradient(with_closure(trained)))
        slopes = jnp.where(followed, slopes, jnp.nan)
        plan = NeuralPlan(
            problem, jnp.zeros(()), slopes, frame, network, times=None if problem.timeline is None else times
        )
        value = sampled_cost(problem, plan, jnp.stack(stream.branch(1))).mean
        return replace(plan, value=jnp.where(followed & ~_skips_turns(problem, times), value, jnp.nan))


def _even_steps(problem: Problem) -> int:
    """The problem's steps, held to 64-400, or more if its dynamics are too quick for those."""
    steps = min(max(problem.steps, _FEWEST), _USUAL)
    pace = pace_of(problem.dynamics, problem.cost, problem.horizon, problem.timeline)
    if pace is None:  # the problem's own steps are then the only evidence
        informed = problem.automatic or problem.timeline is not None
        return max(steps, min(problem.steps // 5, _most_steps(problem) // 2)) if informed else steps
    settling = 2 * pace.fastest if problem.timeline is not None else min(2 * pace.fastest, _USUAL)
    needed = max(settling, pace.turning / _TURN)
    return steps if needed <= steps else 100 * math.ceil(needed / 100)


def _added_steps(problem: Problem) -> int:
    return added_intervals(problem, problem.resolution.parts)


def _most_steps(problem: Problem) -> int:
    return max(min(MAX_STEPS, MAX_STATE_STEPS // problem.n), _USUAL)


def _skips_turns(problem: Problem, times: Array) -> Array:
    """Whether a mode of A surely turns by more than a radian in some step: -tr(A^2) / n is at most its frequency^2."""
    A = jnp.asarray(along(problem.dynamics.A, middles(times)))
    return jnp.any(-(A * A.mT).sum((1, 2)) * jnp.diff(times) ** 2 > problem.n)


def _same_shapes(first: tuple[Frame, Network], second: tuple[Frame, Network]) -> bool:
    return all(a.shape == b.shape for one, other in zip(first, second) for a, b in zip(one, other))
