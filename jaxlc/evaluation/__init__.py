"""Costs, gaps and certificates of a given policy."""
