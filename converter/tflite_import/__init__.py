"""TFLite models in: read with our own schema reader, and lowered by one rule per operator."""

from opulate.converter.tflite_import.importer import import_tflite
from opulate.converter.tflite_import.operation import TfliteOperator, reg_tflite_import

__all__ = ["TfliteOperator", "import_tflite", "reg_tflite_import"]
