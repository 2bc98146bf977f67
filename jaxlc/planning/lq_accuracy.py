"""How much an LQ plan's table, which is linear between its times, costs over the smooth policy that it stands for."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jaxlc.evaluation.affine import affine_cost, edges_for
from jaxlc.model.policies import AffinePolicy
from jaxlc.model.problem import Problem
from jaxlc.model.quadratic import homogeneous, tabulated
from jaxlc.numerics.dense import apply, einsum, matmul
from jaxlc.numerics.loops import largest_in_batch
from jaxlc.numerics.mesh import Mesh

AIM, WORST = 1e-4, 1e-3  # relative errors: small enough to stop refining, and too large to report a value
_CHORD = 1 / 30  # the mean square error of a chord, for each squared error of one twice as long at its middle


def noise_rates(problem: Problem, P: Array) -> Array:
    """tr(C P) [nodes], for a problem with constant coefficients."""
    return einsum("tij,ij->t", P, homogeneous(problem, 0.0, problem.has_offset).C)


def checked(problem: Problem, policy: AffinePolicy, P: Array, value: Array, mesh: Mesh | None) -> tuple[Array, Array]:
    """What to add to the Riccati equation's `value`, and how far the table's own cost then is from it, relatively.

    Args:
        problem: a `centred` one.
        policy: its plan's table.
        P: the Riccati solution at the same times.
        value: J* by that solution.
        mesh: the times, if the problem is constant.
    """
    rounding = _rounding(problem, policy, P, value)
    if mesh is None or problem.has_offset:
        return _by_playing(problem, policy, value, rounding)
    found = jnp.zeros(()), _roughness(problem, P, jnp.asarray(policy.K), mesh)
    if P.dtype == jnp.float64:
        return found
    doubtful = rounding > AIM * jnp.abs(value)
    played = largest_in_batch(doubtful.astype(jnp.int32)) > 0
    correction = lax.cond(played, lambda: _by_playing(problem, policy, value, rounding)[0], lambda: found[0])
    return jnp.where(doubtful, correction, 0.0), found[1]


def _by_playing(problem: Problem, policy: AffinePolicy, value: Array, rounding: Array) -> tuple[Array, Array]:
    """`checked`, by the policy's cost: a sum along its path, which cancels nothing and hardly feels an error in P.

    The value is moved towards that cost by as much as `rounding` can explain.
    """
    cost = affine_cost(problem, policy, edges_for(problem, policy, None, tabulated_finely=True))
    correction = jnp.nan_to_num(jnp.clip(cost - value, -rounding, rounding))
    excess = jnp.abs(cost - value) - jnp.abs(correction)
    return correction, jnp.where(excess <= 0, 0.0, jnp.nan_to_num(excess / jnp.abs(value + correction), nan=jnp.inf))


def _rounding(problem: Problem, policy: AffinePolicy, P: Array, value: Array) -> Array:
    """About the most that rounding moves the value. Cheap control makes it a small difference of large terms."""
    assert policy.times is not None
    n, form = problem.n, tabulated(problem, policy.times, problem.has_offset)
    reach = jnp.abs(form.B[:, :n]) / jnp.sqrt(jnp.diagonal(form.R, axis1=1, axis2=2))[:, None, :]

    # P B R^-1 B'P is rounded as if no term of it cancelled another.
    pulls, sizes = (matmul(jnp.abs(P[0, :n, :n]), reach[0]) ** 2).sum(1), jnp.abs(jnp.diagonal(P[0]))[:n]
    terms = jnp.abs(value) * problem.horizon * (pulls / jnp.where(sizes > 0, sizes, jnp.inf)).max()
    if problem.has_offset:
        pulls = ((jnp.abs(P[:, :n, -1:]) * reach).sum(1) ** 2).sum(1)
        terms += jnp.trapezoid(pulls + jnp.abs(form.Q[:, -1, -1]), policy.times) + jnp.abs(P[:, -1, -1]).max()
    return (1e-10 if P.dtype == jnp.float64 else 1e-6) * terms


def _roughness(problem: Problem, P: Array, K: Array, mesh: Mesh) -> Array:
    """The relative error of a constant problem with no offset, judged from how the tables bend."""
    weights, R, rates = jnp.asarray(mesh.weights), jnp.asarray(problem.cost.R), noise_rates(problem, P)
    pair_widths = jnp.asarray(2 * mesh.widths[::2])

    def bends(table: Array) -> Array:
        return table[1::2] - (table[:-1:2] + table[2::2]) / 2

    def efforts(K: Array) -> Array:
        """For a unit of each state, [nodes, n]."""
        return (K * apply(R, K)).sum(1)

    def relative(error: Array, size: Array) -> Array:
        return jnp.abs(error) / jnp.where(size > 0, size, 1.0)

    costs = matmul(weights, efforts(K) + jnp.abs(jnp.diagonal(P, axis1=1, axis2=2)) / problem.horizon)
    of_gains = _CHORD * relative(matmul(pair_widths, efforts(bends(K))), costs).max()

    # The value integrates the noise's rates by Boole's rule. Simpson's errs at least four times as much.
    simpson = matmul(pair_widths, rates[1::2] - bends(rates) / 3)
    of_noise = relative(simpson - matmul(weights, rates), matmul(weights, jnp.abs(rates))) / 4
    return jnp.maximum(of_gains, of_noise)
