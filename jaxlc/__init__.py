"""Learning to control linear jump-diffusions with convex, possibly nonsmooth, costs.

Names are imported on first use, so that `import jaxlc` loads nothing heavy and changes no JAX setting.
The list of exports is `__init__.pyi`, which type checkers read too.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
