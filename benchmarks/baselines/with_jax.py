"""Episodes and Riccati solves in JAX without jaxlc: `vmap` of diffrax, and `vmap` of a plain scan. No jumps."""

from __future__ import annotations

from collections.abc import Callable

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.baselines.lq import Chain, Rollout

Episode = Callable[[Chain, Array, Array], Array]  # from gains [steps, k, n] and a key to states [steps + 1, n]


def by_diffrax(chain: Chain, K: Array, key: Array) -> Array:
    """One episode by `diffeqsolve`, with the cheapest Brownian path and no reverse-mode bookkeeping."""
    A, B = np.hsplit(chain.theta, [chain.n])
    closed = A[None] + B[None] @ K
    drift = diffrax.ODETerm(lambda t, x, _: closed[jnp.minimum((t / chain.dt + 0.5).astype(int), chain.steps - 1)] @ x)
    noise = diffrax.ControlTerm(lambda t, x, _: jnp.eye(chain.n), diffrax.UnsafeBrownianPath((chain.n,), key))
    return diffrax.diffeqsolve(
        diffrax.MultiTerm(drift, noise),
        diffrax.Euler(),
        t0=0.0,
        t1=chain.horizon,
        dt0=None,
        y0=jnp.zeros(chain.n),
        stepsize_controller=diffrax.StepTo(jnp.linspace(0, chain.horizon, chain.steps + 1)),
        saveat=diffrax.SaveAt(t0=True, steps=True),
        adjoint=diffrax.ForwardMode(),
        max_steps=chain.steps,
    ).ys


def by_scan(chain: Chain, K: Array, key: Array) -> Array:
    """One episode by the obvious `lax.scan`."""

    def step(x: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        x = x + chain.dt * (chain.theta @ jnp.concatenate([x, inputs[0] @ x])) + chain.dt**0.5 * inputs[1]
        return x, x

    x = lax.scan(step, jnp.zeros(chain.n), (K, jax.random.normal(key, (chain.steps, chain.n))))[1]
    return jnp.pad(x, ((1, 0), (0, 0)))


def _paths(chain: Chain, episode: Episode, K: Array, keys: Array) -> tuple[Array, Array]:
    x = jax.vmap(lambda key: episode(chain, K, key))(keys)
    return x, jnp.einsum("tij,mtj->mti", K, x[:, :-1], precision="highest")


def rollout(chain: Chain, episode: Episode) -> Rollout:
    """The sums of a batch for each run; on a CPU, a cache's worth of episodes at a time."""

    @jax.jit
    def every_run(K: Array, keys: Array) -> Array:
        def sums(inputs: tuple[Array, Array]) -> Array:
            x, a = _paths(chain, episode, *inputs)
            z = jnp.concatenate([x[:, :-1], a], axis=-1)
            both = jnp.concatenate([z * chain.dt, x[:, 1:] - x[:, :-1]], axis=-1)
            return jnp.einsum("mti,mtj->ij", z, both, precision="highest")

        together = max(1, 2048 // keys.shape[1]) if jax.default_backend() == "cpu" else len(K)
        return lax.map(sums, (K, keys), batch_size=together)

    def play(K: np.ndarray, batch: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        total = np.asarray(every_run(K, jax.random.split(jax.random.key(seed), (len(K), batch))), np.float64)
        return total[..., : -chain.n], total[..., -chain.n :]

    return play


def simulator(chain: Chain, episode: Episode, episodes: int) -> Callable[[Array], tuple[Array, Array, Array]]:
    """A function from gains [steps, k, n] to states, actions and costs."""

    @jax.jit
    def simulate(K: Array) -> tuple[Array, Array, Array]:
        x, a = _paths(chain, episode, K, jax.random.split(jax.random.key(0), episodes))
        return x, a, (chain.q * (x[:, :-1] ** 2).sum((1, 2)) + (a**2).sum((1, 2))) * chain.dt / 2

    return simulate


def riccati(chain: Chain, tolerance: float) -> Callable[[Array], Array]:
    """A function from models [models, n, n + k] to P [models, steps + 1, n, n], by adaptive Tsit5."""

    def solve(theta: Array) -> Array:
        A, B = theta[:, : chain.n], theta[:, chain.n :]
        S = jnp.matmul(B, B.T, precision="highest")

        def slope(t: Array, P: Array, _: None) -> Array:
            half = jnp.matmul(P, A - jnp.matmul(S, P, precision="highest") / 2, precision="highest")
            return half + half.T + chain.q * jnp.eye(chain.n)

        return diffrax.diffeqsolve(
            diffrax.ODETerm(slope),
            diffrax.Tsit5(),
            t0=0.0,
            t1=chain.horizon,
            dt0=None,
            y0=jnp.zeros_like(A),
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, chain.horizon, chain.steps + 1)),
            stepsize_controller=diffrax.PIDController(rtol=tolerance, atol=tolerance),
            adjoint=diffrax.ForwardMode(),
        ).ys[::-1]

    return jax.jit(jax.vmap(solve))
