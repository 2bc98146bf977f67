"""How much an LQ plan's table, which is linear between its times, costs over the smooth policy that it stands for."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxlc.evaluation.affine import affine_cost, edges_for
from jaxlc.model.policies import AffinePolicy
from jaxlc.model.problem import Problem
from jaxlc.model.quadratic import homogeneous, tabulated
from jaxlc.numerics.dense import apply, einsum, matmul
from jaxlc.numerics.mesh import Mesh

AIM, WORST = 1e-4, 1e-3  # relative errors: small enough to stop refining, and too large to report a value
_CHORD = 1 / 30  # the mean square error of a chord, for each squared error of one twice as long at its middle


def noise_rates(problem: Problem, P: Array) -> Array:
    """tr(C P) [nodes], for a problem with constant coefficients."""
    return einsum("tij,ij->t", P, homogeneous(problem, 0.0, problem.has_offset).C)


def checked_by_playing(problem: Problem, policy: AffinePolicy, P: Array, value: Array) -> tuple[Array, Array]:
    """What to add to the Riccati equation's `value`, and how far the table's own cost then is from it, relatively.

    That value is a difference of terms which can be far larger than itself, as when cheap control follows a moving
    target. The policy's cost is a sum along its path, with no such loss. So the value is moved towards that cost by
    as much as rounding can explain.
    """
    cost = affine_cost(problem, policy, edges_for(problem, policy, None, tabulated_finely=True))
    rounding = jnp.zeros(())
    if policy.offset is not None and policy.times is not None:
        form = tabulated(problem, policy.times, lifted=True)
        efforts = (policy.offset * apply(form.R, policy.offset[..., None])[..., 0]).sum(1)
        terms = jnp.trapezoid(efforts + jnp.abs(form.Q[:, -1, -1]), policy.times) + jnp.abs(P[:, -1, -1]).max()
        rounding = (1e-9 if P.dtype == jnp.float64 else 3e-6) * terms
    correction = jnp.nan_to_num(jnp.clip(cost - value, -rounding, rounding))
    excess = jnp.abs(cost - value) - jnp.abs(correction)
    return correction, jnp.where(excess <= 0, 0.0, jnp.nan_to_num(excess / jnp.abs(value + correction), nan=jnp.inf))


def roughness(problem: Problem, P: Array, K: Array, mesh: Mesh) -> Array:
    """The same relative error for a constant problem with no offset, judged from how the tables bend."""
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
