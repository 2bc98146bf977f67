"""The answer does not depend on how the problem is written: its origin, its axes, its units or its grid."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import jaxlc as lc
from benchmarks.baselines import with_scipy
from benchmarks.ordinary_problems import Plain, Schedule, Writing, draw_plain, draw_writing

N, K = 2, 1
CONSTANT = Plain(
    A=np.array([[-0.2, 1.0], [-0.6, -0.4]]),
    B=np.array([[0.3], [1.0]]),
    Q=np.array([[1.0, 0.2], [0.2, 0.5]]),
    R=np.array([[0.3]]),
    G=np.diag([0.8, 0.4]),
    sigma=np.array([[0.5, 0.0], [0.2, 0.4]]),
    jump_rate=0.0,
    jump_cov=np.zeros((N, N)),
    x0=np.array([1.0, -0.5]),
    horizon=2.5,
    push=np.array([0.2, -0.4]),
    pushes=Schedule(),
    aim=np.array([-0.5, 0.3]),
    aims=Schedule(),
)
SCHEDULED = dataclasses.replace(
    CONSTANT,
    jump_rate=2.0,
    jump_cov=0.05 * np.eye(N),
    pushes=Schedule("linear table", np.array([0.0, 0.7, 2.0]), np.array([1.0, -2.0, 1.0])),
    aims=Schedule("held table", np.array([0.0, 1.1, 1.6]), np.array([0.0, 2.0, -1.0])),
)
PLAINS = {"constant": CONSTANT, "scheduled": SCHEDULED}
GAIN = np.array([[-0.5, -1.0]])
EXTREME = Writing(np.diag([1e-4, 1e4]) @ [[0.6, -0.8], [0.8, 0.6]], np.array([1e4, -7e3]), np.array([1e4]), 1e-4, 1e4)

writings = st.integers(0, 10**6).map(lambda seed: draw_writing(np.random.default_rng(seed), N, K))
modes = pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])
kinds = pytest.mark.parametrize("kind", PLAINS)


def rounding(writing):
    """What it costs, relatively, to round a state at this origin to the working precision."""
    return 4 * np.finfo(jax.numpy.result_type(float)).eps * np.abs(writing.origin).max()


@functools.cache
def run(function, traced):
    return jax.jit(function) if traced else function


@functools.cache
def right(kind):
    return with_scipy.optimum(PLAINS[kind])[0], with_scipy.cost_of(PLAINS[kind], GAIN)


def costs(problem, fixed):
    policy = lc.plan(problem)
    return policy.value, lc.evaluate(problem, policy).mean, lc.evaluate(problem, fixed).mean


@kinds
@modes
@given(writing=writings)
@example(writing=EXTREME)
def test_exact_costs(kind, traced, writing, precision):
    found = np.array(run(costs, traced)(writing.problem(PLAINS[kind]), writing.policy(GAIN))) / writing.cost
    best, fixed = right(kind)
    np.testing.assert_allclose(found, [best, best, fixed], rtol=2e-5 + traced * rounding(writing))


def simulated(problem, policy):
    return lc.simulate(problem, policy, episodes=4000)


@modes
@given(writing=writings)
@example(writing=EXTREME)
def test_euler_paths_are_the_same_paths(traced, writing, precision):
    def paths(writing):
        problem = writing.problem(CONSTANT, steps=20, scheme="euler")
        return run(simulated, traced)(problem, writing.policy(GAIN))

    found, plain, tolerance = paths(writing), paths(Writing.plain(N, K)), 1e-4 + rounding(writing)
    states = np.asarray(found.x, float) @ np.linalg.inv(writing.states).T - writing.origin
    np.testing.assert_allclose(states, plain.x, atol=2 * tolerance)
    assert found.cost.mean() / writing.cost == pytest.approx(float(plain.cost.mean()), rel=tolerance)


@modes
@given(writing=writings)
@example(writing=EXTREME)
def test_default_paths_have_the_continuous_cost(traced, writing, precision):
    cost = run(simulated, traced)(writing.problem(SCHEDULED), writing.policy(GAIN)).cost.mean()
    assert cost / writing.cost == pytest.approx(right("scheduled")[1], rel=0.04)  # its standard error is 0.8%


def bound(problem, policy):
    return lc.certify(problem, policy, episodes=512).mean


@modes
@given(writing=writings)
@example(writing=EXTREME)
def test_the_certificate_is_just_above_the_gap(traced, writing, precision):
    best, fixed = right("constant")
    found = run(bound, traced)(writing.problem(CONSTANT), writing.policy(GAIN)) / writing.cost
    assert (1 - 1e-3 - rounding(writing)) * (fixed - best) <= found <= 1.1 * (fixed - best)


def learned(problem, learner):
    result = lc.learn(problem, learner, episodes=4)
    return result.optimal_cost, result.gap[0]


def studied(problem, learner):
    result = lc.study(problem, learner, episodes=4, runs=2)
    return result.optimal_cost, result.gap[0, 0]


@kinds
@modes
@given(writing=writings)
@example(writing=EXTREME)
def test_the_optimal_cost_and_the_gap_of_a_study(kind, traced, writing, precision):
    problem = writing.problem(PLAINS[kind])
    best, gap = run(learned if traced else studied, traced)(
        problem, lc.gls(problem.dynamics.A, 0.4 * problem.dynamics.B)
    )
    assert best / writing.cost == pytest.approx(right(kind)[0], rel=2e-5 + traced * rounding(writing))
    assert gap / writing.cost == pytest.approx(first_gap(kind), rel=2e-4 + 2 * rounding(writing))


@functools.cache
def first_gap(kind):
    plain = PLAINS[kind]
    problem, guessed = (
        Writing.plain(N, K).problem(each, steps=1000) for each in (plain, dataclasses.replace(plain, B=0.4 * plain.B))
    )
    return float(lc.evaluate(problem, lc.plan(guessed)).mean) - right(kind)[0]


@kinds
@pytest.mark.parametrize("steps", [3, 1001])
def test_steps_change_nothing_in_continuous_time(kind, steps):
    writing, (best, fixed) = Writing.plain(N, K), right(kind)
    problem = writing.problem(PLAINS[kind], steps=steps)
    np.testing.assert_allclose(costs(problem, writing.policy(GAIN)), [best, best, fixed], rtol=2e-5)
    found = studied(problem, lc.gls(problem.dynamics.A, 0.4 * problem.dynamics.B))
    np.testing.assert_allclose(found, [best, first_gap(kind)], rtol=2e-4)


@modes
@given(seed=st.integers(0, 10**6), nudge=st.sampled_from([1e-3, 0.1, 1.0]))
def test_no_policy_beats_the_plan_and_no_cost_is_negative(traced, seed, nudge, precision):
    rng = np.random.default_rng(seed)
    plain = dataclasses.replace(draw_plain(rng, N, K), jump_rate=0.0, pushes=Schedule(), aims=Schedule())
    writing, (best, gain) = draw_writing(rng, N, K), with_scipy.optimum(plain)
    other = writing.policy(gain * (1 + nudge * rng.uniform(size=gain.shape)))
    value, own, others = np.array(run(costs, traced)(writing.problem(plain, steps=1000), other)) / writing.cost
    tolerance = 2e-4 + traced * 10 * rounding(writing)
    assert value == pytest.approx(best, rel=tolerance) and own == pytest.approx(value, rel=tolerance)
    assert 0 <= value <= others * (1 + tolerance)
