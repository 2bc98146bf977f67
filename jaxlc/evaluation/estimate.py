"""A number with its sampling error."""

from __future__ import annotations

from typing import NamedTuple

from jax import Array


class Estimate(NamedTuple):
    """A `mean` and its standard error `stderr`, which is 0 when the mean is exact."""

    mean: Array
    stderr: Array
