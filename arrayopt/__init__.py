"""Fast gradient optimizers for plain arrays, without a deep-learning framework."""

import lazy_loader

# The names are in __init__.pyi. Importing each on first use shortens the start of a program.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
