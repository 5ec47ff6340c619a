"""The built-in operators, by family. Importing a family registers it, as with any plugin."""

from opulate.kernels import batch_space

__all__ = ["batch_space"]
