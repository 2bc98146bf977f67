"""Fits of logged data, and the paper's theorems as measurements."""
