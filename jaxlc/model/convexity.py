"""What planning needs of a cost: convex in the state and strongly convex in the action."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.model import validation as check
from jaxlc.model.cost import Cost
from jaxlc.model.functions import along, at
from jaxlc.model.hamiltonian import penalty_terms
from jaxlc.model.penalties.custom import Proximable
from jaxlc.model.penalties.proximal import minimise
from jaxlc.model.penalties.terms import Terms
from jaxlc.model.problem import Problem
from jaxlc.model.running import reads, running_value
from jaxlc.numerics.compiling import fresh

_PROBES = (0.0, 0.3, -0.3, 1.0, -1.0, 3.0, -3.0, 1e-3)  # sizes of the actions at which functions are tried


def require_plannable(problem: Problem) -> None:
    """Refuse a known cost that no planner takes. An LQ cost need not be convex, if its Riccati equation is solvable."""
    if not problem.cost.quadratic or problem.dynamics.controlled:
        return require_convex(problem)
    R = along(problem.cost.R, _checked_times(problem))
    check.require_definite("R", R, strict=True, advice=", and no penalty makes the cost strongly convex")


def has_convex_weights(problem: Problem) -> bool:
    """Whether G and [[Q, N], [N', R]] are known to be positive semidefinite."""
    try:
        return _require_convex_weights(problem.cost, _checked_times(problem))
    except ValueError:
        return False


def _checked_times(problem: Problem) -> Array:
    """The grid, and a time within each interval of the timeline."""
    timeline = problem.timeline
    if timeline is None or not check.known(timeline, problem.horizon):
        return problem.times
    edges = np.unique(np.clip([0, *timeline.breaks, *timeline.knots, problem.horizon], 0, problem.horizon))
    return np.concatenate([problem.times, (edges[:-1] + edges[1:]) / 2])  # type: ignore[return-value]


def _require_convex_weights(cost: Cost, times: Array) -> bool:
    """Refuse known weights that are not positive semidefinite, and say whether all are known."""
    Q, R, N = (None if weight is None else along(weight, times) for weight in (cost.Q, cost.R, cost.N))
    check.require_definite("Q", Q)
    check.require_definite("R", R)
    if cost.G is not None:
        check.require_definite("G", cost.G)
    if Q is not None and R is not None and N is not None and check.known(Q, R, N):
        q, r, n = (np.broadcast_to(w, (max(len(Q), len(R), len(N)), *w.shape[1:])) for w in (Q, R, N))
        check.require_definite("[[Q, N], [N', R]]", np.block([[q, n], [n.mT, r]]), advice=": N is too large")
    return check.known(Q, cost.G) and (N is None or check.known(R, N))


def require_convex(problem: Problem) -> None:
    """Refuse a known cost that is not convex, and strongly so in the action, naming the argument at fault."""
    cost, times = problem.cost, _checked_times(problem)
    _require_convex_weights(cost, times)
    R = along(cost.R, times)
    terms = penalty_terms(cost)
    if terms.customs or reads(cost).curved:
        _probe_functions(problem, terms)
    elif not terms.divergences:
        R = R + 2 * terms.squared if problem.k == 1 and terms.squared is not None else R
        check.require_definite("R", R, strict=True, advice=", and no penalty makes the cost strongly convex")


def _probe_functions(problem: Problem, terms: Terms) -> None:
    """Try the user's functions at a few actions. That finds the usual mistakes, and cannot find every one."""
    found = _curvatures(*fresh(problem.cost), problem.horizon * np.array([0.0, 0.5, 1.0]), problem.start_moments()[0])
    if not check.known(found):
        return
    allowed, hessians, moduli = (np.asarray(array, np.float64) for array in found)
    if not allowed.any():
        raise ValueError("penalty allows no action: its sets do not meet, or a prox returns points of infinite value")
    usable = (allowed[None] > 0) & np.isfinite(hessians).all((-2, -1))
    if not usable.any():
        raise ValueError("running must be finite and twice differentiable in the action, but is not at x0")
    check.require_definite("R + the Hessian of running in the action", hessians[usable])
    if not terms.divergences:
        advice = ", and neither running nor the penalty makes the cost strongly convex"
        check.require_definite("R", (hessians + moduli)[usable], strict=True, advice=advice)


@jax.jit
def _curvatures(cost: Cost, times: Array, x: Array) -> tuple[Array, Array, Array]:
    """At each probe: whether it is allowed, the smooth part's Hessians [times, probes, k, k], and the penalty's."""
    k = cost.R.shape[0]
    terms = penalty_terms(cost)
    a = minimise(terms, -_probes(k), jnp.ones((1, 1)))
    allowed = jnp.ones(len(_PROBES), bool) if cost.penalty is None else jnp.isfinite(cost.penalty.value(a))

    def hessian(t: Array, a: Array) -> Array:
        if cost.running is None:
            return at(cost.R, t)
        return at(cost.R, t) + jax.hessian(lambda a: running_value(cost, t, x[:, None], a[:, None])[0])(a)

    return (
        allowed,
        jax.vmap(jax.vmap(hessian, (None, 1)), (0, None))(times, a),
        penalty_curvature(terms, k) * jnp.eye(k),
    )


def _probes(k: int) -> Array:
    return jnp.asarray(np.array([_PROBES]) * np.cos(np.arange(k)[:, None] * np.arange(1, len(_PROBES) + 1)[None]))


def penalty_curvature(terms: Terms, k: int) -> Array:
    """Roughly, the penalty's second derivative. A custom term's is read from how much its prox contracts."""
    a, modulus = _probes(k), jnp.zeros(()) + k * sum(divergence.weight for divergence in terms.divergences)
    if k == 1 and terms.squared is not None:
        modulus += 2 * terms.squared
    for custom in terms.customs:

        def curvature(step: Array, custom: Proximable = custom) -> Array:
            jacobian = jax.jacfwd(lambda v: custom.prox(v[:, None], step.reshape(1, 1))[:, 0])
            points = jnp.concatenate([a * scale for scale in (1e-3, 1.0, 1 + step, 1e3 * (1 + step))], axis=1)
            gain = jnp.linalg.norm(jnp.nan_to_num(jax.vmap(jacobian, 1)(points)), 2, axis=(1, 2)).max()
            return jnp.where((gain > 1e-3) & (gain < 0.999), (1 / gain - 1) / step, 0.0)

        curvatures = jax.vmap(curvature)(jnp.logspace(-6, 6, 7))
        modulus += jnp.where(jnp.sum(curvatures > 0) >= 2, curvatures.max(), 0.0)
    return modulus
