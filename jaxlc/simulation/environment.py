"""The simulator one step at a time, for agents that choose each action themselves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxlc.model.centre import centred
from jaxlc.model.hamiltonian import penalty_terms
from jaxlc.model.penalties import ConvexSet
from jaxlc.model.penalties.proximal import minimise
from jaxlc.model.problem import Problem, require_problem
from jaxlc.numerics.compiling import entry
from jaxlc.numerics.random import Stream, counters, key_or_default
from jaxlc.simulation.noise import free_noise, starts
from jaxlc.simulation.rollout import advance, with_chosen_noise
from jaxlc.simulation.scheme import Scheme, discretise


class Episode(NamedTuple):
    """An environment's state. It holds the noise still to come, so an agent should see only the observation."""

    step: Array
    deviation: Array  # of the state from the centre, which keeps its digits
    centre: Array
    noise: Array
    stream: Stream

    @property
    def x(self) -> Array:
        """The state [n]."""
        return self.centre + self.deviation


class Transition(NamedTuple):
    """What a step returns."""

    state: Episode
    observation: Array  # (x, t), [n + 1]
    reward: Array  # -f dt, and -g too in the last step
    done: Array


class Environment(eqx.Module):
    """A problem as pure `reset` and `step` functions, which compose with `jit`, `vmap` and `lax.scan`.

    With the same key and actions, an episode is the first of `simulate`, and its rewards sum to minus its cost.
    """

    problem: Problem
    scheme: Scheme  # of the `centred` problem
    centre: Array

    def __init__(self, problem: Problem) -> None:
        require_problem(problem)
        deviation, centre = centred(problem)
        self.scheme, self.centre = (
            _discretise(deviation),
            jnp.zeros(problem.n) if centre is None else jnp.asarray(centre),
        )
        self.problem = self.scheme.problem if centre is None else jax.tree.map(jnp.asarray, problem)

    def reset(self, key: Array) -> tuple[Episode, Array]:
        """A new episode's state, and its first observation (x, t)."""
        return _reset(self, key_or_default(key))

    def step(self, state: Episode, action: Any) -> Transition:
        """Hold the nearest allowed `action` [k] for one step. Once the episode is done, steps change nothing."""
        action = jnp.asarray(action)
        if action.size != self.problem.k:
            raise ValueError(f"action must have shape ({self.problem.k},), but has shape {action.shape}")
        return _step(self, state, action)

    def allowed(self, action: Array) -> Array:
        """The nearest action [k] that the penalty's constraints allow."""
        terms = penalty_terms(self.problem.cost)
        sets = terms.constraints._replace(customs=tuple(c for c in terms.customs if isinstance(c, ConvexSet)))
        return minimise(sets, -action.astype(float).reshape(-1, 1), jnp.ones((1, 1)))[:, 0]

    def policy(self, agent: Callable[[Any], Any]) -> Callable[[Any, Any], Array]:
        """An `agent` from observations to actions as a policy (t, x) -> a, for `evaluate` to score against J*."""

        def act(t: Any, x: Any) -> Array:
            return self.allowed(jnp.asarray(agent(x.__array_namespace__().append(x, t))))

        return act


_discretise = entry(discretise)


@jax.jit
def _reset(environment: Environment, key: Array) -> tuple[Episode, Array]:
    scheme, stream, first = environment.scheme, Stream.of(key), counters((1,))
    x, noise = starts(scheme, stream, first)[:, 0], free_noise(scheme, stream, first)[..., 0]
    state = Episode(jnp.int32(0), x, environment.centre, noise, stream)
    return state, jnp.append(state.x, 0.0)


@jax.jit
def _step(environment: Environment, state: Episode, action: Array) -> Transition:
    problem, over = environment.scheme.problem, state.step >= environment.problem.steps
    i, x, a = jnp.minimum(state.step, problem.steps - 1), state.deviation[:, None], environment.allowed(action)[:, None]
    noise = with_chosen_noise(problem, i, x, a, state.noise[i][:, None], state.stream, counters((1,)))
    moved, done = advance(environment.scheme, i, x, a, noise), i + 1 == problem.steps
    cost = problem.cost.rate(i.astype(float) * problem.dt, x, a) * problem.dt
    cost += jnp.where(done, problem.cost.final(problem.horizon, moved), 0.0)
    state = state._replace(step=i + 1, deviation=jnp.where(over, state.deviation, moved[:, 0]))
    observation = jnp.append(state.x, state.step.astype(float) * problem.dt)
    return Transition(state, observation, jnp.where(over, 0.0, -cost[0]), done)
