"""Reductions over rows, which take another route at each size."""

import jax
import numpy as np
import pytest

import jaxlc as lc
from jaxlc.model.columns import largest, total
from jaxlc.model.hamiltonian import best_action
from jaxlc.numerics.dense import inner


@pytest.mark.parametrize("rows", [3, 12, 40])
def test_reductions_equal_numpys(rows, x64):
    a, b = np.random.default_rng(rows).normal(size=(2, rows, rows, 5))
    found = jax.jit(lambda a, b: (total(a), largest(a), inner(a, b)))(a, b)
    for ours, theirs in zip(found, (a.sum(0)[None], a.max(0)[None], (a * b).sum(1))):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)
    slope = jax.jit(jax.grad(lambda a: (total(a) * b[:1]).sum() + inner(a, b).sum()))(a)
    np.testing.assert_allclose(slope, b[:1] + b, atol=1e-12)


@pytest.mark.parametrize("k", [3, 12])
def test_the_best_action_on_a_simplex_is_the_projection_by_sorting(k, x64):
    point = np.random.default_rng(k).normal(size=(k, 20))
    cost = lc.Cost(R=1.0, penalty=lc.penalties.Simplex()).sized(1, k)
    level = ((np.cumsum(np.sort(point, 0)[::-1], 0) - 1) / np.arange(1, k + 1)[:, None]).max(0)
    found = best_action(cost, 0.0, np.zeros((1, 20)), -point)
    np.testing.assert_allclose(found, np.maximum(point - level, 0), atol=1e-9)
