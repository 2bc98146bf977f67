"""The grid's interpolation and noise operators, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate

import jaxlc as lc
from jaxlc.planning.grid.diffusion import diffuse
from jaxlc.planning.grid.frame import Frame, axes
from jaxlc.planning.grid.jumps import Atoms, JumpOperator
from jaxlc.planning.grid.mesh import Mesh

read = jax.jit(Mesh.read, static_argnums=0)


@given(st.sampled_from([(1, 40), (2, 3), (3, 40)]), st.integers(0, 2**31), st.sampled_from([1.0, 100.0]))
def test_affine_functions_are_read_exactly_on_and_off_the_grid(shape, seed, reach):
    (n, m), rng = shape, np.random.default_rng(seed)
    mesh, slope, z = Mesh(n, 5), rng.standard_normal((2, n)), reach * rng.standard_normal((n, m))
    np.testing.assert_allclose(read(mesh, slope @ mesh.nodes + 1, z), slope @ z + 1, atol=1e-4 * reach)


def test_off_a_corner_a_table_grows_linearly():
    mesh = Mesh(2, 5)
    far = np.asarray(read(mesh, mesh.nodes.prod(0)[None], np.outer([1.0, 1.0], [20.0, 40.0, 60.0])))[0]
    assert far[2] - far[1] == pytest.approx(far[1] - far[0], rel=1e-5)


def test_diffusion_damps_a_wave_as_its_characteristic_function_says():
    mesh, wave, covariance = Mesh(2, 49), np.array([1.0, -0.7]), np.array([[0.04, 0.02], [0.02, 0.02]])
    table, core = np.cos(wave @ mesh.nodes)[None], np.abs(mesh.nodes).max(0) < 3
    found = jax.jit(lambda table: diffuse(mesh, table, jnp.asarray(covariance), correlated=True))(table)
    np.testing.assert_allclose(found[0, core], np.exp(-wave @ covariance @ wave / 2) * table[0, core], atol=3e-4)


def test_the_axes_diagonalise_both_covariances():
    spread, diffusion = np.array([[4e6, 1.0], [1.0, 1e-6]]), np.outer([1e3, 2e-3], [1e3, 2e-3])
    basis, inverse = map(np.asarray, jax.jit(axes)(spread, diffusion))
    np.testing.assert_allclose(basis @ basis.T, spread, rtol=1e-5)
    assert abs((inverse @ diffusion @ inverse.T)[0, 1]) < 1e-5


def weibull_wave(k, shape, scale):
    return integrate.quad(lambda e: np.cos(k * scale * e ** (1 / shape)) * np.exp(-e), 0, 30, limit=500)[0]


WAVE, MEAN, COV = np.array([0.9, -0.6]), np.array([0.3, -0.2]), np.array([[0.3, 0.25], [0.25, 0.25]])
VALUES, PROBS = np.array([[0.6, 0.6], [-0.3, 0.2], [0.0, -0.8]]), np.array([0.2, 0.5, 0.3])
LAWS = {  # the process, and int (exp(i WAVE'z) - 1 - i WAVE'z) nu(dz)
    "normal": (
        lc.CompoundPoisson(2.0, lc.marks.Normal(MEAN, COV)),
        2 * (np.exp(1j * WAVE @ MEAN - WAVE @ COV @ WAVE / 2) - 1 - 1j * WAVE @ MEAN),
    ),
    "discrete": (
        lc.CompoundPoisson(1.0, lc.marks.Discrete(VALUES, PROBS)),
        PROBS @ (np.exp(1j * VALUES @ WAVE) - 1 - 1j * VALUES @ WAVE),
    ),
    "heavy tails": (
        lc.CompoundPoisson(1.0, lc.marks.Weibull(0.6, 0.1)),
        weibull_wave(WAVE[0], 0.6, 0.1) * weibull_wave(WAVE[1], 0.6, 0.1) - 1,
    ),
    "custom": (
        lc.CompoundPoisson(1.0, lc.marks.Custom(lambda key: 0.4 * jax.random.exponential(key, (2,)), 0.4, 0.16)),
        np.prod(1 / (1 - 0.4j * WAVE)) - 1 - 0.4j * WAVE.sum(),
    ),
    "variance gamma": (
        lc.VarianceGamma(0.5, COV, MEAN),
        -2 * np.log(1 - 0.5j * WAVE @ MEAN + 0.25 * WAVE @ COV @ WAVE) - 1j * WAVE @ MEAN,
    ),
}


@pytest.mark.parametrize("name", LAWS)
def test_the_jump_operator_has_the_laws_exponent_and_covariance(name):
    (jumps, exponent), mesh = LAWS[name], Mesh(2, 49)
    jumps, centre, z = jumps.sized(2), mesh.size**2 // 2, mesh.nodes
    table = np.stack([np.cos(WAVE @ z), np.sin(WAVE @ z), z[0] ** 2, z[0] * z[1], z[1] ** 2])

    @jax.jit
    def generator(jumps, table):
        frame = Frame(None, None, jnp.eye(2), jnp.eye(2))
        operator = JumpOperator.of(Atoms.of(jumps, 1024, 100.0), jumps.covariance(), frame, mesh, 6)
        return operator.rate * (operator.after_jump(table) - table)[:, centre], operator.drift, jumps.covariance()

    found, drift, covariance = map(np.asarray, generator(jumps, table))
    assert found[0] + 1j * (found[1] - WAVE @ drift) == pytest.approx(exponent, rel=0.03)
    np.testing.assert_allclose(found[2:], covariance[np.triu_indices(2)], rtol=1e-3, atol=1e-5)
