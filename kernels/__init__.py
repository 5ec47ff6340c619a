"""The built-in operators, by family. Importing a family registers it, as with any plugin."""

import pkgutil

from opulate.registry.deferred import defer

# Loading a model imports families in this order, and only until it has met all its operators.
_MOST_USED = ("conv", "binary", "activation", "pool", "transpose", "matmul", "reshape", "softmax")

_families = sorted(pkgutil.iter_modules(__path__), key=lambda module: module.ispkg)
defer(f"{__name__}.{name}" for name in (*_MOST_USED, *(family.name for family in _families)))
