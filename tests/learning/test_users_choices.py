"""What a user gives a learner, or overrides in it, is used or refused."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlc as lc
from jaxlc.cli.studyfile import read_study

PROBLEM = lc.Problem(lc.Dynamics(0.5, 1.0, 0.5), lc.Cost(1.0, 1.0), x0=1.0, steps=8)
BOXED = lc.Problem(PROBLEM.dynamics, lc.Cost(1.0, 1.0, penalty=lc.penalties.Box(-0.5, 0.5)), x0=1.0, steps=8)


class Stubborn(lc.Learner):
    def update(self, state, paths, policy=None):
        return state


class Heir(Stubborn):
    pass


@pytest.mark.parametrize("kind", [Stubborn, Heir])
def test_an_update_that_the_loop_would_bypass_is_refused(kind):
    learner = kind(0.0, 0.5)
    for run in (
        lambda: lc.learn(PROBLEM, learner, episodes=4),
        lambda: lc.study(PROBLEM, learner, episodes=4, runs=2),
        lambda: lc.compare(PROBLEM, {"default": lc.Learner(0.0, 0.5), "mine": learner}, episodes=4, runs=2),
    ):
        with pytest.raises(TypeError, match="overrides update in Stubborn"):
            run()
    state = learner.init(PROBLEM)
    assert learner.update(state, lc.simulate(PROBLEM, learner.policy(state))) is state


def test_other_overrides_are_honoured():
    class Mine(lc.Learner):
        def batches(self):
            return iter([3, 1])

        def init(self, problem):
            return lc.Learner(2.0, 3.0).init(problem)

        def policy(self, state, key=None):
            return lc.AffinePolicy(-jnp.ones((1, 1)))

        def absorb(self, state, *_):
            return state

    gap = lc.evaluate(PROBLEM, lc.AffinePolicy(-1.0)).mean - lc.plan(PROBLEM).value
    for result in lc.learn(PROBLEM, Mine(0.0, 0.5), episodes=4), lc.study(PROBLEM, Mine(0.0, 0.5), episodes=4, runs=1):
        assert_allclose(np.ravel(result.regret), [3 * gap, 4 * gap], rtol=1e-3)
        assert (result.final_A.item(), result.final_B.item()) == (2.0, 3.0)


def test_numpy_draws_that_every_phase_would_repeat_are_refused():
    rng = np.random.default_rng(0)

    class Noisy(lc.exploration.Exploration):
        def policy(self, state, plan, ridge, key):
            return plan(state.theta + rng.normal())

    class Mine(lc.Learner):
        def policy(self, state, key=None):
            return lc.AffinePolicy(rng.normal())

    for name, learner in ("exploration", lc.Learner(0.0, 0.5, exploration=Noisy())), ("learner.policy", Mine(0.0, 0.5)):
        with pytest.raises(ValueError, match=f"(?s)^{name} draws random numbers.*Draw from its key"):
            lc.learn(PROBLEM, learner, episodes=4)


def test_an_exploration_that_logs_still_runs():
    phases = []

    class Logging(lc.exploration.Thompson):
        def policy(self, state, plan, ridge, key):
            phases.append(state.phase)
            return super().policy(state, plan, ridge, key)

    learners = (lc.Learner(0.0, 0.5, exploration=kind()) for kind in (Logging, lc.exploration.Thompson))
    assert_allclose(*(lc.learn(PROBLEM, learner, episodes=4).regret for learner in learners))


def test_a_given_planner_plans_the_phases_and_sets_the_floor():
    learner = lc.Learner(0.5, 1.0, exploration=lc.exploration.Greedy(), planner=lc.GridPlanner("standard"))
    played, planned = learner.policy(learner.init(BOXED)), lc.GridPlanner("standard").solve(BOXED, None)
    assert_allclose(played.value, planned.value, rtol=1e-5)
    given, default = (lc.learn(BOXED, each, episodes=1).floor for each in (learner, lc.gls(0.5, 1.0)))
    assert given < default / 2


def test_only_the_default_planner_is_made_cheaper():
    for planner in lc.GridPlanner(), lc.NeuralPlanner(), lc.NeuralPlanner(rounds=30):
        assert lc.Learner(0.5, 1.0, planner=planner).phase_planner(BOXED) is planner
    assert lc.Learner(0.5, 1.0).phase_planner(BOXED) == lc.GridPlanner("coarse")


def test_a_study_file_gives_its_planner_as_it_is(tmp_path):
    (tmp_path / "study.toml").write_text(
        """
        episodes = 4
        runs = 2
        dynamics = { A = [[0.5]], B = [[1.0]], sigma = 0.5 }
        cost = { Q = 1.0, R = 1.0, penalty = { kind = "Box", low = -0.5, high = 0.5 } }
        guess = { A0 = 0.0, B0 = 1.0 }
        planner = { kind = "GridPlanner", level = "standard" }
        """
    )
    (case,) = read_study(tmp_path / "study.toml").cases
    assert case.learner.phase_planner(case.problem) == lc.GridPlanner("standard")
