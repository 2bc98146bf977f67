import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxlc as lc
from jaxlc.numerics.substitution import on_columns
from jaxlc.numerics.tracing import Traits, traits_of
from jaxlc.numerics.xla import on_cpu

W = np.random.default_rng(0).normal(size=(3, 5))


@jax.custom_vjp
def straight_through(x):
    return jnp.tanh(x)


straight_through.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (g,))

FUNCTIONS = {
    "network": lambda x: jnp.asarray(W, float) @ jnp.tanh(x @ jnp.asarray(W, float)),
    "softplus and gelu": lambda x: jax.nn.softplus(x) - jax.nn.gelu(x),
    "waves": lambda x: jnp.sin(3 * x) * jnp.cos(x[0]) + jnp.log(1 + x * x),
    "angles": lambda x: jnp.arctan2(x, x[1]) + jnp.arctan2(0.5, x) + lax.atan2(x, 2.0) + jnp.arctan(x),
    "radial": lambda x: jnp.asarray(W, float) @ jnp.exp(-((x[None] - jnp.asarray(W.T, float)) ** 2).sum(1) / 4),
    "norms": lambda x: x * jnp.linalg.norm(x[:, None] - jnp.asarray(W, float), axis=0).mean(),
    "loop": lambda x: lax.scan(lambda y, _: (jnp.sin(y) + x, None), x, length=3)[0],
    "branch": lambda x: lax.cond(x[0] > 0, jnp.tanh, jnp.cos, x),
    "own derivative": straight_through,
    "rematerialised": jax.checkpoint(jnp.sin),
    "complex": lambda x: jnp.sin(lax.complex(x, x)).real,
    "integers": lambda x: x * ((x > 0).astype(int) @ jnp.ones((3, 3), int)).astype(float),
    "random": lambda x: x + jnp.tanh(jax.random.normal(jax.random.key(0), (3,))),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_derivatives_are_the_functions_own(name, precision):
    x = jnp.asarray(np.random.default_rng(1).normal(size=(2, 3, 40)), float)

    def results(mapped):
        return jax.jit(jax.vmap(lambda x: (mapped(x), jax.grad(lambda x: (mapped(x) ** 2).sum())(x))))(x)

    found = results(lambda x: on_columns(FUNCTIONS[name], x, Traits()))
    tolerance = 100 * jnp.finfo(precision).eps
    for ours, theirs in zip(found, results(jax.vmap(FUNCTIONS[name], 1, 1))):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * float(jnp.abs(theirs).max()))


@pytest.mark.skipif(not on_cpu(), reason="only a CPU's steps are replaced")
@pytest.mark.parametrize("nested", [False, True])
def test_tanh_is_replaced_inside_calls_unless_nested(nested):
    program = jax.jit(lambda x: on_columns(jax.jit(jax.nn.gelu), x, Traits(nested=nested))).lower(jnp.ones((3, 40)))
    assert ("stablehlo.tanh" in program.as_text()) == nested


def test_traits():
    def traits(function):
        return traits_of(jax.make_jaxpr(function)(jnp.ones(3)).jaxpr)

    assert traits(FUNCTIONS["network"]) == Traits()
    assert traits(jax.jit(FUNCTIONS["loop"])) == Traits(loops=True)
    assert traits(jax.jit(lambda x: jnp.ones((64, 3)) @ x)) == Traits(broad=True)


@pytest.mark.parametrize(("hidden", "episodes"), [(8, 50), (8, 5000), (64, 5000)])
def test_a_saturated_network_stays_in_its_box_and_plays_its_own_actions(hidden, episodes):
    rng = np.random.default_rng(2)
    first, last = (rng.normal(size=shape).astype("float32") for shape in ((3, hidden), (hidden, 3)))
    problem = lc.Problem(lc.Dynamics(np.eye(3), np.eye(3), 2.0), lc.Cost(1.0, 1.0, penalty=lc.penalties.Box(-1, 1)))
    paths = lc.simulate(problem, lambda t, x: jnp.tanh(3 * jnp.sin(x @ first) @ last), episodes=episodes)
    assert np.isfinite(paths.cost).all()
    np.testing.assert_allclose(
        paths.a, np.tanh(3 * np.sin(np.asarray(paths.x, float)[:, :-1] @ first) @ last), atol=3e-4
    )
