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
from opulate.converter.importers.mindir.operands import RULES

__all__ = ["import_mindir", "reg_mindir_import"]

reg_mindir_import = RULES.__call__
"""Registers `rule(node, *inputs, **attributes)` for MindIR operators."""
