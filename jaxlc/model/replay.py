"""Call a user's function again and again, to see whether it draws random numbers or remembers earlier calls.

Changing a variable is harmless in itself, as in counting, logging or caching. What matters is whether results follow.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxlc.model.variables import Variables, same_contents

T = TypeVar("T")
Arguments = tuple[Any, ...]

_ROUND = 7_207_200  # a multiple of most periods that a counter is divided by
_AGES = (8, 12, 19, 29, 44, 66, 99, 150, 300, 999, _ROUND - 1, _ROUND)  # numbers of calls that counters are moved to
_LONGEST = 300  # items that a growing list is given
_BLIND_CALLS = 300  # of a function whose state cannot be read

RANDOM = "draws random numbers from a NumPy or Python generator"
MEMORY = "has memory or randomness: for the same arguments, its result changes from one call to the next"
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


def replay(
    name: str, function: Callable[..., T], variables: Variables, probes: Sequence[Arguments], rewind: bool = True
) -> list[tuple[T, T]]:
    """Pairs of results that a pure function makes equal: for a probe as the first call, and as a later one.

    Args:
        name: the function's, for the error that is raised if it draws random numbers.
        function: what to call.
        variables: those that it can change. The caller restores them.
        probes: the arguments of each call.
        rewind: whether the variables may be written between calls, to undo some or to skip many.
    """
    firsts = []
    for probe in probes:
        if rewind:
            variables.restore()
        firsts.append(function(*probe))

    draws = variables.draws()  # the first call may have set things up, such as random weights
    calls = max(2 * len(probes), _BLIND_CALLS * variables.hidden)
    forwards = list(zip(firsts, probes))
    cases = itertools.cycle(forwards[::-1] + forwards)
    pairs = [(first, function(*probe)) for first, probe in itertools.islice(cases, calls)]
    if rewind:
        pairs += _after_many_calls(function, probes[0], itertools.cycle(forwards))
    if variables.draws() != draws:
        raise refusal(name, RANDOM)
    return pairs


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
    if isinstance(third, np.ndarray) and third.dtype.kind in "if" and first.shape == second.shape == third.shape:
        steady = (third != second) & np.isclose(third - second, second - first, atol=0)
        return np.where(steady, np.multiply(age, third - second, dtype=float), third).astype(third.dtype)
    if isinstance(third, int | float) and third != second and math.isclose(third - second, second - first):
        return age * (third - second)
    return third


def refusal(name: str, fault: str) -> ValueError:
    """The error for the function of this name, with the supported way."""
    return ValueError(f"{name} {fault}. {_POLICY_ADVICE if name == 'policy' else _FUNCTION_ADVICE}")
