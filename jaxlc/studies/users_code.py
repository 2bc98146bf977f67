"""What users' own code computes, which its source would not show: it may read globals and call other code."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlc.model.functions import floats
from jaxlc.model.problem import Problem
from jaxlc.numerics.compiling import fresh
from jaxlc.studies.chunks import Job
from jaxlc.studies.identity import digest, is_built_in
from jaxlc.studies.stated import USERS_CLASS, UsersFunction, stated, stated_digest
from jaxlc.studies.task import Task

_USERS_CALLBACK = re.compile(r"callback_func=(?!<function _error\.)")  # equinox's only raise errors


def with_current_classes(task: Task) -> Task:
    """`task`, marked with what the methods of the user's own classes compute now, if it has any.

    It then shares a compiled program with an earlier study only if no global that they read has changed since.
    """
    if not any(item is USERS_CLASS for item in stated((task.problem, task.learner))):
        return task
    untraced = _marked(task, object())  # a mark under which `jit` has kept nothing
    with untraced.settings.applied():
        return _marked(task, digest(_lowered(_whole_run(untraced))))


def _marked(task: Task, users_code: Hashable) -> Task:
    return task._replace(settings=task.settings._replace(users_code=users_code))


def _whole_run(task: Task) -> jax.stages.Traced:
    return Job(task, None, 1).program.traced()


def users_code_digest(task: Task) -> str | None:
    """A digest of the programs that JAX traces from the user's code in `task`, or None if there is none.

    A function is traced alone, so its digest outlasts changes to jaxlc. The methods of a class may be called from
    anywhere, so they are traced within a whole run.
    """
    with task.settings.applied():
        programs = _each_function(task)
        if programs is None:
            programs = [_text(_whole_run(task))]
    return digest(*programs) if programs else None


def _each_function(task: Task) -> list[str] | None:
    """The program of each of the user's functions, or None if some of the user's code cannot be traced alone."""
    items = list(stated((task.problem, task.learner)))
    functions = [item for item in items if isinstance(item, UsersFunction)]
    examples = _examples(task.problem)
    if any(item is USERS_CLASS for item in items) or any(role not in examples for role, _ in functions):
        return None
    programs = [_with_derivative(function, examples[role]) for role, function in functions]
    if is_built_in(task.draw):
        return programs
    drawing, drawn = _drawing(task)
    if any(item is USERS_CLASS for item in drawn) or _code_in(drawn) != _code_in(items):
        return None
    return [*programs, drawing, stated_digest(drawn)]


def _examples(problem: Problem) -> dict[str, list[Any]]:
    """The arguments that a function in each role takes."""
    number, state, action = floats((), (problem.n,), (problem.k,))
    return {
        "coefficient": [number],
        "sigmas": [number, state],
        "running": [number, state, action],
        "terminal": [state],
        "project": [action],
        "function": [action],
        "proximal": [action, number],
        "sampler": [_example_key()],
    }


def _example_key() -> Any:
    return jax.eval_shape(jax.random.key, 0)


def _with_derivative(function: Callable[..., Any], examples: list[Any]) -> str:
    """The function's program, and its derivative's too if that follows a custom rule."""

    def value(*arguments: Array) -> Array:
        return jnp.asarray(function(*arguments), float)

    traced = jax.jit(value).trace(*examples)
    text, equations = _text(traced), str(traced.jaxpr)
    for rule, jacobian in ("custom_jvp_call", jax.jacfwd), ("custom_vjp_call", jax.jacrev):
        if rule in equations:
            with contextlib.suppress(TypeError, ValueError):  # a study cannot differentiate it in this mode either
                text += _text(jax.jit(jacobian(value, range(len(examples)))).trace(*examples))
    return text


def _drawing(task: Task) -> tuple[str, list[Any]]:
    """The program of the user's `draw`, and what is stated in its result, with "drawn" for the program's outputs."""
    items: list[Any] = []

    def drawn_arrays(key: Array) -> list[Array]:
        assert task.draw is not None
        given = jax.tree.map(jnp.asarray, fresh(task.problem, task.learner))
        drawn = list(stated(task.draw(key, *given)))
        items.extend("drawn" if isinstance(item, jax.Array) else item for item in drawn)
        return [item for item in drawn if isinstance(item, jax.Array)]

    return _text(jax.jit(drawn_arrays).trace(_example_key())), items


def _code_in(items: list[Any]) -> list[Any]:
    functions = [item for item in items if isinstance(item, UsersFunction)]
    return [(role, function.others, function.structure) for role, function in functions]


def _text(traced: jax.stages.Traced) -> str:
    """`_lowered`, for a program that must show all that it computes."""
    if _USERS_CALLBACK.search(str(traced.jaxpr)):
        raise ValueError("out cannot be used with a JAX callback, since a change in it would go unnoticed on resuming")
    return _lowered(traced)


def _lowered(traced: jax.stages.Traced) -> str:
    """The program as text, with its constants and without its unused operations, as a CPU would run it."""
    return traced.lower(lowering_platforms=("cpu",)).as_text()
