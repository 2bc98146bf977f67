import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats
from scipy.integrate import solve_ivp

import jaxlc as lc
from tests.paper import paper

marks = lc.marks


def idle(t, x):
    return 0.0


def ends(dynamics, episodes=20_000, **settings):
    return np.asarray(
        lc.simulate(lc.Problem(dynamics, **{"scheme": "euler"} | settings), idle, episodes=episodes).x[:, -1], float
    )


def assert_moments(x, mean, variance):
    """Within four standard errors."""
    square = (x - mean) ** 2
    assert abs(x.mean() - mean) < 4 * x.std() / len(x) ** 0.5
    assert abs(square.mean() - variance) < 4 * square.std() / len(x) ** 0.5


def test_shapes_actions_and_costs():
    problem = paper(x0=1.0)
    policy = lc.plan(problem)
    paths = lc.simulate(problem, policy, key=jax.random.key(1), episodes=7)
    assert [part.shape for part in paths] == [(101,), (7, 101, 3), (7, 100, 3), (7,)]
    np.testing.assert_allclose(paths.a[:, 40], policy(paths.t[40], paths.x[:, 40]), rtol=1e-4, atol=1e-6)
    expected = 0.015 * (0.1 * paths.x[:, :-1] ** 2 + paths.a**2).sum((1, 2)) / 2
    np.testing.assert_allclose(paths.cost, expected, rtol=1e-5)
    # The same noise reaches an episode whatever the batch, and whatever form the policy takes.
    more = lc.simulate(problem, lambda t, x: policy(t, x), key=jax.random.key(1), episodes=601)
    np.testing.assert_allclose(more.x[:7], paths.x, rtol=1e-4, atol=1e-4)
    assert len(np.unique(more.x[:, 1], axis=0)) == 601


@pytest.mark.parametrize("rate", [1.0, 30.0])
def test_normal_jumps_have_both_kinds_of_derivative(rate, x64):
    def cost(marks):
        jumps = lc.CompoundPoisson(rate, lc.marks.Normal(marks[:2], jnp.diag(marks[2:])))
        problem = lc.Problem(
            lc.Dynamics(-np.eye(2), 1.0, 0.5, jumps=jumps), lc.Cost(1.0, 1.0), steps=10, scheme="euler"
        )
        return lc.simulate(problem, lc.AffinePolicy(-0.5), episodes=8).cost.mean()

    marks, nudges = jnp.array([0.3, -0.2, 0.2, 0.4]), 1e-6 * np.eye(4)
    costs = jax.jit(jax.vmap(cost))
    expected = (costs(marks[None] + nudges) - costs(marks[None] - nudges)) / 2e-6
    for derivative in jax.jacfwd, jax.grad:
        np.testing.assert_allclose(jax.jit(derivative(cost))(marks), expected, rtol=1e-6)


@pytest.mark.parametrize(("steps", "episodes"), [(11, 100_001), (300, 4001)])
def test_pieces_on_threads_equal_one_call(steps, episodes):
    dynamics = lc.Dynamics(-0.5 * np.eye(2), [0.0, 1.0], 0.5, jumps=lc.CompoundPoisson(2.0, lc.marks.Normal(0.3, 0.1)))
    problem, policy = lc.Problem(dynamics, lc.Cost(1.0, 1.0), steps=steps), lc.AffinePolicy([[-0.5, -1.0]])
    threaded = lc.simulate(problem, policy, episodes=episodes)
    for whole, pieces in zip(jax.jit(lambda: lc.simulate(problem, policy, episodes=episodes))(), threaded):
        np.testing.assert_allclose(pieces, whole, atol=1e-5)
    np.testing.assert_allclose(lc.simulate(problem, policy, episodes=7).x, threaded.x[:7], atol=1e-5)


@pytest.mark.parametrize("episodes", [5000, 400_000])
def test_one_failed_episode_among_many_is_reported(episodes):
    problem = lc.Problem(lc.Dynamics(0.0, 1.0, 1.0), steps=4)
    highest = np.sort(np.asarray(lc.simulate(problem, idle, episodes=episodes).x)[:, :-1], None)[-2:].mean()
    with pytest.raises(FloatingPointError, match="not finite"):
        lc.simulate(problem, lambda t, x: jnp.where(x > highest, jnp.nan, 0.0), episodes=episodes)


@pytest.mark.parametrize(("n", "episodes"), [(12, 3), (12, 64), (40, 64)])
@pytest.mark.parametrize("loops", [False, True])
def test_every_size_follows_the_scheme_and_sums_its_cost(n, episodes, loops):
    A, B, K, root = np.random.default_rng(0).normal(size=(4, n, n)) / n**0.5
    Q, cost = root @ root.T, lc.Cost(root @ root.T, 2.0, penalty=lc.penalties.L1(0.3))
    problem = lc.Problem(lc.Dynamics(A, B), cost, x0=lc.Gaussian(0.0, 1.0), steps=5, scheme="euler")

    def policy(t, x):
        layer = lambda _, x: jnp.tanh(K @ x)  # noqa: E731
        return jax.lax.fori_loop(0, 2, layer, x) if loops else layer(1, layer(0, x))

    _, x, a, total = map(np.asarray, lc.simulate(problem, policy, episodes=episodes))
    before = x[:, :-1]
    np.testing.assert_allclose(a, np.tanh(np.tanh(before @ K.T) @ K.T), atol=1e-5)
    np.testing.assert_allclose(x[:, 1:], before + (before @ A.T + a @ B.T) / 5, atol=1e-5)
    np.testing.assert_allclose(total, (before @ Q * before / 2 + a * a + 0.3 * np.abs(a)).sum((1, 2)) / 5, rtol=1e-5)


@pytest.mark.parametrize(("n", "episodes"), [(9, 3), (12, 64), (40, 64), (12, 16_001)])
@pytest.mark.parametrize("coupling", [0.0, 0.5])
def test_weights_that_are_diagonal_or_nearly(n, episodes, coupling):
    Q, R, G = np.diag(np.arange(n) / n), np.diag(1.0 + np.arange(n)), np.diag(np.arange(n) % 2.0)
    Q[-1, -2] = Q[-2, -1] = coupling
    cost = lc.Cost(Q, R, G, target=0.5)
    problem = lc.Problem(lc.Dynamics(-np.eye(n), 1.0, 1.0), cost, x0=1.0, steps=5)
    _, x, a, total = map(np.asarray, lc.simulate(problem, lc.AffinePolicy(-0.5), episodes=episodes))
    e, end = x[:, :-1] - 0.5, x[:, -1] - 0.5
    np.testing.assert_allclose(total, (e @ Q * e + a @ R * a).sum((1, 2)) / 10 + (end @ G * end).sum(1) / 2, rtol=1e-5)


def test_a_diagonal_weight_has_a_full_gradient():
    def paths(Q):
        problem = lc.Problem(lc.Dynamics(-np.eye(9), 1.0, 1.0), lc.Cost(Q, 1.0), x0=1.0, steps=5)
        return lc.simulate(problem, lc.AffinePolicy(-0.5))

    x = np.asarray(paths(np.eye(9)).x)[0, :-1]
    np.testing.assert_allclose(jax.grad(lambda Q: paths(Q).cost[0])(np.eye(9)), x.T @ x / 10, atol=1e-6)


def test_a_numpy_policy_is_called_back():
    problem = lc.Problem(lc.Dynamics(0, 1, 1), steps=5)
    on_host = lc.simulate(problem, lambda t, x: -1.0 if x[0] > 0 else np.sin(t), episodes=3)
    traced = lc.simulate(problem, lambda t, x: jnp.where(x[0] > 0, -1.0, jnp.sin(t)), episodes=3)
    np.testing.assert_allclose(on_host.x, traced.x, atol=1e-6)


def test_integers_become_floats_and_euler_has_order_one():
    errors = [ends(lc.Dynamics([[-1]], sigma=0), 1, x0=[1], steps=steps)[0, 0] - 0.367879441 for steps in (100, 200)]
    assert errors[0] / errors[1] == pytest.approx(2, rel=0.01)
    assert ends(lc.Dynamics([[-1]]), 1, x0=[1], scheme="exact")[0, 0] == pytest.approx(0.367879441, rel=1e-5)


@pytest.mark.parametrize(
    ("law", "square"),
    [
        (marks.Normal(0, 1), 1.0),
        (marks.Normal(0.5, 0.25), 0.5),
        (marks.Laplace(0.5, 1), 2.25),
        (marks.Uniform(0, 3), 3.0),
        (marks.Discrete([-1, 3], [0.75, 0.25]), 3.0),
        (marks.Weibull(0.5, 0.1), 0.24),
        (marks.Custom(lambda key: jax.random.exponential(key), 1.0, 1.0), 2.0),
    ],
)
def test_many_jumps_a_step(law, square):
    dynamics = lc.Dynamics(jumps=lc.CompoundPoisson(200, law))
    assert dynamics.covariance(0.0)[0, 0] == pytest.approx(200 * square, rel=1e-5)
    assert_moments(ends(dynamics), 0, 200 * square)


@pytest.mark.parametrize("law", [marks.Discrete([2]), marks.Normal(2, 0)])
def test_jumps_are_compensated_poisson_counts(law):
    x = ends(lc.Dynamics(jumps=lc.CompoundPoisson(3, law)))[:, 0]
    assert_moments(x, 0, 12)
    counts = np.bincount(np.minimum(np.rint(x / 2 + 3), 9).astype(int))
    assert (
        stats.chisquare(counts, len(x) * np.append(stats.poisson.pmf(range(9), 3), stats.poisson.sf(8, 3))).pvalue
        > 0.005
    )


@pytest.mark.parametrize("law", [marks.Discrete([1]), marks.Normal(1, 0)])
def test_counts_have_no_cap(law):
    assert_moments(ends(lc.Dynamics(jumps=lc.CompoundPoisson(500, law)), steps=1) + 500, 500, 500)


def test_variance_gamma_has_its_characteristic_function():
    x = ends(lc.Dynamics(jumps=lc.VarianceGamma(nu=0.5, cov=0.64, theta=0.3)), steps=20)[:, 0]
    for u in 0.5, 1.5, 3.0:
        expected = np.exp(-0.3j * u) * (1 - 0.15j * u + 0.16 * u**2) ** -2
        assert abs(np.exp(1j * u * x).mean() - expected) < 4 / len(x) ** 0.5


@pytest.mark.parametrize("scheme", ["euler", "exact"])
def test_singular_noise(scheme):
    jumps = lc.CompoundPoisson(2, marks.Normal(0, np.full((2, 2), 0.5)))
    x = ends(lc.Dynamics(np.zeros((2, 2)), sigma=[[1], [1]], jumps=jumps), scheme=scheme, steps=10)
    np.testing.assert_allclose(x[:, 0], x[:, 1], atol=1e-5)
    assert_moments(x[:, 0], 0, 2)


def test_exact_scheme_on_a_very_stiff_system(precision):
    assert_moments(ends(lc.Dynamics(-1e8, sigma=1), scheme="exact", steps=10), 0, 5e-9)


@pytest.mark.parametrize(
    ("jumps", "square"), [(lc.CompoundPoisson(3, marks.Normal(1, 0.5)), 4.5), (lc.VarianceGamma(0.5, 1, 1), 1.5)]
)
def test_exact_scheme_carries_jumps_through_a_long_step(jumps, square):
    x = ends(lc.Dynamics(-5, sigma=1, b=5, jumps=jumps), scheme="exact", steps=2, x0=lc.Gaussian(3, 4))
    assert_moments(x, 1 + 2 * np.exp(-5), (1 + square) * (1 - np.exp(-10)) / 10 + 4 * np.exp(-10))


def test_exact_scheme_with_varying_coefficients_and_a_held_action(x64):
    def A(t, xp=jnp):
        return xp.array([[0.0, 1.0], [-4.0, 0.0]]) + xp.sin(3 * t) * xp.diag(xp.array([1.0, -2.0]))

    dynamics = lc.Dynamics(A, lambda t: jnp.array([0.0, 1 + t]), b=lambda t: jnp.array([t**2, 0.0]))
    paths = lc.simulate(lc.Problem(dynamics, x0=[1, 0], steps=40, scheme="exact"), lambda t, x: 2.0)
    slope = lambda t, x: A(t, np) @ x + [t**2, 2 + 2 * t]  # noqa: E731
    np.testing.assert_allclose(
        paths.x[0, -1], solve_ivp(slope, (0, 1), [1, 0], rtol=1e-11, atol=1e-12).y[:, -1], atol=1e-6
    )


def test_controlled_diffusion_mixes_covariances():
    dynamics = lc.Dynamics([[0]], [0, 0], lc.ControlledDiffusion([1.0, 3.0]))
    x = lc.simulate(lc.Problem(dynamics, steps=10), lambda t, x: jnp.array([0.75, 0.25]), episodes=20_000).x[:, -1]
    assert_moments(np.asarray(x), 0, 3)


def test_too_few_steps_is_said(precision):
    problem = lc.Problem(lc.Dynamics(0, 1, 1), lc.Cost(1, 1e-8), scheme="euler")
    with pytest.raises(ValueError, match="steps=100 is too small"):
        lc.simulate(problem, lc.plan(problem))


def test_real_growth_is_not_blamed_on_the_steps():
    assert ends(lc.Dynamics(20), 1, x0=1)[0, 0] == pytest.approx(1.2**100, rel=1e-4)
    with pytest.raises(FloatingPointError, match="not finite"):
        ends(lc.Dynamics(500), 1, x0=1)


def test_an_equinox_policy_trains_through_simulate():
    class Network(eqx.Module):
        layers: eqx.nn.MLP

        def __call__(self, t, x):
            return self.layers(jnp.append(x, t))

    problem = lc.Problem(lc.Dynamics(1, 1, 0.5), lc.Cost(1, 1, 1), x0=1, steps=20)
    network, optimiser = Network(eqx.nn.MLP(2, 1, 16, 1, jnp.tanh, key=jax.random.key(0))), optax.adam(0.03)

    def loss(network, key):
        return lc.simulate(problem, network, key=key, episodes=128).cost.mean()

    @eqx.filter_jit
    def step(network, state, key):
        gradient = eqx.filter_grad(loss)(network, key)
        with jax.numpy_dtype_promotion("standard"):
            updates, state = optimiser.update(gradient, state)
        return eqx.apply_updates(network, updates), state

    state = optimiser.init(eqx.filter(network, eqx.is_array))
    for key in jax.random.split(jax.random.key(1), 200):
        network, state = step(network, state, key)
    best = lc.simulate(problem, lc.plan(problem), episodes=128).cost.mean()
    assert loss(network, None) < 1.02 * best
