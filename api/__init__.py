"""Load, validate, run, edit and convert MindSpore Lite .ms models."""

import lazy_loader

from opulate.base.collector import collector_paused
from opulate.base.forking import delaying_forks

with collector_paused():
    import opulate.graph
    import opulate.kernels  # noqa: F401 (these two register the built-in operators)

__version__ = "0.1.0"

# `__init__.pyi` lists the public names. Each is imported on first use, so that a command pays
# only for what it needs.
_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    with delaying_forks(), collector_paused():
        globals()[name] = _import_name(name)
    return globals()[name]
