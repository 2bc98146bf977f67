import subprocess
import sys
from pathlib import Path

import control
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from gymnasium.utils.env_checker import check_env

import jaxlc as lc

JUMPS = lc.CompoundPoisson(3.0, lc.marks.Laplace(0.2, 0.3))
A, B = [[0.0, 1.0], [-1.0, 0.0]], [[0.0, 0.5], [1.0, 0.0]]
BOXED = lc.Problem(
    lc.Dynamics(A, B, 0.5, jumps=JUMPS), lc.Cost(1, 1, 2, penalty=lc.penalties.Box(-1, 1)), x0=1, steps=12
)
MIXED = lc.Problem(
    lc.Dynamics(A, B, lc.ControlledDiffusion([0.2, 1.0])), lc.Cost(1, penalty=lc.penalties.Entropy(0.3)), steps=12
)


@pytest.mark.parametrize("problem", [BOXED, MIXED])
def test_stepping_reproduces_simulate(problem):
    environment, key = lc.Environment(problem), jax.random.key(4)

    def agent(observation):
        return 3 * jnp.sin(observation[:2] + observation[2])  # often not allowed

    def step(carry, _):
        state, observation, reward, done = environment.step(carry[0], agent(carry[1]))
        return (state, observation), (observation, reward, done)

    _, (observations, rewards, done) = jax.lax.scan(step, environment.reset(key), length=14)
    paths = lc.simulate(problem, environment.policy(agent), key=key)
    np.testing.assert_allclose(observations[:12, :2], paths.x[0, 1:], atol=1e-5)
    np.testing.assert_allclose(observations[:12, 2], paths.t[1:], atol=1e-6)
    assert rewards.sum() == pytest.approx(-float(paths.cost[0]), rel=1e-5)
    assert done.tolist() == 11 * [False] + 3 * [True]
    np.testing.assert_array_equal(observations[11], observations[13])


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")
@pytest.mark.parametrize(("problem", "low"), [(BOXED, -1), (MIXED, 0)])
def test_gymnasium_accepts_the_adapter(problem, low):
    environment = lc.GymEnvironment(problem)
    check_env(environment, skip_render_check=True)
    assert environment.action_space.low.tolist() == [low, low]
    environment.reset(seed=0)
    steps = [environment.step(environment.action_space.sample()) for _ in range(12)]
    assert all(step[0] in environment.observation_space and np.isfinite(step[1]) for step in steps)
    assert [step[2] for step in steps] == 11 * [False] + [True]


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")
def test_gymnasium_makes_the_adapter(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Boxed-v0", "jaxlc:GymEnvironment", kwargs={"problem": BOXED})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    made = gymnasium.make(spec.id, render_mode=None)
    check_env(made.unwrapped)
    assert made.reset(seed=0)[0].tolist() == [1, 1, 0] and made.render() is None
    with pytest.raises(ValueError, match="render_mode must be None"):
        lc.GymEnvironment(BOXED, render_mode="human")


VECTORISED = """
import sys, gymnasium, jax, jax.numpy as jnp, numpy as np, jaxlc as lc

jax.config.update("jax_enable_x64", not sys.argv[1])  # only a fork inherits it
moving = lc.Problem(lc.Dynamics(0.5, 1.0, 1.0), lc.Cost(1.0, 1.0, target=lambda t: jnp.sin(t)), steps=3)
makers = [
    lambda: lc.GymEnvironment(moving),
    lambda: lc.GymEnvironment(lc.Problem(lc.Dynamics(-1.0, 2.0, 0.3), lc.Cost(1.0, 1.0), steps=3)),
]

def play(environments):
    first, _ = environments.reset(seed=5)
    return [first, *(environments.step(np.full((2, 1), 0.1 * i))[:3] for i in range(6))]

here = play(gymnasium.vector.SyncVectorEnv(makers))
elsewhere = gymnasium.vector.AsyncVectorEnv(makers, context=sys.argv[1] or None)
np.testing.assert_equal(play(elsewhere), here)
try:
    elsewhere.step(np.ones((2, 5)))
except ValueError as error:
    print(error)
"""


@pytest.mark.parametrize("context", ["", "spawn"])
def test_parallel_environments_agree_with_serial_ones(context):
    command = [sys.executable, "-c", VECTORISED, context]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "action must have shape (1,)" in done.stdout, done.stderr


def test_a_problem_that_would_hang_a_forked_worker_is_refused():
    code = (
        "import gymnasium, jaxlc as lc\n"
        "make = lambda: lc.GymEnvironment(lc.Problem(lc.Dynamics(b=lambda t: t)))\n"
        "gymnasium.vector.AsyncVectorEnv([make], context='fork')"
    )
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "build it before the fork" in done.stderr


@pytest.mark.parametrize("make", [control.ss, scipy.signal.StateSpace])
def test_dynamics_from_a_state_space_model(make):
    dynamics = lc.Dynamics.from_state_space(make(A, B, np.eye(2), np.zeros((2, 2))), sigma=0.1)
    assert (dynamics.A.tolist(), dynamics.B.tolist()) == (A, B)
    with pytest.raises(ValueError, match="continuous time"):
        lc.Dynamics.from_state_space(make(A, B, np.eye(2), np.zeros((2, 2)), dt=0.1))
