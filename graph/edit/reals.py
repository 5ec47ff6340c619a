"""Reading and writing the numbers that a constant stands for, however it is stored."""

from __future__ import annotations

import copy
from functools import partial
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from opulate.base.errors import InputError, UnsupportedError, located
from opulate.graph import quantization
from opulate.graph.edit.saturation import may_saturate
from opulate.graph.infer.constants import Constants
from opulate.graph.infer.inference import Inference
from opulate.graph.node import Node
from opulate.graph.structure import Structure
from opulate.graph.tensor import Tensor, fitted, has_scale, is_clustered
from opulate.graph.weights.storage import QuantParam, as_storable
from opulate.registry import Quantization
from opulate.registry.dispatch import infer
from opulate.schema.dtypes import FLOAT32, Array

_Entries: TypeAlias = tuple[QuantParam, ...]

_BIAS = 2
_GIVEN = ("scale", "zero_point", "mean_corr", "var_corr")
"""The inputs of a QuantDTypeCast that stand in for the entries of its first."""


def real_values(model: Structure, tensor: Tensor) -> Array:
    if not tensor.is_constant:
        raise InputError(f"{tensor} is no constant, so it has no values")
    if (units := _units_as_bias(model, tensor)) is not None:
        return np.asarray(np.asarray(tensor.data) * units, FLOAT32)
    view, axis = _as_read(model, tensor)
    return np.array(quantization.float_values(view, axis, dequantize=True))


def set_real_values(
    model: Structure, tensor: Tensor, values: npt.ArrayLike, allow_saturation: bool
) -> None:
    old = real_values(model, tensor)
    with located(tensor):
        new = fitted(as_storable(values), old.dtype)
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise InputError(
                f"expected values that fit {old.dtype}{list(old.shape)}, "
                f"found {new.dtype}{list(new.shape)}"
            )
    if new.tobytes() == old.tobytes():
        return  # other scales would only round them again
    units = _units_as_bias(model, tensor)
    is_plain = units is None and not has_scale(_as_read(model, tensor)[0])
    if not is_plain and not np.isfinite(new).all():
        raise InputError(f"{tensor} is quantised, so it cannot hold NaN or infinity")
    is_checked = new.dtype.kind == "f" and not allow_saturation  # shapes and axes have no range
    if is_checked and (y := may_saturate(model, tensor, new, partial(real_values, model))):
        raise InputError(
            f"with these values in {tensor}, {y} may outgrow the range that it was calibrated for, "
            "and saturate; edit the float model and quantise it again, or pass "
            "allow_saturation=True if you know that the results still fit"
        )
    if is_plain:
        _set_plain(tensor, new)
    elif units is not None:
        tensor.data = _bias_steps(tensor, new, units)
    else:
        _set_quantized(model, tensor, new)


def _set_plain(tensor: Tensor, values: Array) -> None:
    if is_clustered(tensor):
        tensor.stored = None  # its table has no place for other values
    else:
        values = fitted(values, tensor.dtype)
    tensor.data = values


def _set_quantized(model: Structure, tensor: Tensor, values: Array) -> None:
    """Choose new scales, and bring along the biases whose units they are part of."""
    draft, axis = _as_read(model, tensor)
    products = [node for node, _ in _uses(model, tensor) if _has_whole_bias(node)]
    biases = {node: np.asarray(node.inputs[_BIAS].data) * _units(node) for node in products}
    least = np.zeros(len(draft.quant))
    for node, bias in biases.items():
        # A channel of tiny weights under an ordinary bias would overflow the int32.
        needed = np.abs(bias / _units(node)).ravel() * _scales(tensor) / quantization.LARGEST_BIAS
        least = np.maximum(least, needed if axis is not None else needed.max())

    quantization.store_integers(draft, *_quantized(draft, values, axis, least))
    rescaled = {}
    for node, bias in biases.items():
        old = node.inputs[_BIAS]
        units = _units(node, *(draft if t is tensor else t for t in node.inputs[:_BIAS]))
        entries = [QuantParam(unit, num_bits=32, inited=True) for unit in units.ravel().tolist()]
        rescaled[node] = _bias_steps(old, bias, units), tuple(entries)

    vars(tensor).update(vars(draft))
    for node, at in _uses(model, tensor):
        if at == 0 and _is_given_entries(node):
            node.inputs = [tensor, *map(partial(_column, tensor), node.inputs[1:], _GIVEN)]
    for node, (steps, quant) in rescaled.items():
        old = node.inputs[_BIAS]
        if len(_uses(model, old)) > 1:  # its other readers keep their units
            own = Tensor(f"{node.name}_bias", format=old.format)
            node.inputs = [*node.inputs[:_BIAS], own]
        quantization.store_integers(node.inputs[_BIAS], steps, quant)


def _quantized(
    tensor: Tensor, values: Array, axis: int | None, least_scale: Array
) -> tuple[Array, _Entries]:
    """`values` in the type and width that `tensor` has."""
    width, stated = 8 * tensor.dtype.itemsize, tensor.quant[0].num_bits
    if width > 16:  # so wide that the present scales serve
        quant = quantization.quantization_of(tensor, axis)
        assert quant is not None
        return _steps(tensor, values, quant), _uncorrected(tensor.quant)
    is_signed = tensor.dtype.kind == "i"
    bits = max(stated, 2) if is_signed and width - 8 < stated <= width else width
    integers, entries = quantization.symmetric(values, axis, bits, least_scale)
    zero = 0 if is_signed else 1 << width - 1
    shifted = np.asarray(integers.astype(np.int32) + zero).astype(tensor.dtype)
    fresh = shifted, tuple(entry._replace(zero_point=zero) for entry in entries)
    stretched = _stretched(tensor, values, axis, bits)
    errors = [
        _channel_sums((_decoded(tensor, *choice, axis) - values) ** 2, axis)
        for choice in (stretched, fresh)
    ]
    is_coarse_enough = np.array([entry.scale for entry in stretched[1]]) >= least_scale
    keeps = (errors[0] < errors[1]) & is_coarse_enough.reshape(errors[0].shape)
    pairs = zip(keeps.flat, stretched[1], fresh[1], strict=True)
    return np.where(keeps, stretched[0], fresh[0]), tuple(a if keep else b for keep, a, b in pairs)


def _channel_sums(values: Array, axis: int | None) -> Array:
    others = tuple(a for a in range(values.ndim) if a != axis)
    return np.asarray(values.sum(others, np.float64, keepdims=True))


def _stretched(
    tensor: Tensor, values: Array, axis: int | None, bits: int
) -> tuple[Array, _Entries]:
    """`values` on each channel's present grid, times the factor that suits them best.

    A channel that was left alone or only multiplied thereby keeps its integers.
    """
    old = quantization.float_values(tensor, axis, dequantize=True).astype(np.float64)
    with np.errstate(all="ignore"):
        factors = _channel_sums(old * values, axis) / _channel_sums(old * old, axis)
    factors = np.where((factors > 1e-20) & (factors < 1e20), factors, 1)
    entries = tuple(
        entry._replace(scale=entry.scale * f, mean_corr=entry.mean_corr * f, num_bits=bits)
        for entry, f in zip(tensor.quant, factors.ravel().tolist(), strict=True)
    )
    low = -(1 << bits - 1) if tensor.dtype.kind == "i" else 0
    high = low + (1 << bits) - 1
    first, last = (
        _decoded(tensor, np.full(factors.shape, end), entries, axis) for end in (low, high)
    )
    with np.errstate(all="ignore"):
        steps = np.nan_to_num((values - first) / (last - first) * (high - low))
    integers = np.asarray((np.rint(steps) + low).clip(low, high)).astype(tensor.dtype)
    return integers, entries


def _decoded(like: Tensor, integers: Array, entries: _Entries, axis: int | None) -> Array:
    tensor = Tensor.constant(integers.astype(like.dtype))
    tensor.quant = tuple(entry._replace(num_bits=8 * like.dtype.itemsize) for entry in entries)
    return quantization.float_values(tensor, axis, dequantize=True).astype(np.float64)


def _uncorrected(entries: _Entries) -> _Entries:
    return tuple(entry._replace(var_corr=1.0, mean_corr=0.0) for entry in entries)


def _bias_steps(bias: Tensor, values: Array, units: Array) -> Array:
    return _steps(bias, values / units, Quantization.per_tensor(1))


def _steps(tensor: Tensor, values: Array, quant: Quantization) -> Array:
    scale, zero = (quant.aligned(part, values.ndim) for part in (quant.scale, quant.zero_point))
    steps, bounds = np.asarray(np.rint(values / scale) + zero), np.iinfo(tensor.dtype)
    if not ((bounds.min <= steps) & (steps <= bounds.max)).all():
        raise InputError(f"{tensor}: at its scale, the values do not fit {tensor.dtype}")
    return steps.astype(tensor.dtype)


def _uses(model: Structure, tensor: Tensor) -> list[tuple[Node, int]]:
    return [(node, at) for node in model.nodes for at, t in enumerate(node.inputs) if t is tensor]


def _as_read(model: Structure, tensor: Tensor) -> tuple[Tensor, int | None]:
    """A copy of `tensor` with the entries that its nodes apply, and the axis of those."""
    readings = {_reading(model, node, at) for node, at in _uses(model, tensor)}
    if len(readings) > 1:
        raise UnsupportedError(f"{tensor} stands for different values in different nodes")
    view = copy.copy(tensor)
    view._wire = dict(tensor._wire)
    view.quant, axis = readings.pop() if readings else (tensor.quant, None)
    return view, axis


def _reading(model: Structure, node: Node, position: int) -> tuple[_Entries, int | None]:
    tensor = node.inputs[position]
    if position == 0 and _is_given_entries(node):
        if not all(operand.is_constant for operand in node.inputs):
            raise UnsupportedError(f"{node} computes the scales of {tensor} at run time")
        infer(Inference(Constants(model.version)).site(node))  # checks that they fit the tensor
        blank = tensor.quant[0] if tensor.quant else QuantParam()
        rows = zip(*(np.ravel(np.asarray(t.data)).tolist() for t in node.inputs[1:]), strict=True)
        entries = tuple(blank._replace(**dict(zip(_GIVEN, row, strict=True))) for row in rows)
        axis = node.params.channel_axis(0, tensor.shape, []) if len(entries) > 1 else None
        return entries, axis
    # Only a node that computes in floats applies the corrections.
    is_plain = has_scale(tensor) and _takes_integers(node)
    entries = _uncorrected(tensor.quant) if is_plain else tensor.quant
    return entries, quantization.channel_axis(node, position, model.version)


def _is_given_entries(node: Node) -> bool:
    return node.op == "QuantDTypeCast" and len(node.inputs) == 1 + len(_GIVEN)


def _column(tensor: Tensor, old: Tensor, field: str) -> Tensor:
    column = Tensor.constant([getattr(entry, field) for entry in tensor.quant], old.name)
    column.format = old.format
    return column


def _takes_integers(node: Node) -> bool:
    return (
        node.quant_type in (*quantization.FULLY_QUANTIZED, "QUANT_DYNAMIC")
        or node.params.reads_quantized
        or any(has_scale(t) and not t.is_constant for t in node.inputs)
    )


def _has_whole_bias(node: Node) -> bool:
    """Whether the node takes its bias in the units of its sums, whatever scale that declares."""
    if node.params.weight_input != 1 or len(node.inputs) <= _BIAS or not _takes_integers(node):
        return False
    bias = node.inputs[_BIAS]
    is_whole = bias.is_constant and bias.dtype.kind == "i" and bias.dtype.itemsize > 1
    return is_whole and all(map(has_scale, node.inputs[:_BIAS]))


def _scales(tensor: Tensor) -> Array:
    return np.array([entry.scale for entry in tensor.quant])


def _units(node: Node, *factors: Tensor) -> Array:
    """What one step of the node's bias is worth: one number, or one for each of its elements."""
    x, weight = factors or node.inputs[:_BIAS]
    bias = node.inputs[_BIAS]
    if len(x.quant) > 1 or len(weight.quant) not in (1, bias.size):
        raise UnsupportedError("its bias does not have one element for each scale", at=node)
    units: Array = _scales(x) * _scales(weight)
    return units.reshape(bias.shape if units.size > 1 else ())


def _units_as_bias(model: Structure, tensor: Tensor) -> Array | None:
    uses = _uses(model, tensor)
    found = [_units(node) for node, at in uses if at == _BIAS and _has_whole_bias(node)]
    if any(not np.array_equal(units, found[0]) for units in found):
        raise UnsupportedError(f"{tensor} is the bias of nodes whose scales differ")
    return found[0] if found else None
