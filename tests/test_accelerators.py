"""Programs as they are laid out for a GPU: they lower for CUDA, avoid TF32, and compute what the CPU's layout does."""

import re

import jax
import numpy as np
import pytest

import jaxlc as lc
from jaxlc.numerics.dense import apply, matmul
from tests.paper import A0, B0, JUMPS, paper

gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    def switch():
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        jax.clear_caches()

    yield switch
    jax.clear_caches()


def runs(problem, learner, engine="auto"):
    return jax.jit(jax.vmap(lambda key: lc.learn(problem, learner, episodes=252, key=key, engine=engine).regret))


def test_programs_lower_for_cuda_with_no_tf32_and_no_host_callback(as_if_on_a_gpu):
    as_if_on_a_gpu()
    large = lc.Problem(lc.Dynamics(np.eye(40), 1.0, np.eye(40)), lc.Cost(1, 1, 1), scheme="exact")
    boxed = lc.Problem(paper(JUMPS).dynamics, lc.Cost(1, 1, penalty=lc.penalties.Box(-1, 1)))
    for problem, learner in [
        (paper(), lc.Learner(A0, B0)),
        (paper(lc.CompoundPoisson(1, lc.marks.Laplace())), lc.Learner(A0, B0, estimator=lc.estimators.JumpRobust())),
        (large, lc.Learner(0, 1, estimator=lc.estimators.Lasso(), schedule=lc.schedules.Constant(252))),
        (boxed, lc.gls(A0, B0)),
    ]:
        keys = jax.random.split(jax.random.key(0), 4)
        text = runs(problem, learner).trace(keys).lower(lowering_platforms=("cuda",)).as_text()
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert products and all("HIGHEST" in product for product in products)
        assert "callback" not in text and "lapack" not in text


def test_the_accelerator_layout_computes_the_same(as_if_on_a_gpu):
    keys = jax.random.split(jax.random.key(0), 3)
    expected = runs(paper(JUMPS, steps=20), lc.gls(A0, B0, m0=36))(keys)
    as_if_on_a_gpu()
    np.testing.assert_allclose(runs(paper(JUMPS, steps=20), lc.gls(A0, B0, m0=36))(keys), expected, rtol=1e-3)


@gpu
@pytest.mark.parametrize("product", [matmul, apply])
def test_float32_products_keep_their_digits(product):
    values = np.full((256, 256), 1.0001, np.float32)
    np.testing.assert_array_equal(jax.jit(product)(np.eye(256, dtype=np.float32), values), values)


@gpu
@pytest.mark.parametrize("engine", ["paths", "collapsed"])
def test_a_gpu_agrees_with_the_cpu(engine, x64):
    keys = jax.random.split(jax.random.key(0), 8)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = runs(paper(), lc.gls(A0, B0), engine)(jax.device_put(keys, jax.devices("cpu")[0]))
    np.testing.assert_allclose(runs(paper(), lc.gls(A0, B0), engine)(keys), expected, rtol=1e-6)
