import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlc as lc


def test_a_table_is_linear_or_held_and_constant_outside():
    times, values, asked = [1, 2, 4], [[0, 1], [2, 1], [0, 5]], np.array([0, 1, 1.5, 2, 3, 9])
    np.testing.assert_allclose(lc.Table(times, values)(asked), [[0, 1], [0, 1], [1, 1], [2, 1], [1, 3], [0, 5]])
    np.testing.assert_allclose(lc.Table(times, values, hold=True)(asked)[:, 0], [0, 0, 0, 2, 2, 0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lc.Table([0, 0], [1, 2]), "times must list at least two times that increase"),
        (lambda: lc.Table([0, 1], [1, 2, 3]), "an entry for each of the 2 times"),
        (lambda: lc.Table([0, 1], [1, np.nan]), "values must be finite"),
        (lambda: lc.Dynamics(np.eye(2), b=lc.Table([0, 1], np.ones((2, 3)))), r"b\(t\) must have shape \(2,\)"),
        (
            lambda: lc.plan(lc.Problem(lc.Dynamics(B=1), lc.Cost(1, lc.Table([0, 0.5001, 0.5002], [1, -1, 1], True)))),
            "R must be positive definite",
        ),
    ],
)
def test_bad_tables_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_plan_of_a_table_is_stored_whole(tmp_path):
    policy = lc.plan(lc.Problem(lc.Dynamics(-1, 1), lc.Cost(1, 1, target=lc.Table([0, 0.3], [0, 1], hold=True))))
    lc.save_policy(tmp_path / "policy", policy)
    assert lc.load_policy(tmp_path / "policy")(0.2, [0.1]) == policy(0.2, [0.1])


def signal(jump, kink, t):
    return 295 + jnp.sin(3 * t) + 0.5 * (t > jump).astype(float) + 40 * jnp.abs(t - kink)


@given(jump=st.floats(0.01, 4.9), kink=st.floats(5.0, 9.99))
def test_a_jump_and_a_kink_are_found_on_a_curve(jump, kink):

    with jax.enable_x64(True):
        b = jax.tree_util.Partial(signal, np.array(jump), np.array(kink))
        breaks = lc.Problem(lc.Dynamics(b=b), horizon=10).timeline.breaks
    np.testing.assert_allclose(breaks, [jump, kink], atol=1e-7)
