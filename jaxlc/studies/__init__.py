"""Chunks of runs, executors and the result store."""
