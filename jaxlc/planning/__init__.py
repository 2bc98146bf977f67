"""From a problem to its optimal policy."""
