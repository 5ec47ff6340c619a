"""MindIR, MindSpore's own export, as a .ms graph. Importing this registers the rules."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from opulate.converter.importers.graph import Imported
from opulate.converter.importers.mindir import (  # noqa: F401 (each registers its operators)
    arithmetic,
    indexing,
    layers,
    sequences,
    shapes,
    training,
    windows,
)
from opulate.converter.importers.mindir.calls import MindirWalker
from opulate.converter.importers.mindir.file import MindirFile
from opulate.converter.importers.mindir.operands import RULES
from opulate.converter.importers.mindir.variables import TrainingWalker, is_for_training
from opulate.schema.dtypes import Shape

__all__ = ["import_mindir", "reg_mindir_import"]

reg_mindir_import = RULES.__call__
"""Registers `rule(node, *inputs, **attributes)` for MindIR operators."""


def import_mindir(
    data: bytes, folder: Path | None, input_shapes: Mapping[str, Shape] | None, allow_custom: bool
) -> Imported:
    """The model that computes what `data` does. Split weights are looked for in `folder`."""
    file = MindirFile(data, folder)
    kind = TrainingWalker if is_for_training(file) else MindirWalker
    with (walker := kind(file, len(data), input_shapes, allow_custom)).active():
        return walker.walk()
