"""The neural planner, against finite differences and the Riccati equation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlc as lc
from benchmarks.baselines.hjb import excess_cost
from benchmarks.convex_cases import CASES, blocks_and_rotation, stacked
from jaxlc.model.functions import replace
from jaxlc.planning.neural.network import clocks

KEY = jax.random.key(0)
QUICK = lc.NeuralPlanner(rounds=48, episodes=64, warm_rounds=8)
BLOCKS, ROTATION = blocks_and_rotation(4)
PROBLEM = stacked(BLOCKS, ROTATION, steps=64)
A, B = PROBLEM.dynamics.A, PROBLEM.dynamics.B


@jax.jit
def replanned(problem, previous):
    return replace(QUICK.solve(problem, KEY, previous), value=previous.value)


@pytest.fixture(scope="module")
def blank():
    """A previous plan that has learned nothing, so that one compiled program serves cold and warm starts."""
    shapes = jax.eval_shape(lambda: QUICK.solve(PROBLEM, KEY))
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


@pytest.fixture(scope="module")
def plan(blank):
    return replanned(PROBLEM, blank)


def excess(policy):
    return excess_cost(BLOCKS, policy, ROTATION, episodes=200)


def test_stacked_cases_are_solved(plan):
    assert excess(plan) < 0.003


def test_the_simulator_plays_the_field_that_was_trained(plan):
    """On another grid too. The field is rebuilt here from the form that training fits."""
    paths = lc.simulate(PROBLEM.with_steps(16), plan, episodes=5)
    for step in 0, 7, 15:
        t, x, frame, slopes = paths.t[step], paths.x[:, step].T, plan.frame, plan.slopes[4 * step]
        learned = plan.network(clocks(jnp.full(5, step / 16)), frame.inverse @ (x - frame.centre[4 * step, :, None]))
        Y = slopes[:, :-1] @ (x - PROBLEM.x0[:, None]) + slopes[:, -1:] + frame.gain * frame.inverse.T @ learned
        np.testing.assert_allclose(plan.costate(t, x), Y, atol=2e-5)
        np.testing.assert_allclose(paths.a[:, step], plan(t, x.T), atol=2e-5)


def test_far_states_get_sensible_actions(plan):
    far = np.array([1e4, -1e4, 1e4, -1e4])
    a = np.asarray(plan(0.5, ROTATION @ far))
    np.testing.assert_allclose(a[[0, 2, 3]], [-0.8, -1.0, 0.8])
    assert 1e4 < a[1] < 1e6


def test_units_do_not_matter(blank):
    units, dynamics, cost = np.array([1e-3, 1.0, 1e3, 20.0]), PROBLEM.dynamics, PROBLEM.cost
    square, marks = np.outer(units, units), dynamics.jumps.marks
    jumps = lc.CompoundPoisson(1.0, lc.marks.Normal(units * marks.mean, square * marks.cov))
    penalty = lc.penalties.L1(1e4 * cost.penalty.parts[0].weight) + cost.penalty.parts[1]
    problem = lc.Problem(
        lc.Dynamics(units[:, None] * A / units, units[:, None] * B, units[:, None] * dynamics.sigma, jumps=jumps),
        lc.Cost(1e4 * cost.Q / square, 1e4 * cost.R, 1e4 * cost.G / square, penalty=penalty),
        PROBLEM.horizon,
        units * PROBLEM.x0,
        PROBLEM.steps,
    )
    policy = replanned(problem, blank)
    assert excess(lambda t, x: policy(t, x * units)) < 0.003


def test_a_nearby_plan_is_refined_in_its_own_frame(blank):
    previous = replanned(PROBLEM.with_drift(0.8 * A, 1.1 * B), blank)
    warm = replanned(PROBLEM, previous)
    np.testing.assert_array_equal(warm.frame.axes, previous.frame.axes)
    assert excess(warm) < min(0.003, excess(previous) / 3)


@pytest.mark.parametrize("growth", [5.0, 200.0])
def test_a_hopeless_model_does_not_poison_the_next_plan(plan, growth):
    hopeless = replanned(PROBLEM.with_drift(growth * np.eye(4), 1e-6 * B), plan)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((hopeless.slopes, hopeless.frame, hopeless.network)))
    assert np.isfinite(hopeless(0.1, np.ones(4))).all()
    assert excess(replanned(PROBLEM, hopeless)) < 0.003


def test_a_batch_of_varying_problems_matches_riccati():
    """The same quadratic cost, once as weights and once as functions that the planner cannot read."""

    def problem(drift, as_functions):
        dynamics = lc.Dynamics(lambda t: jnp.array([[0.0, 1.0], [drift, -t]]), [0, 1], [0, 0.5], b=[0.3, 0])
        shared = {"R": 0.3, "N": [0.1, 0.2], "target": lambda t: jnp.array([jnp.sin(2 * t), 0.0])}

        def square(t, x):
            return jnp.sum((x - shared["target"](t)) ** 2) / 2

        functions = {"running": lambda t, x, a: square(t, x), "terminal": lambda x: square(1.5, x)}
        cost = lc.Cost(**shared, **(functions if as_functions else {"Q": 1.0, "G": 1.0}))
        return lc.Problem(dynamics, cost, 1.5, lc.Gaussian([1, 0], 0.1), steps=64)

    def actions(planner, as_functions):
        def one(drift):
            return planner.solve(problem(drift, as_functions), KEY)(0.4, jnp.array([[0.8, 0.2], [1.2, -0.5]]))

        return jax.jit(jax.vmap(one))(jnp.array([-1.0, 0.5]))

    np.testing.assert_allclose(actions(QUICK, True), actions(lc.LQPlanner(), False), atol=0.02)


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match="ControlledDiffusion"):
        lc.plan(CASES["controlled_diffusion"].problem(), QUICK)
    with pytest.raises(ValueError, match="rounds must be at least 1"):
        lc.NeuralPlanner(rounds=0)
    with pytest.raises(ValueError, match="previous must be"):
        QUICK.solve(PROBLEM, KEY, lc.AffinePolicy(0.0))


@pytest.mark.slow
def test_twelve_states_with_default_settings(precision):
    blocks, rotation = blocks_and_rotation(12, seed=1)
    policy = lc.plan(stacked(blocks, rotation))
    assert excess_cost(blocks, policy, rotation) < 0.005
    np.testing.assert_allclose(policy.value, sum(block.value for block in blocks), rtol=0.005)
