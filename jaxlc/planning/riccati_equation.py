"""The Riccati differential equation P' + A'P + PA - (PB + N) R^-1 (B'P + N') + Q = 0, with P(T) = G."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlc.model import validation as check
from jaxlc.model.convexity import require_convex
from jaxlc.model.cost import Cost
from jaxlc.model.dynamics import Dynamics
from jaxlc.model.functions import replace, varies
from jaxlc.model.problem import Problem
from jaxlc.model.quadratic import Quadratic, homogeneous, terminal_weight
from jaxlc.numerics.batching import block_size, lanewise
from jaxlc.numerics.blas import serial_blas
from jaxlc.numerics.compiling import entry
from jaxlc.numerics.dense import definite_inverse, matmul
from jaxlc.numerics.doubling import riccati_flows, riccati_step
from jaxlc.numerics.lanes import kept_product, product, transpose
from jaxlc.numerics.mesh import Mesh
from jaxlc.numerics.threads import in_pieces, piece_width, threads_pay
from jaxlc.numerics.xla import stored

T = TypeVar("T")
_MAX_SOLVER_STEPS = 2**16


def riccati(
    A: Any, B: Any, Q: Any, R: Any, G: Any = None, *, horizon: Any = 1.0, steps: int = 100, N: Any = None
) -> Array:
    """Solve P' + A'P + PA - (PB + N) R^-1 (B'P + N') + Q = 0 backwards from P(horizon) = G.

    Constant coefficients take the equation's exact flow, whatever their stiffness. Any of A, B, Q, R and N may be
    a function of t, which diffrax then integrates. Arrays with leading axes beyond the matrix are a batch of
    problems, as is `jax.vmap`. The result is differentiable.

    Returns:
        P at the `steps + 1` even times from 0 to `horizon`, of shape [..., steps + 1, n, n].
    """
    given = {"A": A, "B": B, "Q": Q, "R": R, "G": G, "N": N}
    batched = {name: check.real(name, value) for name, value in given.items() if _rank(value) > 2}
    if not batched:
        problem = Problem(Dynamics(A, B), Cost(Q, R, G, N), horizon, steps=steps)
        require_convex(problem)
        return finite_or_stiff(lambda stiff: _whole(problem, {}, stiff=stiff), problem, lambda P: np.asarray(P)[0])
    try:
        shape = np.broadcast_shapes(*(value.shape[:-2] for value in batched.values()))
    except ValueError:
        found = ", ".join(f"{name} has {value.shape[:-2]}" for name, value in batched.items())
        raise ValueError(f"the batch axes must broadcast, but {found}") from None
    for name in batched.keys() & {"Q", "R", "G"}:
        batched[name] = check.symmetric(name, batched[name])
        check.require_definite(name, batched[name], strict=name == "R")
    first: dict[str, Any] = given | {name: value[(0,) * (value.ndim - 2)] for name, value in batched.items()}
    problem = Problem(Dynamics(first.pop("A"), first.pop("B")), Cost(**first), horizon, steps=steps)
    require_convex(problem)
    batch = {
        name: check.library(value).broadcast_to(value, shape + value.shape[-2:]).reshape(-1, *value.shape[-2:])
        for name, value in batched.items()
    }

    count, numbers = math.prod(shape), 2 * (problem.steps + 1) * problem.n**2  # in lanes, and transposed
    width = piece_width(numbers, block_size(count, problem.n))

    def solve(stiff: bool) -> Array:
        if threads_pay(count, width):
            return jax.device_put(in_pieces(_KERNELS[stiff], problem, batch, width), may_alias=True)
        return _whole(problem, batch, stiff=stiff)

    P = finite_or_stiff(solve, problem, lambda P: np.asarray(P)[:, 0])
    return P if len(shape) == 1 else P.reshape(*shape, *P.shape[1:])


def _rank(value: Any) -> int:
    """How many axes an array or a nested list has."""
    return 1 + _rank(value[0]) if isinstance(value, list | tuple) and value else getattr(value, "ndim", 0)


def finite_or_stiff(solve: Callable[[bool], T], problem: Problem, witness: Callable[[T], Any]) -> T:
    """`solve(stiff=False)`; then, if the result is known to have failed, the implicit solver; then an error."""
    for stiff in (False, True) if varies(problem) else (False,):
        with serial_blas(problem.n):
            result = solve(stiff)
            if not check.known(result) or np.isfinite(np.asarray(witness(result))).all():
                return result
    raise FloatingPointError(
        f"the optimal cost overflows {jnp.result_type(float)}: A grows too fast over this horizon for B to hold it"
    )


def _solutions(problem: Problem, batch: dict[str, Array], stiff: bool) -> Array:
    def one(matrices: dict[str, Any]) -> Array:
        weights = {name: matrices[name] for name in matrices.keys() - {"A", "B"}}
        model = problem.with_drift(matrices.get("A", problem.dynamics.A), matrices.get("B", problem.dynamics.B))
        return solve_riccati(replace(model, cost=replace(model.cost, **weights)), Mesh(problem.steps), stiff)[0]

    return jax.vmap(one)(batch) if batch else one({})


_KERNELS = {stiff: functools.partial(_solutions, stiff=stiff) for stiff in (False, True)}  # made once, as keys
_whole = entry(_solutions, ("stiff",), side_by_side=True, awaited=True)


class _Reduced(NamedTuple):
    """The equation with its cross term absorbed, P' + A'P + PA - P B gain P + Q = 0, where K = K0 - gain P."""

    A: Array
    B: Array
    Q: Array
    gain: Array
    K0: Array | None


def _reduce(form: Quadratic) -> _Reduced:
    inverse = definite_inverse(form.R)
    gain = matmul(inverse, form.B.T)
    if form.N is None:
        return _Reduced(form.A, form.B, form.Q, gain, None)
    K0 = -matmul(inverse, form.N.T)
    return _Reduced(form.A + matmul(form.B, K0), form.B, form.Q + matmul(form.N, K0), gain, K0)


def solve_riccati(problem: Problem, mesh: Mesh, stiff: bool = False) -> tuple[Array, Array]:
    """P [nodes, p, p] and the optimal gains K [nodes, k, p] on the mesh, for the problem's homogeneous form."""
    lifted = problem.has_offset
    G = terminal_weight(problem, lifted)
    if varies(problem.dynamics.A, problem.dynamics.B, problem.dynamics.b, problem.cost):
        return _integrated(problem, mesh, G, stiff)
    step = jnp.reshape(problem.horizon / (mesh.steps * mesh.refine), (1, 1))
    fast, smooth = (functools.partial(_flowed, mesh=mesh, smooth=flag) for flag in (False, True))
    return lanewise(fast, _reduce(homogeneous(problem, 0.0, lifted)), G, step, size=len(G), smooth=smooth)


@functools.partial(jax.jit, static_argnames=("mesh", "smooth"))
def _flowed(form: _Reduced, G: Array, step: Array, *, mesh: Mesh, smooth: bool) -> tuple[Array, Array]:
    flows = riccati_flows(
        *stored((step * form.A, step * product(form.B, form.gain), step * form.Q)), mesh.depth, smooth=smooth
    )

    def back(P: Array, level: Array) -> tuple[Array, Array]:
        return riccati_step(flows[level] if mesh.depth else flows[0], P, smooth=smooth), (P + transpose(P)) / 2

    P = lax.scan(back, G, jnp.asarray(np.pad(mesh.levels, (1, 0))), reverse=True)[1]
    K = transpose(kept_product(P, -transpose(form.gain)))  # P is symmetric, and so the nodes can share one product
    return P, K if form.K0 is None else K + form.K0[None]


def _integrated(problem: Problem, mesh: Mesh, G: Array, stiff: bool) -> tuple[Array, Array]:
    """Integrate in the time to go, as a fraction of the horizon. A solve that fails gives NaN."""
    import diffrax

    def form_at(fraction: Array) -> _Reduced:
        return _reduce(homogeneous(problem, problem.horizon * fraction, problem.has_offset))

    def slope(to_go: Any, P: Array, _: Any) -> Array:
        form = form_at(1 - to_go)
        half = matmul(P, form.A - matmul(form.B, matmul(form.gain, P)) / 2)
        return problem.horizon * (half + half.T + form.Q)

    forms = jax.vmap(form_at)(jnp.asarray(mesh.nodes))
    scale = lax.stop_gradient(jnp.abs(G).max() + problem.horizon * jnp.abs(forms.Q).max())
    tolerance = 1e-10 if G.dtype == jnp.float64 else 1e-6
    controller = diffrax.PIDController(
        rtol=tolerance, atol=1e-4 * tolerance * scale + 1e-30, dtmax=2 / max(problem.steps, 16), pcoeff=0.3, icoeff=0.4
    )
    to_go = np.append(0.0, np.cumsum(mesh.widths[::-1]))
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(slope),
            diffrax.Kvaerno5() if stiff else diffrax.Tsit5(),
            t0=0.0,
            t1=1.0,
            dt0=1e-3 / problem.steps,
            y0=G,
            saveat=diffrax.SaveAt(ts=np.minimum(to_go, 1.0)),
            stepsize_controller=controller,
            max_steps=_MAX_SOLVER_STEPS + problem.steps,
            throw=False,
        )
    P = jnp.where(diffrax.is_successful(solution.result), jnp.asarray(solution.ys)[::-1], jnp.nan)
    K = -matmul(forms.gain, P)
    return P, K if forms.K0 is None else K + forms.K0
