"""Dynamics, jumps, costs, penalties and policies, with their validation."""
