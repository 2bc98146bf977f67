"""Convex penalties h(a) on the action. Add them with `+`."""

from jaxlc.model.penalties.base import Penalty, Sum
from jaxlc.model.penalties.custom import ConvexSet, Custom
from jaxlc.model.penalties.divergences import (
    Entropy,
    NeymanChiSquared,
    RelativeEntropy,
    ReverseRelativeEntropy,
    SquaredHellinger,
)
from jaxlc.model.penalties.norms import L1, L2, SquaredL1
from jaxlc.model.penalties.sets import Ball, Box, Simplex

__all__ = [
    "L1",
    "L2",
    "Ball",
    "Box",
    "ConvexSet",
    "Custom",
    "Entropy",
    "NeymanChiSquared",
    "Penalty",
    "RelativeEntropy",
    "ReverseRelativeEntropy",
    "Simplex",
    "SquaredHellinger",
    "SquaredL1",
    "Sum",
]
