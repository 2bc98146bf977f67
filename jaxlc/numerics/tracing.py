"""Users' functions as the programs that JAX traces from them.

`jit` knows a function by its identity. So it compiles again for each new lambda, and it does not notice when an old
function's globals or attributes have changed. Knowing a function by its program avoids both.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxlc.numerics.compiling import is_traced
from jaxlc.numerics.random import is_typed_key

T = TypeVar("T")
_PLAIN = (type(None), bool, int, float, complex, str, enum.Enum, np.dtype)
_PLACEMENT = ("sharding", "shardings", "layouts", "mesh")  # how the names of settings that change no value end
_DERIVATIVES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")  # the settings that hold custom rules
_CODE, _RULE = "code that cannot be compared", "a custom derivative"
_SUMMARIES: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


def with_closure(function: Callable[..., T], *examples: Any) -> Callable[..., T]:
    """`function`, for arguments like `examples`, as a pytree whose leaves are all the arrays that it closes over."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    program, results = emptied(closed), jax.tree.structure(shapes)

    def call(arrays: list[Array], *args: Any) -> T:
        return jax.tree.unflatten(results, jax.core.eval_jaxpr(program, arrays, *jax.tree.leaves(args)))

    return jax.tree_util.Partial(call, list(closed.consts))


def emptied(closed: ClosedJaxpr) -> Jaxpr:
    """The program without the arrays that it closes over. From JAX 0.11 it holds those, and would leak tracers."""
    return closed.jaxpr.with_consts([]) if hasattr(closed.jaxpr, "with_consts") else closed.jaxpr


def digest_of(program: Any) -> str:
    """A hash of a program's steps and of the numbers that it closes over, which must be known. Or of a part of one."""
    return _digest(_described(program))


def recorded(closed: ClosedJaxpr, origin: Hashable, first: Any) -> Callable[..., Array]:
    """A program with one result, and its `first` argument, as a pytree whose leaves are all the numbers that it reads.

    So programs of the same steps compile once. Two that hold Python code, such as a callback, are the same only if
    their `origin` is too. So are two with custom derivatives, if they may be differentiated.
    """
    program = emptied(closed)
    parts = list(_steps(program, _is_free))
    comparable = _CODE not in parts and not (_RULE in parts and is_traced())
    arrays = [np.array(array) if isinstance(array, np.ndarray) else array for array in closed.consts]
    free: list[Any] = [x for step in program.eqns for x in step.invars if _is_free(step, x)]
    numbers = [np.array(x.val, x.aval.dtype) for x in free]
    recording = _Recording(_digest(parts), None if comparable else origin, program)
    return jax.tree_util.Partial(recording, arrays, numbers, jax.tree.leaves(first))


@dataclasses.dataclass(frozen=True)
class _Recording:
    digest: str
    origin: Hashable
    program: Jaxpr = dataclasses.field(compare=False, repr=False)

    def __call__(self, arrays: list[Array], numbers: list[Array], *args: Any) -> Array:
        given = iter(numbers)

        def filled(step: JaxprEqn) -> JaxprEqn:
            return step.replace(invars=[Literal(next(given), x.aval) if _is_free(step, x) else x for x in step.invars])

        program = self.program.replace(eqns=list(map(filled, self.program.eqns)))
        return jax.core.eval_jaxpr(program, arrays, *jax.tree.leaves(args))[0]


def _is_free(step: JaxprEqn, operand: Any) -> bool:
    """Whether this operand is a float that XLA need not know. It does better with a known exponent."""
    kind = operand.aval
    return isinstance(operand, Literal) and step.primitive is not lax.pow_p and jnp.issubdtype(kind.dtype, jnp.floating)


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _described(value: Any) -> Iterator[str]:
    """A program, or a setting of one of its steps, in full."""
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, tuple | list):
        yield f"{len(value)} items"
        for item in value:
            yield from _described(item)
    elif isinstance(value, ClosedJaxpr | Jaxpr):
        yield from _summary(value)
    elif isinstance(value, np.ndarray | np.generic | jax.Array) and not isinstance(value, jax.core.Tracer):
        with jax.core.eval_context():
            numbers = jax.random.key_data(jnp.asarray(value)) if is_typed_key(value) else value
        yield f"{value.dtype} {value.shape} {hashlib.sha256(np.asarray(numbers).tobytes()).hexdigest()}"
    else:
        yield _CODE


def _summary(program: Any) -> list[str]:
    """A digest, and what it leaves out. It is remembered, since JAX reuses the programs of jitted functions."""
    if program not in _SUMMARIES:
        closed = isinstance(program, ClosedJaxpr)
        parts = [*_described(program.consts), *_steps(program.jaxpr)] if closed else list(_steps(program))
        _SUMMARIES[program] = [_digest(parts), *(gap for gap in (_CODE, _RULE) if gap in parts)]
    return _SUMMARIES[program]


def _steps(program: Jaxpr, left_out: Callable[[JaxprEqn, Any], bool] = lambda *_: False) -> Iterator[str]:
    names: dict[Any, int] = {}

    def defined(variables: list[Any]) -> str:
        names.update({variable: len(names) + index for index, variable in enumerate(variables)})
        return " ".join(variable.aval.str_short() for variable in variables)

    def used(operand: Any) -> Iterator[str]:
        if isinstance(operand, Literal):
            yield from _described((operand.aval.str_short(), operand.val))
        else:
            yield f"variable {names[operand]}"

    yield defined([*program.constvars, *program.invars])
    for step in program.eqns:
        yield f"{defined(step.outvars)} = {step.primitive.name}"
        for operand in step.invars:
            yield from [operand.aval.str_short()] if left_out(step, operand) else used(operand)
        for name, setting in step.params.items():
            if name in _DERIVATIVES:
                yield _RULE
            elif not name.endswith(_PLACEMENT):
                yield from _described((name, setting))
    yield "results"
    for operand in program.outvars:
        yield from used(operand)
