"""The lookup from an operator's parameters to its ONNX form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from opulate.base.errors import ConversionError
from opulate.kernels.operators import control, tensor_list
from opulate.registry import OpParameter
from opulate.registry.dispatch import find_kernel, inherited
from opulate.registry.register import ParameterClass, add_function, check_classes
from opulate.registry.signature import check_signature
from opulate.registry.table import BUILT_IN, Entry, Table

F = TypeVar("F", bound=Callable[..., Any])

_LEFT_OUT = {
    control.__name__: "this control flow is irregular: it has no form as If and Loop nodes",
    tensor_list.__name__: "a TensorArray changes in place, which no ONNX value does",
}

EXPORTERS: Table[ParameterClass, Callable[..., Any]] = Table("ONNX exporter")


def reg_onnx_export(*classes: ParameterClass, override: bool = False) -> Callable[[F], F]:
    """Register `export(params, graph, *inputs)`, which returns a value or a sequence of them.

    It adds nodes with `graph.op("Add", x, y)`, and raises `ConversionError` for a form that it
    cannot write. Like a kernel, it is given floats in place of quantised tensors.
    """
    check_classes("reg_onnx_export", classes)

    def register(exporter: F) -> F:
        check_signature(exporter, "ONNX exporter", ["params", "graph", "*inputs"], ["replaced"])
        for cls in classes:
            add_function(EXPORTERS, cls.__mro__, exporter, cls.__name__, override)
        return exporter

    return register


def find_exporter(params: OpParameter) -> Entry[Callable[..., Any]]:
    exporter, kernel = inherited(params, EXPORTERS.get), find_kernel(params)
    is_plugins = kernel is not None and kernel.owner != BUILT_IN
    if kernel and is_plugins and (exporter is None or exporter.owner == BUILT_IN):
        raise ConversionError(
            f"plugin {kernel.owner!r} computes it, but registers no ONNX form with "
            "reg_onnx_export or reg_lowering"
        )
    if exporter is None:
        reason = params.why_no_kernel or _LEFT_OUT.get(type(params).__module__)
        raise ConversionError(reason or "opulate has no ONNX form of this operator")
    return exporter


def has_exporter(params: OpParameter) -> bool:
    try:
        find_exporter(params)
    except ConversionError:
        return False
    return True
