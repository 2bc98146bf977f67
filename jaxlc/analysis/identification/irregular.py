"""The exact fit where steps differ, in length or through a basis of time: Gauss-Newton on the exact transition."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import linalg

from jaxlc.analysis.identification.blocks import blocks
from jaxlc.analysis.identification.flows import diffusion
from jaxlc.analysis.identification.objective import Coordinates, Objective
from jaxlc.analysis.identification.regression import Design, Regression, regress, summarise, triangular
from jaxlc.analysis.identification.regular import TOO_COARSE, Solution, logarithm
from jaxlc.analysis.identification.steps import Basis

MAX_UNKNOWNS = 5000
MARGIN = 1.5  # by which |A| may grow before the cells must be rebuilt
REBUILDS, ITERATIONS, HALVINGS = 6, 100, 20


def fit_nonlinear(design: Design, regression: Regression, basis: Basis | None) -> Solution:
    """Minimise the squared error of the exact transition, starting from the `regression`."""
    steps, n = design.steps, design.steps.n
    if (unknowns := n * len(regression.kept)) > MAX_UNKNOWNS:
        raise ValueError(
            f"with irregular times or a basis, scheme='exact' fits at most {MAX_UNKNOWNS:,} coefficients, "
            f"but this model has {unknowns:,}: use scheme='euler'"
        )
    longest = steps.h.max()
    units = steps.scale[:n, None] / np.tile(steps.scale, len(design.rounding) // steps.p)
    phi = np.ones((1, 1)) if design.phi is None else design.phi[:, :: 1 + len(steps.h) // 256]

    def rate(theta: np.ndarray) -> float:
        drifts = np.einsum("jm,njc->mnc", phi, theta.reshape(n, len(phi), -1)[..., :n])
        return max(float(np.linalg.norm(drifts, 2, axis=(1, 2)).max()), 1e-3 / longest)

    coordinates = _coordinates(design, regression)
    coarse = rate(regression.theta / units) * longest > 0.5
    starts = [start / units for start in _starts(design, regression, coarse)]
    for _ in range(REBUILDS):
        limit = MARGIN * max(map(rate, starts))
        objective = Objective(steps, coordinates, basis, limit, regression.unexplained)
        with np.errstate(over="ignore", invalid="ignore"):
            if len(starts) > 1:
                starts.sort(key=lambda start: np.nan_to_num(objective.error(start)[0], nan=np.inf))
            theta, converged = _descend(objective, starts[0], lambda trial: rate(trial) / limit)  # noqa: B023
        if rate(theta) > limit:
            starts = [theta]
        elif converged:
            return _solution(design, regression, objective, theta, units)
        else:
            break
    raise ValueError(f"no continuous-time system fits the log: its transition has no real logarithm. {TOO_COARSE}")


def _coordinates(design: Design, regression: Regression) -> Coordinates:
    steps, (n, width) = design.steps, regression.theta.shape
    used, inverse = regression.kept, regression.inverse
    if design.phi is not None:
        used = np.unique(used % steps.p)
        inverse = np.linalg.inv(triangular(lambda part: steps.data[used, part], blocks(len(steps.h), len(used))))
    transform = np.zeros((len(used) + n, steps.p + n))
    transform[: len(used), used], transform[len(used) :, steps.p :] = inverse.T, np.diag(1 / steps.scale[:n])
    colour = np.zeros((steps.p, len(used)))
    colour[used] = linalg.lapack.dtrtri(inverse)[0].T / steps.scale[used, None]
    whiten = np.zeros((len(regression.kept), width))
    whiten[:, regression.kept] = regression.inverse.T * steps.scale[regression.kept % steps.p]
    motion = regression.motion / steps.scale[:n] ** 2
    weight = 1 / np.where(motion > 0, motion, motion.max() or 1.0)
    return Coordinates(transform, colour, whiten, weight, float(weight @ motion))


def _starts(design: Design, regression: Regression, coarse: bool) -> list[np.ndarray]:
    """Drifts to start from. With coarse steps the error has local minima, and the shortest steps tell them apart."""
    steps = design.steps
    if design.phi is not None:
        return [regression.theta]
    fits = [(regression.theta, steps.h.mean())]
    for share in (0.3, 0.1, 0.03) if coarse else ():
        count = min(int(share * len(steps.h)), 2000 * steps.p)
        if count >= 2 * steps.p:
            short = steps.only(np.flatnonzero(steps.h <= np.quantile(steps.h, share))[:count])
            if short.data[: steps.p - 1].any():
                fit = regress(design._replace(steps=short), regression.offset)
                fits += [(fit.theta, short.h.mean())] if np.array_equal(fit.kept, regression.kept) else []
    drifts = [(logarithm(steps, theta, h), theta) for theta, h in fits]
    return [theta if drift is None else drift for drift, theta in drifts]


def _descend(objective: Objective, theta: np.ndarray, load: Callable[[np.ndarray], float]) -> tuple[np.ndarray, bool]:
    """Damped Gauss-Newton. It stops early once `load`, which is |A| over what the cells resolve, passes 1."""
    _, _, whiten, weight, _ = objective.coordinates
    n, count = len(theta), objective.count.sum()
    value, slope = objective.error(theta)
    factor, previous = None, np.inf
    for _ in range(ITERATIONS):
        fresh = factor is None
        if factor is None:
            factor, failed = linalg.lapack.dpotrf(objective.curvature(theta, np.diag(weight)))
            if failed:
                break
        move = linalg.lapack.dpotrs(factor, slope.ravel())[0].reshape(slope.shape)
        gain, noise = np.sum(move * slope), max(value, 0.0) / (n * count)
        if gain <= 1e-8 * noise + 1e-24 or (fresh and previous <= gain < 1e-14):
            return theta + move @ whiten, True
        if not fresh and gain > 0.02 * previous:  # the curvature is kept only while it gives fast progress
            factor = None
            continue
        for halving in range(HALVINGS):
            trial = theta + 0.5**halving * move @ whiten
            # The slope comes from a quadrature, so a move far below one standard error need not lower the value.
            if load(trial) < 2 and (result := objective.error(trial))[0] <= value + 0.01 * noise + 1e-13:
                break
        else:
            break
        theta, (value, slope), previous = trial, result, gain
        if load(theta) > 1:
            break
    return theta, False


def _solution(
    design: Design, regression: Regression, objective: Objective, theta: np.ndarray, units: np.ndarray
) -> Solution:
    """The noise and the sandwich variances at the minimum `theta`."""
    transform, _, whiten, weight, _ = objective.coordinates
    n, count, cells, kept = len(theta), len(design.steps.h), objective.cells, regression.kept
    rates, flows = map(np.concatenate, zip(*((cell.rates, cell.flows) for cell in objective.linearise(theta))))
    residual = cells.apply(transform[-n:] - rates @ transform[:-n], lambda chosen: design.steps.data[:, chosen])
    shares = np.outer(objective.count / count, objective.weights).ravel()
    covariance = diffusion(flows.reshape(-1, n, n), shares, residual @ residual.T / max(count - len(kept), 1))
    noise = np.einsum("q,cqij->cij", objective.weights, flows @ covariance @ flows.mT)

    # The sandwich allows for the noise's dependence on h, so the inflation must not count that again.
    sizes = np.sqrt(np.maximum(np.diagonal(noise, axis1=1, axis2=2), np.finfo(float).tiny))
    if np.any(sizes.max(0) > 1.05 * sizes.min(0)):
        ones, relative = np.ones((1, count)), (sizes / sizes.max(0))[..., None]
        residual /= np.maximum(cells.apply(relative, lambda chosen: ones[:, chosen]), 1e-6)
    _, inflation, freedom, bias = summarise(design, regression, lambda part: residual[:, part])

    bread = linalg.cho_factor(objective.curvature(theta, np.diag(weight)), overwrite_a=True)
    influence = linalg.cho_solve(bread, np.kron(np.eye(n), whiten[:, kept]), overwrite_b=True)
    variance = np.sum(influence * (objective.curvature(theta, np.outer(weight, weight) * noise) @ influence), 0)
    variance = np.maximum(variance, 0.0).reshape(n, -1) * inflation * units[:, kept] ** 2
    scale = design.steps.scale[:n]
    return Solution(theta * units, variance, freedom, bias, covariance * np.outer(scale, scale))
