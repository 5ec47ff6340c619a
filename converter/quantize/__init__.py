"""Smaller models: float16 weights, integer weights, and full int8."""

from opulate.converter.quantize.int8 import quantize_int8
from opulate.converter.quantize.loss import Loss, measure_loss
from opulate.converter.quantize.weights import quantize_weights, to_float16

__all__ = ["Loss", "measure_loss", "quantize_int8", "quantize_weights", "to_float16"]
