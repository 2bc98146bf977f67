"""Coefficients that vary: diffrax's adaptive solvers, started afresh in each interval of the timeline.

Each interval has its own clock, from 0 at its end to 1 at its start, and its own units for the states. So neither a
late time nor the problem's units cost any digits, and no step can pass over a break.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.problem import Problem
from jaxlc.model.quadratic import homogeneous, terminal_weight
from jaxlc.model.timeline import inside, just_after, subdivided
from jaxlc.numerics.chebyshev import POINTS, through
from jaxlc.numerics.dense import apply
from jaxlc.planning.riccati_solvers.form import BLEW_UP, GAVE_UP, OVERFLOWED, SOLVED, Solution, reduced

MOST_STEPS = 2**14  # in one interval
_POLE = 1e4  # how far P must have fallen in an interval, for a solver's failure there to count as a blow-up


class _Progress(NamedTuple):
    P: Array
    outcome: Array
    stopped: Array


def by_integration(problem: Problem, edges: Array, implicit: bool) -> Solution:
    """The solution at the ends and middles of the intervals between `edges`."""

    def cross(later: _Progress, ends: tuple[Array, Array]) -> tuple[_Progress, tuple[Array, Array]]:
        def skip() -> tuple[_Progress, Array, Array]:
            return later, later.P, jnp.zeros(())

        busy = (ends[1] > ends[0]) & (later.outcome == SOLVED)
        earlier, middle, noise_cost = lax.cond(busy, lambda: _across(problem, later, *ends, implicit), skip)
        return earlier, (jnp.stack([earlier.P, middle]), noise_cost)

    G = terminal_weight(problem, problem.has_offset)
    last = _Progress(G, jnp.int32(SOLVED), jnp.full((), jnp.nan))
    first, (pairs, noise_costs) = lax.scan(jax.checkpoint(cross), last, (edges[:-1], edges[1:]), reverse=True)
    spoil = jnp.where(first.outcome == SOLVED, 1.0, jnp.nan)
    spoil = spoil if problem.timeline is None else problem.timeline.guarded(spoil)
    P = spoil * jnp.concatenate([pairs.reshape(-1, *G.shape), G[None]])

    def gains(t: Array, P: Array) -> Array:
        form = reduced(problem, t)
        K = -apply(form.gain, P)
        return K if form.K0 is None else K + form.K0

    K = jax.vmap(gains)(just_after(subdivided(edges, 2)), P)
    return Solution(P, K, spoil * noise_costs.sum(), first.outcome, first.stopped)


def _across(problem: Problem, later: _Progress, start: Array, end: Array, implicit: bool) -> tuple[Any, Array, Array]:
    """The progress at the `start` of an interval, P in its middle, and its int tr(C P) dt."""
    # A failed solve goes on through empty intervals, so that it cannot slow the others of a batch.
    length = jnp.where(later.outcome == SOLVED, end - start, 0.0)

    def coefficients(t: Array) -> Array:
        form = reduced(problem, t)
        C = homogeneous(problem, t, problem.has_offset).C
        return length * jnp.stack([form.A, apply(form.B, form.gain), form.Q, C])

    A, S, Q, C = jnp.moveaxis(jax.vmap(coefficients)(inside(end - length * POINTS.copy(), start, end)), 1, 0)
    size = lax.stop_gradient(_sizes(later.P, A, Q))
    ratios, products = (size[None, :] / size[:, None])[None], (size[:, None] * size[None, :])[None]
    noise_size = lax.stop_gradient(jnp.abs(C * products).max())
    noise_size = jnp.where(noise_size > 0, noise_size, 1.0)
    scaled = jnp.stack([A / ratios, S * products, Q / products, C * products / noise_size], axis=1)

    middle, (P, noise_cost), reached, solved = _solve(scaled, later.P / products[0], implicit)
    blew_up = jnp.diagonal(P).min() < -_POLE
    P = P * products[0]
    overflowed = ~(jnp.abs(P).max() < jnp.finfo(P.dtype).max ** 0.9)
    failure = jnp.where(blew_up, jnp.int32(BLEW_UP), jnp.where(overflowed, jnp.int32(OVERFLOWED), GAVE_UP))
    progress = _Progress(
        jnp.where(solved, P, 0.0),
        jnp.where(solved, SOLVED, failure),
        lax.stop_gradient(jnp.where(solved, jnp.nan, end - length * reached)),
    )
    return progress, jnp.where(solved, middle * products[0], 0.0), jnp.where(solved, noise_cost * noise_size, 0.0)


def _sizes(P: Array, A: Array, Q: Array) -> Array:
    """About the root of P's diagonal during an interval, given A and Q there, [points, p, p], times its length."""
    A = jnp.abs(A).max(0)
    memory = 1 / (1 + jnp.sqrt((A * A.T).sum()))  # the part of the interval for which a state feels a change
    own = jnp.abs(jnp.diagonal(P)) + memory * jnp.abs(jnp.diagonal(Q, axis1=1, axis2=2)).max(0)

    def pass_on(_: Any, squares: Array) -> Array:
        """A state that costs nothing itself takes its size from those that it moves."""
        return jnp.where(squares > 0, squares, apply((memory * A.T) ** 2, squares[:, None])[:, 0])

    squares = lax.fori_loop(0, len(P) - 1, pass_on, own)
    return jnp.sqrt(jnp.where(squares > 0, jnp.maximum(squares, 1e-30), 1.0))


def _solve(coefficients: Array, P: Array, implicit: bool) -> tuple[Array, tuple[Array, Array], Array, Array]:
    """From the clock's 0: P at 1/2, (P, int tr(C P)) where the solver stopped, that time, and whether it is 1."""
    import diffrax

    def slope(s: Any, y: tuple[Array, Array], coefficients: Array) -> tuple[Array, Array]:
        (A, S, Q, C), P = through(coefficients, s), y[0]
        half = apply(P, A - apply(S, P) / 2)
        return half + half.T + Q, (C * P).sum()

    tolerance = 1e-9 if P.dtype == jnp.float64 else 2e-6
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(slope),
            diffrax.Kvaerno5() if implicit else diffrax.Tsit5(),
            t0=0.0,
            t1=1.0,
            dt0=1.0,
            y0=(P, jnp.zeros(())),
            args=coefficients,
            saveat=diffrax.SaveAt(subs=[diffrax.SubSaveAt(ts=jnp.full(1, 0.5)), diffrax.SubSaveAt(t1=True)]),
            stepsize_controller=diffrax.PIDController(rtol=tolerance, atol=tolerance / 10, pcoeff=0.3, icoeff=0.4),
            max_steps=MOST_STEPS,
            throw=False,
        )
    times: Any = solution.ts
    (middle, _), last = jax.tree.map(lambda saved: saved[0], solution.ys)
    return middle, last, times[1][0], jnp.asarray(diffrax.is_successful(solution.result))
