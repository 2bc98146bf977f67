from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxlc as lc

STORED = Path(__file__).with_name("policies")


def problem(**cost):
    dynamics = lc.Dynamics(0.5, 1, 0.5, b=0.2, jumps=lc.CompoundPoisson(1, lc.marks.Normal(0.1, 0.2)))
    return lc.Problem(dynamics, lc.Cost(1, 1, **cost), x0=1, steps=10)


def test_policies_come_back_the_same(tmp_path):
    x = np.linspace(-3, 3, 7)[:, None]
    for policy in lc.plan(problem()), lc.AffinePolicy(np.ones((2, 1, 1)), 1.0, times=[0, 1]):
        lc.save_policy(tmp_path / "policy.npz", policy)
        np.testing.assert_array_equal(lc.load_policy(tmp_path / "policy.npz")(0.3, x), policy(0.3, x))


def test_a_problem_with_functions_is_passed_back(tmp_path):
    smooth = problem(terminal=lambda x: jnp.sqrt(1 + x @ x), penalty=lc.penalties.L1(0.2) + lc.penalties.Box(-1, 1))
    policy = lc.plan(smooth)
    lc.save_policy(tmp_path / "policy", policy)
    with pytest.raises(ValueError, match="pass it as problem="):
        lc.load_policy(tmp_path / "policy")
    loaded = lc.load_policy(tmp_path / "policy", smooth)
    assert (loaded.value, loaded(0.5, [0.7])) == (policy.value, policy(0.5, [0.7]))


def test_other_files_are_neither_read_nor_replaced(tmp_path):
    policy = lc.AffinePolicy([1.0, 2.0])
    np.savez(tmp_path / "data.npz", x=np.ones(3))
    (tmp_path / "notes.txt").write_text("mine")
    for path in tmp_path.iterdir():
        before = path.read_bytes()
        with pytest.raises(ValueError, match="not a policy"):
            lc.load_policy(path)
        with pytest.raises(FileExistsError):
            lc.save_policy(path, policy)
        assert path.read_bytes() == before
    with pytest.raises(TypeError, match="your own functions"):
        lc.save_policy(tmp_path / "new", lc.AffinePolicy(lambda t: jnp.array([[t]])))


@pytest.mark.parametrize("name", ["lq", "grid", "neural"])
def test_version_1_files_still_open(name):
    """Each is a plan of the LQ `problem()`, so it must act as a fresh Riccati solution does."""
    stored, exact, x = lc.load_policy(STORED / f"{name}.npz"), lc.plan(problem()), np.array([[0.5], [1.5]])
    np.testing.assert_allclose(stored(0.4, x), exact(0.4, x), rtol=0.02)
    assert stored.value == pytest.approx(float(exact.value), rel=0.01)
