"""A policy that is given deviations from a centre, for a problem that has been `centred`."""

from __future__ import annotations

from typing import Any, Self, overload

from jax import Array

from jaxlc.model.centre import translated
from jaxlc.model.functions import replace, varies
from jaxlc.model.policies import AffinePolicy, Dithered, Plan, Policy
from jaxlc.model.problem import Problem
from jaxlc.numerics.traits import Traits


@overload
def on_deviations(policy: Plan, centre: Array | None) -> Plan: ...
@overload
def on_deviations(policy: Policy, centre: Array | None) -> Policy: ...
def on_deviations(policy: Policy, centre: Array | None) -> Policy:
    """The bound `policy`, as a function of x - centre."""
    if centre is None:
        return policy
    if type(policy) is Dithered:
        return replace(policy, plan=on_deviations(policy.plan, centre))
    if isinstance(policy, Plan):
        return _MovedPlan(translated(policy.problem, centre), policy.value, policy, centre)
    return _Moved(policy, centre)


class _Moving:
    """What both wrappers do with the `inner` policy."""

    inner: Any
    centre: Array

    def act(self, t: Array, x: Array) -> Array:
        return self.inner.act(t, x + self.centre[:, None])

    @property
    def affine(self) -> bool:
        return self.inner.affine and not varies(self.inner.feedback)

    @property
    def feedback(self) -> AffinePolicy:
        feedback = self.inner.feedback
        pushed = (feedback.K * self.centre.reshape((1,) * (feedback.K.ndim - 1) + (-1,))).sum(-1)
        if feedback.offset is not None:
            rank = max(pushed.ndim, feedback.offset.ndim)
            pushed = sum(part if part.ndim == rank else part[None] for part in (pushed, feedback.offset))
        return replace(feedback, offset=pushed)

    @property
    def traits(self) -> Traits:
        return self.inner.traits

    @property
    def traceable(self) -> bool:
        return getattr(self.inner, "traceable", True)

    def for_steps(self, problem: Problem) -> Self:
        return replace(self, inner=self.inner.for_steps(problem))  # type: ignore[type-var]


class _Moved(_Moving, Policy):  # type: ignore[misc, override]
    inner: Policy
    centre: Array


class _MovedPlan(_Moving, Plan):  # type: ignore[misc, override]
    inner: Plan
    centre: Array

    def costate(self, t: Array, x: Array) -> Array:
        return self.inner.costate(t, x + self.centre[:, None])

    def price(self, t: Array, x: Array) -> Array:
        return self.inner.price(t, x + self.centre[:, None])
