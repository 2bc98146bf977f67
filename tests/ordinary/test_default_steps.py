"""With `steps` and `scheme` omitted, the simulated cost is near the continuous one, or the error says what to do."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlc as lc

SPRING = lc.Dynamics([[0, 1], [-1, 0]], [0, 1], 0.3)
PULSE = lc.Table([0, 3.013, 3.063], [0, 20, 0], hold=True)


@pytest.mark.parametrize(
    "problem",
    [
        lc.Problem(SPRING, lc.Cost(0.01, 1), 30, [1, 0]),
        lc.Problem(lc.Dynamics(0.5, 1, 1), lc.Cost(1, 1e-3), 2, 1),
        lc.Problem(lc.Dynamics(-50, 1, 0.1), lc.Cost(1, 1), 3, 1),
        lc.Problem(lc.Dynamics(0, 1, 1), lc.Cost(0, 1, 300)),
        lc.Problem(lc.Dynamics(-0.3, 1), lc.Cost(1, 1, target=PULSE), 10),
    ],
    ids=["spring", "cheap control", "fast plant", "terminal weight", "pulse"],
)
def test_the_plan_costs_what_it_should(problem):
    policy = lc.plan(problem)
    assert lc.simulate(problem, policy, episodes=4000).cost.mean() == pytest.approx(float(policy.value), rel=0.1)


def test_gentle_problems_and_given_settings_keep_100_steps():
    assert lc.Problem(SPRING, lc.Cost(1, 1), 3).steps == lc.Problem(SPRING, horizon=300, scheme="euler").steps == 100


def test_a_faster_policy_is_told_how_many_steps_it_needs():
    parts, policy = (lc.Dynamics(0, 1, 1), lc.Cost(1, 1), 1, 1), lambda t, x: -60 * x
    with pytest.raises(ValueError, match="100 steps is too few for this policy") as error:
        lc.simulate(lc.Problem(*parts), policy)
    enough = lc.Problem(*parts, steps=int(re.search(r"steps=(\d+)", str(error.value))[1]))
    right = lc.evaluate(enough, lc.AffinePolicy(-60.0)).mean
    assert lc.simulate(enough, policy, episodes=1000).cost.mean() == pytest.approx(float(right), rel=0.1)


def test_under_jit_a_biased_cost_is_nan():
    problem = lc.Problem(lc.Dynamics(0, 1, 1), lc.Cost(1, 1), x0=1)
    cost = jax.jit(lambda gain: lc.simulate(problem, lambda t, x: -gain * x, episodes=2000).cost.mean())
    assert cost(1.0) == pytest.approx(float(lc.evaluate(problem, lc.AffinePolicy(-1.0)).mean), rel=0.1)
    assert np.isnan(cost(60.0))


def test_an_environment_keeps_small_moves_far_from_the_origin():
    """In float32, each step's move is below the rounding of the state."""
    problem = lc.Problem(lc.Dynamics(-0.1, 1, b=1e3), lc.Cost(1, 1, target=1e4), x0=1e4 + 0.25)
    environment = lc.Environment(problem)
    first = environment.reset(jax.random.key(0))[0]
    last, rewards = jax.lax.scan(lambda state, _: environment.step(state, jnp.zeros(1))[::2], first, length=100)
    assert last.x[0] - 1e4 == pytest.approx(0.25 * np.exp(-0.1), abs=1e-3)
    assert -rewards.sum() == pytest.approx(0.25**2 * (1 - np.exp(-0.2)) / 0.4, rel=2e-3)


def test_under_jit_a_pulse_between_two_steps_is_nan():
    @jax.jit
    def cost(start, end):
        target = lc.Table(jnp.stack([0.0, start, end]), [0, 20, 0], hold=True)
        return lc.simulate(lc.Problem(lc.Dynamics(), lc.Cost(1, target=target), x0=0.1), lambda t, x: 0.0).cost[0]

    assert cost(0.2, 0.6) == pytest.approx(0.4 * 19.9**2 / 2, rel=0.03)
    assert np.isnan(cost(0.501, 0.502))


def test_a_sampled_gap_does_not_depend_on_the_grid():
    """A box that never binds leaves the exact gap of the LQ problem."""
    spring, guess = lc.Dynamics([[0, 1], [-1, 0]], [0, 1], 0.3), lc.gls([[0, 1], [-1, 0]], [0, 3])
    settings = {"horizon": 15, "x0": [1, 0], "steps": 30, "scheme": "euler"}
    exact = lc.learn(lc.Problem(spring, lc.Cost(0.1, 1), **settings), guess, episodes=1).gap[0]
    boxed = lc.Problem(spring, lc.Cost(0.1, 1, penalty=lc.penalties.Box(-50, 50)), **settings)
    assert lc.learn(boxed, guess, episodes=1).gap[0] == pytest.approx(float(exact), rel=0.1)
