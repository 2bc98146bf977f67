"""Feedback policies a = psi(t, x). Inside jaxlc they act on many states at once, held as columns."""

from __future__ import annotations

import abc
import functools
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlc.model import validation as check
from jaxlc.model.functions import Coefficient, Varying, at, coefficient, replace, shaped
from jaxlc.model.hamiltonian import best_action
from jaxlc.model.problem import Problem
from jaxlc.model.tables import interpolate
from jaxlc.numerics.compiling import entry
from jaxlc.numerics.dense import apply
from jaxlc.numerics.random import Stream, counters
from jaxlc.numerics.traits import Traits
from jaxlc.numerics.xla import stored


class Policy(eqx.Module):
    """A feedback law. `policy(t, x)` takes one state [n], or states [..., n]."""

    affine: ClassVar[bool] = False

    def __init_subclass__(cls, **settings: Any) -> None:
        """A subclass that acts in its own way is not taken for the affine policy that it inherits from."""
        super().__init_subclass__(**settings)
        if "act" in vars(cls) and "affine" not in vars(cls):
            cls.affine = False

    @abc.abstractmethod
    def act(self, t: Array, x: Array) -> Array:
        """The actions [k, m] at one time, for columns x [n, m]."""

    @property
    def states(self) -> int | None:
        """n, if the policy knows it."""
        return None

    @property
    def traits(self) -> Traits:
        """Those of the user's program that it runs, if any."""
        return Traits()

    @property
    def in_place(self) -> bool:
        """Whether it runs a loop of the user's; see `compiler_options`."""
        return self.traits.loops

    @property
    def feedback(self) -> AffinePolicy:
        """An `affine` policy as K x + offset."""
        raise TypeError(f"a {type(self).__name__} is not affine")

    def bound(self, problem: Problem) -> Policy:
        """This policy, checked against the problem that it is to be played on."""
        return self

    def for_steps(self, problem: Problem) -> Self:
        """This policy, to be asked only at the start of each of the problem's steps. It may tabulate itself there."""
        return self

    def __call__(self, t: ArrayLike, x: Any) -> Array:
        x = x if isinstance(x, jax.Array) else np.asarray(x, float)
        if self.states is not None and (x.shape[-1] if x.ndim else 1) != self.states:
            raise ValueError(f"x must have shape (..., {self.states}), but has shape {x.shape}")
        if np.ndim(t):
            raise ValueError(f"t must be one time, but has shape {np.shape(t)}: use jax.vmap for several")
        return _act_on_rows(self, t, x)


@functools.partial(entry, awaited=True)
def _act_on_rows(policy: Policy, t: Array, x: Array) -> Array:
    x = jnp.atleast_1d(x).astype(float)
    return policy.act(jnp.asarray(t, float), x.reshape(-1, x.shape[-1]).T).T.reshape(*x.shape[:-1], -1)


class AffinePolicy(Policy):
    """a = K(t) x + offset(t). On an LQ problem its cost is computed exactly.

    Args:
        K: [k, n], a function of t, or a table [nodes, k, n] that is interpolated linearly.
        offset: [k], a function of t, or a table [nodes, k].
        times: the tables' times [nodes]. If omitted, they span the horizon of the problem played, evenly.
    """

    affine: ClassVar[bool] = True
    K: Coefficient
    offset: Coefficient | None
    times: Array | None

    def __init__(self, K: Any, offset: Any = None, times: Any = None) -> None:
        K = coefficient("K", K)
        if K.ndim > (2 if isinstance(K, Varying) else 3):
            raise ValueError(f"K must have shape (k, n) or (nodes, k, n), but has shape {K.shape}")
        self.K = shaped("K", K, (1, *K.shape)) if K.ndim == 1 else K
        self.offset = None if offset is None else coefficient("offset", offset)
        self.times = None if times is None else check.real("times", times)
        if self.offset is not None and self.offset.ndim < 2 <= self.K.ndim:
            self.offset = shaped("offset", self.offset, self.K.shape[-2:-1])
        if self.times is not None and (self.times.ndim != 1 or len(self.times) < 2):
            raise ValueError(f"times must list at least two times, but has shape {self.times.shape}")
        if self.times is not None and check.known(self.times) and not np.all(np.diff(self.times) >= 0):
            raise ValueError("times must increase, or repeat where the policy jumps")
        if self.times is not None and any(len(table) != len(self.times) for table in self._tables()):
            found = [len(table) for table in self._tables()]
            raise ValueError(f"K and offset must have a row for each of the {len(self.times)} times, but have {found}")

    def _tables(self) -> list[Any]:
        return [value for value, rank in ((self.K, 3), (self.offset, 2)) if value is not None and value.ndim == rank]

    @property
    def states(self) -> int | None:
        return self.K.shape[-1] if self.K.ndim else None

    @property
    def feedback(self) -> AffinePolicy:
        return self

    def bound(self, problem: Problem) -> AffinePolicy:
        n, k, K, offset, times = problem.n, problem.k, self.K, self.offset, self.times
        if K.ndim < 3:
            K = shaped("K", K, (k, n))
        if K.shape[-2:] != (k, n):
            raise ValueError(f"K must have shape (nodes, {k}, {n}), but has shape {K.shape}")
        if offset is not None and offset.ndim < 2:
            offset = shaped("offset", offset, (k,))
        if offset is not None and (offset.ndim > 2 or offset.shape[-1] != k):
            raise ValueError(f"offset must have shape ({k},) or (nodes, {k}), but has shape {offset.shape}")
        if times is None and (nodes := {len(table) for table in self._tables()}):
            if len(nodes) > 1 or min(nodes) < 2 or nodes == {problem.steps}:
                raise ValueError(
                    f"K and offset must have rows from time 0 to the horizon, both included ({problem.steps + 1} rows "
                    f"on this grid), but have {' and '.join(map(str, nodes))}: pass times= to say when each row applies"
                )
            times = problem.horizon * np.linspace(0, 1, nodes.pop())
        return replace(self, K=K, offset=offset, times=times)

    def gains(self, t: ArrayLike, nearby: ArrayLike | None = None) -> tuple[Array, Array | None]:
        """K [k, n] and the offset [k], if there is one, at the time t. Functions are read `nearby`, if given."""

        def read(value: Any, rank: int) -> Array:
            if value.ndim <= rank:
                return at(value, t if nearby is None else nearby)
            if self.times is None:
                raise ValueError("an AffinePolicy with a table needs times= to be called outside a problem")
            return interpolate(self.times, value, t)

        return read(self.K, 2), None if self.offset is None else read(self.offset, 1)

    def act(self, t: Array, x: Array) -> Array:
        K, offset = self.gains(t)
        return apply(K, x) if offset is None else apply(K, x) + offset.reshape(-1, 1)


class Plan(Policy):
    """The policy that is greedy for a decoupling field Y = grad V of `problem`. `value` is V at the start, J*."""

    problem: Problem
    value: Array

    @abc.abstractmethod
    def costate(self, t: Array, x: Array) -> Array:
        """Y [n, m] at one time, for columns x [n, m]."""

    def price(self, t: Array, x: Array) -> Array:
        """What a unit of each action costs through the dynamics, [k, m]: B'Y."""
        return apply(stored(at(self.problem.dynamics.B, t).T), self.costate(t, x))

    def act(self, t: Array, x: Array) -> Array:
        return best_action(self.problem.cost, t, x, self.price(t, x))

    @property
    def states(self) -> int:
        return self.problem.n

    def bound(self, problem: Problem) -> Policy:
        if self.problem.dynamics.B.shape != problem.dynamics.B.shape:
            raise ValueError(
                f"policy was planned for {self.problem.n} states and {self.problem.k} actions, "
                f"but the problem has {problem.n} and {problem.k}"
            )
        return self


class Dithered(Policy):
    """A plan that acts on the price `trust @ price + scale @ N(0, I)`, drawn afresh at each step.

    Actions stay feasible, since only the price changes. The simulator supplies the draws. Called directly, the
    policy derives them from `stream`, t and x.
    """

    plan: Plan
    scale: Array  # [k, k]
    stream: Stream
    trust: Array | None = None  # [k, k]; I if omitted

    def perturbed(self, t: Array, x: Array, z: Array) -> Array:
        """The actions [k, m] under the standard normal draws z [k, m]."""
        price = self.plan.price(t, x) if self.trust is None else apply(self.trust, self.plan.price(t, x))
        return best_action(self.plan.problem.cost, t, x, price + apply(self.scale, z))

    def act(self, t: Array, x: Array) -> Array:
        def word(value: Array) -> Array:
            return lax.bitcast_convert_type(value.astype(jnp.float32), jnp.uint32)

        state = (word(x) * (2 * counters((len(x), 1)) + 1)).sum(0, keepdims=True, dtype=jnp.uint32)
        return self.perturbed(t, x, self.stream.branch(word(t)).normal(state, counters((self.plan.problem.k, 1))))

    @property
    def states(self) -> int:
        return self.plan.states

    def bound(self, problem: Problem) -> Policy:
        self.plan.bound(problem)
        return self

    def for_steps(self, problem: Problem) -> Self:
        return replace(self, plan=self.plan.for_steps(problem))
