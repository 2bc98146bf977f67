import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxlc as lc
from jaxlc.model.callables import as_policy

PROBLEM = lc.Problem(lc.Dynamics(np.eye(2), 1.0, 0.5), lc.Cost(1.0, 1.0), x0=1.0, steps=4, scheme="euler")


def with_numbers(g):
    """Policies whose steps are the same for every g."""
    K, key = g * np.array([[1.0, 0.2], [0.0, 1.0]]), jax.random.key(int(g))
    network, order = eqx.nn.MLP(2, 2, 4, 1, key=key), np.array([int(g) % 2, 0])
    return {
        "scalar": lambda t, x: jnp.clip(-g * x, -g, 1.0),
        "constant": lambda t, x: [g, 1.0],
        "matrix": lambda t, x: -K @ x,
        "indices": lambda t, x: -x[order],
        "key": lambda t, x: jax.random.normal(key, (2,)),
        "network": lambda t, x: network(x),
    }


def with_steps(g):
    """Policies that differ with g somewhere deeper."""
    inner, K = jax.jit(lambda x: -g * x), jnp.full((2, 2), g)
    closing = jax.jit(lambda x: -K @ x)
    return {
        "power": lambda t, x: jnp.abs(x) ** g,
        "whole power": lambda t, x: x ** int(g),
        "index": lambda t, x: x * x[int(g) % 2],
        "function": lambda t, x: (jnp.sin if g > 1 else jnp.cos)(x),
        "number under jit": lambda t, x: inner(x),
        "array under jit": lambda t, x: closing(x),
        "loop": lambda t, x: lax.fori_loop(0, 2, lambda _, y: jnp.tanh(g * y), x),
        "callback": lambda t, x: jax.pure_callback(lambda y: -g * np.asarray(y), x, x, vmap_method="sequential"),
    }


@pytest.mark.parametrize("name", [*with_numbers(1.0), *with_steps(1.0)])
def test_policies_that_look_alike_keep_their_own_actions(name):
    policies = [(with_numbers(g) | with_steps(g))[name] for g in (1.0, 2.0)]
    for policy in policies:
        paths = lc.simulate(PROBLEM, policy)
        np.testing.assert_allclose(paths.a[0, 2], policy(paths.t[2], paths.x[0, 2]), rtol=1e-5, atol=1e-6)
    first, second = (jax.tree.structure(as_policy(policy, PROBLEM)) for policy in policies)
    assert (first == second) == (name in with_numbers(1.0))  # which is what decides whether jit compiles again


def test_a_policy_is_read_again_on_every_call():
    class Agent:
        gain, K = 1.0, np.eye(2)

        def act(self, t, x):
            return -self.gain * self.K @ x

    agent = Agent()
    for agent.gain, agent.K[0, 1] in (1.0, 0.0), (3.0, 0.0), (3.0, 2.0):
        affine = lc.AffinePolicy(-agent.gain * agent.K)
        np.testing.assert_allclose(lc.simulate(PROBLEM, agent.act).x, lc.simulate(PROBLEM, affine).x, atol=1e-5)
        np.testing.assert_allclose(lc.evaluate(PROBLEM, agent.act).mean, lc.evaluate(PROBLEM, affine).mean, rtol=0.01)


def test_policies_that_differ_only_in_a_custom_derivative_keep_their_own():
    def slope(factor):
        same = jax.custom_jvp(lambda a: a)
        same.defjvps(lambda tangent, *_: factor * tangent)
        return jax.grad(lambda g: lc.simulate(PROBLEM, lambda t, x: same(g) * jnp.ones(2)).x[0, 1, 0])(1.0)

    np.testing.assert_allclose([slope(1.0), slope(3.0)], [0.25, 0.75], rtol=1e-6)


def test_a_problem_built_again_sees_what_its_functions_now_read():
    def drift(t):
        return size * jnp.ones(())

    def mark(key):
        return size * jnp.ones(1)

    for size in 1.0, 2.0:
        value = lc.plan(lc.Problem(lc.Dynamics(drift, 1.0), lc.Cost(1.0, 1.0), x0=1.0)).value
        np.testing.assert_allclose(value, lc.riccati(size, 1.0, 1.0, 1.0)[0, 0, 0] / 2, rtol=1e-4)
        jumps = lc.CompoundPoisson(5.0, lc.marks.Custom(mark, 0.0, 1.0))
        moves = np.diff(lc.simulate(lc.Problem(lc.Dynamics(jumps=jumps)), lambda t, x: 0.0, episodes=9).x, axis=1)
        assert moves[moves > 0].min() == pytest.approx(size)


def test_a_function_that_closes_over_a_key_can_be_given_under_jit():
    key = jax.random.key(3)

    def end(x0):
        problem = lc.Problem(lc.Dynamics(lambda t: jax.random.uniform(key)), x0=x0, steps=1, scheme="euler")
        return lc.simulate(problem, lambda t, x: 0.0).x[0, -1, 0]

    np.testing.assert_allclose(jax.jit(end)(2.0), 2 * (1 + jax.random.uniform(key)), rtol=1e-6)


def test_a_study_sees_what_its_draw_now_reads():
    def draw(key, problem, learner):
        return problem.with_drift(size * jnp.eye(1), jnp.eye(1)), learner

    for size in 1.0, 2.0:
        problem = lc.Problem(lc.Dynamics(0.0, 1.0), lc.Cost(1.0, 1.0), x0=1.0, steps=4)
        result = lc.study(problem, lc.Learner(0.0, 1.0), episodes=4, runs=2, draw=draw)
        np.testing.assert_allclose(result.optimal_cost, lc.riccati(size, 1.0, 1.0, 1.0)[0, 0, 0] / 2, rtol=1e-3)
