"""Defaults for the attributes that a .ms file must state, but that a person need not."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from opulate.base.errors import ModelError
from opulate.registry.populate import primitive_of
from opulate.registry.primitive import HARD_SIGMOID, Primitive
from opulate.schema import ms_schema
from opulate.schema.dtypes import Shape

CONVOLUTIONS = ("Conv2DFusion", "Conv2dTransposeFusion")
_POOLS = ("MaxPoolFusion", "AvgPoolFusion")


_WINDOW_LENGTHS = {
    **dict.fromkeys(("kernel_size", "stride", "strides", "dilation", "output_paddings"), 2),
    **dict.fromkeys(("pad", "pad_list"), 4),
}

_IGNORED: dict[str, dict[str, tuple[tuple[Any, ...], str]]] = {
    "TopKFusion": {"largest": ((1,), "for the smallest values, negate the input")},
    "ReduceFusion": {"coeff": ((0, 1), "set reduce_to_end, or multiply the result")},
    "Resize": {
        "nearest_mode": (("NORMAL", "FLOOR"), "gather the rows and columns instead"),
        "exclude_outside": ((0,), "leave it out"),
    },
}
"""For each attribute, the values that say what happens anyway, and the way on."""


def with_defaults(op: str, attrs: Mapping[str, Any], shapes: Sequence[Shape]) -> dict[str, Any]:
    """`attrs` in full. One number stands for a list, and None keeps an attribute absent."""
    given = spelled_out(op, attrs)
    table = ms_schema().tables.get(op)
    if table and not given.keys() >= table.fields.keys():  # or else they are another node's
        _refuse_ignored(op, given, given)
    if op in CONVOLUTIONS:
        return _convolution(op, given, shapes) | given
    if op in _POOLS:
        window = given.get("kernel_size") or (1, 1)
        implied = {"kernel_size": window} if given.get("global") else {}
        return {"format": "NHWC", "strides": window, "pad": (0,) * 4} | implied | given
    if op == "FullConnection":
        return {"has_bias": len(shapes) > 2} | given
    if op == "Softmax":
        return {"axis": (-1,)} | given
    if op == "ArgMinFusion":
        return {"top_k": 1} | given
    return given


def _refuse_ignored(op: str, given: Mapping[str, Any], attrs: Mapping[str, Any]) -> None:
    """Refuse a value that a file can hold, but that changes no result on any runtime."""
    for name, (harmless, advice) in _IGNORED.get(op, {}).items():
        if given.get(name) not in (None, *harmless) and not attrs.get("reduce_to_end"):
            raise ModelError(f"MindSpore Lite ignores {name}={given[name]!r}; {advice}")


def _is_hard_sigmoid(primitive: Primitive) -> bool:
    return primitive.op == "Activation" and primitive.attrs["activation_type"] == "HSIGMOID"


def stated(primitive: Primitive) -> Primitive:
    """`primitive`, with HSIGMOID's `alpha` and `beta`. Without them later runtimes give zeros."""
    if not _is_hard_sigmoid(primitive) or primitive.attrs["beta"] is not None:
        return primitive
    return Primitive(primitive.op, {**primitive.attrs, **HARD_SIGMOID}, primitive.version)


def new_primitive(op: str, attrs: Mapping[str, Any] | None) -> Primitive:
    """The primitive that a person or an importer asks for."""
    primitive = primitive_of(op, attrs := attrs or {})
    # All the attributes at once are those of another node, whose meaning must stay.
    if _is_hard_sigmoid(primitive) and not attrs.keys() >= primitive.attrs.keys():
        usual = {name: value for name, value in HARD_SIGMOID.items() if attrs.get(name) is None}
        return primitive_of(op, {**attrs, **usual})
    return stated(primitive)


def with_implied_changes(primitive: Primitive, changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes` in full. No other activation shares its `alpha` and `beta` with HSIGMOID."""
    changes = spelled_out(primitive.op, changes)
    _refuse_ignored(primitive.op, changes, {**primitive.attrs, **changes})
    if primitive.op != "Activation" or "activation_type" not in changes:
        return changes
    given = {k: v for k, v in changes.items() if k in ("activation_type", *HARD_SIGMOID)}
    if _is_hard_sigmoid(Primitive(primitive.op, given)) == _is_hard_sigmoid(primitive):
        return changes
    fresh = new_primitive(primitive.op, given)
    return changes | {name: fresh.attrs[name] for name in HARD_SIGMOID}


def spelled_out(op: str, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """`attrs` with a list wherever one number stands for one."""
    return dict(_spelled_out(op, name, value) for name, value in attrs.items())


def _spelled_out(op: str, name: str, value: Any) -> tuple[str, Any]:
    table = ms_schema().tables.get(op)
    field = table and table.fields.get(name.removesuffix("_"))  # `global` is a keyword
    if not field:
        return name, value
    if field.is_vector and isinstance(value, numbers.Real):
        length = _WINDOW_LENGTHS.get(field.name, 1) if op in CONVOLUTIONS + _POOLS else 1
        return field.name, (value,) * length
    return field.name, value


def _convolution(op: str, given: Mapping[str, Any], shapes: Sequence[Shape]) -> dict[str, Any]:
    attrs = {"format": "NHWC", "stride": (1, 1), "dilation": (1, 1), "pad_list": (0,) * 4}
    if len(shapes) < 2 or len(shapes[1]) != 4 or min(shapes[1]) < 1:
        return attrs | {"group": 1}
    first, height, width, last = shapes[1]
    group = given["group"] if isinstance(given.get("group"), numbers.Integral) else 1
    channels = (last * group, first) if op == "Conv2DFusion" else (first, last * group)
    return attrs | {
        "group": 1,
        "kernel_size": (height, width),
        "in_channel": channels[0],
        "out_channel": channels[1],
    }
