"""ONNX models as .ms graphs. Importing this registers the importers, but does not load onnx."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from opulate.base.errors import import_extra
from opulate.converter.importers.graph import Imported
from opulate.converter.importers.onnx import (  # noqa: F401 (each registers its operators)
    activations,
    attention,
    bitwise,
    blocks,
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
from opulate.converter.importers.onnx.table import OnnxNode, reg_onnx_import
from opulate.schema.dtypes import Shape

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
    from opulate.converter.importers.onnx.model import import_model

    return import_model(data, folder, input_shapes or {}, allow_custom)
