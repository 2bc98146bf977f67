"""A user's function is traced once, which is right only if its result depends on its arguments alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from jaxlc.model.replay import MEMORY, Arguments, refusal, replay
from jaxlc.model.variables import Variables
from jaxlc.numerics.tracing import digest_of

T = TypeVar("T")


def call_pure(name: str, function: Callable[..., T], *tracers: Any) -> T:
    """`function(*tracers)`, refused if it has randomness or memory. No tracer is left in the function's variables."""
    variables = Variables(function)
    try:
        result = function(*tracers)
    except BaseException:
        variables.restore()
        raise
    if not (variables.hidden or variables.changed()):
        return result

    after_the_call = Variables(function)
    _compare_traces(name, function, variables, tracers)
    if after_the_call.tracers <= variables.tracers:
        after_the_call.restore()
    return result


def _compare_traces(name: str, function: Callable[..., Any], variables: Variables, examples: Arguments) -> None:
    """Require that every call computes the same expression of its own arguments."""

    def results(*probes: Arguments) -> list[tuple[Any, Any]]:
        try:
            pairs = replay(name, function, variables, probes)
        finally:
            variables.restore()
        return [(_numbers(first), _numbers(later)) for first, later in pairs]

    program, shapes = jax.make_jaxpr(results, return_shape=True)(examples, examples)
    expressions = jax.tree.unflatten(jax.tree.structure(shapes), _expressions(program))
    if any(first != later for first, later in expressions):
        raise refusal(name, MEMORY)


def _numbers(result: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(result) if eqx.is_array_like(leaf)]


def _expressions(program: ClosedJaxpr) -> list[int]:
    """A hash of each result, which is equal for results that the same steps compute from the same numbers."""
    jaxpr = program.jaxpr
    hashes: dict[Any, int] = {variable: hash(variable) for variable in jaxpr.invars}
    for variable, value in zip(jaxpr.constvars, program.consts):
        hashes[variable] = hash(variable if isinstance(value, jax.core.Tracer) else digest_of(value))

    def hash_of(operand: Any) -> int:
        return hash(np.asarray(operand.val).tobytes()) if isinstance(operand, Literal) else hashes[operand]

    for step in jaxpr.eqns:
        operation = step.primitive.name, digest_of(list(step.params.items())), *map(hash_of, step.invars)
        hashes.update({variable: hash((operation, index)) for index, variable in enumerate(step.outvars)})
    return list(map(hash_of, jaxpr.outvars))
