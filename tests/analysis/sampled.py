"""Logs of known systems, sampled with SciPy's matrix exponential and none of jaxlc."""

import numpy as np
from scipy.linalg import expm

A = np.array([[-0.3, 2.0], [-1.5, -0.4]])
B = np.array([[0.2], [1.0]])
SIGMA = np.array([[0.5, 0.0], [0.2, 0.3]])


def transition(A, B, covariance, h):
    """F, G and the noise's covariance over a step h, by Van Loan's block exponentials."""
    n, k = B.shape
    flow = expm(h * np.block([[A, B], [np.zeros((k, n + k))]]))
    noise = (
        expm(h * np.block([[-A, covariance], [np.zeros((n, n)), A.T]])) if covariance.any() else np.zeros((2 * n,) * 2)
    )
    return flow[:n, :n], flow[:n, n:], flow[:n, :n] @ noise[:n, n:]


def sample(t, episodes=1, A=A, B=B, sigma=SIGMA, b=0.0, gain=0.0, dither=1.0, scheme="exact", jumps=0.0, seed=0):
    """x [episodes, len(t), n] and a [episodes, len(t) - 1, k] under a = gain x + noise.

    `sigma` may be a function of time. `jumps` is the rate of compensated N(1, 0.25) jumps in every state.
    """
    rng, (n, k) = np.random.default_rng(seed), B.shape
    inputs = np.column_stack([B, b + np.zeros(n) - jumps])
    x, a = np.empty((len(t), episodes, n)), np.empty((len(t) - 1, episodes, k))
    x[0] = rng.normal(size=(episodes, n))
    for i, h in enumerate(np.diff(t)):
        root = (sigma(t[i]) if callable(sigma) else sigma) + np.zeros((n, n))
        F, G, Q = np.eye(n) + h * A, h * inputs, h * root @ root.T
        if scheme == "exact":
            F, G, Q = transition(A, inputs, root @ root.T, h)
        a[i] = x[i] @ (gain + np.zeros((k, n))).T + dither * rng.normal(size=(episodes, k))
        noise = rng.multivariate_normal(np.zeros(n), (Q + Q.T) / 2, episodes, method="eigh") if Q.any() else 0.0
        x[i + 1] = x[i] @ F.T + a[i] @ G[:, :k].T + G[:, k] + noise
        hit = np.repeat(np.arange(episodes), rng.poisson(jumps * h, episodes))
        marks = rng.normal(1.0, 0.5, (len(hit), n, 1))
        if scheme == "exact" and len(hit):
            values, vectors = np.linalg.eig(A)
            decay = np.exp(values[:, None] * rng.uniform(0, h, (len(hit), 1, 1)))
            marks = (vectors @ (decay * np.linalg.solve(vectors, marks))).real
        np.add.at(x[i + 1], hit, marks[..., 0])
    return x.swapaxes(0, 1), a.swapaxes(0, 1)


def times(kind, steps, h=0.1, seed=0):
    """`steps` steps of mean length h."""
    rng = np.random.default_rng(seed)
    lengths = {
        "regular": np.ones(steps),
        "jittered": rng.uniform(0.8, 1.2, steps),
        "poisson": rng.exponential(1.0, steps),
        "dropped": rng.choice([0.5, 1.0, 2.5], steps, p=[0.6, 0.2, 0.2]),
    }[kind]
    return h * np.concatenate([[0.0], np.cumsum(lengths)])
