"""The polynomial through a function's values at a few points of [0, 1]."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

_COUNT = 7  # which follow half a radian of a sinusoid to 10^-10

# Chebyshev's points. None is at an end, where the function may jump.
POINTS = (1 - np.cos(np.pi * (np.arange(_COUNT) + 0.5) / _COUNT)) / 2

_OTHERS = np.array([np.delete(POINTS, index) for index in range(_COUNT)])
_SCALES = 1 / (POINTS[:, None] - _OTHERS).prod(1)


def through(values: Array, s: Array) -> Array:
    """The polynomial with these `values` [len(POINTS), ...] at `POINTS`, read at s. A constant stays exact."""
    weights = (s - jnp.asarray(_OTHERS.copy())).prod(1) * _SCALES.copy()
    middle = values[_COUNT // 2]
    return middle + sum(weights[index] * (values[index] - middle) for index in range(_COUNT))
