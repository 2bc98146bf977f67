"""What a log cannot determine is reported, and what it can is kept."""

import warnings

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxlc as lc
from tests.analysis.sampled import A, sample, times

STORED = {
    "float64": lambda values: values,
    "float32": lambda values: values.astype(np.float32),
    "float32 as float64": lambda values: values.astype(np.float32).astype(float),
    "float32 as text": lambda values: values.astype(np.float32).astype(str).astype(float),
    "5 digits": lambda values: np.char.mod("%.5g", values).astype(float),
}


def unidentified(*arguments, **options):
    with pytest.warns(lc.IdentifiabilityWarning) as caught:
        fit = lc.identify(*arguments, **options)
    assert str(caught[0].message) == fit.diagnosis() and not fit.identifiable
    return fit


@pytest.mark.parametrize("scheme", ["euler", "exact"])
def test_a_constant_gain_identifies_only_the_closed_loop(scheme):
    problem = lc.Problem(lc.Dynamics(1.0, 1.0, 1.0), x0=1.0)
    paths = lc.simulate(problem, lc.AffinePolicy(-2.0), key=jax.random.key(0), episodes=4000)
    fit = unidentified(paths.t, paths.x, paths.a, scheme)
    assert "a = -2 x. So only A - 2B is identifiable" in repr(fit)
    assert np.isnan(fit.A).all() and np.isnan(fit.B).all() and np.isinf(fit.interval()[0].B).all()
    (closed_loop,) = fit.combinations
    assert abs(closed_loop.value + 1) < 4 * closed_loop.stderr < 0.12
    with pytest.raises(ValueError, match="not a complete model"):
        fit.dynamics()


@given(st.integers(0, 10**6), st.sampled_from(list(STORED)), st.sampled_from([0.0, 30.0]), st.booleans())
def test_the_verdict_ignores_units_means_and_rounding(seed, storage, mean, regular):
    rng, t = np.random.default_rng(seed), times("regular" if regular else "jittered", 60)
    unit_x, unit_a, store = 10.0 ** rng.uniform(-8, 8, 2), 10.0 ** rng.uniform(-8, 8), STORED[storage]
    logs = [sample(t, 5, gain=[[-0.37, -1.3]], dither=dither, seed=seed) for dither in (0.0, 0.05)]
    blind, excited = ((t, store((x + mean) * unit_x), store(a * unit_a)) for x, a in logs)
    assert np.isnan(unidentified(*blind, offset=mean > 0).A).all()
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "numpy.isfortran")  # SciPy's own call, deprecated in NumPy 2.6
        assert np.isfinite(lc.identify(*excited).A).all()


def test_float32_states_with_large_means():
    t = times("regular", 200)
    x, a = sample(t, 10)
    far = (x + np.array([1e5, -3e4])).astype(np.float32)
    assert_allclose(lc.identify(t, far, a).A, lc.identify(t, x, a, offset=True).A, atol=0.01)
    feedback = np.float32(2.1e4) + far[:, :-1] @ np.array([[-0.3], [-0.3]], np.float32)
    assert np.isnan(unidentified(t, far, feedback, offset=True).B).all()
    assert np.isnan(unidentified(t, far, far[:, :-1] @ np.array([[-0.3], [0.7]], np.float32)).B).all()


def test_a_fixed_number_of_decimals_hides_no_feedback():
    t = times("regular", 30)
    x, a = sample(t, 3, sigma=0.0, gain=[[-0.37, -1.3]], dither=0.0)
    assert unidentified(t, x.round(3), a.round(3)).relations[0].startswith("a = -0.37")


def test_settings_that_rarely_differ_are_not_mistaken_for_rounding():
    t, rng = times("regular", 5000), np.random.default_rng(0)
    a = np.repeat(rng.choice([-1.0, 1.0], (5000, 1)), 2, axis=1)
    a[77, 1] *= -1
    assert lc.identify(t, np.cumsum(rng.normal(size=5001)), a).identifiable


@pytest.mark.parametrize("kind", ["regular", "jittered"])
def test_only_the_entangled_columns_are_withheld(kind):
    t = times(kind, 40)
    x, a = sample(t, 3, sigma=0.0)
    fit = unidentified(t, x, np.concatenate([a, 0 * a, 3 * a], 2), actions=["valve", "idle", "copy"])
    assert fit.relations == ("idle = 0", "copy = 3 valve")
    assert_allclose(fit.A, A, atol=1e-8)
    assert [combination.name for combination in fit.combinations] == ["B[:, 0] + 3B[:, 2]"]
    assert_allclose(fit.combinations[0].value, [0.2, 1.0], atol=1e-8)


def test_a_constant_action_cannot_be_told_from_an_offset():
    t = times("regular", 40)
    x, _ = sample(t, 3, sigma=0.0, b=np.array([0.4, 2.0]), dither=0.0)
    assert_allclose(lc.identify(t, x, np.full((3, 40), 2.0), offset=False).B, [[0.2], [1.0]], atol=1e-9)
    for origin in 0.0, 295.0:
        fit = unidentified(t, x + origin, np.full((3, 40), 2.0))
        assert fit.relations == ("a = 2",) and fit.combinations[0].name == "b + 2B"
        assert np.isnan(fit.B).all() and "If b is known to be 0" in fit.diagnosis()
        assert_allclose(fit.A, A, atol=1e-9)


def test_fewer_steps_than_unknowns():
    t = times("regular", 2)
    assert np.isnan(unidentified(t, *sample(t), scheme="euler").A).all()


def test_a_redundant_basis_is_reported():
    t = times("regular", 30)
    fit = unidentified(t, sample(t, 5)[0][..., :1], basis=[np.sin, lambda t: 2 * np.sin(t), np.ones_like])
    assert fit.relations == ("basis[1] x = 2 basis[0] x", "basis[1] = 2 basis[0]")
    assert np.isfinite(fit.A[2]).all()
