"""Convex penalties h(a) on the action."""

from jaxlc.model.penalties.base import Penalty

__all__ = ["Penalty"]
