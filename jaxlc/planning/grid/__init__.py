"""Dynamic programming on a grid, for up to three states."""

from jaxlc.planning.grid.plan import GridPlan
from jaxlc.planning.grid.planner import GridPlanner

__all__ = ["GridPlan", "GridPlanner"]
