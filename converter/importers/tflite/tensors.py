"""TFLite tensors as opulate's. 64-bit types narrow, and quantised uint8 becomes int8."""

from __future__ import annotations

import math

import numpy as np

from opulate.base.errors import ConversionError, FormatError
from opulate.base.limits import current_limits
from opulate.converter import emit
from opulate.converter.emit.weights import widened
from opulate.converter.importers.narrowing import Narrowing
from opulate.converter.importers.tflite.file import has_scale, numbers
from opulate.converter.importers.tflite.sparse import stored_coordinates
from opulate.graph import QuantParam, Tensor
from opulate.schema import Record
from opulate.schema.dtypes import FLOAT32, INT8, INT32, Array, DType, Shape

UINT8_OFFSET = 128

_PLAIN = ("BOOL", "INT8", "UINT8", "INT16", "UINT16", "INT32", "UINT32", "INT64", "FLOAT16")
_STORED_AS = {name: np.dtype(name.lower()) for name in (*_PLAIN, "FLOAT32", "FLOAT64")}
_STORED_AS |= {"BFLOAT16": np.dtype("u2"), "INT4": INT8, "INT2": INT8, "RESOURCE": INT32}
_PACKED_BITS = {"INT4": 4, "INT2": 2}


def default_shape(record: Record) -> Shape:
    """The shape that LiteRT allocates until the inputs are resized."""
    shape = tuple(numbers(record["shape"]))
    if min(shape, default=0) < 0:
        return tuple(max(extent, 1) for extent in shape)
    return shape


def declared_shape(record: Record) -> Shape:
    shape, signature = numbers(record["shape"]), numbers(record["shape_signature"])
    if signature and len(signature) == len(shape):
        shape = signature
    return tuple(max(extent, -1) for extent in shape)


def is_shifted(record: Record) -> bool:
    """Whether the file's uint8 values and zero points are lowered by 128 to become int8."""
    return record["type"] == "UINT8" and has_scale(record)


def variable(record: Record) -> Tensor:
    """A tensor that is no constant, as the file declares it."""
    quant = _entries(record)
    if len(quant) > 1:
        raise ConversionError("it is computed, yet has a quantisation scale for each channel")
    if record["type"] in _PACKED_BITS:
        raise ConversionError(f"only constants can be of type {record['type']}")
    shape, dtype = declared_shape(record), _dtype(record)
    current_limits().check_tensor(default_shape(record), dtype.itemsize)
    return Tensor(record["name"] or "", shape, dtype, quant=quant)


def constant(record: Record, stored: Array | None) -> tuple[Tensor, int | None]:
    """A constant, and the axis of its scales if it has several. With no bytes it is all zero."""
    shape, quant, dtype = default_shape(record), _entries(record), _dtype(record)
    current_limits().check_tensor(shape, 8 if record["sparsity"] else dtype.itemsize)
    axis = _channel_axis(record, shape, len(quant))
    if stored is None:
        values = np.full(shape, quant[0].zero_point if quant else 0, dtype)
    elif record["sparsity"]:
        coordinates = stored_coordinates(record["sparsity"], shape)
        values = np.zeros(shape, _STORED_AS[record["type"]])
        values[coordinates] = _decoded(stored, record["type"], coordinates[0].size)
        values = _converted(values, record)
    else:
        values = _decoded(stored, record["type"], math.prod(shape)).reshape(shape)
        values = _converted(values, record)
    tensor = Tensor.constant(values, record["name"] or "")
    tensor.quant = tuple(entry._replace(num_bits=8 * values.itemsize) for entry in quant)
    return tensor, axis


def blocks_of(record: Record) -> Record | None:
    quantization = record["quantization"] or {}
    is_by_block = quantization.get("details_type") == "BlockwiseQuantization"
    return quantization["details"] if is_by_block else None


def in_blocks(record: Record, stored: Array, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """A weight that has a scale for each block along its last axis."""
    shape, blocks = default_shape(record), blocks_of(record) or {}
    size = blocks["block_size"]
    is_plain = record["type"] in ("INT8", *_PACKED_BITS) and not numbers(blocks["block_shape"])
    is_plain = is_plain and not record["sparsity"] and size > 0 and shape[-1] % size == 0
    emit.require(is_plain, "only signed integers in whole blocks along the last axis convert")
    current_limits().check_tensor(shape, 4)
    grouped = *shape[:-1], shape[-1] // size
    steps = _decoded(stored, record["type"], math.prod(shape)).reshape(*grouped, size)
    scale = emit.values(scales, "the scales").reshape(*grouped, 1)
    zero = (
        emit.values(zeros, "the zero points").reshape(scale.shape) if zeros else np.zeros(1, INT8)
    )
    return widened(steps, scale, zero, record["name"] or "", shape)


def _dtype(record: Record) -> DType:
    name = record["type"]
    if name not in _STORED_AS:
        raise ConversionError(f"its type is {name}, in which no .ms operator computes")
    if "FLOAT" in name:
        return FLOAT32
    return INT8 if is_shifted(record) else INT32 if name == "INT64" else _STORED_AS[name]


def _entries(record: Record) -> tuple[QuantParam, ...]:
    quantization = record["quantization"]
    if quantization and quantization["details_type"] not in (None, 0, "NONE"):
        raise ConversionError("it is quantised by a custom scheme, or computed in blocks")
    if not has_scale(record):
        return ()
    scales, zero_points = quantization["scale"].tolist(), numbers(quantization["zero_point"])
    if len(zero_points) < 2:
        zero_points = (zero_points or [0]) * len(scales)
    if len(zero_points) != len(scales):
        raise FormatError(f"it has {len(scales)} scales but {len(zero_points)} zero points")
    if not all(0 <= scale < math.inf for scale in scales):
        raise FormatError("it has a quantisation scale that is negative or not finite")
    if max(map(abs, zero_points)) >= 1 << 16:
        raise FormatError(f"its zero point {max(zero_points, key=abs)} is out of range")
    shift = UINT8_OFFSET * is_shifted(record)
    return tuple(
        QuantParam(scale, zero_point - shift, inited=True)
        for scale, zero_point in zip(scales, zero_points, strict=True)
    )


def _channel_axis(record: Record, shape: Shape, count: int) -> int | None:
    if count < 2:
        return None
    # Some converters gave a bias the axis of its weight.
    axis: int = 0 if len(shape) == 1 else record["quantization"]["quantized_dimension"]
    if not 0 <= axis < len(shape) or shape[axis] != count:
        raise FormatError(f"it has {count} scales for axis {axis} of the shape {list(shape)}")
    return axis


def _decoded(stored: Array, type_name: str, count: int) -> Array:
    dtype = _STORED_AS[type_name]
    bits = _PACKED_BITS.get(type_name, 8 * dtype.itemsize)
    size = -(-count * bits // 8)
    if stored.size < size:
        raise FormatError(f"{count} {type_name} values need {size} bytes, found {stored.size}")
    if bits < 8:
        # Lifting each field to the top of its byte lets the shift back extend the sign.
        lifted = stored[:size, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        return (lifted.view(INT8) >> 8 - bits).ravel()[:count]
    return stored[:size] != 0 if type_name == "BOOL" else stored[:size].view(dtype)


def _converted(values: Array, record: Record) -> Array:
    name = record["type"]
    if name == "BFLOAT16":
        return np.asarray(values.astype(np.uint32) << 16).view(FLOAT32)
    if is_shifted(record):
        return np.asarray(values ^ np.uint8(UINT8_OFFSET)).view(INT8)
    if values.itemsize < 8:
        return values
    return Narrowing().values(values, "it")
