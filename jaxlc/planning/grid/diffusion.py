"""The Brownian noise's effect on a table. Covariances are in the grid's coordinates, times the step's length."""

from __future__ import annotations

import functools
import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlc.planning.grid.mesh import Mesh


@functools.cache
def _modes(mesh: Mesh) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Eigenvalues, eigenvectors and their inverse of half the second derivative, with reflecting ends."""
    differences = np.diff(np.eye(mesh.size), axis=0)
    stiffness = -differences.T @ (differences / np.diff(mesh.axis)[:, None]) / 2
    root = np.sqrt(mesh.widths)
    values, vectors = np.linalg.eigh(stiffness / np.outer(root, root))
    return values, vectors / root[:, None], vectors.T * root


def _averaging(mesh: Mesh, variance: Array) -> Array:
    """Eigenvectors [size, size], each scaled by its mean decay while `variance` builds up."""
    values, vectors, _ = _modes(mesh)
    exponent = jnp.minimum(variance * values, -1e-10)
    return vectors * (jnp.expm1(exponent) / exponent)[None, :]


def diffuse(mesh: Mesh, table: Array, covariance: Array, correlated: bool) -> Array:
    """E f(z + N(0, covariance)): exact in time along the axes, and one stable explicit step across if `correlated`."""
    if correlated:
        slopes = mesh.gradient(table)
        for i, j in itertools.combinations(range(mesh.n), 2):
            table += covariance[i, j] * mesh.along(j, slopes[i], mesh.derivative(1))
    curvature = _modes(mesh)[2] @ mesh.derivative(2) / 2
    for axis in range(mesh.n):
        variance = covariance[axis, axis]
        table += mesh.along(axis, table, variance * _averaging(mesh, variance), curvature)
    return table


def local_change(mesh: Mesh, table: Array, covariance: Array) -> Array:
    """tr(covariance hess f) / 2, for a covariance [n, n, size^n] that differs from node to node."""
    change = jnp.zeros_like(table)
    for i, j in itertools.combinations_with_replacement(range(mesh.n), 2):
        if i == j:
            change += covariance[i, i][None] / 2 * mesh.along(i, table, mesh.derivative(2))
        else:
            change += covariance[i, j][None] * mesh.along(
                j, mesh.along(i, table, mesh.derivative(1)), mesh.derivative(1)
            )
    return change


def stabilised(mesh: Mesh, change: Array, covariance: Array) -> Array:
    """A `local_change`, smoothed by as much as its step exceeds the explicit limit of stability."""
    room = mesh.at_nodes(mesh.widths) ** 2 / 2
    for axis in range(mesh.n):
        excess = jnp.maximum(mesh.n * covariance[axis, axis] - room[axis], 0.0).max()
        change = mesh.along(axis, change, _averaging(mesh, excess), _modes(mesh)[2])
    return change
