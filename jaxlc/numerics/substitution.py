"""A user's function of one vector, on many, with `shortcuts` in place of its slow steps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxlc.numerics import shortcuts
from jaxlc.numerics.tracing import emptied
from jaxlc.numerics.traits import Traits
from jaxlc.numerics.xla import BEFORE_0_11, by_column, on_cpu

_Rule = Callable[[JaxprEqn], shortcuts.Kernel | None]
_ENTERED = ("jit", "custom_jvp_call", "custom_vjp_call", "scan")  # not `while`, which may end on the last digit


def on_columns(function: Callable[[Array], Array], x: Array, traits: Traits) -> Array:
    """`function` of each column of x, up to rounding.

    One that is `nested` in the caller's own transformation stays as it is, since it may be differentiated. The
    `elementary` functions work on bits, and JAX drops a custom derivative from the second order of a loop.
    """
    if traits.nested or not on_cpu() or jax.config.values["jax_disable_jit"]:
        return by_column(function, x)
    for_one: list[_Rule] = [shortcuts.short_sum, shortcuts.short_sort]
    for_all: list[_Rule] = [shortcuts.vectorised]
    if BEFORE_0_11 and not traits.broad:
        for_one.append(shortcuts.matrix_first)
    if BEFORE_0_11 and traits.plain:
        for_all.append(shortcuts.short_product)
    single = functools.partial(_substituted, for_one, function)
    return _substituted(for_all, functools.partial(by_column, single), x)


def _substituted(rules: list[_Rule], function: Callable[[Array], Array], x: Array) -> Array:
    """`function(x)` with each step replaced by the first of the `rules` that can, inside `_ENTERED` ones too."""

    def program(value: Any) -> Any:
        if isinstance(value, Jaxpr):
            return value.replace(eqns=list(map(replaced, value.eqns)))
        return value.map_jaxpr(program) if isinstance(value, ClosedJaxpr) else value

    def replaced(step: JaxprEqn) -> JaxprEqn:
        if step.primitive.name in _ENTERED:
            return step.replace(params={name: program(setting) for name, setting in step.params.items()})
        if (kernel := next(filter(None, (rule(step) for rule in rules)), None)) is None:
            return step
        operands: list[Any] = [operand.aval for operand in step.invars]
        with jax.enable_x64(operands[0].dtype == "float64"):  # the function may have switched precision itself
            (call,) = jax.make_jaxpr(jax.jit(kernel))(*operands).eqns
        return call.replace(invars=step.invars, outvars=step.outvars)

    closed = jax.make_jaxpr(function)(x)
    return jax.core.eval_jaxpr(program(emptied(closed)), closed.consts, x)[0]
