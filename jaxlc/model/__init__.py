"""Dynamics, jumps, costs, penalties and policies, with their validation."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["marks", "penalties"])
