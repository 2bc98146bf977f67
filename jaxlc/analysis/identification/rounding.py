"""How coarsely a column of numbers was rounded before it reached us. Variation below that is no information."""

from __future__ import annotations

import numpy as np

FLOOR = 1e-13  # relative; what factoring many rows in float64 may lose
ROUNDINGS = 3  # a logged number went through a few operations, each of which rounded it
LEVELS = 32  # a column with fewer possible values than this holds exact settings, such as -1 and 1
SINGLE = float(np.finfo(np.float32).eps)


def epsilon(values: np.ndarray) -> float:
    """The relative spacing of the array's type. Whole numbers are exact."""
    return float(np.finfo(values.dtype).eps) if values.dtype.kind == "f" else 0.0


def relative_rounding(sample: np.ndarray) -> np.ndarray:
    """A bound [columns] on each column's rounding error, relative to its root mean square.

    It comes from the type of `sample` [rows, columns] and from its digits, which show whether the numbers were once
    float32, or were printed with a fixed number of decimals or of significant digits.
    """
    typed = max(FLOOR, ROUNDINGS * epsilon(sample))
    values = np.abs(sample.astype(float))
    size = np.sqrt(np.mean(values**2, 0))
    size[size == 0] = 1.0
    decade = 10.0 ** np.floor(np.log10(np.where(values > 0, values, size)))
    significant = _last_digit(values / decade) * np.sqrt(np.mean(np.where(values > 0, decade, 0.0) ** 2, 0))
    unit = 10.0 ** np.floor(np.log10(size))
    printed = np.maximum(significant, _last_digit(values / unit) * unit)
    single = np.where(_was_single(values), SINGLE * size, 0.0)
    coarsest = np.ptp(sample.astype(float), axis=0) / LEVELS
    printed, single = np.where(printed < coarsest, printed, 0.0), np.where(single < coarsest, single, 0.0)
    return np.maximum(typed, np.maximum(printed / 2, ROUNDINGS * single) / size)


def _last_digit(values: np.ndarray) -> np.ndarray:
    """The largest of 1, 0.1, ..., 1e-11 that divides every number of a column [rows, columns], or else 0."""
    digit = np.zeros(values.shape[1])
    for places in range(11, -1, -1):
        shifted = values * 10.0**places
        whole = (np.abs(shifted - np.rint(shifted)) <= 1e-14 * shifted).all(0)
        if not whole.any():
            break
        digit[whole] = 10.0**-places
    return digit


def _was_single(values: np.ndarray) -> np.ndarray:
    """Whether each column holds float32 numbers: converted, or printed with enough digits to tell them apart."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    converted = (np.abs(single - values) <= 5.1e-9 * values).all(0)
    shortest = _last_digit(values / 10.0 ** np.floor(np.log10(np.where(values > 0, values, 1.0)))) > 0
    reprinted = single[:, shortest].astype(str).astype(float)
    shortest[shortest] = np.isclose(reprinted, values[:, shortest], rtol=1e-14, atol=0).all(0)
    return converted | shortest
