"""Users' functions as pytrees whose leaves are all arrays, so that plain `jax.jit` can take a problem."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.typing import ArrayLike

from jaxlc.model import validation as check
from jaxlc.model.purity import call_pure
from jaxlc.model.tables import Table
from jaxlc.numerics.tracing import digest_of, recorded

M = TypeVar("M", bound=eqx.Module)


def replace(module: M, **fields: Any) -> M:
    """A copy of `module` with other values in some fields, static ones included, and no check rerun."""
    copy = object.__new__(type(module))  # equinox's own __new__ would hold on to it until an __init__ ends
    vars(copy).update(vars(module) | fields)
    return copy


class Function(eqx.Module):
    """A callable. The arrays of a pytree callable (an equinox module, a `Partial`) stay differentiable leaves."""

    arrays: list[Array | None]
    others: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    digest: str = eqx.field(static=True)  # of its program when it was `read`, so that `jit` notices a change

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function, but got {function!r:.60}")
        leaves, self.structure = jax.tree.flatten(function)
        self.arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
        self.others = tuple(None if eqx.is_array(leaf) else _hashable(leaf) for leaf in leaves)
        self.digest = ""

    def __call__(self, *args: Any) -> Any:
        return self.rebuilt()(*args)

    def rebuilt(self) -> Callable[..., Any]:
        """The user's callable, holding these arrays."""
        leaves = [other if array is None else jnp.asarray(array) for array, other in zip(self.arrays, self.others)]
        return jax.tree.unflatten(self.structure, leaves)

    def fitted(self, name: str, *shapes: check.Shape) -> tuple[Function, check.Shape]:
        """This function `read` for float arguments of these shapes, and the shape that it then returns."""
        program = self.traced(name, *floats(*shapes))
        return self.read(program), program.out_avals[0].shape

    def traced(self, name: str, *examples: Any, result: Callable[[Any], Any] = jnp.asarray) -> ClosedJaxpr:
        """The `result` that it now computes from its own arrays and from arguments like these."""

        def call(own: list[Array | None], *args: Any) -> Any:
            return result(call_pure(name, replace(self, arrays=own).rebuilt(), *args))

        try:
            return jax.make_jaxpr(call)(self.arrays, *examples)
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                f"{name} cannot be traced by JAX: write it with jax.numpy, and with jnp.where in place of `if`"
            ) from error

    def read(self, program: ClosedJaxpr) -> Function:
        """This function, marked with its `traced` program. One that closes over tracers is `frozen`, or they'd leak."""
        return replace(self, digest=digest_of(program)) if check.known(program.consts) else self.frozen(program)

    def frozen(self, program: ClosedJaxpr) -> Function:
        """Its `traced` program, with every number that it read as a leaf. That serves only the current precision."""
        origin = (self.others, self.structure) if check.known(program.consts) else object()
        return Function("function", recorded(program, origin, self.arrays))


def floats(*shapes: check.Shape) -> list[jax.ShapeDtypeStruct]:
    """Examples of float arguments."""
    return [jax.ShapeDtypeStruct(shape, jnp.result_type(float)) for shape in shapes]


def _hashable(leaf: Any) -> Any:
    """`leaf`, or a function that calls it: a compiled program is looked up by its static parts' hash."""
    return (lambda *args: leaf(*args)) if callable(leaf) and type(leaf).__hash__ is None else leaf


class Varying(eqx.Module):
    """A coefficient that depends on time, read by the same rules as a constant one of its `shape`."""

    function: Function | Table  # or any other module of numbers that is called with a time
    name: str = eqx.field(static=True)
    shape: check.Shape = eqx.field(static=True)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __call__(self, t: ArrayLike) -> Array:
        value = jnp.asarray(self.function(jnp.asarray(t, float))).astype(float)
        return check.conform(f"{self.name}(t)", value, self.shape)


Coefficient = Array | Varying


def coefficient(name: str, value: Any) -> Coefficient:
    """`value` as a constant array, or as a function of time."""
    if isinstance(value, Varying):
        return value
    if isinstance(value, Table):
        return Varying(value, name, value.values.shape[1:])
    if not callable(value):
        return check.real(name, value)
    function, shape = Function(name, value).fitted(name, ())
    return Varying(function, name, shape)


def shaped(name: str, value: Coefficient, shape: check.Shape) -> Coefficient:
    """The coefficient `value` with this shape; see `validation.conform`."""
    if not isinstance(value, Varying):
        return check.conform(name, value, shape)
    value = replace(value, name=name, shape=shape)
    jax.eval_shape(value, 0.0)
    return value


def at(value: Coefficient, t: ArrayLike) -> Array:
    """The coefficient at one time."""
    return value(t) if isinstance(value, Varying) else jnp.asarray(value)


def along(value: Coefficient, times: Array) -> Array:
    """The coefficient at `times`, on a leading axis that has length 1 if it is constant."""
    return jax.vmap(value)(times) if isinstance(value, Varying) else value[None]


def varying_parts(*values: Any) -> list[Varying]:
    """The coefficients in these pytrees that depend on time."""
    leaves = jax.tree.leaves(values, is_leaf=lambda node: isinstance(node, Varying))
    return [leaf for leaf in leaves if isinstance(leaf, Varying)]


def varies(*values: Any) -> bool:
    """Whether any coefficient in these pytrees depends on time."""
    return bool(varying_parts(*values))
