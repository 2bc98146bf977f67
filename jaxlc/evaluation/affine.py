"""Exact costs and gaps of affine policies on LQ problems, from the closed loop's second moment."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.model.functions import varies
from jaxlc.model.policies import AffinePolicy
from jaxlc.model.problem import Problem
from jaxlc.model.quadratic import start_moment, tabulated, terminal_weight
from jaxlc.numerics.dense import matmul
from jaxlc.numerics.mesh import Mesh
from jaxlc.numerics.moments import ClosedLoop, integrate
from jaxlc.simulation.gains import Gains, gain_table

_LEAST_INTERVALS = 96


def affine_cost(problem: Problem, policy: AffinePolicy) -> Array:
    """J(policy) in continuous time."""
    lifted = problem.has_offset or policy.offset is not None
    edges = _edges(problem, policy)
    times = jnp.append(jnp.stack([edges[:-1], (edges[:-1] + edges[1:]) / 2], axis=1), edges[-1])
    form, K = tabulated(problem, times, lifted), gain_table(policy, times, lifted)
    Q = form.Q if form.N is None else form.Q + matmul(form.N, K) + matmul(form.N, K).mT
    loop = ClosedLoop(form.A, form.B, K, form.C, Q, K, form.R)
    running, end = integrate(loop, jnp.diff(edges), start_moment(problem, lifted), problem.n)
    return (running + (terminal_weight(problem, lifted) * end).sum()) / 2


def _edges(problem: Problem, policy: AffinePolicy) -> Array:
    """Times from 0 to the horizon between which everything is smooth and changes little."""
    horizon, changing = problem.horizon, varies(problem, policy)
    if policy.times is None and not changing:
        return horizon * np.array([0.0, 1.0])
    edges = horizon * Mesh.of(problem.steps, least=_LEAST_INTERVALS, multiple=1, depth=0).nodes
    if policy.times is None:
        return edges
    kinks = jnp.where(policy.times < horizon, jnp.where(policy.times > 0, policy.times, 0.0), horizon)
    if changing or len(kinks) < _LEAST_INTERVALS:
        return jnp.sort(jnp.concatenate([edges, kinks]))
    return jnp.concatenate([edges[:1], kinks, edges[-1:]])


def affine_gap(problem: Problem, mesh: Mesh, optimal: Array, played: Gains) -> Array:
    """J(played) - J* = int tr((K - K*)' R (K - K*) S) / 2 dt, for gains that are smooth and given on the mesh.

    Dither adds its own effort, and, being held over a step, a little noise to the state.
    """
    lifted = played.K.shape[-1] > problem.n
    optimal = jnp.pad(optimal, ((0, 0), (0, 0), (0, played.K.shape[-1] - optimal.shape[-1])))
    form = tabulated(problem, problem.horizon * mesh.nodes, lifted)
    C, effort = form.C, jnp.zeros(())
    if played.dither is not None:
        push = matmul(form.B, played.dither)
        C = C + problem.dt * matmul(push, push.mT)
        effort = problem.horizon * (mesh.weights * (played.dither * matmul(form.R, played.dither)).sum((1, 2))).sum()
    loop = ClosedLoop(form.A, form.B, played.K, C, None, played.K - optimal, form.R)
    lengths = problem.horizon * (2 * mesh.widths[::2])
    return jax.nn.relu(integrate(loop, lengths, start_moment(problem, lifted), problem.n)[0] + effort) / 2
