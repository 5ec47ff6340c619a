"""ONNX models as .ms graphs. Importing this registers the importers, but does not load onnx."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from opulate.converter.importing import Imported
from opulate.converter.onnx_import import (  # noqa: F401 (each registers its operators)
    activations,
    attention,
    bitwise,
    control,
    convolution,
    dynamic,
    elementwise,
    fused,
    indexing,
    matrices,
    normalization,
    pooling,
    quantization,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    signals,
    slices,
)
from opulate.converter.onnx_import.table import OnnxNode, reg_onnx_import
from opulate.schema.dtypes import Shape
from opulate.schema.errors import import_extra

__all__ = ["OnnxNode", "import_onnx", "reg_onnx_import"]


def import_onnx(
    data: bytes,
    folder: Path | None,
    *,
    input_shapes: Mapping[str, Shape] | None = None,
    allow_custom: bool = False,
) -> Imported:
    """The model that computes what `data` does, not yet optimised. External data is in `folder`.

    The error lists every node that cannot be converted.
    """
    import_extra("onnx", "onnx")
    from opulate.converter.onnx_import.model import import_model

    return import_model(data, folder, input_shapes or {}, allow_custom)
