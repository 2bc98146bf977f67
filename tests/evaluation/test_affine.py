import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlc as lc
from tests.paper import A0, B0, paper, reference_cost


def random_parts(seed):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(5, 5))
    joint = root @ root.T / 5 + 0.1 * np.eye(5)
    shapes = {"A": (3, 3), "B": (3, 2), "b": 3, "sigma": (3, 1), "target": 3, "mean": 3, "K": (2, 3), "offset": 2}
    parts = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    return parts | {"Q": joint[:3, :3], "R": joint[3:, 3:], "N": joint[:3, 3:], "G": np.diag(rng.uniform(size=3))}


def problem_of(p):
    jumps = lc.CompoundPoisson(p.get("rate", 2.0), lc.marks.Laplace(0.5, 0.3))
    dynamics = lc.Dynamics(p["A"], p["B"], p["sigma"], p["b"], jumps)
    return lc.Problem(dynamics, lc.Cost(p["Q"], p["R"], p["G"], p["N"], p["target"]), 1.2, lc.Gaussian(p["mean"], 0.2))


def expected_cost(p):
    C = p["sigma"] @ p["sigma"].T + 2 * (0.18 * np.eye(3) + 0.25)
    names = "Q", "R", "N", "G", "target", "K", "offset", "mean"
    return reference_cost(p["A"], p["B"], p["b"], C, *(p[name] for name in names), 0.2 * np.eye(3), 1.2)


@given(st.integers(0, 10**6))
def test_any_affine_policy_is_exact_and_none_beats_the_plan(seed):
    parts = random_parts(seed)
    with jax.enable_x64(True):
        problem = problem_of(parts)
        cost, best = lc.evaluate(problem, lc.AffinePolicy(parts["K"], parts["offset"])), lc.plan(problem)
        assert cost.stderr == 0
        assert float(cost.mean) == pytest.approx(expected_cost(parts), rel=1e-6)
        assert float(lc.evaluate(problem, best).mean) == pytest.approx(float(best.value), rel=2e-5)
        assert best.value < cost.mean


def test_time_dependent_tracking_and_a_table_of_gains(x64):
    parts = random_parts(0)
    A, K = parts["A"], parts["K"]
    problem = problem_of(parts | {"A": lambda t: A * jnp.cos(3 * t), "target": lambda t: jnp.sin(t) * jnp.ones(3)})
    reference = parts | {"A": lambda t: A * np.cos(3 * t), "target": lambda t: np.sin(t) * np.ones(3)}
    table = lc.AffinePolicy(np.stack([K, -K, 0 * K]), parts["offset"])
    expected = expected_cost(reference | {"K": lambda t: K * np.interp(t, [0, 0.6, 1.2], [1, -1, 0])})
    assert float(lc.evaluate(problem, table).mean) == pytest.approx(expected, rel=1e-6)
    best = lc.plan(problem)
    assert float(lc.evaluate(problem, best).mean) == pytest.approx(float(best.value), rel=1e-6)


def test_first_gap_of_the_paper(precision):
    gap = lc.evaluate(paper(), lc.plan(paper().with_drift(A0, B0))).mean - 0.522996
    assert gap == pytest.approx(5.73227, rel=1e-4)


@pytest.mark.parametrize(("A", "R", "value"), [(0.0, 1e-8, 1e-4 - 1e-8 * np.log(2) / 2), (-1e8, 1.0, 5e-9)])
def test_stiff_closed_loops(A, R, value, precision):
    problem = lc.Problem(lc.Dynamics(A, 1, 1), lc.Cost(1, R), x0=1)
    policy = lc.plan(problem)
    assert policy.value == pytest.approx(value, rel=2e-5)
    assert lc.evaluate(problem, policy).mean == pytest.approx(value, rel=2e-5)


def evaluated(p):
    return lc.evaluate(problem_of(p), lc.AffinePolicy(p["K"], p["offset"])).mean


def simulated(p, scheme):
    problem = problem_of(p | {"rate": 2.0})
    problem = lc.Problem(problem.dynamics, problem.cost, 1.2, problem.x0, steps=12, scheme=scheme)
    return lc.simulate(problem, lc.AffinePolicy(p["K"], p["offset"]), episodes=8).cost.mean()


@pytest.mark.parametrize(
    "function",
    [
        lambda p: lc.riccati(p["A"], p["B"], p["Q"], p["R"], p["G"], N=p["N"], steps=5).sum(),
        lambda p: lc.plan(problem_of(p)).value,
        evaluated,
        lambda p: simulated(p, "euler"),
        lambda p: simulated(p, "exact"),
    ],
    ids=["riccati", "plan", "evaluate", "euler", "exact"],
)
def test_gradients_match_finite_differences(function, x64):
    parts, direction = random_parts(1) | {"rate": 2.0}, random_parts(2) | {"rate": 1.0}
    both = jax.jit(jax.value_and_grad(function))
    up, down = (both({name: parts[name] + h * direction[name] for name in parts})[0] for h in (1e-6, -1e-6))
    slope = sum(np.vdot(gradient, direction[name]) for name, gradient in both(parts)[1].items())
    assert slope == pytest.approx(float(up - down) / 2e-6, rel=1e-6)


def test_the_gradient_passes_through_a_batch(x64):
    """As many models as states, so that mistaking the batch's axis would raise no error."""
    A, direction = np.random.default_rng(0).normal(size=(2, 3, 3, 3))
    A *= np.array([0.1, 1.0, 3.0])[:, None, None]  # which need different numbers of doublings

    @jax.jit
    @jax.vmap
    def values(A):
        cost = lc.evaluate(lc.Problem(lc.Dynamics(A, 1.0, 1.0), lc.Cost(1.0, 1.0), steps=2), lc.AffinePolicy(-1.0))
        return cost.mean + lc.riccati(A, np.eye(3), 1.0, 1.0, steps=2)[1, 0, 1]

    slopes = (jax.jit(jax.grad(lambda A: values(A).sum()))(A) * direction).sum((1, 2))
    np.testing.assert_allclose(slopes, (values(A + 1e-6 * direction) - values(A - 1e-6 * direction)) / 2e-6, rtol=1e-6)


def test_vmap_over_problems():
    def costs(parts):
        problem = problem_of(parts)
        policy = lc.plan(problem)
        return policy.value, lc.evaluate(problem, policy).mean, lc.simulate(problem, policy, episodes=4000).cost.mean()

    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *map(random_parts, range(3)))
    value, exact, sampled = jax.jit(jax.vmap(costs))(stacked)
    np.testing.assert_allclose(value, exact, rtol=1e-4)
    np.testing.assert_allclose(value, sampled, rtol=0.08)
