"""Refuse users' functions that draw random numbers or remember earlier calls.

A function is traced once, or called on the host for all episodes in turn. Neither is right unless its result depends
on its arguments alone. Changing a variable is harmless in itself, as in counting, logging or caching. So a function
that changes one is called some more, to see whether its results follow. Those calls are then undone.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from jaxlc.model.variables import Variables, same_contents
from jaxlc.numerics.tracing import digest_of

T = TypeVar("T")
Arguments = tuple[Any, ...]

_ROUND = 7_207_200  # a multiple of most periods that a counter is divided by
_AGES = (8, 12, 19, 29, 44, 66, 99, 150, 300, 999, _ROUND - 1, _ROUND)  # numbers of calls that counters are moved to
_LONGEST = 300  # items that a growing list is given
_BLIND_CALLS = 300  # of a function whose state cannot be read
_BISECTIONS = 30
_TOLERANCE = 1e-3  # relative; a solver that warm-starts repeats its answer only so closely

_RANDOM = "draws random numbers from a NumPy or Python generator"
_MEMORY = "has memory or randomness: for the same arguments, its result changes from one call to the next"
_POLICY_ADVICE = """\
A policy must depend on t and x alone, since it is not called once for each step of each episode.
To run it as it is written, step through an episode yourself:

    environment = jaxlc.Environment(problem)
    state, observation = environment.reset(key)
    for _ in range(problem.steps):
        x, t = observation[:-1], observation[-1]
        state, observation, reward, done = environment.step(state, policy(t, x))

A sum, such as a PI controller's integral, can instead be one more state of the problem."""
_FUNCTION_ADVICE = """\
It is traced once, so it must depend on its arguments alone.
Draw from its key with jax.random if it is given one. Otherwise draw the numbers beforehand and look them up, as with
jnp.interp, or give the dynamics their noise through sigma and jumps."""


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
    variables.restore()
    _compare_traces(name, function, variables, tracers)
    if after_the_call.tracers <= variables.tracers:
        after_the_call.restore()
    return result


def _compare_traces(name: str, function: Callable[..., Any], variables: Variables, examples: Arguments) -> None:
    """Require that every call computes the same expression of its own arguments."""

    def results(*probes: Arguments) -> list[tuple[Any, Any]]:
        pairs = _replay(name, function, variables, probes)
        return [(_numbers(first), _numbers(later)) for first, later in pairs]

    program, shapes = jax.make_jaxpr(results, return_shape=True)(examples, examples)
    expressions = jax.tree.unflatten(jax.tree.structure(shapes), _expressions(program))
    if any(first != later for first, later in expressions):
        raise _refusal(name, _MEMORY)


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


def require_pure_on_host(policy: Callable[[float, np.ndarray], Any], horizon: float, centre: np.ndarray) -> None:
    """Refuse a policy that JAX cannot trace, if it shows randomness or memory at states near and far from `centre`."""
    size = np.where(centre == 0, 1.0, np.abs(centre))
    directions = [size, *np.diag(size)[:8]]
    states = [centre + sign * reach * way for reach in (0.1, 3.0, 1e3) for way in directions for sign in (1, -1)]
    probes = list(zip(np.linspace(0, horizon, len(states), endpoint=False).tolist(), states))
    variables = Variables(policy)

    def action(t: float, x: np.ndarray) -> np.ndarray:
        try:
            return np.array(policy(t, x.copy()), float).ravel()
        except Exception:  # the policy need not be defined so far from where the state goes
            return np.array([np.nan])

    with warnings.catch_warnings(action="ignore"), jax.core.eval_context():
        pairs = _replay("policy", action, variables, probes)
        sizes = [np.abs(first).max() for first, _ in pairs if np.isfinite(first).all()]
        typical = np.median(sizes) if sizes else 0.0
        try:
            for t, x in probes:
                action(t, x)
            for way in directions if variables.changed() else ():
                pairs += _hysteresis(action, horizon / 2, centre - 1e3 * way, centre + 1e3 * way)
        finally:
            variables.restore()
    if any(np.abs(first - later).max() > _TOLERANCE * max(typical, np.abs(first).max()) for first, later in pairs):
        raise _refusal("policy", _MEMORY)


def _hysteresis(
    action: Callable[[float, np.ndarray], np.ndarray], t: float, low: np.ndarray, high: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of actions at one state, reached from either side. Bisection closes in on where the action switches."""
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        below, rising, above, falling = (action(t, x) for x in (low, middle, high, middle))
        yield rising, falling
        switches_below = np.abs(rising - below).max() > np.abs(above - rising).max()
        low, high = (low, middle) if switches_below else (middle, high)


def _replay(
    name: str, function: Callable[..., T], variables: Variables, probes: Sequence[Arguments]
) -> list[tuple[T, T]]:
    """Pairs of results that a pure function makes equal: for a probe as the first call, and as a later one."""
    try:
        firsts = []
        for probe in probes:
            firsts.append(function(*probe))
            variables.restore()

        function(*probes[0])  # which may set things up, such as random weights
        draws = variables.draws()
        calls = _BLIND_CALLS if variables.hidden else 2 * len(probes)
        cases = itertools.cycle(zip(firsts, probes))
        pairs = [(first, function(*probe)) for first, probe in itertools.islice(cases, calls)]
        pairs += _after_many_calls(function, probes[0], cases)
        if variables.draws() != draws:
            raise _refusal(name, _RANDOM)
        return pairs
    finally:
        variables.restore()


def _after_many_calls(
    function: Callable[..., T], probe: Arguments, cases: Iterator[tuple[T, Arguments]]
) -> Iterator[tuple[T, T]]:
    """More pairs, with the counters and growing lists moved on as if the function had been called many times."""
    variables = Variables(function)
    readings = []
    for _ in range(3):
        function(*probe)
        readings.append(variables.contents())
    moving = [
        (store, history) for store, *history in zip(variables.stores, *readings) if not same_contents(*history[1:])
    ]
    for age, (first, arguments) in zip(_AGES if moving else (), cases):
        for store, history in moving:
            store.write(_aged(age, *history))
        try:
            yield first, function(*arguments)
        except (IndexError, KeyError):  # a log has run out of room
            return


def _aged(age: int, first: Any, second: Any, third: Any) -> Any:
    """What a variable holds after `age` calls, if it grows steadily through these three values. Else the last."""
    if third is second or not type(first) is type(second) is type(third):
        return third
    if isinstance(third, dict):
        return {key: _aged(age, first.get(key), second.get(key), value) for key, value in third.items()}
    if isinstance(third, list) and len(first) == len(second) == len(third):
        return [_aged(age, *values) for values in zip(first, second, third)]
    if isinstance(third, list):
        return third + third[len(second) :] * min(age, _LONGEST)
    if isinstance(third, int | float) and third != second and math.isclose(third - second, second - first):
        return age * (third - second)
    return third


def _refusal(name: str, fault: str) -> ValueError:
    return ValueError(f"{name} {fault}. {_POLICY_ADVICE if name == 'policy' else _FUNCTION_ADVICE}")
