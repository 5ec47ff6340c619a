"""Writing a model as ONNX."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from opulate.base.errors import (
    ConversionError,
    InputError,
    import_extra,
    in_file,
    within_memory,
)
from opulate.converter.onnx_export import (  # noqa: F401 (they register the built-in exporters)
    ops_creation,
    ops_detection,
    ops_elementwise,
    ops_indexing,
    ops_norm,
    ops_products,
    ops_resample,
    ops_shapes,
    ops_spatial,
)
from opulate.converter.onnx_export.exporter import Exporter
from opulate.converter.onnx_export.graph import OnnxGraph, Value
from opulate.converter.onnx_export.inference import OPSET
from opulate.converter.onnx_export.lists import without_passing_lists
from opulate.converter.onnx_export.table import reg_onnx_export
from opulate.graph import Model
from opulate.graph.names import unique_names
from opulate.graph.validate import require_known_fields
from opulate.graph.variables import refuse_training

if TYPE_CHECKING:
    import onnx

OnnxValue = Value

__all__ = ["OnnxGraph", "OnnxValue", "Value", "reg_onnx_export", "to_onnx"]


def to_onnx(
    model: Model, *, opset: int = OPSET, custom_domain: str | None = None
) -> onnx.ModelProto:
    """An ONNX model with the same inputs and outputs, which computes what `model` computes.

    Otherwise a `ConversionError` that lists every node that cannot be exported, with the reason.
    A Custom node that has no ONNX form is written in `custom_domain`, if one is given.
    """
    if not isinstance(model, Model):
        raise InputError(f"expected a Model, as load returns it; found {type(model).__name__}")
    latest = import_extra("onnx", "onnx").defs.onnx_opset_version()
    if opset not in range(OPSET, latest + 1):
        raise InputError(f"expected an opset from {OPSET} to {latest}, found {opset!r}")
    from opulate.converter.onnx_export.writer import at_opset, write_model

    model.validate()
    require_known_fields(model)
    with (
        in_file(model.source),
        model.limits.in_force(),
        np.errstate(all="ignore"),
        within_memory("exporting"),
    ):
        refuse_training(model, "ONNX cannot hold", ConversionError)
        model = without_passing_lists(model)
        walk = Exporter(model, custom_domain)
        results = walk.run()
        if count := len(walk.refusals):
            heading = f"{count} node{'s' * (count > 1)} cannot be exported to ONNX:"
            raise ConversionError("\n  ".join([heading, *walk.refusals]))
        given = [walk.values[tensor] for tensor in model.inputs]
        inputs = dict(zip(unique_names(model.inputs, "input"), given, strict=True))
        outputs = dict(zip(unique_names(model.outputs, "output"), results, strict=True))
        ends = zip((*model.inputs, *model.outputs), (*given, *results), strict=True)
        shapes = {value: walk.inference.spec(tensor).shape for tensor, value in ends}
        return at_opset(write_model(walk.graph, model.name, inputs, outputs, shapes), opset)
