import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxlc as lc
from jaxlc.numerics.substitution import on_columns
from jaxlc.numerics.traits import Traits, traits_of
from jaxlc.numerics.xla import on_cpu

W = np.random.default_rng(0).normal(size=(3, 5))


@jax.custom_vjp
def straight_through(x):
    return jnp.tanh(x)


straight_through.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (g,))

rectified = jax.custom_jvp(lambda x: jnp.tanh(jnp.maximum(x, 0)))
rectified.defjvps(lambda tangent, y, x: tangent * y)

FUNCTIONS = {
    "network": lambda x: jnp.asarray(W, float) @ jnp.tanh(x @ jnp.asarray(W, float)),
    "softplus and gelu": lambda x: jax.nn.softplus(x) - jax.nn.gelu(x),
    "waves": lambda x: jnp.sin(3 * x) * jnp.cos(x[0]) + jnp.log(1 + x * x),
    "angles": lambda x: jnp.arctan2(x, x[1]) + jnp.arctan2(0.5, x) + lax.atan2(x, 2.0) + jnp.arctan(x),
    "radial": lambda x: jnp.asarray(W, float) @ jnp.exp(-((x[None] - jnp.asarray(W.T, float)) ** 2).sum(1) / 4),
    "norms": lambda x: x * jnp.linalg.norm(x[:, None] - jnp.asarray(W, float), axis=0).mean(),
    "loop": lambda x: lax.scan(lambda y, _: (jnp.tanh(y) + x, None), x, length=3)[0],
    "branch": lambda x: lax.cond(x[0] > 0, jnp.tanh, jnp.cos, x),
    "own derivative": straight_through,
    "rectified": rectified,
    "rematerialised": jax.checkpoint(jnp.sin),
    "single precision": lambda x: jnp.tanh(jnp.sin(x.astype("float32"))).astype(float),
    "complex": lambda x: jnp.sin(lax.complex(x, x)).real,
    "integers": lambda x: x * ((x > 0).astype(int) @ jnp.ones((3, 3), int)).astype(float),
    "random": lambda x: x + jnp.tanh(jax.random.normal(jax.random.key(0), (3,))),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_are_the_functions_own(name, precision):
    x = jnp.asarray(np.random.default_rng(1).normal(size=(3, 40)), float)
    found, exact = (
        jax.jit(lambda x: on_columns(FUNCTIONS[name], x, Traits(plain=True)))(x),
        jax.vmap(FUNCTIONS[name], 1, 1)(x),
    )
    tolerance = 40 * jnp.finfo("float32" if name == "single precision" else precision).eps
    np.testing.assert_allclose(found, exact, rtol=0, atol=tolerance * float(jnp.abs(exact).max()))


@pytest.mark.skipif(not on_cpu(), reason="only a CPU's steps are replaced")
@pytest.mark.parametrize("name", ["network", "loop", "own derivative", "rectified"])
@pytest.mark.parametrize("nested", [False, True])
def test_tanh_is_replaced_inside_calls_unless_nested(name, nested):
    function = jax.jit(FUNCTIONS[name])
    program = jax.jit(lambda x: on_columns(function, x, Traits(nested=nested))).lower(jnp.ones((3, 40)))
    assert ("stablehlo.tanh" in program.as_text()) == nested


def test_a_policy_has_its_second_derivative_even_after_a_plain_call(x64):
    problem = lc.Problem(lc.Dynamics(np.eye(3), np.eye(3), 1.0), lc.Cost(1.0, 1.0), steps=5)

    def cost(scale):
        return lc.simulate(problem, lambda t, x: jnp.arctan(scale * x) + jnp.log(1 + x * x), episodes=32).cost.mean()

    differences = float(cost(1.001) - 2 * cost(1.0) + cost(0.999)) / 1e-6
    assert float(jax.grad(jax.grad(cost))(1.0)) == pytest.approx(differences, rel=1e-5)


@pytest.mark.filterwarnings("error")
def test_a_function_that_switches_to_float64_keeps_its_digits():
    def excess(x):
        with jax.enable_x64(True):
            y = x.astype("float64")
            return lax.sub(lax.log1p(y), y).astype("float32")

    x = np.full((3, 40), 2.0**-20, np.float32)
    np.testing.assert_allclose(jax.jit(lambda x: on_columns(excess, x, Traits()))(x), -(2.0**-41), rtol=1e-5)


def test_a_function_is_left_alone_while_it_is_debugged():
    x = jnp.linspace(-1, 1, 120).reshape(3, 40)
    with jax.disable_jit(), jax.debug_nans():
        for function in FUNCTIONS["radial"], FUNCTIONS["softplus and gelu"]:
            np.testing.assert_allclose(on_columns(function, x, Traits()), jax.vmap(function, 1, 1)(x), atol=1e-6)


@pytest.mark.parametrize("n", [2, 5, 16])
def test_a_short_sort_orders_ties_and_nan_as_numpy_does(n, precision):
    x = np.random.default_rng(n).choice([-np.inf, -1, -0.0, 0.0, 0.5, 2, np.inf, np.nan], (n, 200)).astype(precision)
    found, exact = jax.jit(lambda x: on_columns(jnp.sort, x, Traits()))(x), np.sort(x, axis=0, kind="stable")
    np.testing.assert_array_equal(found, exact)
    np.testing.assert_array_equal(np.signbit(found), np.signbit(exact))


def test_traits():
    def traits(function, size=3):
        return traits_of(jax.make_jaxpr(function)(jnp.ones(size)).jaxpr)

    narrow, broad, heavy = (jnp.ones(shape) for shape in ((5, 3), (64, 3), (256, 256)))
    assert traits(lambda x: jax.nn.relu(narrow @ jnp.tanh(x) + 1)) == Traits(plain=True)
    assert traits(jax.jit(FUNCTIONS["loop"])) == Traits(loops=True)
    assert traits(jax.jit(lambda x: jnp.sin(broad @ x))) == Traits(broad=True)
    assert traits(lambda x: x @ heavy, 256) == Traits(broad=True, heavy=True, plain=True)


@pytest.mark.parametrize(("hidden", "episodes"), [(8, 50), (8, 5000), (64, 5000), (256, 3000)])
def test_a_saturated_network_stays_in_its_box_and_plays_its_own_actions(hidden, episodes):
    rng = np.random.default_rng(2)
    first, last = (rng.normal(size=shape).astype("float32") for shape in ((3, hidden), (hidden, 3)))
    mixer = np.roll(np.eye(hidden, dtype="float32"), 1, 0)
    problem = lc.Problem(lc.Dynamics(np.eye(3), np.eye(3), 2.0), lc.Cost(1.0, 1.0, penalty=lc.penalties.Box(-1, 1)))

    def actions(xp, x):
        return xp.tanh(3 * xp.sin(x @ first) @ mixer @ last)

    paths = lc.simulate(problem, lambda t, x: actions(jnp, x), episodes=episodes)
    assert np.isfinite(paths.cost).all()
    np.testing.assert_allclose(paths.a[-200:], actions(np, np.asarray(paths.x, float)[-200:, :-1]), atol=3e-4)
