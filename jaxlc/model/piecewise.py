"""Users' functions of time as polynomials between the times of a timeline.

The functions are computed once, as written and in the caller's precision. What is left holds only numbers, so a solver
can work on it in float64, and one compiled solver serves every function.
"""

from __future__ import annotations

from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.model import validation as check
from jaxlc.model.functions import Function, Varying, replace
from jaxlc.model.pace import INTERVALS
from jaxlc.model.tables import reached
from jaxlc.model.timeline import Timeline
from jaxlc.numerics.chebyshev import POINTS, through
from jaxlc.numerics.compiling import is_traced

T = TypeVar("T")


class Piecewise(eqx.Module):
    """A polynomial between each of the sorted `edges` and the next, given by its values at Chebyshev's points."""

    edges: Array  # [pieces + 1]
    values: Array  # [pieces, len(POINTS), ...]

    def __call__(self, t: Array) -> Array:
        edges = jnp.asarray(self.edges)
        piece = reached(edges[1:-1], jnp.minimum(t, jnp.nextafter(edges[-1], 0.0)))  # the last pieces may be empty
        start, end = edges[piece], edges[piece + 1]
        return through(jnp.asarray(self.values)[piece], (t - start) / (end - start))


def as_numbers(tree: T, timeline: Timeline | None, horizon: Any) -> T:
    """`tree` with a `Piecewise` for each plain function of t. Inside a JAX transformation it is left as it is."""
    if timeline is None or is_traced() or not holds_functions(tree):
        return tree
    even = float(horizon) * np.linspace(0, 1, INTERVALS + 1)
    edges = np.sort(np.clip(np.concatenate([even, timeline.breaks, timeline.knots]), 0, even[-1]))
    times = edges[:-1, None] + np.diff(edges)[:, None] * POINTS[None, :]

    def converted(node: Any) -> Any:
        if not isinstance(node, Varying) or not isinstance(node.function, Function):
            return node
        values = check.real(f"{node.name}(t)", _values(node.function, times))
        return replace(node, function=Piecewise(edges, values))  # type: ignore[arg-type]

    return jax.tree.map(converted, tree, is_leaf=lambda node: isinstance(node, Varying))


def holds_functions(*trees: Any) -> bool:
    """Whether there is a user's function in these pytrees."""
    leaves = jax.tree.leaves(trees, is_leaf=lambda node: isinstance(node, Function))
    return any(isinstance(leaf, Function) for leaf in leaves)


@jax.jit
def _values(function: Function, times: Array) -> Array:
    return jax.vmap(jax.vmap(lambda t: jnp.asarray(function(t)).astype(float)))(times)
