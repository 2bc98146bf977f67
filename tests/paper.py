"""The paper's problem, and slow but simple references for LQ problems."""

import numpy as np
from scipy.integrate import solve_ivp

import jaxlc as lc

A = 1.01 * np.eye(3) + 0.01 * (np.eye(3, k=1) + np.eye(3, k=-1))
A0, B0 = np.random.RandomState(1).randn(2, 3, 3)
JUMPS = lc.CompoundPoisson(2.0, lc.marks.Normal(0.0, 0.25))


def paper(jumps=None, x0=0.0, sigma=1.0, **settings):
    return lc.Problem(
        lc.Dynamics(A, np.eye(3), sigma, jumps=jumps), lc.Cost(Q=0.1, R=1.0), 1.5, x0, **{"scheme": "euler"} | settings
    )


def of_time(value):
    return value if callable(value) else lambda t: value


def reference_riccati(A, B, Q, R, G, times, N=None):
    """P at the times, by an implicit solver."""
    n = len(G)

    def slope(t, P):
        a, b, q, r = (np.asarray(of_time(value)(t), float) for value in (A, B, Q, R))
        P = P.reshape(n, n)
        S = P @ b + (0 if N is None else N)
        return -(a.T @ P + P @ a - S @ np.linalg.solve(r, S.T) + q).ravel()

    found = solve_ivp(slope, (times[-1], 0), np.ravel(G), "LSODA", times[::-1], rtol=1e-11, atol=1e-13)
    return found.y.T[::-1].reshape(-1, n, n)


def reference_cost(A, B, b, C, Q, R, N, G, target, K, offset, mean, cov, horizon):
    """J of a = K x + offset, from the equations of the mean and the covariance."""
    n = len(mean)

    def slope(t, y):
        a, drift, e, gain, shift = (np.asarray(of_time(value)(t), float) for value in (A, b, target, K, offset))
        m, S, F = y[:n], y[n:-1].reshape(n, n), a + B @ gain
        u = gain @ m + shift
        rate = (m - e) @ Q @ (m - e) / 2 + u @ R @ u / 2 + (m - e) @ N @ u
        rate += np.trace((Q + gain.T @ R @ gain + 2 * N @ gain) @ S) / 2
        return np.concatenate([a @ m + B @ u + drift, (F @ S + S @ F.T + C).ravel(), [rate]])

    y = solve_ivp(slope, (0, horizon), np.concatenate([mean, cov.ravel(), [0]]), "LSODA", rtol=1e-11, atol=1e-13).y[
        :, -1
    ]
    error = y[:n] - np.asarray(of_time(target)(horizon))
    return y[-1] + error @ G @ error / 2 + np.trace(G @ y[n:-1].reshape(n, n)) / 2
