"""The times at which a policy changes by itself, found from its actions at a few fixed states."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.model.functions import Function
from jaxlc.model.policies import Plan, Policy
from jaxlc.model.probes import around, reads_time
from jaxlc.model.problem import Problem
from jaxlc.model.timeline import Timeline, timeline_of
from jaxlc.numerics.compiling import entry

_CHORDS, _SAMPLES = 128, 96  # over the horizon and along each chord, so that samples are under 1/10,000 of it apart
_GENTLE = 0.05  # how far the actions may be from their chords, against their variation


def policy_timelines(problem: Problem, policy: Policy, room: int) -> list[Timeline]:
    """The policy's timelines. Unless it is a plan, it is searched for up to `room` breaks, and as many knots."""
    if plans := _parts(policy, _is_plan):  # a plan changes when its own problem does
        return [plan.problem.timeline for plan in plans if plan.problem.timeline is not None]
    if not room or (actions := _actions(problem, policy)) is None:
        return []
    horizon = lax.stop_gradient(jnp.asarray(problem.horizon))

    def search() -> Any:
        return timeline_of([actions], horizon, room)

    def nothing() -> Timeline:
        breaks, knots, complete = jax.tree.leaves(jax.eval_shape(search))
        return Timeline(jnp.full(breaks.shape, horizon), jnp.full(knots.shape, horizon), jnp.ones_like(complete))

    return [lax.cond(is_gentle(problem, policy), nothing, search)]


@entry
def is_gentle(problem: Problem, policy: Policy) -> Array:
    """Whether the policy needs no search. Shorter steps follow a curve, or a network's small kinks, by themselves."""
    if _parts(policy, _is_plan) or (actions := _actions(problem, policy)) is None:
        return jnp.ones((), bool)
    along = np.linspace(0, 1, _SAMPLES + 1)
    fractions = (np.arange(_CHORDS)[:, None] + along[None]) / _CHORDS
    values = lax.map(jax.vmap(actions), lax.stop_gradient(problem.horizon) * jnp.asarray(fractions))
    chords = values[:, :1] + jnp.asarray(along)[None, :, None] * (values[:, -1:] - values[:, :1])
    variation = jnp.abs(values - values[:1, :1]).mean((0, 1))
    rounding = 16 * jnp.finfo(values.dtype).eps * jnp.abs(values).max((0, 1))
    return (jnp.abs(values - chords).max((0, 1)) <= _GENTLE * variation + rounding).all()


def _is_plan(node: Any) -> bool:
    return isinstance(node, Plan)


def _is_on_host(node: Any) -> bool:
    return hasattr(node, "function") and not getattr(node, "traceable", True)


def _parts(policy: Policy, wanted: Callable[[Any], bool]) -> list[Any]:
    """The policy, or those within it, that are `wanted`."""
    return [node for node in jax.tree.leaves(policy, is_leaf=wanted) if wanted(node)]


def _actions(problem: Problem, policy: Policy) -> Callable[[Array], Array] | None:
    """The policy's actions at a few states, as a function of t, or None if they do not depend on it."""
    states, policy = lax.stop_gradient((around(problem.start_moments()[0]), policy))
    if hosted := _parts(policy, _is_on_host):
        return jax.tree_util.Partial(functools.partial(_on_host, problem.k), hosted[0].function, states[1:4:2])
    if not reads_time(Function("policy", lambda t, x: policy.act(t, x)), (problem.n, 1)):
        return None
    return jax.tree_util.Partial(_traced, policy, states.T)


def _traced(policy: Policy, states: Array, t: Array) -> Array:
    return jnp.nan_to_num(policy.act(t, states).ravel(), posinf=0.0, neginf=0.0)


def _on_host(k: int, function: Function, states: Array, t: Array) -> Array:
    """The actions of a function that JAX cannot trace at the rows of `states`. Under `vmap` it is one callback."""
    leaves, structure = jax.tree.flatten((function, states))
    shapes, width = [leaf.shape for leaf in leaves], len(states) * k

    def actions(arrays: list[Array], times: Array) -> np.ndarray:
        unbatched = [np.asarray(array).reshape(shape) for array, shape in zip(arrays, shapes)]
        function, states = jax.tree.unflatten(structure, unbatched)
        found = [np.reshape(function(float(t), state.copy()), k) for t in np.asarray(times).ravel() for state in states]
        return np.nan_to_num(np.array(found, times.dtype), posinf=0.0, neginf=0.0).reshape(*times.shape, width)

    return jax.pure_callback(actions, jax.ShapeDtypeStruct((width,), t.dtype), leaves, t, vmap_method="expand_dims")
