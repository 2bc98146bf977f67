"""Turn what users pass into float arrays, or raise an error that names the argument.

Known numbers are kept as NumPy float64, so that they take JAX's precision when they are used. Traced
numbers have only their shapes checked, which keeps every type constructible under `jit`, `vmap` and `grad`.
"""

from __future__ import annotations

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.numerics.blas import serial_blas

Shape = tuple[int, ...]
TOLERANCE = 2e-6  # relative; wide enough for matrices that were computed in float32


def known(*values: Any) -> bool:
    """Whether every number in these pytrees can be read now, rather than being traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def library(value: Any) -> Any:
    """NumPy for known values, so that building a problem compiles nothing; else `jax.numpy`."""
    return np if known(value) else jnp


def real(name: str, value: Any, *, infinite: bool = False) -> Array:
    """`value` as a float array with no NaN and, unless `infinite`, no infinity."""
    if not known(value):
        return jnp.asarray(value).astype(float)
    try:
        array = np.array(value)
    except ValueError:
        raise ValueError(f"{name} must be a rectangular array, but its rows differ in length") from None
    if array.dtype.kind not in "iufb" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must hold real numbers, but got {value!r:.60}")
    if array.size == 0:
        raise ValueError(f"{name} must not be empty, but has shape {array.shape}")
    array = array.astype(np.float64)
    bad = np.isnan(array) if infinite else ~np.isfinite(array)
    if bad.any():
        where = f" at index {tuple(map(int, np.argwhere(bad)[0]))}" if array.ndim else ""
        raise ValueError(f"{name} must be {'a number' if infinite else 'finite'}, but holds {array[bad][0]}{where}")
    return array  # type: ignore[return-value]


def positive(name: str, value: Any, *, zero: bool = False, infinite: bool = False) -> Array:
    """`value` as a float array that is above 0, or at least 0 with `zero`."""
    array = real(name, value, infinite=infinite)
    if known(array) and not np.all(array >= 0 if zero else array > 0):
        raise ValueError(f"{name} must be {'at least 0' if zero else 'positive'}, but got {np.min(array):g}")
    return array


def scalar(name: str, array: Array) -> Array:
    """`array`, which must be one number."""
    if array.ndim:
        raise ValueError(f"{name} must be one number, but has shape {array.shape}")
    return array


def magnitude(name: str, value: Any, *, zero: bool = False) -> Array:
    """`value` as one number that is above 0, or at least 0 with `zero`."""
    return scalar(name, positive(name, value, zero=zero))


def count(name: str, value: Any, *, least: int = 1, most: int | None = None) -> int:
    """`value` as a Python int within the bounds. Whole floats, such as 1e9, count."""
    if not known(value):
        raise TypeError(f"{name} sets the size of the computation, so it must be a static integer, not a traced one")
    if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value).is_integer():
        raise TypeError(f"{name} must be a whole number, but got {value!r:.60}")
    whole = int(value)  # type: ignore[call-overload]
    if whole < least:
        raise ValueError(f"{name} must be at least {least}, but got {whole}")
    if most is not None and whole > most:
        raise ValueError(f"{name} must be at most {most:,}, but got {whole:,}")
    return whole


def choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    """`value`, which must be one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, but got {value!r:.60}")
    return value


def conform(name: str, array: Array, shape: Shape) -> Array:
    """`array` as a vector or matrix of `shape`.

    A scalar fills a vector, and means that multiple of I in a square matrix (0 fills any matrix).
    A flat list stands for a matrix of one row or one column.
    """
    xp = library(array)
    if array.shape == shape:
        return array
    if array.ndim == 0 and len(shape) == 1:
        return xp.full(shape, array)
    if array.ndim == 0 and (shape[0] == shape[1] or (known(array) and array == 0)):
        return array * xp.eye(*shape)
    if array.size == max(shape) == np.prod(shape) and array.ndim <= 2 and array.ndim != len(shape):
        return array.reshape(shape)
    raise ValueError(f"{name} must have shape {shape}, but has shape {array.shape}")


def symmetric(name: str, matrix: Array) -> Array:
    """The symmetric part of `matrix` [..., n, n], which must be symmetric to rounding."""
    if matrix.ndim < 2:
        return matrix
    if matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"{name} must be square, but has shape {matrix.shape}")
    if known(matrix) and np.abs(matrix - matrix.mT).max() > TOLERANCE * np.abs(matrix).max():
        gap = np.abs(matrix - matrix.mT).max()
        raise ValueError(f"{name} must be symmetric, but differs from its transpose by {gap:g}")
    return (matrix + matrix.mT) / 2


def require_definite(name: str, matrix: Any, *, strict: bool = False, advice: str = "") -> None:
    """Refuse a known `matrix` [..., n, n] that is not positive semidefinite, or definite if `strict`.

    The test is on the matrix scaled to a unit diagonal, so it does not depend on the units of the coordinates.
    """
    if not known(matrix):
        return
    matrix = np.atleast_2d(np.asarray(matrix, np.float64))
    diagonal = np.abs(np.diagonal(matrix, axis1=-2, axis2=-1))
    floor = 0.0 if strict else 1e-9 * diagonal.max(-1, keepdims=True)
    scale = np.sqrt(np.maximum(np.maximum(diagonal, floor), 1e-300))
    scaled = matrix / scale[..., :, None] / scale[..., None, :]
    bound = 1e-13 if strict else -TOLERANCE * matrix.shape[-1]
    if (2 * np.diagonal(scaled, axis1=-2, axis2=-1) - np.abs(scaled).sum(-1)).min() > bound:  # Gershgorin's discs
        return
    with serial_blas(matrix.shape[-1]):
        least = np.linalg.eigvalsh(scaled).min()
    if not least > bound:
        kind, eigenvalue = "definite" if strict else "semidefinite", np.linalg.eigvalsh(matrix).min()
        raise ValueError(f"{name} must be positive {kind}, but has the eigenvalue {eigenvalue:g}{advice}")


def is_semidefinite(matrix: Any) -> bool:
    """Whether `matrix` [..., n, n] is known to be positive semidefinite."""
    try:
        require_definite("matrix", matrix)
    except ValueError:
        return False
    return known(matrix)


def covariance(name: str, value: Any) -> Array:
    """`value` as a variance, a vector of variances or a covariance matrix."""
    array = symmetric(name, real(name, value))
    if array.ndim > 2:
        raise ValueError(f"{name} must be a number, a vector or a matrix, but has shape {array.shape}")
    array = library(array).diag(array) if array.ndim == 1 else array
    require_definite(name, array)
    return array


def dimension(**arrays: Any) -> int | None:
    """The length shared by those arrays that are not scalars, or None if all are."""
    sizes = {name: array.shape[0] for name, array in arrays.items() if array is not None and len(array.shape)}
    if len(set(sizes.values())) > 1:
        found = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise ValueError(f"the numbers of rows must agree, but {found}")
    return next(iter(sizes.values()), None)
