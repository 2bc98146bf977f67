"""A learner: a first guess, and the parts that turn episodes into better policies."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.learning.estimators import Estimator, Ridge
from jaxlc.learning.exploration import Cautious, Exploration, Greedy, Phased
from jaxlc.learning.scales import scales_of
from jaxlc.learning.schedules import Geometric, Polynomial, Schedule
from jaxlc.learning.state import State
from jaxlc.model import validation as check
from jaxlc.model.functions import replace, varies
from jaxlc.model.policies import Dithered, Plan, Policy
from jaxlc.model.problem import Problem
from jaxlc.model.purity import call_pure
from jaxlc.numerics.compiling import entry
from jaxlc.numerics.lanes import solve_one
from jaxlc.numerics.random import key_or_default
from jaxlc.planning.dispatch import checked_planner, default_planner
from jaxlc.planning.lq import LQPlanner
from jaxlc.planning.planner import Planner
from jaxlc.simulation.scheme import Scheme, discretise
from jaxlc.simulation.statistics import Statistics, residuals, summed


class Learner(eqx.Module):
    """Learns A and B from its own episodes; everything else about the problem is known.

    With no parts given, this is the recommended learner: batches that grow by a quarter from one episode, a pooled
    ridge, and cautious probing, all in the problem's own units.

    Args:
        A0: the first guess of A.
        B0: the first guess of B.
        schedule: from `jaxlc.schedules`.
        estimator: from `jaxlc.estimators`.
        exploration: from `jaxlc.exploration`.
        planner: used as it is. By default, a cheaper setting of the one that `plan` would choose.
    """

    A0: Array
    B0: Array
    schedule: Schedule
    estimator: Estimator
    exploration: Exploration
    planner: Planner | None

    def __init__(
        self,
        A0: Any,
        B0: Any,
        *,
        schedule: Schedule | None = None,
        estimator: Estimator | None = None,
        exploration: Exploration | None = None,
        planner: Planner | None = None,
    ) -> None:
        self.A0, self.B0 = check.real("A0", A0), check.real("B0", B0)
        self.schedule = _part("schedule", schedule, Schedule, Geometric(1, 1.25))
        self.estimator = _part("estimator", estimator, Estimator, Ridge())
        self.exploration = _part("exploration", exploration, Exploration, Cautious())
        self.planner = _part("planner", planner, Planner, None)

    def batches(self) -> Iterator[int]:
        """How many episodes to play in each phase, in order."""
        return self.exploration.batches(self.schedule.batches())

    def check(self, problem: Problem) -> None:
        """Refuse a problem that this learner cannot learn."""
        checked_planner(problem, self.planner)
        if varies(problem.dynamics.A, problem.dynamics.B):
            raise ValueError("A and B must be constant to be learned; `identify` fits ones that depend on time")
        check.conform("A0", self.A0, (problem.n, problem.n))
        check.conform("B0", self.B0, (problem.n, problem.k))
        self.estimator.check(problem.n, problem.k)

    def planner_for(self, problem: Problem) -> Planner:
        """The planner given, or else the default for this problem."""
        return default_planner(problem) if self.planner is None else self.planner

    def phase_planner(self, problem: Problem) -> Planner:
        """The planner of every phase: the one given, as it is, or else a cheaper setting of the default."""
        planner = self.planner_for(problem)
        has_chosen_settings = self.planner is not None and type(planner) is not LQPlanner  # its mesh is no setting
        return planner if has_chosen_settings else planner.for_learning()

    def init(self, problem: Problem) -> State:
        """The state before any episode. The problem's own A and B give only their shapes."""
        self.check(problem)
        return _init(self, problem)

    def policy(self, state: State, key: Array | None = None) -> Policy:
        """The policy to play in the next phase."""
        return _policy(self, state, key_or_default(key))

    def update(self, state: State, paths: Any, policy: Policy | None = None) -> State:
        """The state after a phase's episodes, observed on the problem's grid.

        Args:
            state: the state that the phase began in.
            paths: has states `x` [episodes, steps + 1, n] and actions `a` [episodes, steps, k], as `simulate` returns.
            policy: the one played. Pass it so that a neural planner warm-starts from it.
        """
        problem = state.problem
        x, a = (value if isinstance(value, jax.Array) else check.real(name, value) for name, value in _observed(paths))
        shapes = (problem.steps + 1, problem.n), (problem.steps, problem.k)
        if x.ndim != 3 or a.ndim != 3 or len(x) != len(a) or (x.shape[1:], a.shape[1:]) != shapes:
            raise ValueError(
                f"paths.x and paths.a must have shapes (episodes, {shapes[0][0]}, {problem.n}) and "
                f"(episodes, {problem.steps}, {problem.k}), but have {x.shape} and {a.shape}"
            )
        t = getattr(paths, "t", None)
        if (
            t is not None
            and check.known(t, problem)
            and not np.allclose(np.diff(t), float(problem.dt), rtol=0.02, atol=0)
        ):
            raise ValueError(f"paths.t must advance by the problem's step, {float(problem.dt):g}")
        state = _update(self, state, x, a, policy)
        if check.known(state) and not np.isfinite(state.pooled.cross).all():
            raise ValueError("paths.x and paths.a must be finite, and small enough to square")
        return state

    def absorb(self, state: State, model: Scheme, latest: Statistics, episodes: Array, played: Policy | None) -> State:
        """`update` from a phase's statistics, whose residuals are against `model`, the state's own scheme."""
        if model.average is not None:
            # An exact step is `average` times an Euler step, so dividing by it leaves no bias as the estimate settles.
            latest = Statistics(latest.gram, solve_one(model.average[0], latest.cross.T).T)
        pooled = jax.tree.map(jnp.add, state.pooled, latest)
        state = replace(state, pooled=pooled, phase=state.phase + 1, episodes=state.episodes + episodes)
        theta, n = self.estimator.fit(state, latest), state.problem.n
        if theta.shape != state.guess.shape:
            raise ValueError(f"the estimator must return theta of shape {state.guess.shape}, but returns {theta.shape}")
        plan = played.plan if isinstance(played, Dithered) else played
        return replace(
            state,
            problem=state.problem.with_drift(theta[:, :n], theta[:, n:]),
            pooled=pooled.moved(theta - state.theta),
            previous=plan if state.previous is not None and isinstance(plan, Plan) else state.previous,
        )


def _part(name: str, given: Any, kind: type, default: Any) -> Any:
    if given is not None and not isinstance(given, kind):
        raise TypeError(f"{name} must be an instance of {kind.__module__}.{kind.__name__}, but got {given!r:.60}")
    return default if given is None else given


def _observed(paths: Any) -> list[tuple[str, Any]]:
    if not (hasattr(paths, "x") and hasattr(paths, "a")):
        raise TypeError(f"paths must have the attributes x and a, as jaxlc.Paths does, but got {paths!r:.60}")
    return [("paths.x", paths.x), ("paths.a", paths.a)]


@entry
def _init(learner: Learner, problem: Problem) -> State:
    n, k = problem.n, problem.k
    guesses = (learner.A0, n), (learner.B0, k)
    A, B = (guess.reshape(n, columns) if guess.ndim else guess * jnp.eye(n, columns) for guess, columns in guesses)
    model, p = problem.with_drift(A, B), n + k + learner.estimator.extra_regressors
    planner = learner.phase_planner(model)
    known = learner.estimator.known_entries()
    return State(
        model,
        jnp.concatenate([A, B], axis=1),
        Statistics(jnp.zeros((p, p)), jnp.zeros((p, n))),
        scales_of(model),
        jnp.int32(0),
        jnp.zeros(()),
        planner.solve(model, key_or_default(None)) if planner.warm_starts else None,
        None if known is None else jnp.asarray(known, bool),
    )


@entry
def _policy(learner: Learner, state: State, key: Array) -> Policy:
    problem, n = state.problem, state.problem.n
    planner = learner.phase_planner(problem)

    def plan(theta: Array) -> Plan:
        return planner.solve(problem.with_drift(theta[:, :n], theta[:, n:]), jax.random.fold_in(key, 0), state.previous)

    explore, ridge = type(learner.exploration).policy, learner.estimator.penalty(state)
    return call_pure("exploration", lambda key: explore(learner.exploration, state, plan, ridge, key), key)


@entry
def _update(learner: Learner, state: State, x: Array, a: Array, played: Policy | None) -> State:
    model = discretise(state.problem)
    z, residual = residuals(model, *(jnp.moveaxis(values.astype(float), 0, -1) for values in (x, a)))
    latest = summed(z, residual, state.problem.dt, learner.estimator.screen(state))
    return learner.absorb(state, model, latest, jnp.asarray(len(x), float), played)


def gls(A0: Any, B0: Any, m0: int = 4, ridge: Any = 0.015, *, planner: Planner | None = None) -> Learner:
    """Algorithm 1 of Guo, Hu and Zhang: play greedily, double the batch from `m0`, and refit on the last phase."""
    schedule, estimator = Geometric(check.count("m0", m0), 2.0), Ridge(ridge, pooled=False, centre="zero")
    return Learner(A0, B0, schedule=schedule, estimator=estimator, exploration=Greedy(), planner=planner)


def pege(A0: Any, B0: Any, *, planner: Planner | None = None) -> Learner:
    """Phased exploration with greedy exploitation: cycle c explores for one episode, then is greedy for c episodes."""
    return Learner(A0, B0, schedule=Polynomial(1, 1.0), exploration=Phased(), planner=planner)
