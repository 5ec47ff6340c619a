"""TensorFlow's frozen graphs as .ms graphs. Importing this registers the rules."""

from opulate.converter.importers.tensorflow import (  # noqa: F401 (each registers its operators)
    arithmetic,
    arrays,
    layers,
    lists,
    signals,
)
from opulate.converter.importers.tensorflow.flow import import_tensorflow

__all__ = ["import_tensorflow"]
