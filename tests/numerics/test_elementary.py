import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlc.numerics import elementary
from jaxlc.numerics.compiling import entry

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.75, 10.0, 1e-30, -1e30, np.inf, -np.inf, np.nan]


def numbers(dtype, count=200_000):
    """Of every size, of ordinary sizes, and the special ones. XLA takes subnormal numbers for 0."""
    rng = np.random.default_rng(0)
    anything = rng.integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    anything = anything[np.isfinite(anything)]
    ordinary = np.concatenate([rng.normal(size=count) * 4, rng.uniform(-1, 1, count), SPECIAL, [np.finfo(dtype).max]])
    return np.concatenate([anything[np.abs(anything) >= 4 * np.finfo(dtype).tiny], ordinary.astype(dtype)])


def assert_close(found, exact, rtol, atol=0.0):
    np.testing.assert_allclose(np.asarray(found, float), exact, rtol=rtol, atol=atol)


@pytest.mark.parametrize("name", ["sin", "cos", "tanh"])
def test_float32_functions(name):
    x = numbers("float32")
    found = np.asarray(jax.jit(getattr(elementary, name))(x))
    with np.errstate(invalid="ignore"):
        exact = getattr(np, name)(x.astype(float))
    assert_close(found, exact, 4e-7, 0 if name == "tanh" else 1e-8)
    assert_close(found[np.abs(x) < 1], exact[np.abs(x) < 1], 4e-7)
    assert np.nanmax(np.abs(found)) == 1


def test_tanh_is_odd_and_saturates_exactly():
    x = np.linspace(0, 20, 10**5, dtype=np.float32)
    found = jax.jit(elementary.tanh)(np.stack([x, -x]))
    np.testing.assert_array_equal(found[0], -found[1])
    assert np.all(found[0][x >= 10] == 1)


@pytest.mark.parametrize(("ours", "theirs"), [("log", np.log), ("log1p", np.log1p), ("atan2", np.arctan)])
def test_functions_of_either_precision(ours, theirs, precision):
    x = numbers(precision)
    with np.errstate(invalid="ignore", divide="ignore"):
        exact = theirs(x.astype(float))
    assert_close(jax.jit(getattr(elementary, ours))(x), exact, 4e-7 if precision == "float32" else 4e-15)


def test_atan2_in_every_quadrant_and_on_their_edges(precision):
    edges = [value for value in SPECIAL if value != 1e-30]
    points = np.concatenate([list(itertools.product(edges, edges)), np.random.default_rng(0).normal(size=(10**4, 2))])
    y, x = points.T.astype(precision)
    found, exact = np.asarray(jax.jit(elementary.atan2)(y, x)), np.arctan2(y.astype(float), x.astype(float))
    assert_close(found, exact, 4e-7 if precision == "float32" else 4e-15)
    np.testing.assert_array_equal(np.signbit(found)[exact == 0], np.signbit(exact)[exact == 0])


@pytest.mark.parametrize("side_by_side", [False, True])
def test_xlas_own_functions_are_right_under_the_compiler_options(side_by_side, precision):
    names = "sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh exp expm1 log log1p cbrt"
    x = np.linspace(0.05, 0.9, 96, dtype=precision).reshape(3, 32)
    found = entry(lambda x: [getattr(jnp, name)(x) for name in names.split()], side_by_side=side_by_side)(x)
    for name, values in zip(names.split(), found):
        np.testing.assert_allclose(values, getattr(np, name)(x), rtol=1e-5, err_msg=name)
