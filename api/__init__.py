"""Load, validate, run, edit and convert MindSpore Lite .ms models."""

import importlib
from typing import TYPE_CHECKING, Any

import opulate.kernels  # noqa: F401 (registers the built-in operators)
from opulate.graph import Builder, Model, Node, QuantParam, Subgraph, Tensor, load
from opulate.registry import (
    Decline,
    OpParameter,
    Primitive,
    Site,
    TensorSpec,
    load_plugin,
    reg_kernel,
    reg_populate,
    reg_prepare,
    reg_shape,
    scoped_registrations,
)
from opulate.runtime import Session
from opulate.schema.errors import (
    ConversionError,
    FileError,
    FormatError,
    InputError,
    KernelError,
    LimitError,
    ModelError,
    OpulateError,
    PluginError,
    UnsupportedError,
)
from opulate.schema.limits import Limits

if TYPE_CHECKING:
    from opulate.converter import convert

__version__ = "0.1.0"

# The converter is imported on first use, so that running a model does not pay for it.
_LAZY = {
    "PortabilityWarning": "opulate.converter",
    "convert": "opulate.converter",
    "reg_onnx_export": "opulate.converter.onnx_export",
    "reg_onnx_import": "opulate.converter.onnx_import",
    "reg_tflite_import": "opulate.converter.tflite_import",
    "to_onnx": "opulate.converter.onnx_export",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'opulate' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


__all__ = [
    "Builder",
    "ConversionError",
    "Decline",
    "FileError",
    "FormatError",
    "InputError",
    "KernelError",
    "LimitError",
    "Limits",
    "Model",
    "ModelError",
    "Node",
    "OpParameter",
    "OpulateError",
    "PluginError",
    "Primitive",
    "QuantParam",
    "Session",
    "Site",
    "Subgraph",
    "Tensor",
    "TensorSpec",
    "UnsupportedError",
    "convert",
    "load",
    "load_plugin",
    "reg_kernel",
    "reg_populate",
    "reg_prepare",
    "reg_shape",
    "scoped_registrations",
]
