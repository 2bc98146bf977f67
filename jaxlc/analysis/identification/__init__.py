"""Least-squares fits of the dynamics to logged data. All of it runs on the host, in float64, without JAX."""
