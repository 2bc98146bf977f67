"""What decides how a user's program is best compiled and run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs

from jaxlc.numerics.compiling import is_traced

_PLAIN = {"dot_general", "add", "mul", "neg", "tanh", "max", "min", "convert_element_type", "jit", "custom_jvp_call"}


class Traits(NamedTuple):
    """Of a program for one state."""

    loops: bool = False  # it has a `scan` or a `while`
    broad: bool = False  # it has a product that gives 64 numbers or more
    heavy: bool = False  # it multiplies by a matrix as large as 256 x 256, which XLA shares among threads
    plain: bool = False  # it has only the short steps of a tanh or ReLU network
    nested: bool = False  # it was traced inside the caller's own transformation


def traits_of(program: Jaxpr) -> Traits:
    """Those of this program, which was just traced, and of the programs in it."""
    steps = list(_all_steps(program))
    products: list[Any] = [step for step in steps if step.primitive is lax.dot_general_p]
    return Traits(
        loops=any(step.primitive.name in ("scan", "while") for step in steps),
        broad=any(step.outvars[0].aval.size >= 64 for step in products),
        heavy=any(factor.aval.size >= 256**2 for step in products for factor in step.invars),
        plain=all(step.primitive.name in _PLAIN for step in steps),
        nested=is_traced(),
    )


def _all_steps(program: Jaxpr) -> Iterator[JaxprEqn]:
    yield from program.eqns
    for inner in subjaxprs(program):
        yield from _all_steps(inner)
