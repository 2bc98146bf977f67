"""phi and the advantage, against cvxpy."""

import functools

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlc as lc
from jaxlc.model import penalties as P
from jaxlc.model.functions import replace
from jaxlc.model.hamiltonian import advantage, best_action
from jaxlc.model.penalties.proximal import minimise
from jaxlc.model.solvers import descend
from jaxlc.numerics.dense import apply

K, M = 3, 6
Q = np.array([0.5, 0.3, 0.2])
WEIGHTS, LOW, HIGH = np.array([0.3, 0.0, 1.0]), np.array([-1.0, 0.1, -np.inf]), np.array([0.4, 2.0, 0.5])
NORMAL = np.array([1.0, 2.0, -1.0])
HALF_SPACE = P.ConvexSet(lambda a: a - NORMAL * jnp.maximum(jnp.sum(NORMAL * a) - 0.5, 0.0) / 6)
OWN_L1 = P.Custom(lambda a: 0.4 * jnp.abs(a).sum(), lambda v, step: v - jnp.clip(v, -0.4 * step, 0.4 * step))


def simplex(a):
    return [a >= 0, cp.sum(a) == 1]


# Each penalty, and the same in cvxpy: a function of the action that gives the objective and the constraints.
PARTS = {
    "L1": (P.L1(WEIGHTS), lambda a: (WEIGHTS @ cp.abs(a), [])),
    "L2": (P.L2(0.8), lambda a: (0.8 * cp.norm(a), [])),
    "SquaredL1": (P.SquaredL1(0.3), lambda a: (0.3 * cp.square(cp.norm1(a)), [])),
    "Box": (P.Box(LOW, HIGH), lambda a: (0, [a[:2] >= LOW[:2], a <= HIGH])),
    "Cube": (P.Box(-0.7, 0.7), lambda a: (0, [cp.abs(a) <= 0.7])),
    "Ball": (P.Ball(0.8), lambda a: (0, [cp.norm(a) <= 0.8])),
    "Simplex": (P.Simplex(), lambda a: (0, simplex(a))),
    "Entropy": (P.Entropy(0.3), lambda a: (-0.3 * cp.sum(cp.entr(a)), simplex(a))),
    "KL": (P.RelativeEntropy(0.3, Q), lambda a: (0.3 * cp.sum(cp.rel_entr(a, Q)), simplex(a))),
    "Hellinger": (P.SquaredHellinger(0.3, Q), lambda a: (0.6 * (1 - np.sqrt(Q) @ cp.sqrt(a)), simplex(a))),
    "Reverse": (P.ReverseRelativeEntropy(0.3, Q), lambda a: (0.3 * Q @ (np.log(Q) - cp.log(a)), simplex(a))),
    "Neyman": (P.NeymanChiSquared(0.3, Q), lambda a: (0.3 * (Q**2 @ cp.inv_pos(a) - 1), simplex(a))),
    "Set": (HALF_SPACE, lambda a: (0, [NORMAL @ a <= 0.5])),
    "Custom": (OWN_L1, lambda a: (0.4 * cp.norm1(a), [])),
}
COMMON = ["L1+Box", "L2+Ball", "SquaredL1", "Entropy"]
SUMS = ["L1+L2+Cube+Ball", "SquaredL1+Box", "Simplex+L1", "KL+Box", "Hellinger", "Reverse+Neyman", "Set", "Custom+Box"]
RARE = ["L1+L2", "L1+Ball", "Box+Ball", "L2+Box", "SquaredL1+L2", "Simplex+Box", "Simplex+Ball", "Entropy+Box"]
RARE += ["Entropy+KL", "Entropy+L2", "Reverse", "Neyman+Box", "Custom", "Set+Cube", "Set+Custom+Ball", "Set+Entropy"]


def rotated(*eigenvalues):
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((K, K)))[0]
    return basis @ np.diag(eigenvalues) @ basis.T


CURVATURES = [0.5 * np.eye(K), np.diag([0.1, 1.0, 4.0]), rotated(0.3, 1.0, 2.0), rotated(1e-3, 0.5, 10.0)]


def test_rounding_does_not_keep_a_descent_going():
    """Among so many prices, some leave an action swinging between neighbouring floats."""
    R, terms = jnp.array([[0.3, 0.15], [0.15, 0.3]]), P.Ball(1.0).terms()
    price, steps = 0.3 * np.random.default_rng(0).standard_normal((2, 2**18), np.float32), []

    def gradient(a):
        jax.debug.callback(lambda: steps.append(1))
        return price + apply(R, a)

    prox, metric = functools.partial(minimise, terms), jnp.full((1, 1), 0.45)
    a = jax.jit(lambda: descend(gradient, prox, jnp.zeros_like(price), metric, adaptive=False, steps=300))()
    np.testing.assert_allclose(a, prox(price + R @ a - metric * a, metric), atol=2e-6)
    jax.effects_barrier()
    assert len(steps) < 60


def penalty_of(name):
    return P.Sum(*(PARTS[part][0] for part in name.split("+")))


def reference(name, R, price, smooth=lambda a: 0):
    """cvxpy's minimisers [k, m] and minima [m]."""
    a, c = cp.Variable(K), cp.Parameter(K)
    parts = [PARTS[part][1](a) for part in name.split("+")]
    objective = c @ a + cp.quad_form(a, cp.psd_wrap(R)) / 2 + smooth(a) + sum(part[0] for part in parts)
    program = cp.Problem(cp.Minimize(objective), [constraint for part in parts for constraint in part[1]])
    found = []
    for c.value in price.T:
        program.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
        found.append([*a.value, program.solution.opt_val])
    return np.array(found).T[:K], np.array(found).T[K]


@jax.jit
def solved(cost, price):
    x = jnp.ones((1, price.shape[1]))
    a = best_action(cost, 0.0, x, price)
    return a, (price * a).sum(0) + cost.rate(0.0, x, a)


def assert_exact(name, R, price, running=None, smooth=lambda a: 0):
    a, least = solved(lc.Cost(R=R, penalty=penalty_of(name), running=running).sized(1, K), price)
    expected, minimum = reference(name, R, price, smooth)
    single = a.dtype == jnp.float32
    np.testing.assert_allclose(least, minimum, rtol=3e-5 if single else 1e-7, atol=3e-5 if single else 1e-7)
    np.testing.assert_allclose(
        a, expected, atol=2e-3 if single else 3e-4, rtol=5e-3 if single else 1e-5
    )  # 4 eps cond R
    return np.asarray(a), expected


def prices(seed=0):
    return np.random.default_rng(seed).standard_normal((K, M)) * np.array([0.1, 0.5, 1, 2, 5, 50])


def check_every_curvature(name):
    divergence = penalty_of(name).terms().divergences
    for R in CURVATURES + ([np.zeros((K, K)), rotated(0.0, 0.0, 2.0)] if divergence else []):
        a, expected = assert_exact(name, R, prices())
        if not divergence:
            assert np.all(a[np.abs(expected) < 1e-9] == 0)


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
class TestAgainstCvxpy:
    @pytest.mark.parametrize("name", COMMON)
    def test_common_penalties(self, name, precision):
        check_every_curvature(name)

    @pytest.mark.parametrize("name", SUMS)
    def test_sums(self, name):
        check_every_curvature(name)

    @pytest.mark.slow
    @pytest.mark.parametrize("name", RARE + SUMS)
    def test_every_sum(self, name, precision):
        check_every_curvature(name)

    @given(st.sampled_from(COMMON), st.integers(0, 2**16), st.floats(0, 3))
    def test_random_problems(self, name, seed, decades):
        basis = np.linalg.qr(np.random.default_rng(seed).standard_normal((K, K)))[0]
        with jax.enable_x64(True):
            assert_exact(name, basis @ np.diag(np.logspace(-decades, 0.3, K)) @ basis.T, prices(seed))

    def test_a_nearly_singular_curvature(self, x64):
        assert_exact("L1+Cube", rotated(1e-8, 1e-4, 1.0), prices())

    def test_running_supplies_the_curvature(self, precision):
        def running(t, x, a):
            return jnp.sum(jnp.exp(a) + a**2 / 4) + jnp.sum(a) ** 4 * x[0]

        def smooth(a):
            return cp.sum(cp.exp(a) + a**2 / 4) + cp.power(cp.sum(a), 4)

        assert_exact("L1+Box", np.zeros((K, K)), prices(), running, smooth)


def test_a_box_with_coupled_actions_is_not_a_clip(precision):
    cost = lc.Cost(R=[[2, 1], [1, 2]], penalty=P.Box(-1, 1)).sized(1, 2)
    a = best_action(cost, 0.0, jnp.zeros((1, 1)), jnp.array([[-6.0], [0.0]]))[:, 0]
    assert a[0] == 1
    assert a[1] == pytest.approx(-0.5, abs=8 * float(np.finfo(precision).eps))


def test_a_tiny_entropy_with_a_huge_price():
    a, cost = solved(lc.Cost(penalty=P.Entropy(3e-7)).sized(1, 2), jnp.array([[-1000.0], [0.0]]))
    assert a[:, 0].tolist() == [1, 0]
    assert cost[0] == -1000


def test_a_tiny_entropy_in_a_box_stays_on_the_simplex():
    cost = lc.Cost(penalty=P.Entropy(3e-7) + P.Box(0, 0.7)).sized(1, 2)
    np.testing.assert_allclose(solved(cost, jnp.array([[-1000.0], [0.0]]))[0][:, 0], [0.7, 0.3], atol=1e-6)


def test_one_action_has_a_closed_form():
    penalty = P.L1(0.1) + P.L2(0.2) + P.SquaredL1(0.25) + P.Ball(2.0) + P.Box(-1, 5)
    a = solved(lc.Cost(R=0.5, penalty=penalty).sized(1, 1), jnp.array([[0.25, 0.8, 9, -9]]))[0]
    np.testing.assert_allclose(a[0], [0, -0.5, -1, 2], rtol=1e-6)


def test_cross_terms_and_a_linear_running_cost_shift_the_price():
    N, x = np.array([[0.2, -0.1, 0.4]]), np.linspace(-1, 1, M)[None]
    cost = lc.Cost(N=N, target=0.5, running=lambda t, x, a: t * x[0] ** 2 * a[1], penalty=P.Entropy(0.3)).sized(1, K)
    logits = -(prices() + N.T * (x - 0.5) + 2 * x**2 * np.array([[0], [1], [0]])) / 0.3
    np.testing.assert_allclose(best_action(cost, 2.0, x, prices()), jax.nn.softmax(logits, axis=0), atol=1e-5)


def test_a_curvature_that_varies_or_is_swapped_is_read_afresh():
    R = CURVATURES[2]
    expected = reference("L1+Box", R, prices())[0]
    diagonal = lc.Cost(R=1.0, penalty=penalty_of("L1+Box")).sized(1, K)
    varying = lc.Cost(R=lambda t: jnp.eye(K) + t * (R - np.eye(K)), penalty=penalty_of("L1+Box")).sized(1, K)
    np.testing.assert_allclose(solved(replace(diagonal, R=R), prices())[0], expected, atol=1e-4)
    np.testing.assert_allclose(best_action(varying, 1.0, np.zeros((1, M)), prices()), expected, atol=1e-4)


def test_derivatives_match_differences(x64):
    def total(scale):
        cost = lc.Cost(R=scale * CURVATURES[2], penalty=P.L1(0.2 * scale**2) + P.Box(-1, 1)).sized(1, K)
        return jnp.sin(best_action(cost, 0.0, jnp.zeros((1, M)), prices())).sum()

    both = jax.jit(jax.value_and_grad(total))
    np.testing.assert_allclose(both(1.0)[1], (both(1 + 1e-6)[0] - both(1 - 1e-6)[0]) / 2e-6, rtol=1e-6)


@jax.jit
def advantage_of_mispricing(cost, price, error):
    x = jnp.zeros((1, M))
    a, best = jnp.split(best_action(cost, 0.0, jnp.tile(x, 2), jnp.hstack([price + error, price])), 2, axis=1)
    direct = (price * (a - best)).sum(0) + cost.rate(0.0, x, a) - cost.rate(0.0, x, best)
    return advantage(cost, 0.0, x, a, price), direct


@pytest.mark.parametrize("name", ["L1+L2+Cube+Ball", "SquaredL1", "Entropy"])
def test_the_advantage_keeps_its_digits(name):
    cost, error = lc.Cost(R=0.0 if name == "Entropy" else 0.5, penalty=penalty_of(name)).sized(1, K), prices(1) / 50
    with jax.enable_x64(True):
        large, small = (advantage_of_mispricing(cost, prices(), size * error) for size in (100.0, 0.01))
        np.testing.assert_allclose(*large, rtol=1e-9, atol=1e-12)
        exact = np.asarray(small[1])
    single = np.asarray(advantage_of_mispricing(cost, prices(), 0.01 * error)[0])
    assert 0 < exact.sum() < 1e-5
    assert np.all(single >= 0)
    assert single.sum() == pytest.approx(exact.sum(), rel=0.02)


def test_the_advantage_of_a_forbidden_action_is_infinite():
    cost, zero = lc.Cost(R=1.0, penalty=P.Box(-1, 1)).sized(1, 1), jnp.zeros((1, 2))
    assert advantage(cost, 0.0, zero, jnp.array([[1.0, 1.01]]), zero).tolist() == [0.5, np.inf]
