"""Adapters to other tools: Gymnasium, and files of policies."""
