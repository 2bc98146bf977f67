import os

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=15, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=os.environ.get("JAXLC_TEST_LEAKS") == "1")
def tracer_leaks(monkeypatch):
    """Check for leaked tracers, until a test reaches diffrax: its run-time checks hold on to their callers' frames."""
    import diffrax

    solve = diffrax.diffeqsolve

    def unchecked(*args, **kwargs):
        jax.config.update("jax_check_tracer_leaks", False)
        return solve(*args, **kwargs)

    monkeypatch.setattr(diffrax, "diffeqsolve", unchecked)
    jax.config.update("jax_check_tracer_leaks", True)


@pytest.fixture
def x64():
    """Run the test in float64."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["float32", "float64"])
def precision(request):
    """Run the test once in each precision."""
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture(autouse=True, scope="module")
def compiled_programs():
    """Drop each file's compiled programs. Each holds memory maps, and Linux gives a process only 65,530 by default."""
    yield
    jax.clear_caches()
