"""Neural Collaborative Filtering in JAX.

The public names are those of `__init__.pyi`. Each is imported when first used, so that importing the package is
quick and does not start JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
