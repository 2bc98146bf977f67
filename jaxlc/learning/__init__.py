"""Schedules, estimators, exploration and the one learning loop."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["estimators", "exploration", "schedules"])
