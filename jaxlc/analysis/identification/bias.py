"""The bias of least squares on a time series, whose later regressors depend on its earlier noise.

It makes a mode look faster than it is: in the median by 3 / T, for one state that is logged for a time T. That is
half a standard error if T is 20 time constants.
"""

from __future__ import annotations

import numpy as np

LARGEST = 1.5  # in standard errors: the mean of Dickey and Fuller's statistic, which a random walk reaches


def studentised_bias(persistence: np.ndarray, response: np.ndarray, directions: np.ndarray, count: int) -> np.ndarray:
    """The mean [n, r] of each coefficient's error over its standard error, to first order.

    The regressors w are orthonormal, sum w w' = I. They are taken to follow an autoregression of order 1, actions
    included, which allows for feedback. With R the `persistence` and S the `response`, a step's noise has the
    covariance S R^(u - 1) with the regressors u steps later. For the coefficient in the direction v, the mean is then

        -sum_u S R^(u - 1) (R^u + tr R^u - v' R^u v) v,

    whose last term comes from the noise's effect on the standard error. In R's eigenvectors the sums are geometric.

    Args:
        persistence: sum w_i w_(i+1)' over the consecutive steps of each episode, [r, r].
        response: the mean of e_i w_(i+1)' for the residuals e, scaled to unit variance, [n, r].
        directions: a column v of length 1 for each coefficient, [r, r].
        count: the number of steps, which is the longest that anything can persist.
    """
    values, vectors = np.linalg.eig(persistence)
    values = values / np.maximum(1.0, np.abs(values) * (1 + 1 / count))
    series = values / (1 - np.outer(values, values))  # entry (a, b) is sum_u values_a^(u - 1) values_b^u
    right, left = np.linalg.pinv(vectors) @ directions, vectors.T @ directions
    sums = np.diagonal(series)[:, None] + series @ (1 - left * right)
    return np.clip(-(response @ vectors @ (sums * right)).real, -LARGEST, LARGEST)
