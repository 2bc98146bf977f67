"""Sampled costs, gaps and certificates when rare jumps carry the cost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlc as lc
from jaxlc.evaluation.certificate import duality
from jaxlc.evaluation.gap import sampled_gap
from jaxlc.numerics.random import Stream

marks, KEYS = lc.marks, [jax.random.key(seed) for seed in range(8)]
LINEAR = lc.AffinePolicy(-1.0)


def problem_of(jumps, A=-1.0, sigma=0.3):
    return lc.Problem(lc.Dynamics(A, 1.0, sigma, jumps=jumps), lc.Cost(1.0, 1.0), 2.0, steps=100)


def linear(t, x):
    return -x


def assert_honest(estimates, truth, precision):
    """The standard errors are this small, and the errors are no larger than they say."""
    means, stderrs = np.array(estimates).T
    scores = (means - float(truth)) / stderrs
    assert stderrs.max() < precision * truth
    assert abs(scores.mean()) < 3.5 / len(scores) ** 0.5
    assert np.abs(scores).max() < 4


@pytest.mark.parametrize(
    "jumps",
    [
        lc.CompoundPoisson(1e-4, marks.Normal(0.0, 1e4)),
        lc.CompoundPoisson(1e-8, marks.Normal(1e4, 1e8)),
        lc.CompoundPoisson(2.0, marks.Discrete([0.1, 1e4], [1 - 1e-8, 1e-8])),
        lc.VarianceGamma(1e6, 1.0, 1e-3),
        pytest.param(lc.CompoundPoisson(2.0, marks.Weibull(0.15, 1e-5)), marks=pytest.mark.slow),
    ],
    ids=["rate 1e-4", "rate 1e-8", "rare atom", "variance gamma", "Weibull"],
)
def test_the_cost_and_its_error_are_right(jumps):
    problem = problem_of(jumps)
    assert_honest([lc.evaluate(problem, linear, key=key) for key in KEYS], lc.evaluate(problem, LINEAR).mean, 2e-3)


def test_a_saturating_policy_under_jit_with_few_episodes():
    rate, size, horizon = 1e-8, 1e3, 2.0
    problem = problem_of(lc.CompoundPoisson(rate, marks.Normal(size, 0.0)), A=0.0, sigma=0.0)
    # After a jump, the state falls at a unit rate until the horizon.
    truth = rate * ((size**3 * horizon - (size**4 - (size - horizon) ** 4) / 4) / 6 + horizon**2 / 4)
    cost = jax.jit(lambda key: lc.evaluate(problem, lambda t, x: -jnp.clip(x, -1, 1), key=key, episodes=500))
    assert_honest([cost(key) for key in KEYS], truth, 0.02)


@pytest.mark.parametrize(
    "law",
    [
        marks.Discrete([[0.1, 0.0], [0.0, 1e3], [7.0, 7.0]], [1 - 1e-6, 1e-6, 0.0]),
        marks.Weibull([0.2, 2.0], [1e-3, 1.0]),
    ],
)
def test_a_tilted_law_has_the_density_that_it_states(law):
    law, index = law.sized(2), jnp.arange(200_000, dtype=jnp.uint32)
    drawn, density = jax.jit(lambda: law.with_density(Stream.of(KEYS[0]), index, tilted=True))()
    mean, cov = law.moments()
    assert np.mean(1 / density) == pytest.approx(1.0, rel=0.01)
    np.testing.assert_allclose((drawn**2 / density[None]).mean(1), mean**2 + jnp.diagonal(cov), rtol=0.02)


@pytest.mark.slow
def test_the_error_covers_the_rare_marks_of_a_custom_law():
    law = marks.Custom(lambda key: jnp.where(jax.random.uniform(key) < 1e-4, 100.0, 0.0), 0.01, 1 - 1e-4)
    problem = problem_of(lc.CompoundPoisson(2.0, law))
    means, stderrs = np.array([lc.evaluate(problem, linear, key=key, episodes=2048) for key in KEYS]).T
    assert np.all(np.abs(means - float(lc.evaluate(problem, LINEAR).mean)) < 3 * stderrs)


def test_a_gap_and_its_certificate_see_them():
    jumps = lc.CompoundPoisson(1e-8, marks.Normal(0.0, 1e8))
    problem, wrong = problem_of(jumps, A=0.5), lc.plan(problem_of(jumps, A=0.2))
    best = lc.plan(problem)
    gap = float(lc.evaluate(problem, wrong).mean - best.value)
    gaps = [jax.jit(sampled_gap)(problem, best, wrong, Stream.of(key)) for key in KEYS]
    assert np.mean(gaps) == pytest.approx(gap, rel=0.15)
    for key in KEYS[:3]:
        bound = duality(problem, None, wrong, key, 1024).bound
        assert gap < bound.mean + 3 * bound.stderr < 8 * gap


@pytest.mark.slow
def test_rates_can_be_batched():
    def costs(rate):
        problem = problem_of(lc.CompoundPoisson(rate, marks.Laplace(0.0, 3.0)))
        return lc.evaluate(problem, linear), lc.evaluate(problem, LINEAR).mean

    (means, stderrs), truths = jax.vmap(costs)(jnp.array([0.0, 1e-3, 3.0]))
    assert np.all(np.abs(means - truths) < 4 * stderrs)


@pytest.mark.slow
def test_the_gradient_in_a_rare_mark_is_right():
    def cost(size, policy):
        law = marks.Discrete(jnp.stack([0.5, 1e3 * size]), [1 - 1e-6, 1e-6])
        return lc.evaluate(problem_of(lc.CompoundPoisson(2.0, law)), policy).mean

    np.testing.assert_allclose(jax.grad(cost)(1.0, linear), jax.grad(cost)(1.0, LINEAR), rtol=0.02)
