import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxlc.numerics.batching import lanewise
from jaxlc.numerics.dense import apply, definite_inverse, psd_factor
from jaxlc.numerics.lanes import solve_one, triangular_factor
from jaxlc.numerics.mesh import Mesh

SEEDS = st.integers(0, 10**6)
solve_many = jax.jit(jax.vmap(solve_one))


@pytest.mark.parametrize(("n", "batch"), [(1, 5), (3, 150), (7, 20), (40, 3)])
@given(seed=SEEDS)
def test_solve_pivots(n, batch, seed):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(batch, n, n)), rng.normal(size=(batch, n, 2))
    a[:, 0, 0] *= n == 1
    with jax.enable_x64(True):
        np.testing.assert_allclose(solve_many(a, b), np.linalg.solve(a, b), rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize(("n", "columns"), [(3, 64), (12, 5), (12, 64), (20, 64)])
def test_a_product_and_its_adjoint_at_every_size(n, columns, x64):
    rng = np.random.default_rng(0)
    matrix, (x, weight) = rng.normal(size=(n, n)), rng.normal(size=(2, 4, n, columns))
    np.testing.assert_allclose(jax.jit(apply)(matrix, x), matrix @ x, atol=1e-12)
    for product in apply, jax.jit(jax.vmap(apply, (None, 0))):
        total = jax.grad(lambda *both, product=product: (weight * product(*both)).sum(), (0, 1))
        by_matrix, by_x = total(matrix, x)
        np.testing.assert_allclose(by_matrix, (weight @ x.mT).sum(0), atol=1e-11)
        np.testing.assert_allclose(by_x, matrix.T @ weight, atol=1e-12)


def test_nested_vmaps_share_the_lanes(x64):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(5, 3, 3)), rng.normal(size=(7, 3, 1))
    found = jax.jit(jax.vmap(jax.vmap(solve_one, (None, 0)), (0, None)))(a, b)
    np.testing.assert_allclose(found, np.linalg.solve(a[:, None], b[None]), rtol=1e-9)


@pytest.mark.parametrize(("n", "batch"), [(3, 4), (6, 4), (12, 1)])
def test_triangular_factor_keeps_zero_rows_at_any_rank(n, batch, x64):
    a = np.random.default_rng(n).normal(size=(batch, 2 * n, n))
    a[:, 2:], a[:, :, 0] = 0, 0
    r = np.asarray(jax.jit(jax.vmap(functools.partial(lanewise, triangular_factor, size=n)))(a))
    np.testing.assert_allclose(r.mT @ r, a.mT @ a, atol=1e-12)
    assert not r[:, 2:].any()


@pytest.mark.parametrize("batch", [1, 6])
def test_triangular_factor_keeps_a_faint_direction_in_any_lane(batch):
    a = np.random.default_rng(0).normal(size=(batch, 24, 12)).astype(np.float32)
    a[::2, :, 5] = a[::2, :, 4] + 1e-4 * a[::2, :, 5]  # Cholesky's method would lose this in float32
    r = np.asarray(jax.jit(jax.vmap(functools.partial(lanewise, triangular_factor, size=12)))(a))
    exact = np.linalg.qr(a.astype(float), mode="r")
    np.testing.assert_allclose(r.diagonal(0, 1, 2), np.abs(exact.diagonal(0, 1, 2)), rtol=0.01)
    np.testing.assert_allclose(r.mT @ r, exact.mT @ exact, atol=1e-4)


@pytest.mark.parametrize("n", [1, 2, 20])
def test_definite_inverse_in_any_units(n, x64):
    rng = np.random.default_rng(n)
    root, units = rng.normal(size=(n, 2 * n)), 10.0 ** rng.uniform(-5, 5, (n, 1))
    found = jax.jit(definite_inverse)(units * (root @ root.T) * units.T)
    np.testing.assert_allclose(units * found * units.T, np.linalg.inv(root @ root.T), atol=1e-12)


@given(SEEDS, st.integers(0, 5))
def test_psd_factor_at_any_rank_and_in_any_units(seed, rank):
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.uniform(-5, 5, (5, 1))
    root = rng.normal(size=(5, rank))
    factor = np.asarray(jax.jit(psd_factor)(units * root @ (units * root).T), float) / units
    np.testing.assert_allclose(factor @ factor.T, root @ root.T, atol=1e-4)


@given(st.integers(1, 300), st.sampled_from([2, 4]), st.integers(0, 12))
def test_mesh_holds_the_grid_and_integrates_cubics(steps, multiple, depth):
    mesh = Mesh.of(steps, least=48, multiple=multiple, depth=depth)
    np.testing.assert_allclose(mesh.nodes[mesh.grid], np.arange(steps) / steps, atol=1e-15)
    assert mesh.weights @ mesh.nodes**3 == pytest.approx(0.25, rel=1e-12)
