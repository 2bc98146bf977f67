"""Costs by simulation, for the policies and problems that have no closed form."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.evaluation import walk as walking
from jaxlc.evaluation.cells import cells_of, segments_of
from jaxlc.evaluation.estimate import Estimate
from jaxlc.evaluation.importance import powers, unseen_error
from jaxlc.evaluation.policy_times import is_gentle, policy_timelines
from jaxlc.evaluation.refinement import Refinement
from jaxlc.evaluation.surrogate import Surrogate
from jaxlc.evaluation.transition import OpenLoop, open_loop, transition
from jaxlc.model import validation as check
from jaxlc.model.policies import Policy
from jaxlc.model.problem import Problem
from jaxlc.numerics.compiling import entry
from jaxlc.numerics.dense import matmul
from jaxlc.numerics.loops import LONGEST, bounded_loop
from jaxlc.numerics.random import Stream, counters
from jaxlc.numerics.tracing import with_closure
from jaxlc.simulation.noise import with_fixed_odds

PRECISION = 1e-3  # the standard error to aim for, relative to the cost

_WORK = 1e8  # path steps times the root of n, past which no more episodes are started by default
_ROOMS = (1024, 2**15)  # for a policy's breaks: the first, and outside `jit` the second if that is too little
_CELLS = LONGEST // 8  # in a segment, at most, so that each can be halved three times


class _Kernel(NamedTuple):
    """The walk's parts, as pytrees that hold every array they use, so that a derivative can reach those."""

    cells: Array  # how many there are
    begin: Callable[..., Any]
    prepare: Callable[..., Any]
    step: Callable[..., Any]
    totals: Callable[..., Any]
    modes: Callable[..., Any]


class _Rules(NamedTuple):
    """What is fixed before any path is drawn."""

    n: int
    tile: int
    episodes: int | None
    work: float
    segments: int  # runs of equally many steps, at whose ends the surrogate is fitted
    order: int  # of the bias, in the step


class _Tally(NamedTuple):
    """Progress. Tile 0 is redrawn with ever shorter steps until they are short enough, and then fits the surrogate."""

    tile: Array
    parts: Array  # double steps in a cell
    refinement: Refinement
    surrogate: Surrogate
    sums: Array  # of the products of the `_rows`
    powers: Array  # of the jumps' surplus


def sampled_cost(
    problem: Problem, policy: Policy, key: Array, *, episodes: int | None = None, in_place: bool = False
) -> Estimate:
    """The continuous-time cost of a bound policy, whatever the problem's own `steps` and `scheme`.

    The step is halved until doing so barely matters, and the last change is extrapolated. Episodes are added until
    the standard error is 0.1% of the cost or the work reaches its limit, unless `episodes` says how many to take.
    An action that is not allowed, or a state that overflows, gives an infinite cost with a standard error of 0.

    Raises:
        ValueError: the shortest step is too long to tell the cost. Under `jit` the cost is then NaN.
    """
    gentle = is_gentle(problem, policy, in_place=in_place)
    for room in (0,) if check.known(gentle) and gentle else [max(room, problem.steps) for room in _ROOMS]:
        cost, complete = _sampled(problem, policy, key, episodes=episodes, room=room, in_place=in_place)
        if not check.known(cost) or not math.isnan(cost.mean):
            return cost
        if complete:
            raise ValueError(
                "the cost cannot be simulated: the system moves too fast under this policy for about 100,000 steps "
                "to follow it. Lower the policy's gain, leave out the fastest modes, or shorten the horizon"
            )
    raise ValueError(
        "the cost cannot be simulated: the policy, or a traced coefficient, jumps or turns too often over the horizon. "
        "Give the problem at least as many steps as there are such changes"
    )


@functools.partial(entry, static=("episodes", "room"), side_by_side=True)
def _sampled(
    problem: Problem, policy: Policy, key: Array, *, episodes: int | None, room: int
) -> tuple[Estimate, Array]:
    """The cost, and whether every time at which the policy or the problem changes was found."""
    problem = with_fixed_odds(problem)
    traceable, controlled = getattr(policy, "traceable", True), problem.dynamics.controlled
    timelines = policy_timelines(problem, policy, room)
    cells = cells_of(problem, 40 if controlled else 3, timelines)
    rules = _Rules(
        n=problem.n,
        tile=1024 if traceable else 256,
        episodes=episodes,
        work=_WORK if traceable else _WORK / 200,
        segments=max(len(segments_of(problem)) - 1, -(-len(cells.widths) // _CELLS)),
        order=1 if controlled else 2,
    )
    stream, numbers, even = Stream.of(key), counters((rules.tile,)), problem.timeline is None and not timelines

    def begin(tile: Array) -> walking.Walk:
        return walking.begin(problem, stream.branch(0).branch(tile), numbers)

    def stride(index: Array, parts: Array) -> walking.Stride:
        cell, part = jnp.divmod(index, parts)
        dt = cells.widths[cell] / (2 * parts.astype(float))
        share = 1 / (2 * cells.number * parts).astype(float)
        return walking.Stride(cells.starts[cell] + 2 * dt * part.astype(float), dt, share, None)

    def prepare(index: Array, parts: Array) -> Any:
        """The transition of every step in the segment that begins here, if they all have the same."""
        return transition(problem, *stride(index, parts)[:2]) if even else None

    def step(walk: walking.Walk, scheme: Any, quadratic: Surrogate, names: tuple[Array, ...]) -> walking.Walk:
        tile, index, parts = names
        own, current = stream.branch(1).branch(tile).branch(index), stride(index, parts)._replace(scheme=scheme)
        return walking.double_step(problem, policy, own, numbers, quadratic, current, walk)

    def modes(parts: Array) -> OpenLoop:
        return open_loop(problem, cells.widths.max() / (2 * parts.astype(float)))

    zero = jnp.int32(0)
    opened, prepared = with_closure(begin, zero), with_closure(prepare, zero, zero)
    walk, quadratic = jax.eval_shape(opened, zero), Surrogate.zero(1, problem.n).at(zero, jnp.zeros(()))
    stepped = with_closure(step, walk, jax.eval_shape(prepared, zero, zero), quadratic, (zero,) * 3)
    totals = with_closure(lambda walk: walking.totals(problem, walk), walk)
    count = jnp.where(cells.complete, cells.number, 0)
    kernel = _Kernel(count, opened, prepared, stepped, totals, with_closure(modes, zero))
    known = jnp.where(cells.complete, 1.0, jnp.nan)
    return Estimate(*(known * part for part in _estimate(kernel, rules))), cells.complete


def _walk(kernel: _Kernel, rules: _Rules, tally: _Tally, tile: Array, smooth: bool) -> tuple[walking.Walk, Any]:
    """A tile's walk at the horizon, and what the surrogate is fitted to. Only a `smooth` one can be differentiated."""
    each, rest = jnp.divmod(kernel.cells * tally.parts, rules.segments)

    def cross(walk: walking.Walk, segment: Array) -> tuple[walking.Walk, Any]:
        first, count = segment * each + jnp.minimum(segment, rest), jnp.where(segment < rest, each + 1, each)
        prepared = kernel.prepare(first, tally.parts)

        def step(index: Array, walk: walking.Walk) -> walking.Walk:
            quadratic = tally.surrogate.at(segment, (index.astype(float) + 0.75) / count.astype(float))
            return kernel.step(walk, prepared, quadratic, (tile, first + jnp.minimum(index, count - 1), tally.parts))

        walk = bounded_loop(count, step, walk) if smooth else lax.fori_loop(jnp.int32(0), count, step, walk)
        return walk, (*walk.fine, walk.noise)

    segments = jnp.arange(rules.segments, dtype=jnp.int32)
    return lax.scan(jax.checkpoint(cross) if smooth else cross, kernel.begin(tile), segments)


def _rows(kernel: _Kernel, rules: _Rules, tally: _Tally, tile: Array, walk: walking.Walk) -> Array:
    """Each episode's 1, the control variates and the cost, [.., m]; 0 for episodes past the last.

    They are weighted. The cost is extrapolated, and measured from tile 0's mean and in units of its scale.
    """
    fine, coarse = kernel.totals(walk)
    cost = fine + (fine - coarse) / (2**rules.order - 1) - tally.refinement.mean
    weight = walk.weight[None]
    weighted = weight * jnp.concatenate([walk.variates, cost[None]]) / tally.refinement.scale
    rows = jnp.concatenate([jnp.ones_like(weight), weight - 1, weighted])
    if rules.episodes is None:
        return rows
    whole, rest = divmod(rules.episodes, rules.tile)
    return jnp.where((tile <= whole) | (jnp.arange(rules.tile) < rest)[None], rows, 0.0)


def _regressed(tally: _Tally) -> tuple[Estimate, Array]:
    """The regression estimate so far with its sampling error, and the coefficient of each row but the first."""
    size = jnp.maximum(tally.sums[0, 0], 2.0)
    means = tally.sums[0, 1:] / size
    covariance = tally.sums[1:, 1:] / size - means[:, None] * means[None, :]
    spreads = jnp.sqrt(jnp.maximum(jnp.diagonal(covariance)[:-1], 0.0))

    # Too few episodes would fit their own noise, and a control variate that barely moves is rounding error.
    inverse = jnp.where((spreads > 1e-6) & (size >= 256), 1 / jnp.maximum(spreads, 1e-6), 0.0)
    correlation = covariance[:-1, :-1] * inverse[:, None] * inverse[None, :] + 1e-4 * jnp.eye(len(spreads))
    slopes = inverse * jnp.linalg.solve(correlation, inverse * covariance[:-1, -1])
    residual = jnp.append(-slopes, 1.0)
    variance = jnp.maximum(matmul(residual, matmul(covariance, residual)), 0.0) / (size - 1)
    mean = tally.refinement.mean + tally.refinement.scale * matmul(residual, means)
    unseen = unseen_error(jnp.maximum(jnp.abs(mean), tally.refinement.scale), tally.powers)
    return Estimate(mean, jnp.hypot(tally.refinement.scale * jnp.sqrt(variance), unseen)), residual


def _summary(tally: _Tally) -> Estimate:
    """The estimate, whose standard error includes what may be left of the step's bias."""
    (mean, stderr), first = _regressed(tally)[0], tally.refinement.mean
    finite, unknown = jnp.isfinite(mean), jnp.isnan(first)
    mean = jnp.where(finite, mean, jnp.where(unknown, jnp.nan, jnp.inf))
    return Estimate(mean, jnp.where(finite, jnp.hypot(stderr, tally.refinement.bias), jnp.where(unknown, jnp.nan, 0.0)))


def _tally(kernel: _Kernel, rules: _Rules) -> _Tally:
    """Choose the step, then add tiles."""

    def refine(tally: _Tally, walk: walking.Walk, record: Any, modes: OpenLoop) -> _Tally:
        costs, strides = kernel.totals(walk), kernel.cells * tally.parts
        last = (2 * strides > LONGEST * rules.segments) | (strides == 0)
        refinement = tally.refinement.after(walk, costs, strides, rules.order, modes, last)
        return tally._replace(
            tile=refinement.done.astype(jnp.int32),
            parts=jnp.where(refinement.done, tally.parts, 2 * tally.parts),
            refinement=refinement,
            surrogate=Surrogate.fit(costs[0], walk.weight, *record),
        )

    def add(tally: _Tally, walk: walking.Walk, *_: Any) -> _Tally:
        rows = _rows(kernel, rules, tally, tally.tile, walk)
        sums, surplus = matmul(rows, rows.T), powers(walk.weight * walk.surplus, rows[0])
        return tally._replace(tile=tally.tile + 1, sums=tally.sums + sums, powers=tally.powers + surplus)

    def unfinished(tally: _Tally) -> Array:
        (mean, stderr), done = _regressed(tally)[0], tally.tile - 1
        if rules.episodes is not None:
            more = done < -(-rules.episodes // rules.tile)
        else:
            work = done.astype(float) * (kernel.cells * tally.parts).astype(float) * (2.0 * rules.tile * rules.n**0.5)
            # A few tiles may have missed the rare costly paths, so they must show a smaller error than many.
            aim = PRECISION * jnp.minimum(done.astype(float) / 16, 1.0)
            more = (work < rules.work) & ((done == 0) | (stderr > aim * jnp.abs(mean)))
        return (tally.tile == 0) | (more & jnp.isfinite(mean))

    def proceed(tally: _Tally) -> _Tally:
        walk, record = _walk(kernel, rules, tally, tally.tile, smooth=False)
        return lax.cond(tally.tile == 0, refine, add, tally, walk, record, kernel.modes(tally.parts))

    sums, surrogate = jnp.zeros((walking.VARIATES + 3,) * 2), Surrogate.zero(rules.segments, rules.n)
    first = _Tally(jnp.int32(0), jnp.int32(1), Refinement.first(), surrogate, sums, jnp.zeros(4))
    return lax.while_loop(unfinished, proceed, first)


@eqx.filter_custom_vjp
def _estimate(kernel: _Kernel, rules: _Rules) -> Estimate:
    return _summary(_tally(kernel, rules))


@_estimate.def_fwd
def _estimate_forward(_: Any, kernel: _Kernel, rules: _Rules) -> tuple[Estimate, _Tally]:
    tally = _tally(kernel, rules)
    return _summary(tally), tally


@_estimate.def_bwd
def _estimate_backward(tally: _Tally, cotangent: Estimate, perturbed: Any, kernel: _Kernel, rules: _Rules) -> Any:
    """The mean's pathwise derivative over the same tiles, one at a time, with the step and the regression fixed."""
    moving, fixed = eqx.partition(kernel, perturbed)
    pull = 0.0 if cotangent.mean is None else cotangent.mean
    coefficients = _regressed(tally)[1] * tally.refinement.scale / tally.sums[0, 0] * pull

    def share(moving: Any, tile: Array) -> Array:
        kernel = eqx.combine(moving, fixed)
        walk = _walk(kernel, rules, tally, tile, smooth=True)[0]
        return matmul(coefficients, _rows(kernel, rules, tally, tile, walk)[1:]).sum()

    def add(tile: Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, jax.grad(share)(moving, tile))

    zero = jnp.where(jnp.isnan(tally.refinement.mean), jnp.nan, 0.0)  # an unknown cost has no known derivative
    return lax.fori_loop(jnp.int32(1), tally.tile, add, jax.tree.map(lambda part: jnp.full_like(part, zero), moving))
