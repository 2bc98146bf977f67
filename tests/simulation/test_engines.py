"""Both engines must draw the statistics that the paths themselves give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxlc as lc
from jaxlc.numerics.random import Stream
from jaxlc.simulation.collapsed_engine import collapsed_statistics
from jaxlc.simulation.gains import Gains
from jaxlc.simulation.path_engine import path_statistics
from jaxlc.simulation.scheme import discretise
from jaxlc.simulation.statistics import Mismatch

A, B = np.array([[0.3, 1.0, 0.0], [-0.5, 0.2, 0.4], [0.1, 0.0, -0.3]]), np.array([[1.0, 0.0], [0.5, 1.0], [0.0, 0.3]])
K = np.random.default_rng(0).normal(size=(6, 2, 4))
CASES = {
    "plain": ({"sigma": 1.0}, {}, Gains(K[..., :3])),
    "singular": ({"sigma": [[0.0], [1.0], [1.0]]}, {"x0": [0.0, -2.0, 0.5]}, Gains(K[..., :3])),
    "everything": (
        {"sigma": np.tril(np.ones((3, 3))), "b": lambda t: jnp.array([t, 1.0, 0.0])},
        {"x0": lc.Gaussian([1.0, 0.0, 0.0], [1.0, 0.0, 0.5]), "scheme": "exact"},
        Gains(K, np.array([[[0.7, 0.0], [0.2, 0.5]]])),
    ),
}


def schemes(name):
    dynamics, settings, gains = CASES[name]
    problem = lc.Problem(lc.Dynamics(A, B, **dynamics), steps=6, **{"scheme": "euler"} | settings)
    truth = discretise(problem)
    return truth, Mismatch.of(truth, discretise(problem.with_drift(A + 0.3, 0.5 * B))), gains


@pytest.mark.parametrize("name", CASES)
def test_collapsed_and_paths_agree_in_law(name):
    @jax.jit
    def draw(batch):
        truth, mismatch, gains = schemes(name)
        streams = jax.vmap(Stream.of)(jax.random.split(jax.random.key(0), 4000))
        return (
            jax.vmap(lambda s: collapsed_statistics(truth, gains, mismatch, s.branch(0), batch.astype(float)))(streams),
            jax.vmap(lambda s: path_statistics(truth, gains, mismatch, None, s.branch(1), (0, batch), 8))(streams),
        )

    def features(statistics):
        gram, cross = (np.asarray(part, float) for part in statistics)
        fit = np.linalg.solve(gram + 0.01 * np.eye(5), cross)
        return np.hstack([part.reshape(len(gram), -1) for part in (gram, cross, fit, np.linalg.eigvalsh(gram)[:, -2:])])

    for batch in 1, 2, 5, 9, 40:
        collapsed, paths = map(features, draw(np.uint32(batch)))
        assert stats.ks_2samp(collapsed, paths).pvalue.min() > 1e-4, batch


@pytest.mark.parametrize("tile", [4, 16])
def test_path_engine_sums_the_simulated_paths(tile, x64):
    problem = lc.Problem(
        lc.Dynamics(A, B, 1.0, [1, 0, 0], lc.CompoundPoisson(3, lc.marks.Uniform(0, 1))), steps=6, scheme="euler"
    )
    paths = lc.simulate(problem, lc.AffinePolicy(K[0, :, :3], K[0, :, 3]), key=jax.random.key(5), episodes=21)
    z = np.concatenate([paths.x[:, :-1], paths.a], axis=-1).reshape(-1, 5)
    residual = np.diff(paths.x, axis=1).reshape(-1, 3) - (z @ np.hstack([2 * A, -B]).T + [1, 0, 0]) / 6
    truth = discretise(problem)
    mismatch = Mismatch.of(truth, discretise(problem.with_drift(2 * A, -B)))
    stream, span = Stream.of(jax.random.key(5)), (0, np.uint32(21))
    gram, cross = path_statistics(truth, Gains(K[:1]), mismatch, None, stream, span, tile)
    np.testing.assert_allclose(gram, z.T @ z / 6, rtol=1e-10)
    np.testing.assert_allclose(cross, z.T @ residual, rtol=1e-10)


def test_a_huge_phase_needs_no_more_memory_and_repeats_no_noise():
    def program(batch):
        learner = lc.Learner(0.0, 1.0, schedule=lc.schedules.Constant(batch), exploration=lc.exploration.Greedy())
        problem = lc.Problem(lc.Dynamics(0.0, 1.0, 1.0), lc.Cost(1, 1), steps=1000)
        return jax.jit(lambda key: lc.learn(problem, learner, episodes=batch, key=key, engine="paths"))

    small, huge = (program(batch).lower(jax.random.key(0)).compile() for batch in (2**10, 2**20))
    assert huge.memory_analysis().temp_size_in_bytes <= small.memory_analysis().temp_size_in_bytes < 2**24
    # Episode and step are separate 32-bit counters, so episodes 2^32 / steps apart share nothing.
    stream = Stream.of(jax.random.key(0))
    episodes = np.array([0, 2**20, 2**32 // 1000, 2**31 - 1], np.uint32)
    words = np.stack(stream.words(episodes[:, None], np.arange(1000)[None]), axis=-1)
    assert len(np.unique(words.reshape(-1, 2), axis=0)) == 4000
