"""Iterative solvers for many small problems at once, run to rounding error and differentiated implicitly."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.columns import ratio, total
from jaxlc.numerics.xla import stored

Map = Callable[[Array], Array]
Prox = Callable[[Array, Array], Array]  # (price, d) -> argmin_a price'a + sum_i d_i a_i^2 / 2 + h(a)

_NEWTON_STEPS = 24  # after these, every other step of a root search bisects
_ROOT_STEPS = 300
MOST_STEPS = 200_000


def root(residual: Map, low: Array, high: Array, start: Array) -> Array:
    """Where each entry of an increasing, dimensionless `residual` crosses 0, by Newton's method in a bracket."""
    eps = 4 * jnp.finfo(start.dtype).eps
    low, high, start = jnp.broadcast_arrays(*lax.stop_gradient((low, high, start)))

    def solve(residual: Map, start: Array) -> Array:
        def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            count, (x, low, high, _) = carry
            y, slope = stored(jax.jvp(residual, (x,), (jnp.ones_like(x),)))  # two roundings of y could disagree
            low, high, newton = jnp.where(y < 0, x, low), jnp.where(y < 0, high, x), x - y / slope
            close = eps / 2 * jnp.abs(x)
            busy = (jnp.abs(y) > eps) & (high - low > close) & ~((jnp.abs(newton - x) <= close) & (slope < jnp.inf))
            trusted = (low < newton) & (newton <= high) & (newton != x) & ((count < _NEWTON_STEPS) | (count % 2 == 0))
            middle = jnp.where((low > 0) & (high > 8 * low), jnp.sqrt(low) * jnp.sqrt(high), (low + high) / 2)
            x = jnp.where(busy, jnp.where(trusted, newton, middle), x)
            return count + 1, jnp.stack([x, low, high, busy.astype(x.dtype)])

        first = jnp.int32(0), jnp.stack([start, low, high, jnp.ones_like(start)])
        return lax.while_loop(lambda carry: (carry[0] < _ROOT_STEPS) & jnp.any(carry[1][3] > 0), step, first)[1][0]

    return lax.custom_root(residual, start, solve, lambda linear, y: ratio(y, linear(jnp.ones_like(y))))


class _Descent(NamedTuple):
    """Columns [k, m], then one number a column, [1, m]."""

    a: Array
    ahead: Array  # a plus momentum, where the next gradient is taken
    stiffness: Array  # the step is 1 / (stiffness * metric)
    run: Array  # steps since the momentum was last dropped
    stalls: Array  # restarts near the end, each of which widens the tolerance, so that rounding cannot cycle
    refusals: Array
    busy: Array


def descend(
    gradient: Map, prox: Prox, start: Array, metric: Array, *, adaptive: bool, steps: Array | int = MOST_STEPS
) -> Array:
    """The minimisers [k, m] of f + h, by accelerated proximal gradient steps with restarts.

    Args:
        gradient: of the smooth f, for columns; NaN outside its domain.
        prox: of h.
        start: [k, m].
        metric: a diagonal, [k, 1] or [1, 1], that bounds the Hessian of f. With `adaptive` only its shape matters,
            and each column finds its own multiple by backtracking.
        steps: at most this many.
    """
    eps = jnp.finfo(start.dtype).eps

    def step(carry: tuple[Array, _Descent]) -> tuple[Array, _Descent]:
        count, state = carry
        d, slope = state.stiffness * metric if adaptive else metric, gradient(state.ahead)
        a = jnp.where(state.busy, prox(slope - d * state.ahead, d), state.a)
        move, stride = a - state.ahead, a - state.a
        moved = total(d * move**2)
        noise = total(d * a**2 + jnp.where(move == 0, 0.0, ratio(slope**2, d)))
        unsettled = moved + total(d * stride**2) > (eps * (2 + state.stalls / 2)) ** 2 * noise
        near = moved < eps * noise
        # Rounding can also swing a column to and fro, which its momentum would keep up for ever.
        restart = (total(d * move * stride) < 0) | near & (total(d * (state.ahead - state.a) * stride) < 0)
        run = jnp.where(restart, 0.0, state.run + 1)
        stalls = state.stalls + jnp.where(restart & near, 1.0, 0.0)
        taken = state._replace(
            a=a, ahead=a + run / (run + 3) * stride, run=run, stalls=stalls, busy=state.busy & unsettled
        )
        if not adaptive:
            return count + 1, taken
        # Lengthen the step, ever more timidly, until it meets more curvature than it allows for.
        bend = total((gradient(a) - slope) * move)
        shrink = jnp.where(bend <= 1e-3 * moved, 0.5, 0.9) ** (1 / (1 + (state.refusals / 6) ** 3))
        outside = ~jnp.isfinite(total(slope))
        refused = state._replace(
            ahead=jnp.where(outside, state.a, state.ahead),
            stiffness=state.stiffness * jnp.fmax(2.0, jnp.fmin(bend / moved, 16.0)),
            run=jnp.where(outside, 0.0, state.run),
            refusals=state.refusals + 1,
            busy=state.busy & ((state.run > 0) | ~outside) & (state.stiffness < jnp.inf),
        )
        accepted = functools.partial(jnp.where, (bend <= moved + 4 * eps * jnp.sqrt(moved * noise)) | ~state.busy)
        longer = taken._replace(stiffness=state.stiffness * jnp.where(state.busy, shrink, 1.0))
        return count + 1, jax.tree.map(accepted, longer, refused)

    zero = jnp.zeros_like(start[:1])
    first = jnp.int32(0), _Descent(start, start, zero + 1, zero, zero, zero, zero == 0)
    return lax.while_loop(lambda carry: (carry[0] < steps) & carry[1].busy.any(), step, first)[1].a


def fixed_point(gradient: Map, prox: Prox, start: Array, metric: Array, solve: Map) -> Array:
    """`solve(start)`, which minimises f + h, with the derivative that its optimality condition implies."""
    metric = lax.stop_gradient(metric)
    return lax.custom_root(
        lambda a: a - prox(gradient(a) - metric * a, metric), start, lambda _, a: solve(a), _solve_columns
    )


def _solve_columns(linear: Map, y: Array) -> Array:
    """x [k, m] with linear(x) = y, for a map that acts on each column separately."""
    basis = jnp.broadcast_to(jnp.eye(len(y))[:, :, None], (len(y), *y.shape))
    return jnp.linalg.solve(jax.vmap(linear)(basis).T, y.T[:, :, None])[:, :, 0].T
