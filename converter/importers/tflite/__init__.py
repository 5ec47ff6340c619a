"""TFLite models in: read with our own schema reader, and lowered by one rule per operator."""

from opulate.converter.importers.tflite.importer import import_tflite
from opulate.converter.importers.tflite.operation import TfliteOperator, reg_tflite_import

__all__ = ["TfliteOperator", "import_tflite", "reg_tflite_import"]
