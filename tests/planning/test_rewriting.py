"""The grid and neural planners give one answer, however a problem is written."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxlc as lc

KEY = jax.random.key(0)
VARIANTS = {"noisy": (0.3, 1.0), "no weights": (0.3, 0.0), "nothing but functions to set a scale": (0.0, 0.0)}
STATES = np.array([[0.2, 0.5], [0.3, 0.8], [0.5, 0.6]])
PLANNERS = {"grid": lc.GridPlanner(nodes=25, slices=32), "neural": lc.NeuralPlanner(rounds=32, episodes=64, steps=64)}


class Writing(NamedTuple):
    """The state is origin + axes x, and the others multiply the action, the time and the cost."""

    axes: np.ndarray = np.eye(2)
    origin: np.ndarray = np.zeros(2)
    force: float = 1.0
    time: float = 1.0
    money: float = 1.0

    @classmethod
    def drawn(cls, seed):
        """Units from 1e-4 to 1e4, any rotation, and an origin 10,000 spreads away."""
        rng = np.random.default_rng(seed)
        units = 10 ** rng.choice([-4.0, -2.0, 2.0, 4.0], 5)
        axes = units[:2, None] * np.linalg.qr(rng.normal(size=(2, 2)))[0]
        return cls(axes, 2000 * units[:2] * rng.choice([-1, 1], 2), *units[2:])


def distance(weight, inverse, point, *arguments):
    """A smooth convex cost of the state, which `running` is given after the time and `terminal` alone."""
    x = arguments[len(arguments) // 2]
    return weight * jnp.sqrt(0.25 + jnp.sum((inverse @ (x - point)) ** 2))


def written(writing, sigma, weights=1.0, steps=100):
    """A cart with a fuel cost and a gust. Without `weights`, only its functions say where it should go."""
    axes, origin, force, time, money = writing
    inverse, rate = np.linalg.inv(axes), money / time
    A = axes @ np.array([[0.0, 1.0], [-0.5, -0.2]]) @ inverse / time
    gust = np.outer([0.0, 2.0, 0.0], axes[:, 1]) / time - A @ origin
    dynamics = lc.Dynamics(
        A,
        axes[:, 1] / (time * force),
        sigma * axes / time**0.5,
        lc.Table(time * np.array([0.0, 0.7, 0.9]), gust, hold=True),
    )
    goal = origin + axes @ np.array([1.0, 0.0])
    cost = lc.Cost(
        weights * rate * inverse.T @ inverse,
        0.3 * rate / force**2,
        target=origin if weights else 0.0,
        running=Partial(distance, np.array(2 * rate), inverse, goal),
        terminal=Partial(distance, np.array(money), inverse, goal),
        penalty=lc.penalties.L1(0.1 * rate / force) + lc.penalties.Box(-1.5 * force, 1.5 * force),
    )
    return lc.Problem(dynamics, cost, 2 * time, origin, steps)


def answer(solve, writing, *options):
    """The value and some actions, in the units of the plain writing."""
    policy = solve(written(writing, *options))
    actions = policy(0.8 * writing.time, writing.origin + STATES @ writing.axes.T)
    return float(policy.value) / writing.money, np.asarray(actions) / writing.force


def assert_same_answers(solve, variant, seeds):
    value, actions = answer(solve, Writing(), *VARIANTS[variant])
    for seed in seeds:
        found = answer(solve, Writing.drawn(seed), *VARIANTS[variant])
        assert found[0] == pytest.approx(value, rel=1e-3)
        if VARIANTS[variant][0]:  # without noise, only the actions on the optimal path matter
            np.testing.assert_allclose(found[1], actions, atol=0.05)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("name", "count"), [("grid", 12), ("neural", 2)])
def test_origin_axes_and_units_do_not_matter(name, count, variant):
    assert_same_answers(functools.partial(lc.plan, planner=PLANNERS[name]), variant, range(count))


@pytest.mark.parametrize("name", ["grid", pytest.param("neural", marks=pytest.mark.slow)])
def test_solve_centres_a_traced_problem(name):
    assert_same_answers(jax.jit(lambda problem: PLANNERS[name].solve(problem, KEY)), "noisy", range(4))


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANNERS)
def test_nor_do_they_in_float64(name, x64):
    solve = functools.partial(lc.plan, planner=PLANNERS[name])
    for each in solve, jax.jit(solve):
        assert_same_answers(each, "noisy", range(4))


@pytest.mark.slow
@pytest.mark.parametrize("planner", [lc.GridPlanner(), lc.GridPlanner("coarse"), lc.NeuralPlanner(rounds=32)])
def test_the_problems_steps_do_not_matter(planner):
    few, *others = (lc.plan(written(Writing(), 0.3, steps=steps), planner).value for steps in (3, None, 10_000))
    np.testing.assert_allclose(others, few, rtol=1e-3)


@pytest.mark.slow
def test_a_previous_plan_is_moved_to_the_new_centre():
    problem, planner = written(Writing.drawn(0), 0.3), PLANNERS["neural"]
    previous = planner.solve(problem, KEY)
    warm = planner.solve(problem, KEY, previous)
    np.testing.assert_array_equal(warm.frame.axes, previous.frame.axes)
    assert warm.value == pytest.approx(float(previous.value), rel=1e-3)


def test_a_plan_keeps_the_problem_as_it_was_written():
    problem = written(Writing.drawn(0), 0.3)
    policy = lc.plan(problem, PLANNERS["grid"])
    np.testing.assert_allclose(policy.problem.x0, problem.x0, rtol=1e-6)
    np.testing.assert_allclose(policy.problem.cost.target, problem.cost.target, rtol=1e-6)


@pytest.mark.parametrize("base", [lc.Planner, lc.GridPlanner])
def test_a_users_planner_gets_the_problem_as_it_was_written(base):
    class Start(lc.Plan):
        def costate(self, t, x):
            return x

    class Own(base):
        def solve(self, problem, key, previous=None):
            return Start(problem, problem.x0[0])

    assert lc.plan(lc.Problem(lc.Dynamics(B=1.0), lc.Cost(1.0, 1.0, target=295.0), x0=296.0), Own()).value == 296
