import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlc as lc
from jaxlc.numerics import memory
from jaxlc.numerics.xla import on_cpu

FLOAT, MEBI = np.dtype("float32"), 2**18  # numbers in a MiB


@pytest.fixture(autouse=True)
def spare(monkeypatch):
    monkeypatch.setattr(memory, "_SPARE", collections.deque())
    return memory._SPARE


@pytest.mark.parametrize("shape", [(0, 3), (5,), (1000, 7), (3, 2 * MEBI + 1)])
def test_results_are_aligned_and_writable(shape):
    result = memory.empty_result(shape, FLOAT)
    result[...] = 2
    assert (result.shape, result.dtype, result.sum()) == (shape, FLOAT, 2 * np.prod(shape))
    assert result.size == 0 or result.ctypes.data % 64 == 0


@pytest.mark.parametrize("holder", [lambda x: x[5:9], lambda x: x.T.view(np.uint32), memoryview])
def test_memory_is_used_again_only_when_nothing_refers_to_it(holder, spare):
    first = memory.empty_result((8, MEBI), FLOAT)
    address, held = first.ctypes.data, holder(first)
    del first
    second = memory.empty_result((8, MEBI), FLOAT)
    assert second.ctypes.data != address
    del held
    assert len(spare) == 1
    assert memory.empty_result((MEBI, 8), FLOAT).ctypes.data == address


def test_little_is_kept_and_a_result_of_another_size_frees_it(spare):
    results = [memory.empty_result((size, MEBI), FLOAT) for size in (100, 100, 100, 300)]
    del results[:3]
    assert [len(block) for block in spare] == [100 * 2**20] * 2
    del results
    assert not spare
    memory.empty_result((6, MEBI), FLOAT)
    held = memory.empty_result((10, MEBI), FLOAT)
    assert held.size and not spare


@pytest.mark.skipif(not on_cpu(), reason="only a CPU's results are in host memory")
def test_later_calls_leave_earlier_paths_as_they_were():
    problem = lc.Problem(lc.Dynamics(np.eye(3), np.eye(3), 1.0), lc.Cost(1.0, 1.0))

    def states(seed):
        return lc.simulate(problem, lambda t, x: -x, key=jax.random.key(seed), episodes=5000).x

    holders = [lambda x: x, np.asarray, np.from_dlpack, lambda x: jnp.sort(x, axis=1)]
    held = [holder(states(seed)) for seed, holder in enumerate(holders)]
    addresses = {states(9).unsafe_buffer_pointer() for _ in range(6)}
    assert len(addresses) < 6
    for seed, holder in enumerate(holders):
        np.testing.assert_array_equal(held[seed], holder(states(seed)))
