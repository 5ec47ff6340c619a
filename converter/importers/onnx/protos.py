"""ONNX's messages as arrays, types and plain Python values."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from opulate.base.errors import ConversionError, FormatError, located
from opulate.base.limits import current_limits
from opulate.converter.importers.onnx.graph import current
from opulate.graph import Tensor
from opulate.graph.io.external import ExternalFiles
from opulate.schema.dtypes import UNRANKED, Array, DType, computed_as

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_REMARKS = ("doc_string", "metadata_props", "producer_name", "producer_version")
_MOST_SHOWN_TO_INFERENCE = 64


def parse_model(data: bytes) -> onnx.ModelProto:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

    try:
        model = onnx.load_model_from_string(bytes(data))
    except (DecodeError, UnicodeError) as error:
        raise FormatError(f"the ONNX file is damaged or cut short: {error}") from None
    if not model.graph.output:
        raise FormatError("the ONNX model has no outputs")
    _check_text(model)
    return model


def _check_text(message: Any) -> None:
    """protobuf hands over a name that is not UTF-8 as bytes."""
    if isinstance(message, TensorProto):  # listing its fields would copy its data
        entries = message.external_data
        items = [message.name, *(text for entry in entries for text in (entry.key, entry.value))]
    else:
        items = [
            item
            for field, value in message.ListFields()
            if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name not in _REMARKS
            for item in ([value] if isinstance(value, str | bytes) or _is_message(value) else value)
        ]
    for item in items:
        if isinstance(item, bytes):
            raise FormatError(f"the ONNX file is damaged: the name {item[:40]!r} is not UTF-8")
        if _is_message(item):
            _check_text(item)


def _is_message(value: object) -> bool:
    return hasattr(value, "ListFields")


def dtype_of(element_type: int) -> DType:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise ConversionError(f"unknown ONNX data type {element_type}") from None


def tensor_of_type(declared: onnx.TypeProto) -> Tensor:
    """A tensor about which nothing is known but its type."""
    kind = declared.WhichOneof("value")
    if kind != "tensor_type":
        found = (kind or "no_type").replace("_type", "")
        raise ConversionError(f"expected the type of a tensor, found {found!r}")
    dtype, shape = dtype_of(declared.tensor_type.elem_type), UNRANKED
    if declared.tensor_type.HasField("shape"):
        dims = declared.tensor_type.shape.dim
        shape = tuple(max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in dims)
    return Tensor("", shape, computed_as(dtype))


def type_of_tensor(value: Any) -> onnx.TypeProto:
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    shape = None if value.shape == UNRANKED else [None if e < 0 else e for e in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def type_of_weight(weight: TensorProto) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(weight.data_type, None)


def infer_outputs(
    schema: onnx.defs.OpSchema, node: onnx.NodeProto, inputs: list[Any]
) -> dict[str, onnx.TypeProto]:
    """What ONNX's own rule says of a node's outputs."""
    given = {n: v for n, v in zip(node.input, inputs, strict=False) if isinstance(v, Tensor)}
    types = {name: type_of_tensor(value) for name, value in given.items()}
    data = {
        name: numpy_helper.from_array(value.data)
        for name, value in given.items()
        if value.data is not None and value.data.size <= _MOST_SHOWN_TO_INFERENCE
    }
    try:
        return onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except Exception:  # several C++ exceptions, all of which mean that it cannot tell
        return {}


class Reader:
    """Reads the tensors and attributes of one model."""

    def __init__(self, folder: Path | None) -> None:
        self.files = ExternalFiles(folder)

    def constant(self, tensor: TensorProto | onnx.SparseTensorProto) -> Tensor:
        is_sparse = isinstance(tensor, onnx.SparseTensorProto)
        name = tensor.values.name if isinstance(tensor, onnx.SparseTensorProto) else tensor.name
        with located(f"tensor {name!r}"):
            try:
                data = self._sparse(tensor) if is_sparse else self._dense(tensor)
                value = Tensor.of(data.astype(computed_as(data.dtype), copy=False))
            except (ValueError, TypeError, IndexError, OverflowError) as error:
                raise FormatError(f"its data does not fit its type and shape: {error}") from None
        value.name = name
        current().count_constants([value])
        return value

    def attribute(self, attribute: AttributeProto) -> Any:
        """Text as str, a tensor as a constant, and a data type as a numpy one."""
        try:
            value = helper.get_attribute_value(attribute)
        except ValueError:
            value = None
        if value is None:
            raise ConversionError(f"the attribute {attribute.name!r} has no value")
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        if attribute.name in _TYPE_ATTRIBUTES and attribute.type == AttributeProto.INT:
            return dtype_of(value) if value else None
        return self._plain(value)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, TensorProto | onnx.SparseTensorProto):
            return self.constant(value)
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value

    def _dense(self, tensor: Any) -> Array:
        dtype = dtype_of(tensor.data_type)
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"the shape is {list(tensor.dims)}")
        current_limits().check_tensor(tensor.dims, dtype.itemsize)
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        place = {
            "location": entries.get("location", ""),
            "offset": int(entries.get("offset", 0)),
            "length": int(entries.get("length", -1)),
        }
        raw = self.files.read([place])
        current().source_bytes += raw.size
        if dtype.kind in "biuf" and issubclass(dtype.type, np.number | np.bool_):
            size = math.prod(tensor.dims) * dtype.itemsize
            return raw[:size].view(dtype.newbyteorder("<")).reshape(tuple(tensor.dims))
        inline = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw.tobytes())
        return numpy_helper.to_array(inline)

    def _sparse(self, tensor: Any) -> Array:
        values, indices = self._dense(tensor.values), self._dense(tensor.indices)
        current_limits().check_tensor(tensor.dims, values.itemsize)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense
