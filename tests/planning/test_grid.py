"""The grid planner against known values. Problems share a few structures, since compiling takes most of the time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

import jaxlc as lc
from benchmarks.baselines import hjb
from benchmarks.convex_cases import CASES, Case, blocks_and_rotation, stacked
from jaxlc.cli.studyfile import read_study

KEY = jax.random.key(0)
INTEGRATOR = [[0.0, 1.0], [0.0, 0.0]]


def fuel_problem(
    A, B, sigma, Q, R, G, horizon, x0, *, l1=0.0, box=np.inf, target=0.0, b=0.0, jumps=(0.0, 0.0, 0.0), steps=400
):
    """An L1 + Box problem with normal jumps (rate, mean, cov), whose structure depends only on n and k."""
    A = np.atleast_2d(A)
    sigma = sigma * np.eye(len(A)) if np.ndim(sigma) == 0 else sigma
    dynamics = lc.Dynamics(A, B, sigma, b, lc.CompoundPoisson(jumps[0], lc.marks.Normal(*jumps[1:])))
    cost = lc.Cost(Q, R, G, target=target, penalty=lc.penalties.L1(l1) + lc.penalties.Box(-box, box))
    return lc.Problem(dynamics, cost, horizon, x0, steps)


def from_case(case):
    jumps = case.jump_rate, case.jump_mean, case.jump_std**2
    numbers = case.A, case.B, case.sigma, case.q, case.r, case.g, case.horizon, case.x0
    return fuel_problem(*numbers, l1=case.l1, box=case.box, jumps=jumps)


@pytest.mark.parametrize("name", ["lq_check", "box", "sparse", "fuel_jumps", "cart_jumps", "controlled_diffusion"])
def test_known_cases(name):
    case = CASES[name]
    problem = case.problem() if case.entropy else from_case(case)
    policy = lc.plan(problem)
    assert policy.value == pytest.approx(case.value, rel=2e-3)
    assert hjb.excess_cost([case], policy, episodes=500) < 1e-4
    if case.n == 1:
        cost = lc.evaluate(problem, policy, key=KEY)
        assert cost.mean == pytest.approx(case.value, rel=5e-3)
        assert 0 < cost.stderr < 1.5e-3 * case.value


@given(*[st.floats(-6, 6).map(lambda power: 10**power)] * 4, st.floats(-300, 300))
def test_units_and_origin_do_not_matter(length, time, money, force, origin):
    case, shift = CASES["fuel_jumps"], origin * length
    (A,), (B,) = case.A[0], case.B[0]
    rate = money / time
    problem = fuel_problem(
        *(A / time, B * length / (time * force), case.sigma * length / time**0.5),
        *(case.q * rate / length**2, case.r * rate / force**2, case.g * money / length**2),
        *(case.horizon * time, shift),
        l1=case.l1 * rate / force,
        box=case.box * force,
        target=shift,
        b=-A / time * shift,
        jumps=(case.jump_rate / time, case.jump_mean * length, (case.jump_std * length) ** 2),
    )
    assert float(lc.plan(problem).value) / money == pytest.approx(case.value, rel=2e-3)


def test_each_state_may_have_its_own_units():
    case, units = CASES["cart_jumps"], np.diag([1e3, 1e-3])
    inverse = np.linalg.inv(units)
    problem = fuel_problem(
        *(units @ case.A @ inverse, units @ case.B, case.sigma * units),
        *(case.q * inverse**2, case.r, case.g * inverse**2, case.horizon, units @ case.x0),
        l1=case.l1,
        box=case.box,
        jumps=(case.jump_rate, 0.0, (case.jump_std * units) ** 2),
    )
    assert lc.plan(problem).value == pytest.approx(case.value, rel=2e-3)


HARD = {
    "far start": fuel_problem(0.5, 1, 0.5, 1, 0.2, 1, 2, 100, l1=0.5, box=80),
    "far target": fuel_problem(-0.2, 1, 0.3, 1, 0.2, 1, 3, 0, l1=0.5, box=10, target=15),
    "almost no actuator": fuel_problem(1, 1e-6, 0.5, 1, 1, 1, 2, 0.5, l1=0.1, box=1),
    "large terminal weight": fuel_problem(0.5, 1, 0.5, 0, 1, 200, 1, 1, box=3),
    "almost bang-bang": fuel_problem(0.5, 1, 0.5, 1, 1e-4, 1, 2, 1, box=1),
    "states beyond rescue on a long horizon": fuel_problem(0.3, 1, 0.5, 1, 0.3, 1, 40, 5, l1=0.5, box=4),
    "no noise": fuel_problem(0.5, 1, 0, 1, 0.2, 1, 2, 1, l1=0.5, box=1),
    "rare large jumps": fuel_problem(0.5, 1, 0.2, 0.5, 0.2, 0.5, 2, 0, l1=0.5, box=1, jumps=(0.05, 3, 0.1)),
    "one-sided jumps": fuel_problem(0.5, 1, 0.2, 0.5, 0.2, 0.5, 2, 0, l1=0.5, box=1, jumps=(30, 0.1, 0)),
    "many jumps a step": fuel_problem(0.5, 1, 0.2, 0.5, 0.2, 0.5, 2, 0, l1=0.5, box=1, jumps=(3000, 0.005, 1e-4)),
}


@pytest.mark.parametrize("name", HARD)
def test_the_value_is_what_the_policy_costs(name):
    policy = lc.plan(HARD[name])
    assert policy.value == pytest.approx(float(lc.evaluate(HARD[name], policy, key=KEY).mean), rel=5e-3)


def test_an_unstable_system_that_often_escapes_its_actuator():
    case = Case([[1.6]], [[1.0]], 0.7, 1.0, 0.1, 1.0, 1.5, [0.0], box=1.0)
    policy = lc.plan(from_case(case))
    assert policy.value == pytest.approx(hjb.solve(case, 0.025).value, rel=5e-3)
    assert hjb.excess_cost([case], policy, episodes=500) < 1e-4


def test_a_state_that_is_beyond_rescue_from_the_start():
    """Full thrust is optimal throughout, so the mean and the variance, and with them the cost, have closed forms."""
    rate, sigma, horizon, x0 = 3.5, 0.05, 4.0, 1.0
    t = np.linspace(0, horizon, 20_001)
    square = ((x0 - 1 / rate) * np.exp(rate * t) + 1 / rate) ** 2 + sigma**2 * np.expm1(2 * rate * t) / (2 * rate)
    exact = (np.trapezoid(square + 0.2, t) + square[-1]) / 2
    policy = lc.plan(fuel_problem(rate, 1, sigma, 1, 0.2, 1, horizon, x0, box=1))
    assert policy.value == pytest.approx(exact, rel=5e-3)


def test_a_state_at_rest_stays_there_for_nothing():
    policy = lc.plan(fuel_problem(0.5, 1, 0, 1, 0.2, 1, 2, 0, l1=0.5, box=1))
    assert abs(policy.value) < 1e-4
    np.testing.assert_array_equal(policy(0.0, [[0.0], [5.0]]), [[0.0], [-1.0]])


def test_off_the_grid_the_costate_goes_on_linearly():
    case, x = CASES["lq_check"], np.array([[-1e4], [-50.0], [200.0]])
    np.testing.assert_allclose(lc.plan(from_case(case))(0.4, x), lc.plan(case.problem())(0.4, x), rtol=3e-3)
    np.testing.assert_array_equal(lc.plan(from_case(CASES["fuel_jumps"]))(0.4, x), [[1.0], [1.0], [-1.0]])


def test_one_state_and_many_get_the_same_actions():
    policy = lc.plan(from_case(CASES["cart_jumps"]))
    x, t = 2 * np.random.default_rng(0).standard_normal((1000, 2)), 0.7
    np.testing.assert_allclose(policy(t, x[:100]), policy(t, x)[:100], atol=1e-4)
    np.testing.assert_allclose(jax.vmap(policy)(jnp.full(1000, t), jnp.asarray(x)), policy(t, x), atol=1e-4)


def test_minimum_fuel_without_noise():
    problem = fuel_problem(INTEGRATOR, [0, 1], 0, 0, 0.1, 10, 4, [2, 0], l1=1, box=1)
    policy = lc.plan(problem)
    assert policy.value == pytest.approx(1.10513, rel=3e-3)
    assert lc.evaluate(problem, policy).mean == pytest.approx(1.10513, rel=3e-3)
    actions = lc.simulate(problem.with_steps(100), policy, key=KEY, episodes=1).a
    assert np.mean(actions == 0) == pytest.approx(0.73, abs=0.025)


@pytest.mark.parametrize("sigma", [[[0, 0], [0.5, 0]], [[0.5, 0], [0.5, 0]]])
def test_singular_noise_and_jumps_along_one_line(sigma):
    jumps = 1.5, [0.2, -0.1], [[0.16, 0.12], [0.12, 0.09]]
    problem = fuel_problem(INTEGRATOR, [0, 1], np.array(sigma), 1, 0.1, 1, 2, [1, 0], l1=0.3, box=1, jumps=jumps)
    policy = lc.plan(problem)
    assert policy.value == pytest.approx(float(lc.evaluate(problem, policy, key=KEY).mean), rel=5e-3)


def test_a_terminal_function_against_cole_hopf_for_a_batch_of_models(x64):
    """With A = 0 and B = sigma, V(0, x) = -ln E exp(-g(x + sigma W_1))."""
    z, weights = np.polynomial.hermite_e.hermegauss(80)
    weights /= weights.sum()

    def value(gain, variance):
        start = lc.Gaussian(1.0, variance)
        cost = lc.Cost(R=1.0, terminal=lambda x: jnp.sqrt(1 + x @ x))
        return lc.plan(lc.Problem(lc.Dynamics(0.0, gain, gain), cost, 1.0, start, steps=3)).value

    def exact(gain, variance):
        ends = 1 + variance**0.5 * z[:, None] + gain * z[None, :]
        return -weights @ logsumexp(-np.hypot(1, ends), b=weights[None, :], axis=1)

    gains, variances = np.array([1.0, 0.3, 2.0]), np.array([0.0, 4.0, 0.5])
    values = jax.jit(jax.vmap(value))(gains, variances)
    assert values[0] == pytest.approx(1.479525, rel=5e-4)
    np.testing.assert_allclose(values, list(map(exact, gains, variances)), rtol=1e-3)


def test_time_dependent_coefficients_against_riccati():
    dynamics = lc.Dynamics(
        A=lambda t: jnp.array([[0.0, 1.0], [jnp.sin(3 * t), 0.0]]),
        B=lambda t: jnp.array([[0.0], [1 + 0.5 * jnp.cos(4 * t)]]),
        sigma=lambda t: 0.5 * jnp.array([[jnp.cos(2 * t)], [jnp.sin(2 * t)]]),
        b=lambda t: jnp.array([0.0, t]),
    )
    cost = lc.Cost(1.0, lambda t: 0.2 + 0.1 * t, 3.0, N=[0.1, 0.2], target=lambda t: jnp.array([jnp.sin(3 * t), 0.0]))
    problem = lc.Problem(dynamics, cost, 2.0, [0.5, 0.0])
    policy, exact = lc.plan(problem, lc.GridPlanner(nodes=15)), lc.plan(problem)
    assert policy.value == pytest.approx(float(exact.value), rel=1e-3)
    x = np.array([[0.0, 0.0], [1.0, -1.0], [-20.0, 5.0]])
    for t in 0.0, 0.83, 1.95, 2.0:
        np.testing.assert_allclose(policy(t, x), exact(t, x), rtol=5e-3, atol=5e-3)


def test_one_process_can_plan_in_both_precisions():
    problem = CASES["box"].problem()
    for double in True, False:
        with jax.enable_x64(double):
            assert (
                jax.jit(lc.GridPlanner("coarse").solve).lower(problem).out_info.value.dtype.itemsize == 4 + 4 * double
            )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"nodes": 40}, "nodes must be odd"), ({"level": "best"}, "level must be one of"), ({"slices": 1}, "at least 2")],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        lc.GridPlanner(**options)


@pytest.mark.parametrize(("n", "nodes", "message"), [(4, None, "at most 3 states"), (3, 501, "at most 100,000,000")])
def test_a_grid_that_is_too_large_is_refused(n, nodes, message):
    with pytest.raises(ValueError, match=message):
        lc.plan(lc.Problem(lc.Dynamics(np.eye(n), 1.0), lc.Cost(R=1.0)), lc.GridPlanner(nodes=nodes))


def test_controlled_noise_needs_actions_on_the_simplex():
    dynamics = lc.Dynamics(0.0, [[1.0, -1.0]], lc.ControlledDiffusion([1.0, 0.5]))
    with pytest.raises(ValueError, match="simplex"):
        lc.plan(lc.Problem(dynamics, lc.Cost(R=1.0, penalty=lc.penalties.Box(0, 1))))


def test_only_the_default_planner_learns_more_coarsely():
    assert lc.GridPlanner().for_learning() == lc.GridPlanner("coarse")
    assert lc.GridPlanner(nodes=61).for_learning() == lc.GridPlanner(nodes=61)
    assert lc.GridPlanner("fine").reference() != lc.GridPlanner("fine")
    assert lc.GridPlanner(nodes=61).reference().nodes > 61


@pytest.mark.slow
@pytest.mark.parametrize("name", ["entropy", "thruster", "entropy_2d", "stacked"])
def test_the_other_known_cases(name):
    blocks, rotation = blocks_and_rotation(3) if name == "stacked" else ([CASES[name]], None)
    problem = stacked(blocks, rotation) if name == "stacked" else blocks[0].problem()
    policy, value = lc.plan(problem), sum(block.value for block in blocks)
    assert policy.value == pytest.approx(value, rel=2e-3)
    assert hjb.excess_cost(blocks, policy, rotation) < 2e-4
    assert lc.evaluate(problem, policy, key=KEY).mean == pytest.approx(value, rel=5e-3)


@pytest.mark.slow
def test_noise_that_depends_on_action_state_and_time():
    factors = np.array([[[0.3, 0.0], [0.3, 0.6]], [[0.1, 0.0], [0.0, 0.2]], [[0.4, -0.2], [0.0, 0.5]]])
    sigma = lc.ControlledDiffusion(lambda t, x: factors * (1 + 0.5 * jnp.tanh(x[0])) * (1 + 0.2 * t))

    def running(t, x, a):
        return a @ jnp.array([0.2, 0.0, 0.1]) * jnp.sqrt(1 + x @ x)

    cost = lc.Cost(Q=1.0, G=1.0, running=running, penalty=lc.penalties.Entropy(0.1))
    problem = lc.Problem(lc.Dynamics(INTEGRATOR, [[0, 0, 0], [-1, 0, 1]], sigma), cost, 1.5, [0.5, 0.0])
    policy = lc.plan(problem)
    assert policy.value == pytest.approx(float(lc.evaluate(problem, policy, key=KEY).mean), rel=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["constrained", "sparse-jumps", "switching", "entropy", "controlled-diffusion", "sparse-network"]
)
def test_the_bundled_studies_learn(name, x64):
    case = read_study(name).cases[0]
    result = lc.study(case.problem, case.learner, episodes=case.episodes, runs=4 if case.problem.n > 3 else 32)
    assert np.all(result.ok) and not np.any(result.stalled)
    assert np.median(result.error_B[:, -1]) < np.median(result.error_B[:, 1]) / 3
    assert lc.analysis.regret_slope(result).slope < 0.6
