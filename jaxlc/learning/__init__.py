"""Schedules, estimators, exploration and the one learning loop."""
