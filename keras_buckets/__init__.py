"""Train Keras models on images at their own size, in full batches.

The names in `__init__.pyi` resolve on first use, so that indexing starts no framework and a worker no pandas.
"""

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("datasets", "hf", "jax", "layers", "plot", "rotation")]
