"""With default settings, slow processes, operating points and simulated paths are fitted to the truth."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from typer.testing import CliRunner

import jaxlc as lc
from jaxlc.cli.main import app
from jaxlc.cli.studyfile import read_study
from tests.analysis.sampled import sample, times


def relaxing(rng, time_constant, sigma, h, level):
    """Exact samples, from 0, of one state that relaxes towards each step's `level`."""
    decay = np.exp(-h / time_constant)
    noise = sigma * np.sqrt(time_constant / 2 * (1 - decay**2)) * rng.normal(size=len(level))
    return lfilter([1.0], [1.0, -decay], np.append(0.0, (1 - decay) * level + noise))


def rate(rng, time_constant=0.25):
    """Five years of a daily interest rate with mean 3."""
    return np.arange(1261) / 252, 3 + relaxing(rng, time_constant, 0.6, 1 / 252, np.zeros(1260))


def heater(rng, sigma=0.2):
    """Ten minutes of a heater that rests at 295 K, with a time constant of 180 s and a gain of 0.4 K per %."""
    t = np.arange(600.0)
    power = np.select([t < 20, t < 400], [0.0, 50.0], 20.0)
    return t, 295 + relaxing(rng, 180.0, sigma, 1.0, 0.4 * power[:-1]), power


@pytest.mark.parametrize(
    ("log", "A", "b"),
    [(rate, -4.0, 12.0), (lambda rng: rate(rng, 1.0), -1.0, 3.0), (heater, -1 / 180, 295 / 180)],
    ids=["rate", "slower rate", "heater"],
)
def test_intervals_cover_a_slow_process_about_its_mean(log, A, b):
    rng = np.random.default_rng(0)
    ends = [lc.identify(*log(rng)).interval() for _ in range(1000)]
    covered = np.mean([(low.A.item() < A < high.A.item(), low.b.item() < b < high.b.item()) for low, high in ends], 0)
    assert covered.min() >= 0.925 and covered.max() <= 0.97, covered


def test_the_median_bias_of_one_state_is_three_over_the_length_of_the_log():
    t = np.arange(200_001) / 100
    x = relaxing(np.random.default_rng(0), 1.0, 1.0, 0.01, np.zeros(200_000))
    assert_allclose(lc.identify(t, x).bias.A, [[-3 / 2000]], rtol=0.03)


@pytest.mark.parametrize("kind", ["regular", "jittered"])
def test_float32_states_far_from_the_origin_give_the_same_fit(kind):
    t = times(kind, 300)
    x, a = sample(t, 2)
    centre = 1e4 * x.std((0, 1))
    near, far = lc.identify(t, x, a), lc.identify(t, (x + centre).astype(np.float32), a.astype(np.float32))
    for ours, theirs in (far, near), *zip(far.interval(), near.interval()):
        assert (np.abs(ours.A - theirs.A) < 0.02 * near.stderr.A).all()
        assert (np.abs(ours.B - theirs.B) < 0.02 * near.stderr.B).all()
    assert_allclose(far.b + far.A @ centre, near.b, atol=1e-3)


def test_the_command_writes_a_heater_in_kelvin_with_its_offset(tmp_path):
    log, study = tmp_path / "log.csv", tmp_path / "study.toml"
    columns = heater(np.random.default_rng(0), sigma=0.002)
    np.savetxt(log, np.column_stack(columns), "%.4f", ",", header="t,x,u", comments="")
    assert CliRunner().invoke(app, ["identify", str(log), "--study", str(study)]).exit_code == 0
    dynamics = read_study(study).cases[0].problem.dynamics
    A, B, b = dynamics.A.item(), dynamics.B.item(), dynamics.b.item()
    assert_allclose([-1 / A, -B / A], [180.0, 0.4], rtol=0.01)
    assert_allclose(-b / A, 295.0, atol=0.1)


@pytest.mark.parametrize("b", [None, [0.0, 0.7]])
def test_a_lightly_damped_oscillator_comes_back_from_simulate(b, tmp_path):
    A, B = np.array([[0.0, 1.0], [-1.0, -0.15]]), np.array([[0.0], [1.0]])
    problem = lc.Problem(lc.Dynamics(A, B, [0.0, 0.1], b), horizon=12.0, x0=[1.0, 0.0], scheme="exact")
    paths = lc.simulate(problem, lambda t, x: jnp.sin(2 * t) - 0.5 * x[1], key=jax.random.key(0), episodes=200)
    t, x, a = map(np.asarray, paths[:3])
    flat = np.tile(t, 200), x.reshape(-1, 2), np.pad(a, ((0, 0), (0, 1), (0, 0))).ravel(), np.arange(200).repeat(101)
    np.savetxt(tmp_path / "log.csv", np.column_stack(flat), "%.7g", ",", header="t,x1,x2,a,episode", comments="")
    truth = np.column_stack([A, B, np.zeros(2) if b is None else b])
    for fit in (
        lc.identify(paths.t, paths.x, paths.a),
        lc.identify(np.tile(t, (200, 1)), x, a),
        lc.identify([t] * 200, list(paths.x), list(paths.a)),
        lc.identify(*flat[:3], episode=flat[3]),
        lc.read_log(tmp_path / "log.csv").identify(),
    ):
        error = np.abs(np.column_stack([fit.A, fit.B, fit.b]) - truth)
        assert error.max() < 0.015 and (error < 4 * np.column_stack(fit.stderr)).all()
    one = lc.identify(paths.t, paths.x[0], paths.a[0])
    assert (np.abs(one.A - A) < 4 * one.stderr.A).all()
