"""Policies with randomness or memory are refused and left as they were. Honest ones run."""

import collections
import functools
import itertools
import logging
import random
import textwrap
import types

import cvxpy as cp
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import jaxlc as lc
from jaxlc.model.callables import as_policy

PROBLEM = lc.Problem(lc.Dynamics(-0.5, 1.0, 0.3), lc.Cost(1.0, 1.0), x0=1.0, steps=20)
REFUSAL = r"(?s)^policy (draws random numbers|has memory).*jaxlc.Environment"
RNG, TOTAL = np.random.default_rng(0), 0.0


def on_host(policy):
    """The same policy, in a form that JAX cannot trace."""
    return lambda t, x: policy(float(t), np.asarray(x))


def explores():
    return RNG.random() < 0.001


class PI:
    def __init__(self):
        self.total = 0.0

    def act(self, t, x):
        self.total = self.total + 0.05 * x
        return -x - self.total

    def __call__(self, t, x):
        return self.act(t, x)


class Slotted:
    __slots__ = ("last",)

    def __call__(self, t, x):
        change, self.last = x - getattr(self, "last", x), x
        return -x - change


class Counting:
    """It plays `rule(calls, x)`."""

    def __init__(self, rule):
        self.rule, self.calls = rule, 0

    def __call__(self, t, x):
        self.calls += 1
        return self.rule(self.calls, x)


def random_policies():
    rng, legacy, own = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    normal, settings = rng.normal, types.SimpleNamespace(noise={"rng": rng})
    return {
        "generator": lambda t, x: -x + rng.normal(),
        "legacy generator": lambda t, x: -x + legacy.randn(),
        "NumPy's global": lambda t, x: -x + np.random.normal(),
        "Python's global": lambda t, x: -x + random.gauss(0, 1),
        "Python's own": lambda t, x: -x + own.random(),
        "SciPy": lambda t, x: -x + scipy.stats.norm.rvs(),
        "bound draw": lambda t, x: -x + normal(),
        "nested": lambda t, x: -x + settings.noise["rng"].normal(),
        "partial": functools.partial(lambda rng, t, x: -rng.uniform(1, 2) * x, rng),
        "rare": lambda t, x: 0 * x if rng.random() < 0.001 else -x,
        "rare, in a helper": lambda t, x: 0 * x if explores() else -x,
        "seeded afresh": lambda t, x: -x + np.random.default_rng().normal(),
    }


def remembering_policies():
    errors, delayed, long_ago, first, array = [0.0], collections.deque([0.0] * 5, 5), [], {}, np.zeros(1)
    total, key, ticks = 0.0, jax.random.key(0), itertools.count()

    def closure(t, x):
        nonlocal total
        total = total + x
        return -total

    def global_sum(t, x):
        global TOTAL
        TOTAL = TOTAL + x
        return -TOTAL

    def derivative(t, x):
        errors.append(x)
        return errors[-2] - 2 * x

    def delay(t, x):
        delayed.append(x)
        return 0 * x - delayed[0]

    def long_delay(t, x):
        long_ago.append(x)
        return -long_ago[-200] if len(long_ago) >= 200 else -x

    def in_place(t, x):
        array[:] += x
        return -array

    def split_key(t, x):
        nonlocal key
        key, fresh = jax.random.split(key)
        return -x + jax.random.normal(fresh)

    class Shared:
        total = 0.0

        def act(self, t, x):
            Shared.total = Shared.total + x
            return -Shared.total

    return {
        "object": PI(),
        "bound method": PI().act,
        "slots": Slotted(),
        "class attribute": Shared().act,
        "first state": lambda t, x: first.setdefault("x", x) - x,
        "decaying gain": Counting(lambda calls, x: -x / calls),
        "warm-up": Counting(lambda calls, x: -x if calls > 5000 else 0 * x),
        "pulse": Counting(lambda calls, x: 0 * x if 40 <= calls < 60 else -x),
        "periodic": Counting(lambda calls, x: -x if calls % 500 else 0 * x),
        "iterator": lambda t, x: -x if next(ticks) % 100 < 99 else 0 * x,
    } | {rule.__name__: rule for rule in (closure, global_sum, derivative, delay, long_delay, in_place, split_key)}


@pytest.mark.parametrize("where", [lambda policy: policy, on_host], ids=["traced", "host"])
@pytest.mark.parametrize("name", [*random_policies(), *remembering_policies()])
def test_randomness_and_memory_are_refused(name, where):
    with pytest.raises(ValueError, match=REFUSAL):
        lc.simulate(PROBLEM, where((random_policies() | remembering_policies())[name]))


def test_a_thermostat_with_a_narrow_band_is_refused():
    class Thermostat:
        on = True

        def __call__(self, t, x):
            if abs(x[0] - 293.0) > 0.05:
                self.on = x[0] < 293.0
            return float(self.on)

    room = lc.Problem(lc.Dynamics(-0.1, 1.0, b=28.8), x0=288.0)
    with pytest.raises(ValueError, match=REFUSAL):
        lc.simulate(room, Thermostat())


def test_a_sum_that_moves_only_near_the_set_point_is_refused():
    controller = PI()

    def conditional(t, x):
        error = x[0] - 293.0
        return 2 * controller(t, error) if abs(error) < 1 else -2 * error

    with pytest.raises(ValueError, match=REFUSAL):
        lc.simulate(lc.Problem(lc.Dynamics(-0.1, 1.0, b=28.8), horizon=5.0, x0=288.0), conditional)


@pytest.mark.parametrize("where", [lambda policy: policy, on_host], ids=["traced", "host"])
@pytest.mark.parametrize("run", [lc.simulate, lc.evaluate, lc.certify, lc.analysis.self_exploration])
def test_a_refused_policy_is_left_as_it_was(run, where):
    controller, rng = PI(), np.random.default_rng(0)
    for policy in controller, lambda t, x: -x + rng.normal():
        with pytest.raises(ValueError, match=REFUSAL), jax.checking_leaks():
            run(PROBLEM, where(policy))
    assert vars(controller) == {"total": 0.0}
    assert rng.normal() == np.random.default_rng(0).normal()


def test_agents_and_subclasses_are_refused():
    rng, controller = np.random.default_rng(0), PI()

    class Noisy(lc.Policy):
        def act(self, t, x):
            return -x + rng.normal()

    class Summing(lc.Policy):
        memory: dict

        def act(self, t, x):
            self.memory["total"] += x
            return -self.memory["total"]

    agents = lambda seen: rng.normal(size=1), lambda seen: controller(seen[1], seen[:1])
    for policy in Noisy(), Summing({"total": 0.0}), *map(lc.Environment(PROBLEM).policy, agents):
        with pytest.raises(ValueError, match=REFUSAL):
            lc.simulate(PROBLEM, policy)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("K", lambda: lc.AffinePolicy(lambda t: -1 + RNG.normal())),
        ("offset", lambda: lc.AffinePolicy(-1.0, lambda t: np.random.normal())),
        ("b", lambda: lc.Dynamics(-1.0, 1.0, b=lambda t: float(explores()))),
        ("running", lambda: lc.Problem(PROBLEM.dynamics, lc.Cost(R=1.0, running=lambda t, x, a: RNG.random() * x @ x))),
        ("sample", lambda: lc.marks.Custom(lambda key: RNG.normal(size=1), 0.0, 1.0)),
    ],
)
def test_other_functions_that_draw_are_refused(name, build):
    with pytest.raises(ValueError, match=f"^{name} draws random numbers.*traced once"):
        build()


def test_the_loop_in_the_refusal_runs_the_policy_as_written():
    with pytest.raises(ValueError, match=REFUSAL) as refusal:
        lc.simulate(PROBLEM, PI())
    loop = textwrap.dedent(str(refusal.value).split("\n\n")[1])
    problem = lc.Problem(lc.Dynamics(0.0, 1.0), x0=1.0, steps=20)
    names = {"jaxlc": lc, "problem": problem, "policy": PI(), "key": jax.random.key(0)}
    exec(loop, names)
    x, controller = 1.0, PI()
    for _ in range(20):
        x += 0.05 * controller(None, x)
    assert_allclose(names["observation"][0], x, atol=1e-6)


class Honest:
    """Each method plays -x."""

    def __init__(self):
        self.rng, self.training, self.logger = np.random.default_rng(0), False, logging.getLogger("honest")
        self.calls, self.effort, self.seen, self.gains, self.weights = 0, 0.0, [], {}, None

    def counts(self, t, x):
        self.calls += 1
        if self.calls % 10 == 0:
            self.logger.debug("%d calls", self.calls)
        return -x

    def logs(self, t, x):
        self.seen.append((t, x))
        self.effort += x @ x
        return -x

    def caches(self, t, x):
        if "K" not in self.gains:
            self.gains["K"] = -jnp.eye(1)
        return self.gains["K"] @ x

    def draws_its_weights_once(self, t, x):
        if self.weights is None:
            self.weights = self.rng.uniform(1, 2)
        return -x * self.weights / self.weights

    def owns_a_generator(self, t, x):
        return -x + self.rng.normal() if self.training else -x

    def seeds_its_own(self, t, x):
        return -x * np.sign(np.random.default_rng(0).random())


@pytest.mark.parametrize("where", [lambda policy: policy, on_host], ids=["traced", "host"])
@pytest.mark.parametrize("name", [name for name in vars(Honest) if not name.startswith("_")])
def test_honest_policies_run_and_keep_no_tracer(name, where):
    agent, expected = Honest(), lc.simulate(PROBLEM, lc.AffinePolicy(-1.0)).x
    for _ in range(2):
        assert_allclose(lc.simulate(PROBLEM, where(getattr(agent, name))).x, expected, atol=1e-5)
    assert not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(vars(agent)))


def test_a_solver_that_warm_starts_runs():
    state, action = cp.Parameter(), cp.Variable()
    program = cp.Problem(cp.Minimize(cp.square(action + state)), [cp.abs(action) <= 0.5])

    def solve(t, x):
        state.value = float(x[0])
        program.solve()
        return action.value

    for _ in range(2):
        paths = lc.simulate(PROBLEM, solve)
        assert_allclose(paths.a, np.clip(-paths.x[:, :-1], -0.5, 0.5), atol=1e-4)


def test_a_policy_that_changes_nothing_is_traced_once(capsys):
    network = eqx.nn.MLP(1, 1, 4, 1, key=jax.random.key(0))
    as_policy(lambda t, x: print("called") or network(x), PROBLEM)
    assert capsys.readouterr().out == "called\n"


def test_a_counting_policy_sees_one_call_and_can_be_differentiated():
    def cost(gain, counting):
        policy = Counting(lambda calls, x: -gain * x)
        paths = lc.simulate(PROBLEM, policy if counting else lc.AffinePolicy(-gain))
        assert policy.calls == counting
        return paths.cost[0]

    slope = jax.jit(jax.grad(cost), static_argnums=1)
    assert_allclose(slope(0.7, True), slope(0.7, False), rtol=1e-4)
