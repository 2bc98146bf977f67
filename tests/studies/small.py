"""A small study, whose program all the tests of studies share."""

import contextlib

import jax
import numpy as np

import jaxlc as lc
from jaxlc.studies.result import FIELDS

A = np.array([[0.3, 0.2], [-0.1, 0.4]])
LEARNER = lc.gls(np.zeros((2, 2)), [0.5, 0.5])
KEY = np.array([0, 7], np.uint32)


def problem(A=A, sigma=1.0, R=0.5, **cost):
    return lc.Problem(lc.Dynamics(A, [1.0, 0.3], sigma), lc.Cost(Q=1.0, R=R, **cost), 1.0, [1.0, 0.0], steps=10)


def study(problem=problem(), learner=LEARNER, **options):  # noqa: B008
    with jax.enable_x64(True):
        return lc.study(problem, learner, **{"episodes": 60, "runs": 20, "key": KEY, "chunk": 4} | options)


def assert_same_runs(first, second, runs=slice(None), rtol=0.0):
    assert first.course == second.course
    for name in FIELDS:
        one, other = (np.asarray(getattr(result, name)) for result in (first, second))
        one, other = (one[runs], other[runs]) if one.ndim else (one, other)
        assert one.dtype == other.dtype, name
        np.testing.assert_allclose(one, other, rtol=rtol, atol=rtol, err_msg=name)


@contextlib.contextmanager
def counting(event="/jax/core/compile/backend_compile_duration"):
    """A list that gains an entry for each compilation."""
    seen = []

    def listen(name, seconds, **details):
        if name == event:
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
