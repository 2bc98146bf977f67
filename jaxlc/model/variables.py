"""Everything that a call of a Python function could change: what its closure, globals and attributes lead to."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import os
import pickle
import random
import secrets
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

_MOST_OBJECTS = 4000  # that are visited, nearest first
_MOST_ITEMS = 256  # of one container that are followed: its last ones
_MOST_BYTES = 2**20  # in a NumPy array that is watched
_SEALED = {"jax", "jaxlib", "numpy", "pandas", "logging", "threading"}  # their objects hold none of a user's variables
_LIBRARIES = _SEALED | sys.stdlib_module_names | {"jaxlc", "equinox", "scipy", "flax", "optax", "chex", "diffrax"}
_ATOMS = (type(None), int, float, complex, str, bytes, np.generic)
_ENTROPY = (np.random.default_rng, np.random.RandomState, np.random.PCG64, random.Random, secrets, os.urandom)
_ENTROPY_IDS = frozenset(map(id, _ENTROPY))
_ALWAYS_FOLLOWED = ("__call__", "__getattr__", "__getitem__", "__next__")  # code calls these without naming them


class Store(NamedTuple):
    """Something that can change. `read` gives a shallow copy of its contents, which `write` puts back."""

    read: Callable[[], Any]
    write: Callable[[Any], None]


class Variables:
    """The stores that a function leads to, with what they held when they were found.

    Attributes:
        stores: attributes, globals, closure cells, containers and NumPy arrays.
        generators: NumPy's and Python's random generators, the global ones included.
        hidden: whether there is state that cannot be read, as in an iterator or a generator that is seeded afresh.
        foreign: whether there is an object of another installed package, such as a solver. Restoring its Python half
            could put that out of step with its compiled half.
        tracers: the ids of the JAX tracers among the objects.
    """

    def __init__(self, function: Any) -> None:
        self.stores: list[Store] = []
        self.generators = [
            _generator(np.random.get_state, np.random.set_state),
            _generator(random.getstate, random.setstate),
        ]
        self.hidden = self.foreign = False
        self.tracers: set[int] = set()
        self._names = set(_ALWAYS_FOLLOWED)  # those that the user's code mentions
        self._namespaces: list[Any] = []  # modules and classes, of which only the mentioned names are followed
        self._visit_all(function)
        self._found = self.contents()
        self._draws_found = self.draws()

    def contents(self) -> list[Any]:
        """What each store now holds."""
        return [store.read() for store in self.stores]

    def draws(self) -> list[bytes]:
        """The state of each random generator."""
        return [generator.read() for generator in self.generators]

    def changed(self) -> bool:
        """Whether any store or generator has."""
        return self.draws() != self._draws_found or not all(map(same_contents, self._found, self.contents()))

    def restore(self) -> None:
        """Undo every change."""
        for store, found in zip(self.stores + self.generators, self._found + self._draws_found):
            if not same_contents(found, store.read()):
                store.write(found)

    def _visit_all(self, function: Any) -> None:
        queue, seen = collections.deque([function]), dict[int, Any]()
        while queue and len(seen) < _MOST_OBJECTS:
            node = queue.popleft()
            if not isinstance(node, _ATOMS) and id(node) not in seen:
                seen[id(node)] = node
                queue.extend(self._visit(node))
            if not queue:
                mentioned = (space[name] for space in self._namespaces for name in self._names if name in space)
                queue.extend(node for node in mentioned if not isinstance(node, _ATOMS) and id(node) not in seen)

    def _visit(self, node: Any) -> Iterable[Any]:
        """Note what can change in `node`, and return the objects that it leads to."""
        self.hidden |= id(node) in _ENTROPY_IDS
        match node:
            case jax.core.Tracer():
                self.tracers.add(id(node))
            case types.FunctionType():
                return self._visit_function(node)
            case types.ModuleType() | type():
                return self._visit_namespace(node)
            case types.MethodType():
                return node.__func__, node.__self__
            case types.BuiltinFunctionType() | types.MethodWrapperType():
                self.hidden |= not _is_library(getattr(node, "__module__", None) or "builtins")
                return [node.__self__]
            case functools.partial():
                return node.func, node.args, node.keywords
            case property():
                return node.fget, node.fset
            case staticmethod() | classmethod():
                return [node.__func__]
            case types.CellType():
                self.stores.append(_attributes(node, ["cell_contents"]))
                return self.stores[-1].read().values()
            case np.ndarray() if node.flags.writeable and node.nbytes <= _MOST_BYTES:
                self.stores.append(Store(node.copy, functools.partial(np.copyto, node)))
                return node.ravel()[-_MOST_ITEMS:] if node.dtype == object else ()
            case np.random.Generator():
                return [node.bit_generator]
            case np.random.BitGenerator():
                self.generators.append(_generator(lambda: node.state, functools.partial(setattr, node, "state")))
            case np.random.RandomState():
                self.generators.append(_generator(functools.partial(node.get_state, legacy=False), node.set_state))
            case random.SystemRandom() | Iterator() if not isinstance(node, io.IOBase):
                self.hidden = True
                return self._visit_object(node)
            case random.Random():
                self.generators.append(_generator(node.getstate, node.setstate))
            case _:
                return self._visit_object(node)
        return ()

    def _visit_function(self, function: types.FunctionType) -> Iterable[Any]:
        found = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        if _is_library(function.__globals__.get("__name__")):
            return found
        names = _names_in(function.__code__)
        self._names |= names
        self.stores.append(_entries(function.__globals__, names))
        return [*found, vars(function), *self.stores[-1].read().values()]

    def _visit_namespace(self, node: types.ModuleType | type) -> Iterable[Any]:
        if isinstance(node, types.ModuleType):
            self._namespaces.append(vars(node))
            if not _is_library(vars(node).get("__name__")):
                self.stores.append(_entries(vars(node), self._names))
            return ()
        if _is_library(node.__module__):
            return ()
        self._namespaces.append(vars(node))
        self.stores.append(_attributes(node, self._names))
        return node.__bases__

    def _visit_object(self, node: Any) -> Iterable[Any]:
        kind = type(node)
        attributes = getattr(node, "__dict__", {})
        if kind.__module__.partition(".")[0] in _SEALED:
            return [attributes.get("__wrapped__")]
        self.foreign |= _is_installed(kind.__module__) and not _is_library(kind.__module__)
        found = [kind, *_items(node)[-_MOST_ITEMS:]]
        if isinstance(node, dict | list | set | collections.deque):
            self.stores.append(_container(node))
        if slots := _slots(kind):
            self.stores.append(_attributes(node, slots))
            found += self.stores[-1].read().values()
        if isinstance(node, eqx.Module):  # which is frozen
            return [*found, *attributes.values()]
        return [*found, attributes] if hasattr(node, "__dict__") else found


def same_contents(first: Any, second: Any) -> bool:
    """Whether two readings of a store hold the very same objects, or the same bytes."""
    if isinstance(first, np.ndarray):
        return first.tobytes() == second.tobytes()
    if isinstance(first, bytes):
        return first == second
    return list(map(id, _items(first))) == list(map(id, _items(second)))


def _items(node: Any) -> list[Any]:
    if isinstance(node, dict):
        return list(node.values())
    return list(node) if isinstance(node, list | tuple | set | frozenset | collections.deque) else []


def _is_library(module: str | None) -> bool:
    """Whether the module's code is known to keep nothing between calls that would change a result."""
    return str(module).partition(".")[0] in _LIBRARIES


def _is_installed(module: str) -> bool:
    path = str(getattr(sys.modules.get(module), "__file__", None))
    return "site-packages" in path or "dist-packages" in path


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that the code mentions, in its inner functions too."""
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return frozenset(code.co_names).union(*inner)


def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _generator(get_state: Callable[[], Any], set_state: Callable[[Any], None]) -> Store:
    return Store(lambda: pickle.dumps(get_state()), lambda state: set_state(pickle.loads(state)))


def _container(node: Any) -> Store:
    def write(contents: Any) -> None:
        node.clear()
        (node.update if isinstance(node, dict | set) else node.extend)(contents)

    return Store(lambda: dict(node) if isinstance(node, dict) else list(node), write)


def _entries(namespace: dict[str, Any], names: Iterable[str]) -> Store:
    """Those of a module's globals that have these names."""

    def read() -> dict[str, Any]:
        return {name: namespace[name] for name in names if name in namespace}

    def write(contents: dict[str, Any]) -> None:
        for name in read().keys() - contents.keys():
            del namespace[name]
        namespace.update(contents)

    return Store(read, write)


def _attributes(node: Any, names: Iterable[str]) -> Store:
    """Those of the attributes of a cell, of a class itself, or of an object with slots that have these names."""

    def read() -> dict[str, Any]:
        if isinstance(node, type):
            return {name: vars(node)[name] for name in names if name in vars(node)}
        contents = {}
        for name in names:
            with contextlib.suppress(AttributeError, ValueError):  # it is empty
                contents[name] = getattr(node, name)
        return contents

    def write(contents: dict[str, Any]) -> None:
        now = read()
        for name in now.keys() - contents.keys():
            delattr(node, name)
        for name, value in contents.items():
            if name not in now or now[name] is not value:
                setattr(node, name, value)

    return Store(read, write)
