"""A chunk of runs: the one function that every thread, device and cluster worker calls."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import sequential_vmap

from jaxlc.learning.course import ENGINES, Course
from jaxlc.learning.learner import Learner
from jaxlc.learning.loop import run
from jaxlc.learning.referee import Optimum
from jaxlc.learning.result import Result
from jaxlc.model.problem import Problem
from jaxlc.numerics.compiling import entry
from jaxlc.numerics.machine import cores
from jaxlc.numerics.random import Stream, is_typed_key
from jaxlc.studies.crew import run_with_crew
from jaxlc.studies.identity import SOURCE, fingerprint, is_built_in
from jaxlc.studies.programs import Program
from jaxlc.studies.result import FIELDS
from jaxlc.studies.settings import THREEFRY
from jaxlc.studies.task import Task

_DRAW = 2**32 - 1  # folded into a run's key for its `draw`


class Chunk(NamedTuple):
    """Consecutive runs from `first`: each of a result's `FIELDS`, and the index of the "engine", with a row a run."""

    first: int
    arrays: dict[str, np.ndarray]
    seconds: float = 0.0

    @property
    def stop(self) -> int:
        """The run after the last."""
        return self.first + len(self.arrays["code"])


class _Shape(NamedTuple):
    inputs: Any
    course: Course
    generator: str
    width: int


def _keys(words: Array, index: Array, generator: str) -> tuple[Array, Array]:
    """A run's key, and the key of its `draw`."""

    def folded(words: Array, index: Array) -> Array:
        return jax.random.fold_in(jax.random.wrap_key_data(words, impl=generator), index)

    if generator == THREEFRY:
        key = folded(words, index)
        return key, jax.random.fold_in(key, _DRAW)
    # Under `vmap`, JAX's rbg generators draw a whole batch from its first key, so a run would depend on its chunk.
    key = sequential_vmap(folded)(words, index)
    return key, Stream.of(key).keys(np.uint32(_DRAW), 0)


def _drawn(inputs: Any, index: Array, *, generator: str) -> tuple[Problem, Learner, Array, Optimum | None]:
    """The problem, learner, key and optimum of one run."""
    problem, learner, draw, words, optimum = inputs
    key, draw_key = _keys(words, index, generator)
    drawn = (problem, learner) if draw is None else draw(draw_key, problem, learner)
    return drawn[0], drawn[1], key, optimum if drawn[0] is problem else None


_drawn_alone = entry(_drawn, static=("generator",))


def _fields(result: Result) -> dict[str, Any]:
    return {name: getattr(result, name) for name in FIELDS} | {"engine": np.int8(ENGINES.index(result.engine))}


def _block(shape: _Shape, first: Array, *leaves: Array) -> dict[str, Array]:
    """The `shape.width` runs from `first`, side by side."""
    inputs = jax.tree.unflatten(shape.inputs, leaves)

    def one(index: Array) -> dict[str, Array]:
        problem, learner, key, optimum = _drawn(inputs, index, generator=shape.generator)
        return _fields(run(problem, learner, shape.course, key, optimum))

    if shape.width == 1:  # a `vmap` would turn branches into selects, for nothing
        return jax.tree.map(lambda value: value[None], one(first))
    return jax.vmap(one)(first + jnp.arange(shape.width, dtype=jnp.uint32))


class Job:
    """A task that is ready to run, `width` runs at a time."""

    def __init__(self, task: Task, optimum: Optimum | None, width: int) -> None:
        self.task, self.optimum, self.width = task, optimum, width
        self._inputs = task.problem, task.learner, task.draw, task.key, optimum
        leaves, structure = jax.tree.flatten(self._inputs)
        with task.settings.applied():
            self._leaves = [_canonical(leaf) for leaf in leaves]
        signature = tuple((leaf.shape, leaf.dtype) for leaf in (np.uint32(0), *self._leaves))
        self.program = Program(
            _block,
            _Shape(structure, task.course, task.generator, width),
            signature,
            task.settings,
            task.runs >= cores(),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (SOURCE, self.task, jax.device_get(self.optimum), self.width)

    def compiled(self, device: jax.Device) -> jax.stages.Compiled:
        """The executable for `device`, which all jobs of this structure share."""
        return self.program.compiled(device, self._name)

    def _name(self) -> str | None:
        described = self._inputs, self.task.course, self.task.generator, self.width
        return fingerprint(described, values=False) if is_built_in(described) else None

    def chunk(self, first: int, stop: int, device: jax.Device) -> Chunk:
        """The runs from `first` up to `stop`, computed on `device`."""
        compiled, start = self.compiled(device), time.perf_counter()
        with self.task.settings.applied():
            leaves = [x if isinstance(x, np.ndarray) else jax.device_put(x, device) for x in self._leaves]
            blocks = [_on_host(compiled(np.uint32(index), *leaves)) for index in range(first, stop, self.width)]
        arrays = {name: np.concatenate([block[name] for block in blocks])[: stop - first] for name in blocks[0]}
        return Chunk(first, arrays, time.perf_counter() - start)

    def chunk_with_crew(self, first: int, stop: int, members: int) -> Chunk:
        """`chunk` on a CPU, with each run shared among this many threads."""
        runs, start = [], time.perf_counter()
        with self.task.settings.applied():
            for index in np.arange(first, stop, dtype=np.uint32):
                problem, learner, key, optimum = _drawn_alone(self._inputs, index, generator=self.task.generator)
                runs.append(_fields(run_with_crew(problem, learner, self.task.course, key, optimum, members)))
        return Chunk(first, jax.tree.map(lambda *rows: np.stack(rows), *runs), time.perf_counter() - start)


def _canonical(leaf: Any) -> Any:
    """`leaf` as an array in JAX's precision, on the host if it was there."""
    if is_typed_key(leaf):
        return leaf
    leaf = np.asarray(leaf)
    return leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False)


def _on_host(block: dict[str, Array]) -> dict[str, np.ndarray]:
    return {name: np.asarray(value) for name, value in block.items()}


def _received(source: str, *arguments: Any) -> Job:
    if source != SOURCE:
        raise RuntimeError("a worker has another version of jaxlc than the study: install the same one everywhere")
    return Job(*arguments)
