"""The benchmarks' quick modes check that jaxlc and its baselines compute the same thing. Nothing here is timed."""

import subprocess
import sys
from pathlib import Path

import pytest

SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("certificate", "neural", "scaling")]


@pytest.mark.parametrize("name", ["suite", "convex", "identification", "ordinary", *SLOW])
def test_quick_mode_agrees(name):
    command = [sys.executable, "-m", f"benchmarks.{name}", "--quick"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
