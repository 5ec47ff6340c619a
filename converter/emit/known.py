"""The active graph, constants, and what can be asked of a tensor before the model runs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from opulate.base.dims import is_same, is_static
from opulate.base.errors import ConversionError, Undetermined
from opulate.graph import Tensor
from opulate.graph.arithmetic import ACTIVE
from opulate.graph.edit.emit import Emitter, Operand
from opulate.graph.tensor import narrowed
from opulate.schema.dtypes import UNRANKED, Array, Shape

_ADVICE = "; fixing the input shapes may make it so"


def graph() -> Emitter:
    active = ACTIVE.get()
    assert isinstance(active, Emitter)
    return active


def add(op: str, /, *inputs: Operand, **attrs: Any) -> Tensor:
    return graph().add(op, *inputs, **attrs)


def add_multi(op: str, /, *inputs: Operand, outputs: int, **attrs: Any) -> list[Tensor]:
    return graph().add_multi(op, *inputs, outputs=outputs, **attrs)


def const(values: Any, dtype: npt.DTypeLike | None = None) -> Tensor:
    """A constant. Python's numbers become float32, or int32 if they fit."""
    is_typed = dtype is not None or hasattr(values, "dtype")
    return Tensor.of(np.asarray(values, dtype) if is_typed else narrowed(values))


def as_tensor(operand: Operand, dtype: npt.DTypeLike | None = None) -> Tensor:
    return operand if isinstance(operand, Tensor) else const(operand, dtype)


def known_shape(x: Tensor) -> Shape:
    """The shape, with -1 for an open extent, for a lowering that cannot do without the rank."""
    return x.shape[: x.ndim]


def known_size(x: Tensor) -> int | None:
    return 0 if 0 in x.shape else math.prod(x.shape) if is_static(x.shape) else None


def fixed_extent(x: Tensor, axis: int) -> int:
    if (extent := x.shape[axis_of(x, axis) % x.ndim]) < 0:
        raise Undetermined(f"axis {axis} of {x} must be fixed{_ADVICE}")
    return extent


def values(x: Tensor, role: str) -> Array:
    """The elements of an operand that has to be a constant. `role` names it."""
    if (data := x.data) is None:
        raise Undetermined(f"{role} must be constant{_ADVICE}")
    return data


def ints(x: Tensor, role: str) -> list[int]:
    data = values(x, role)
    if data.size and data.dtype.kind not in "iu":
        raise ConversionError(f"{role} must hold integers, found {data.dtype}")
    return list(data.ravel().tolist())


def one_int(x: Tensor, role: str) -> int:
    if len(found := ints(x, role)) != 1:
        raise ConversionError(f"{role} must be one number, found {len(found)}")
    return found[0]


def is_all(x: Tensor, number: float) -> bool:
    """Whether `x` is certain to hold nothing but `number`."""
    return (data := x.data) is not None and bool((data == number).all())


def is_single(x: Tensor) -> bool:
    """Whether `x` is certain to have one element."""
    return all(extent == 1 for extent in x.shape)


def has_same_rank(a: Tensor, b: Tensor) -> bool:
    return UNRANKED not in (a.shape, b.shape) and len(a.shape) == len(b.shape)


def has_same_shape(a: Tensor, b: Tensor) -> bool:
    """Whether the shapes are equal at every size, though their extents may be open."""
    return has_same_rank(a, b) and is_same(graph().spec(a).shape, graph().spec(b).shape)


def has_same_value(a: Tensor, b: Tensor) -> bool:
    """Whether two scalars are equal at every size, as an extent and a copy of it are."""
    if a.is_constant and b.is_constant:
        return bool(a.data == b.data)
    first, second = (graph().spec(x).elements for x in (a, b))
    return first is not None and second is not None and is_same([*first.flat], [*second.flat])


def axis_of(x: Tensor, axis: int, added: int = 0) -> int:
    """`axis` counted from the front, if the rank is known. `added` axes are about to join it."""
    if x.shape == UNRANKED:
        return axis
    rank = x.ndim + added
    if not -rank <= axis < rank:
        raise ConversionError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def require(holds: object, reason: str) -> None:
    if not holds:
        raise ConversionError(reason)


def one_of(name: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        listed = ", ".join(map(repr, allowed))
        raise ConversionError(f"expected {name} to be one of {listed}, found {value!r}")
