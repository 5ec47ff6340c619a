"""TensorFlow's frozen graphs as .ms graphs. Importing this registers the rules."""

from opulate.converter.importers.tensorflow import (  # noqa: F401 (each registers its operators)
    arithmetic,
    arrays,
    layers,
    lists,
    signals,
)
from opulate.converter.importers.tensorflow.file import RULES
from opulate.converter.importers.tensorflow.flow import import_tensorflow

__all__ = ["import_tensorflow", "reg_tensorflow_import"]

reg_tensorflow_import = RULES.__call__
"""Registers `rule(node, *inputs, **attributes)` for TensorFlow operators."""
