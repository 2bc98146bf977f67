"""The grid and neural planners on coefficients that vary, against the references in `schedules`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlc as lc
from jaxlc.planning.grid.frame import Frame
from jaxlc.planning.time_mesh import added_intervals, time_mesh
from tests.planning.schedules import SCHEDULES, Schedule, policy_cost, stacked, window

GRID, COARSE = lc.GridPlanner(), lc.GridPlanner("coarse")
QUICK = lc.NeuralPlanner(rounds=32, episodes=64, steps=100)
BLOCKS = [
    SCHEDULES["fuel, shortest pulse"],
    SCHEDULES["fuel, steps in the matrices"],
    SCHEDULES["fuel, step in the target"],
    dataclasses.replace(SCHEDULES["fuel, cycles"], horizon=10.0, Q=1.0, steps=1000),
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def all_but(*quick):
    return [name if name in quick else slow(name) for name in SCHEDULES]


def solved(schedules, planner):
    """The plan's value, its cost and J*, for one schedule or for several in rotated coordinates."""
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(len(schedules),) * 2))[0]
    problem = stacked(schedules, rotation) if len(schedules) > 1 else schedules[0].problem()
    policy = lc.plan(problem, planner)
    cost = policy_cost(schedules, policy, rotation if len(schedules) > 1 else None, episodes=512)
    return float(policy.value), cost, sum(each.value() for each in schedules)


@pytest.mark.parametrize(
    ("name", "value"), [("step in the target", 0.54441), ("step in b", 0.17412), ("pulse", 0.23558)]
)
def test_the_references_give_known_values(name, value):
    assert SCHEDULES[name].value() == pytest.approx(value, rel=1e-4)


@pytest.mark.parametrize("name", all_but("cycles"))
def test_the_grid_follows(name):
    *found, best = solved([SCHEDULES[name]], GRID)
    np.testing.assert_allclose(found, best, rtol=5e-3)


@pytest.mark.parametrize("name", ["fuel, hourly price", slow("shortest pulse"), slow("fuel, steps in the matrices")])
def test_the_coarse_grid_follows(name):
    *found, best = solved([SCHEDULES[name]], COARSE)
    np.testing.assert_allclose(found, best, rtol=5e-3)


@pytest.mark.parametrize("name", all_but())
def test_the_network_follows(name):
    *found, best = solved([SCHEDULES[name]], lc.NeuralPlanner(rounds=48))
    np.testing.assert_allclose(found, best, rtol=0.01)


@pytest.mark.parametrize("n", [2, slow(3)])
def test_the_grid_follows_in_rotated_coordinates(n):
    *found, best = solved(BLOCKS[:n], GRID)
    np.testing.assert_allclose(found, best, rtol=5e-3)


def test_the_network_follows_in_rotated_coordinates():
    *found, best = solved(BLOCKS, QUICK)
    np.testing.assert_allclose(found, best, rtol=0.01)


@pytest.mark.slow
def test_a_year_of_hours_in_float32():
    target = lc.Table(np.arange(8761.0), np.random.default_rng(0).uniform(-1, 1, 8761), hold=True)
    *found, best = solved([Schedule(8760.0, sigma=0.2, R=0.2, target=target, breaks=tuple(range(8760)))], GRID)
    np.testing.assert_allclose(found, best, rtol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("planner", [GRID, QUICK])
def test_a_traced_function_is_followed(planner):
    pulse = SCHEDULES["fuel, shortest pulse"]

    @jax.jit
    def planned(height):
        return lc.plan(dataclasses.replace(pulse, b=window(*pulse.breaks, height)).problem(), planner)

    assert policy_cost([pulse], planned(1500.0)) == pytest.approx(pulse.value(), rel=5e-3)


@pytest.mark.slow
def test_a_burst_of_controlled_noise():
    """Both actions give the same noise, so the policy is uniform and its entropy is all that it adds to the cost."""
    burst = window(1, 1.001, 20.0, 0.3)
    noise = lc.ControlledDiffusion(lambda t, x: jnp.ones((2, 1, 1)) * burst(t))
    problem = lc.Problem(lc.Dynamics(-1.0, [[0, 0]], noise), lc.Cost(Q=1.0, penalty=lc.penalties.Entropy(0.1)), 2.0)
    uncontrolled = Schedule(2.0, A=-1.0, B=0.0, sigma=burst, breaks=(1, 1.001)).value()
    assert lc.plan(problem).value + 0.2 * np.log(2) == pytest.approx(uncontrolled, rel=1e-3)


@pytest.mark.slow
def test_values_and_derivatives_with_jumps():
    def value(R, planner=None):
        dynamics = lc.Dynamics(-0.3, 1, 0.2, window(3, 4, 1.0), lc.CompoundPoisson(1.0, lc.marks.Normal(0.2, 0.1)))
        return lc.plan(lc.Problem(dynamics, lc.Cost(1, R, 5.0), 10.0), planner).value

    exact = value(1.0), (value(1.01) - value(0.99)) / 0.02
    np.testing.assert_allclose(jax.jvp(lambda R: value(R, COARSE), (1.0,), (1.0,)), exact, rtol=5e-3)
    np.testing.assert_allclose(jax.value_and_grad(value)(1.0, QUICK), exact, rtol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("horizon", "steps"), [(30, 10), (300, 100)])
def test_the_network_is_stable_on_an_oscillator(horizon, steps):
    problem = lc.Problem(lc.Dynamics([[0, 1], [-1, 0]], [0, 1], 0.3), lc.Cost(0.01, 1), horizon, [1, 0], steps)
    assert lc.plan(problem, lc.NeuralPlanner(rounds=48)).value == pytest.approx(float(lc.plan(problem).value), rel=5e-3)


def test_the_mesh_lists_each_break_twice():
    problem, own = SCHEDULES["shortest pulse"].problem(), jnp.linspace(0, 10, 9)
    mesh = jax.jit(time_mesh, static_argnums=(2, 3))
    times, followed = map(np.asarray, mesh(problem, own, 1, 8 + added_intervals(problem, 1)))
    assert followed and times[0] == 0 and times[-1] == 10 and np.all(np.diff(times) >= 0)
    np.testing.assert_allclose(times[(times > 3.0129) & (times < 3.0141)], [3.013, 3.013, 3.0135, 3.014, 3.014])
    assert not mesh(problem, own, 1, 8)[1]


def test_a_parabola_never_spans_a_break():
    times = jnp.array([0.0, 0.5, 1.0, 1.0, 1.25, 2.0, 2.0, 2.0])
    t = jnp.linspace(0, 2, 17)
    first, weights = jax.vmap(Frame(times, None, None, None).when)(t)
    kinked = jnp.abs(times - 1)[first[:, None] + jnp.arange(3)[None]]
    np.testing.assert_allclose((weights * kinked).sum(1), jnp.abs(t - 1), atol=1e-6)


def hours(count, n):
    b = lc.Table(np.arange(float(count)), np.random.default_rng(0).normal(size=(count, n)), hold=True)
    return lc.Problem(lc.Dynamics(-np.eye(n), 1.0, 0.1, b), lc.Cost(1.0, 1.0), count, steps=100)


@pytest.mark.parametrize("planner", [GRID, lc.NeuralPlanner(steps=100)])
def test_too_many_breaks_are_refused(planner):
    with pytest.raises(ValueError, match="change too often: following their 8,759 breaks"):
        lc.plan(hours(8760, 3), planner)


def test_too_many_turns_are_refused():
    problem = lc.Problem(lc.Dynamics([[0, 1], [-1, 0]], [0, 1]), lc.Cost(0.01, 1), 1e4)
    with pytest.raises(ValueError, match="too quick for this horizon"):
        lc.plan(problem, lc.NeuralPlanner())


@pytest.mark.parametrize("planner", [COARSE, slow(QUICK)])
def test_an_incomplete_timeline_gives_no_number(planner):
    @jax.jit
    def planned(switches):
        return lc.plan(Schedule(b=lambda t: jnp.floor(switches * t / 10) % 2).problem(), planner)

    assert np.isfinite(planned(20.0).value)
    policy = planned(1000.0)
    assert np.isnan(policy.value) and np.isnan(policy(1.0, [0.0]))
    with pytest.raises(ValueError, match="more jumps or cycles than there was room for"):
        lc.plan(policy.problem, planner)


@pytest.mark.slow
def test_problems_that_do_not_fit_give_no_number():
    assert np.isnan(jax.jit(lc.plan)(hours(8760, 1), lc.NeuralPlanner(rounds=2, episodes=8)).value)
    oscillator = lc.Problem(lc.Dynamics([[0, 1], [-1, 0]], [0, 1], 0.3), lc.Cost(0.01, 1), 300, steps=100)
    assert np.isnan(jax.jit(lc.plan)(oscillator, QUICK).value)
    with pytest.raises(ValueError, match="steps=100 is too few"):
        lc.plan(oscillator, QUICK)
