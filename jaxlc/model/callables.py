"""Any callable (t, x) -> a as a `Policy`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.model.functions import Function, floats
from jaxlc.model.policies import Dithered, Policy
from jaxlc.model.problem import Problem
from jaxlc.model.rehearsal import require_pure_on_host
from jaxlc.numerics.substitution import on_columns
from jaxlc.numerics.traits import Traits, traits_of


class _Pointwise(Policy):
    """A user's function of one time and one state. One that JAX cannot trace is called back on the host."""

    function: Function
    k: int = eqx.field(static=True)
    traceable: bool = eqx.field(static=True)
    found: Traits = eqx.field(static=True)

    @property
    def traits(self) -> Traits:
        return self.found

    def act(self, t: Array, x: Array) -> Array:
        def action(state: Array) -> Array:
            return jnp.asarray(self.function(t, state)).astype(float).reshape(self.k)

        if self.traceable:
            return on_columns(action, x, self.found)

        def on_host(function: Function, t: Array, x: Array) -> np.ndarray:
            actions = [np.reshape(function(float(t), state), self.k) for state in np.array(x).T]
            return np.array(actions, x.dtype).T

        result = jax.ShapeDtypeStruct((self.k, x.shape[1]), x.dtype)
        return jax.pure_callback(on_host, result, self.function, t, x, vmap_method="sequential")


def as_policy(policy: Policy | Callable[[Any, Any], Any], problem: Problem) -> Policy:
    """Any callable (t, x) -> a as a `Policy` that fits `problem`. One with randomness or memory is refused."""
    if isinstance(policy, Policy):
        policy = type(policy).bound(policy, problem)  # equinox takes as long to bind a method as a small simulation
        _check_subclass(policy, problem)
        return policy
    function = Function("policy", policy)
    try:
        program = function.traced("policy", *floats((), (problem.n,)))
    except TypeError:
        require_pure_on_host(policy, problem)
        shape, traceable, traits = np.shape(policy(0.0, np.zeros(problem.n))), False, Traits()
    else:
        function = function.frozen(program)
        shape, traceable, traits = program.out_avals[0].shape, True, traits_of(program.jaxpr)
    if shape != (problem.k,) and (shape, problem.k) != ((), 1):
        raise ValueError(f"policy(t, x) must return an action of shape ({problem.k},), but returns shape {shape}")
    return _Pointwise(function, problem.k, traceable, traits)


def _check_subclass(policy: Policy, problem: Problem) -> None:
    """Trace a user's own kind of `Policy`, which refuses one with randomness or memory."""
    if isinstance(policy, Dithered):
        _check_subclass(policy.plan, problem)
    if not type(policy).__module__.startswith("jaxlc."):
        act = jax.tree_util.Partial(type(policy).act, policy)
        Function("policy", act).traced("policy", *floats((), (problem.n, 1)))
