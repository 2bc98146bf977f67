"""Solvers of the Riccati equation P' + A'P + PA - (PB + N) R^-1 (B'P + N') + Q = 0, with P(T) = G."""
