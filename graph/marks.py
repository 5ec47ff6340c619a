"""What the converter knows of a tensor, and a .ms file has no field for.

It is kept in the tensor's `offset`, which MindSpore Lite writes as 0 and never reads. So it goes
wherever the tensor goes: through copies, saves, dumps and cuts.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from opulate.graph.tensor import Tensor

_TAG, _MARKS = 0x6F700000, 0xFFFFF
"""The high bits tell marks from an offset that some other tool has written."""
_INT64, _SAMPLES = 1 << 19, 1 << 18
_LAST_AXIS = 17
"""This axis stands for all later ones too."""
_FACTOR, _DROPPED = _SAMPLES - 1, 13
"""A constant has no pins. Those bits hold the leading ones of a positive float32 instead."""
_FORMULA = _SAMPLES
"""Nor has it a batch."""


def stands_for_int64(tensor: Tensor) -> bool:
    """Whether the source computes `tensor` in 64 bits, and its values might need them."""
    return bool(_marks(tensor) & _INT64)


def mark_int64(tensor: Tensor) -> None:
    _add(tensor, _INT64)


def is_pinned(tensor: Tensor, axis: int) -> bool:
    """Whether the extent of that axis has been folded into the nodes that follow."""
    return bool(_marks(tensor) >> min(axis, _LAST_AXIS) & 1)


def pin(tensor: Tensor, axes: Iterable[int]) -> None:
    for axis in axes:
        _add(tensor, 1 << min(axis, _LAST_AXIS))


def has_folded_batch(tensor: Tensor) -> bool:
    """Whether axis 0 has been folded in, but only counts samples, so that it may be freed."""
    return bool(_marks(tensor) & _SAMPLES)


def mark_folded_batch(tensor: Tensor) -> None:
    _add(tensor, _SAMPLES)


def folded_factor(weight: Tensor) -> float:
    """What the converter has multiplied the source's values by, to three digits."""
    bits = _marks(weight) & _FACTOR if weight.is_constant else 0
    return float(np.uint32(bits << _DROPPED).view(np.float32)) or 1.0


def mark_folded_factor(weight: Tensor, factor: float) -> None:
    if 0 < abs(factor) != 1:
        _add(weight, int(np.float32(abs(factor)).view(np.uint32)) >> _DROPPED)


def is_formula(constant: Tensor) -> bool:
    """Whether its values follow from a formula, as a Fourier matrix's do, and were not learned."""
    return bool(_marks(constant) & _FORMULA)


def as_formula(constant: Tensor) -> Tensor:
    _add(constant, _FORMULA)
    return constant


def copy_pins(old: Tensor, new: Tensor, order: Sequence[int] | None = None) -> None:
    """Pin the input `new`, which takes the place of `old`, and has its axes in that `order`."""
    order = order or range(len(old.shape))
    pin(new, (axis for axis, source in enumerate(order) if is_pinned(old, source)))
    _add(new, _marks(old) & _SAMPLES)


def inherit_pins(olds: Sequence[Tensor], new: Tensor) -> None:
    """Pin the input `new`, whose axes may stand in any relation to those of the inputs `olds`."""
    pinned = {axis for x in olds for axis in range(len(x.shape)) if is_pinned(x, axis)}
    pin(new, range(0 if 0 in pinned else 1, len(new.shape)) if pinned else ())
    if any(map(has_folded_batch, olds)):
        mark_folded_batch(new)


def _marks(tensor: Tensor) -> int:
    offset: int = tensor._wire.get("offset", 0)
    return offset & _MARKS if offset & ~_MARKS == _TAG else 0


def _add(tensor: Tensor, marks: int) -> None:
    if marks:
        tensor._wire = tensor._wire | {"offset": _TAG | _marks(tensor) | marks}
