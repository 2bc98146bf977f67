"""The neural planner, for more states than a grid can hold."""

from jaxlc.planning.neural.plan import NeuralPlan
from jaxlc.planning.neural.planner import NeuralPlanner

__all__ = ["NeuralPlan", "NeuralPlanner"]
