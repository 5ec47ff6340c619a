"""Load, validate, run, edit and convert MindSpore Lite .ms models."""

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

__version__ = "0.1.0"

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
    "load",
    "load_plugin",
    "reg_kernel",
    "reg_populate",
    "reg_prepare",
    "reg_shape",
    "scoped_registrations",
]
