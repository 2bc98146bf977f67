"""The command as a whole process, figure included, against a NumPy script that makes the same study and figure."""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.baselines.lq import CORES
from benchmarks.rows.row import Program, Row, on_average


def _program(
    arguments: list[str], regret: Callable[[Path], np.ndarray], scratch: tempfile.TemporaryDirectory[str]
) -> Program:
    counter = itertools.count()

    def run() -> Path:
        folder = Path(scratch.name, str(next(counter)))
        subprocess.run([sys.executable, "-m", *arguments, str(folder)], check=True, capture_output=True)
        return folder

    return Program(run, lambda folder: on_average(np.log(regret(folder)[:, -1])))


def command() -> Row:
    """`jaxlc run paper` into a new folder. The first call starts with an empty cache of programs."""

    def ours(precision: str) -> Program:
        import jaxlc as lc

        scratch = tempfile.TemporaryDirectory()
        os.environ.pop("JAX_ENABLE_COMPILATION_CACHE", None)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(scratch.name, "cache"))
        study = Path(scratch.name, "paper.toml")
        study.write_text(
            f'precision = "{precision}"\n'
            + Path(lc.__file__).with_name("cli").joinpath("examples", "paper.toml").read_text()
        )
        return _program(["jaxlc", "run", str(study), "--out"], lambda folder: lc.load(folder).regret, scratch)

    def script(precision: str) -> Program:
        arguments = ["benchmarks.baselines.paper_script", "100", str(CORES)]
        return _program(
            arguments, lambda folder: np.load(folder / "result.npz")["regret"], tempfile.TemporaryDirectory()
        )

    return Row("`jaxlc run paper`, the whole process", ours, {"NumPy": script})
