"""The noise of whole episodes, drawn ahead of their paths. Each draw is named by its episode and step."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.functions import replace
from jaxlc.model.jumps import CompoundPoisson, Jumps, VarianceGamma
from jaxlc.model.marks import Discrete, Normal
from jaxlc.model.problem import Problem
from jaxlc.numerics.dense import apply, psd_factor
from jaxlc.numerics.derivatives import without_derivative
from jaxlc.numerics.distributions import gamma, poisson
from jaxlc.numerics.random import Stream, counters
from jaxlc.numerics.xla import stored
from jaxlc.simulation.arrivals import add_arrivals, add_rare_arrivals
from jaxlc.simulation.ladder import carried
from jaxlc.simulation.scheme import Scheme

START, DIFFUSION, DITHER, JUMPS = range(4)  # branches of an episode's stream
_RARE = 0.15  # jumps a step, below which drawing them one by one is the quicker
_FEW = 16  # jumps an episode, below which the exact scheme does so however long its steps are


def normals(stream: Stream, episodes: Array, steps: int, rows: int) -> Array:
    """Standard normal draws [steps, rows, m] for the `episodes` [m]."""
    return stored(stream.normal_table(episodes, steps, rows))


def starts(scheme: Scheme, stream: Stream, episodes: Array) -> Array:
    """X_0 [n, m]."""
    x0 = scheme.problem.x0
    if isinstance(x0, Normal):
        return x0.sample(stream.branch(START), episodes)
    return jnp.broadcast_to(x0[:, None], (len(x0), len(episodes)))


def free_noise(scheme: Scheme, stream: Stream, episodes: Array) -> Array:
    """What the noise that no action sets adds to the state in each step, [steps, n, m]."""
    scheme = replace(scheme, problem=with_fixed_odds(scheme.problem))
    jumps, dt, own = scheme.problem.dynamics.jumps, scheme.problem.dt, stream.branch(JUMPS)

    def step_by_step() -> Array:
        brownian = diffusion(scheme, stream, episodes)
        return stored(brownian if jumps is None else brownian + _step_sums(scheme, jumps, own, episodes))

    if not isinstance(jumps, CompoundPoisson):
        return step_by_step()

    def compensated() -> Array:
        compensator = jumps.rate * dt * jumps.marks.moments()[0][None, :, None]
        compensator = compensator if scheme.average is None else apply(scheme.average, compensator)
        return diffusion(scheme, stream, episodes) - compensator

    rate, parameters = jumps.rate * dt, (jumps.marks, scheme.ladder)
    if not isinstance(jumps.marks, Normal):
        return add_arrivals(compensated(), parameters, rate, own, episodes)
    rare = _RARE if scheme.ladder is None else max(_RARE, _FEW / scheme.problem.steps)
    noise = lax.cond(rate < rare, compensated, step_by_step)
    return add_rare_arrivals(noise, parameters, jnp.where(rate < rare, rate, 0.0), own, episodes, rare)


def with_fixed_odds(problem: Problem) -> Problem:
    """`problem`, refusing any derivative in the numbers that decide which jumps happen.

    A sampled path is a step function of those, so its own derivative would miss the change in its mean.
    """
    if (jumps := problem.dynamics.jumps) is None:
        return problem

    def fixed(name: str, value: Array) -> Array:
        return without_derivative(
            value,
            f"a simulation with jumps cannot be differentiated in {name}, which decides which jumps happen: "
            f"hold it fixed with jax.lax.stop_gradient, or use plan, or evaluate of an affine policy, on an LQ problem",
        )

    if isinstance(marks := jumps.marks, Discrete):
        jumps = replace(jumps, marks=replace(marks, probs=fixed("probs", marks.probs)))
    name = "nu" if isinstance(jumps, VarianceGamma) else "rate"
    jumps = replace(jumps, **{name: fixed(name, getattr(jumps, name))})
    return replace(problem, dynamics=replace(problem.dynamics, jumps=jumps), horizon=fixed("horizon", problem.horizon))


def diffusion(scheme: Scheme, stream: Stream, episodes: Array) -> Array:
    """The Brownian part of `free_noise`."""
    (steps, n), sigma, own = (scheme.problem.steps, scheme.problem.n), scheme.sigma, stream.branch(DIFFUSION)
    if sigma is None:
        return jnp.zeros((steps, n, len(episodes)))
    if sigma.ndim == 0:
        return sigma * own.normal_table(episodes, steps, n)
    return apply(sigma, normals(own, episodes, steps, sigma.shape[-1]))


def _step_sums(scheme: Scheme, jumps: Jumps, stream: Stream, episodes: Array) -> Array:
    """Each step's compensated jumps [steps, n, m], for normal marks."""
    expected, clock = clocks(jumps, scheme.problem.dt, stream, episodes, scheme.problem.steps)
    return at_step_ends(scheme, normal_sums(jumps, expected, clock, stream, episodes), stream, episodes)


def clocks(jumps: Jumps, dt: Array, stream: Stream, episodes: Array, steps: int) -> tuple[Array, Array]:
    """The mean and the draws [steps, 1, m] of a step's number of jumps, or of the time on its gamma clock."""
    each = episodes[None, None, :], counters((steps, 1, 1))
    if isinstance(jumps, VarianceGamma):
        return dt, jumps.nu * gamma(stream.branch(0), *each, dt / jumps.nu)
    if isinstance(jumps, CompoundPoisson):
        return jumps.rate * dt, poisson(stream.branch(0).uniform(*each), jumps.rate * dt)
    raise TypeError(f"jumps must be a CompoundPoisson or a VarianceGamma, but got a {type(jumps).__name__}")


def normal_sums(jumps: Jumps, expected: Array, clock: Array, stream: Stream, episodes: Array) -> Array:
    """Each step's compensated jumps [steps, n, m], which are normal given their `clocks`."""
    mean, cov = jumps.marks.moments()
    z = stored(jnp.sqrt(clock)) * normals(stream.branch(1), episodes, len(clock), len(mean))
    return (clock - expected) * mean[None, :, None] + apply(psd_factor(cov), z)


def at_step_ends(scheme: Scheme, sums: Array, stream: Stream, episodes: Array) -> Array:
    """What each step's `sums` [steps, n, m] of jumps add to the state.

    The exact scheme carries them from one uniform time in the step, which gives their exact mean and covariance.
    """
    if scheme.ladder is None:
        return sums
    left = stream.branch(2).uniform(episodes[None, :], counters((len(sums), 1)))
    return jax.vmap(carried, (None, 0, 0, 0))(scheme.ladder, jnp.arange(len(sums))[:, None], left, sums)
