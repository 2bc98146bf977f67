"""Set points, schedules and indefinite weights, against closed forms and values from SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import quad

import jaxlc as lc
from tests.paper import reference_riccati


def between(start, end, height=1.0):
    return lambda t: jnp.where((t > start) & (t < end), height, 0.0)


def switched(start, end, height=1.0):
    return lc.Table([0, start, end], [0, height, 0], hold=True)


def values(problem):
    policy = lc.plan(problem)
    return np.array([policy.value, lc.evaluate(problem, policy).mean])


def room(c, A=-0.5):
    return lc.Problem(lc.Dynamics(A, 1, 0.1, b=-A * c), lc.Cost(1, 1, 1, target=c), horizon=2, x0=c + 0.5)


@pytest.mark.parametrize("c", [0, 300, 1000, 1e4])
def test_the_set_point_does_not_matter(c, precision):
    np.testing.assert_allclose(values(room(c)), 0.0846814, rtol=2e-5)
    np.testing.assert_allclose(values(room(c, A=0.0)), 0.135, rtol=2e-5)


@pytest.mark.parametrize("written", [between, switched])
def test_steps_and_pulses(written, precision):
    for dynamics, target, right in [
        (lc.Dynamics(-0.3, 1), written(3, 6), 0.54441),
        (lc.Dynamics(-0.3, 1, b=written(3, 4)), None, 0.17412),
        (lc.Dynamics(-0.3, 1, b=written(3.013, 3.063, 20.0)), None, 0.23558),
    ][:: 1 if precision == "float32" else 3]:
        np.testing.assert_allclose(values(lc.Problem(dynamics, lc.Cost(1, 1, target=target), 10)), right, rtol=4e-5)


@pytest.mark.parametrize("start", [0.0004, 3.013, 9.7531])
def test_the_shortest_pulse_is_found_wherever_it_is(start):
    end = round(start + 0.001, 4)
    problem = lc.Problem(lc.Dynamics(-0.3, 1, b=between(start, end, 1e3)), lc.Cost(1, 1), 10, steps=7)
    np.testing.assert_allclose(problem.timeline.breaks, [start, end], rtol=1e-12)

    def x(t):
        return 1e3 / 0.3 * np.exp(-0.3 * t) * (np.exp(0.3 * np.clip(t, start, end)) - np.exp(0.3 * start))

    idle = lc.AffinePolicy(0.0)
    assert lc.evaluate(problem, idle).mean == pytest.approx(
        quad(lambda t: x(t) ** 2 / 2, start, 10, points=[end])[0], 1e-5
    )
    np.testing.assert_allclose(lc.simulate(problem, idle).x[0, :, 0], x(problem.times), rtol=2e-3)


def test_many_cycles():
    problem = lc.Problem(lc.Dynamics(-1, 1, 0.1, b=lambda t: jnp.cos(2 * np.pi * t)), lc.Cost(1, 1), 100)
    np.testing.assert_allclose(values(problem), 0.80846, rtol=2e-5)
    assert lc.evaluate(problem, lc.AffinePolicy(-1.0)).mean == pytest.approx(1.39778, rel=2e-5)


def test_a_year_of_hourly_values():
    """Without control, each hour's state and cost have a closed form."""
    pushes = np.random.default_rng(0).normal(size=8760)
    x, total = 0.0, 0.0
    for push in pushes:
        excess = x - push
        total += (push**2 + 2 * push * excess * (1 - np.exp(-1)) + excess**2 * (1 - np.exp(-2)) / 2) / 2
        x = push + excess * np.exp(-1)
    for b in lc.Table(np.arange(8760), 295 + pushes, hold=True), lambda t: 295 + jnp.asarray(pushes)[t.astype(int)]:
        problem = lc.Problem(lc.Dynamics(-1, 0.0, b=b), lc.Cost(1, 1, target=295), 8760, x0=295)
        assert lc.evaluate(problem, lc.AffinePolicy(0.0)).mean == pytest.approx(total, rel=1e-5)


def test_a_policy_may_switch_too():
    problem = lc.Problem(lc.Dynamics(0.0, 1), lc.Cost(R=2, G=2), 10)
    for offset in between(3.013, 3.063, 20.0), switched(3.013, 3.063, 20.0):
        assert lc.evaluate(problem, lc.AffinePolicy(0.0, offset)).mean == pytest.approx(20 + 1, rel=1e-5)


def test_an_actuator_that_fails_and_noise_in_a_burst():
    """Nothing acts after time 1, so P(1) = 1, and P stays there."""
    dynamics = lc.Dynamics(0.0, lc.Table([0, 1], [1, 0], hold=True), sigma=between(1.4995, 1.5005, 10.0))
    problem = lc.Problem(dynamics, lc.Cost(1, 1), 2, x0=1)
    np.testing.assert_allclose(values(problem), (1 + 100 * 0.001 * 0.5) / 2, rtol=1e-5)


def test_a_traced_function_is_searched_too_and_is_nan_if_it_has_too_many_features():
    @jax.jit
    def value(height, period):
        b = lambda t: jnp.where((t % period > 3.013 % period) & (t % period < 3.063 % period), height, 0.0)  # noqa: E731
        return lc.plan(lc.Problem(lc.Dynamics(-0.3, 1, b=b), lc.Cost(1, 1), 10)).value

    assert value(20.0, 100.0) == pytest.approx(0.23558, rel=1e-4)
    assert np.isnan(value(20.0, 0.1))


def test_gradients_pass_through_a_table_and_its_times(x64):
    def value(numbers):
        height, start, horizon = numbers
        table = lc.Table(jnp.stack([0.0, start, 4.0]), jnp.stack([0.0, height, 0.0]), hold=True)
        return lc.plan(lc.Problem(lc.Dynamics(-0.3, 1, 0.2, b=table), lc.Cost(1, 1), horizon)).value

    both, numbers = jax.jit(jax.value_and_grad(value)), np.array([1.0, 3.0, 5.0])
    slopes = [(both(numbers + nudge)[0] - both(numbers - nudge)[0]) / 2e-3 for nudge in 1e-3 * np.eye(3)]
    np.testing.assert_allclose(both(numbers)[1], slopes, rtol=1e-4)


def test_a_lightly_damped_mode_gets_a_table_that_follows_it():
    """With no control the cost is that of x(T), whose variance is an integral of sin^2."""
    problem = lc.Problem(
        lc.Dynamics([[0, 1], [-1, 0]], [0, 0], [0, 1]), lc.Cost(R=1, G=np.diag([1, 0])), 96 * np.pi, steps=8
    )
    np.testing.assert_allclose(values(problem), 24 * np.pi, rtol=1e-5)
    assert np.isnan(jax.jit(lambda problem: lc.plan(problem).value)(problem))


def test_a_huge_terminal_weight_gets_a_deeper_table():
    assert lc.plan(lc.Problem(lc.Dynamics(0, 1, 1), lc.Cost(R=1, G=1e12))).value == pytest.approx(np.log(1e6), rel=1e-4)


def test_a_study_of_a_switching_plant():
    problem = lc.Problem(lc.Dynamics(-1, 1, 0.1, b=lambda t: jnp.where(t < 5, 1.0, 0.0)), lc.Cost(1, 1), 10)
    result = lc.study(problem, lc.gls(-0.5, 0.5), episodes=60, runs=4)
    first = lc.evaluate(problem, lc.plan(problem.with_drift(np.array([[-0.5]]), np.array([[0.5]])))).mean
    assert result.ok.all() and result.optimal_cost == pytest.approx(1.108432, rel=1e-5)
    np.testing.assert_allclose(result.gap[:, 0], first - 1.108432, rtol=1e-3)


def test_a_weight_that_rounding_made_indefinite(precision):
    P = lc.riccati([[-1, 0.5], [0, -2]], [0, 1], [[0.333, 0.471], [0.471, 0.666]], 1, horizon=20)
    np.testing.assert_allclose(P[0], [[0.15189, 0.17096], [0.17096, 0.19931]], atol=1e-5)


def test_selling_with_a_price_signal():
    A, B, Q, G = np.diag([0, -1.0]), np.array([[-1.0], [0]]), np.array([[0.1, -1], [-1, 0]]), np.diag([10.0, 0])
    times = np.linspace(0, 1, 2001)
    P = reference_riccati(A, B, Q, [[0.2]], G, times)
    np.testing.assert_allclose(lc.riccati(A, B, Q, 0.2, G), P[::20], atol=1e-5, rtol=1e-5)
    problem = lc.Problem(lc.Dynamics(A, B, [0, 0.3]), lc.Cost(Q, 0.2, G), x0=[0, 1])
    right = (P[0, 1, 1] + 0.09 * np.trapezoid(P[:, 1, 1], times)) / 2
    assert right < 0
    np.testing.assert_allclose(values(problem), right, rtol=1e-4)


def test_a_blow_up_is_said_with_its_time():
    """P = -tan(T - t), twice over, so that no determinant changes its sign."""
    assert lc.riccati(np.zeros((2, 2)), 1, -1, 1, horizon=1.5)[0, 0, 0] == pytest.approx(-np.tan(1.5), rel=1e-4)
    with pytest.raises(ValueError, match=r"blows up at t = 1\.429\d, which is 1\.5708 before"):
        lc.riccati(np.zeros((2, 2)), 1, -1, 1, horizon=3)
    with pytest.raises(ValueError, match=r"blows up at t = 0\.9999, "):
        lc.plan(lc.Problem(lc.Dynamics(0, 1), lc.Cost(R=1, G=-1e4), steps=100))
    corners = jax.jit(jax.vmap(lambda q: lc.riccati(np.zeros((2, 2)), 1, q, 1, horizon=3, steps=1)[0, 0, 0]))
    np.testing.assert_allclose(
        corners(np.array([1, -0.01, -1, -100])), [np.tanh(3), -np.tan(0.3) / 10, np.nan, np.nan], 1e-4
    )


def test_a_solver_that_fails_says_so_and_does_not_blame_the_plant():
    spin = lambda t: 1e8 * (1 + t) * jnp.array([[0.0, 1.0], [-1.0, 0.0]])  # noqa: E731
    with pytest.raises(FloatingPointError, match="the Riccati solver failed at t = "):
        lc.riccati(spin, [0, 0], 0, 1, np.diag([1, 0]), steps=1)


def test_self_exploration_sees_a_pulse():
    problem = lc.Problem(lc.Dynamics(0.0, 1, b=between(3.013, 3.063, 20.0)), horizon=10)
    gram = lc.analysis.self_exploration(problem, lc.AffinePolicy(0.0)).gram
    assert gram[0, 0] == pytest.approx(10 - 3.063 + 0.05 / 3, rel=1e-4)


def test_a_price_of_effort_that_climbs_from_almost_nothing():
    """With only a terminal cost, 1 / P(0) = 1 / G + int dt / R."""
    problem = lc.Problem(lc.Dynamics(0, 1), lc.Cost(R=lc.Table([0, 1], [1e-4, 10]), G=1), x0=1)
    np.testing.assert_allclose(values(problem), 1 / (1 + np.log(1e5) / (10 - 1e-4)) / 2, rtol=2e-4)
