"""MindIR, MindSpore's own export, as a .ms graph. Importing this registers the rules."""

from opulate.converter.importers.mindir import (  # noqa: F401 (each registers its operators)
    arithmetic,
    indexing,
    layers,
    sequences,
    shapes,
    windows,
)
from opulate.converter.importers.mindir.calls import import_mindir

__all__ = ["import_mindir"]
