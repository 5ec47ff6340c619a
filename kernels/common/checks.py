"""`require` and the other checks of operands that shape rules make; field types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from opulate.base.cases import assume
from opulate.base.dims import JUDGE, minimum
from opulate.base.errors import ModelError
from opulate.base.limits import current_limits
from opulate.registry import TensorSpec
from opulate.registry.specs import unknown_extent
from opulate.schema.dtypes import Array, Shape

_INT32_MAX = 2**31 - 1

Positive: TypeAlias = Annotated[int, Field(gt=0, le=_INT32_MAX)]
NonNegative: TypeAlias = Annotated[int, Field(ge=0, le=_INT32_MAX)]
FusedActivation: TypeAlias = Literal["NO_ACTIVATION", "RELU", "RELU6"]


_KINDS = {"b": "bool", "i": "integer", "u": "unsigned", "f": "float", "c": "complex", "O": "string"}


def require(condition: object, message: str) -> None:
    """Refuse the node unless `condition` holds. One on open extents becomes a guard."""
    if condition is not True and not assume(condition):
        raise ModelError(message)


def require_same(found: Shape, wanted: Shape, message: str) -> None:
    require(len(found) == len(wanted), message)
    for a, b in zip(found, wanted, strict=True):
        require(a == b, message)


def require_pixels(x: TensorSpec) -> None:
    require(minimum(*x.shape[1:3]) > 0, f"x has no pixels: its shape is {list(x.shape)}")


def require_rank(spec: TensorSpec, rank: int, name: str = "x") -> None:
    require(spec.ndim == rank, f"{name} must have rank {rank}, found shape {list(spec.shape)}")


def require_kind(spec: TensorSpec, kinds: str, name: str = "x") -> None:
    """`kinds` are numpy's letters: b bool, i and u integer, f float, c complex, O string."""
    if spec.dtype.kind not in kinds:
        expected = " or ".join(_KINDS[kind] for kind in kinds)
        raise ModelError(f"{name} must be of type {expected}, found {spec.dtype}")


def require_one(spec: TensorSpec, name: str, kinds: str = "fiub") -> None:
    """A single number comes in any shape that has one element."""
    require_kind(spec, kinds, name)
    require(spec.size == 1, f"{name} must be one number, found shape {list(spec.shape)}")


def checked_axis(axis: int, rank: int, name: str = "axis") -> int:
    """`axis` counted from the front."""
    require(-rank <= axis < rank, f"{name} {axis} is out of range for rank {rank}")
    return axis % rank


def distinct_axes(axes: Sequence[int], rank: int, name: str = "axis") -> list[int]:
    """`axes` counted from the front, in their order. None may come twice."""
    checked = [checked_axis(axis, rank, name) for axis in axes]
    require(len(set(checked)) == len(checked), f"{name}: an axis is repeated in {list(axes[:16])}")
    return checked


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    """`shape` with another extent along `axis`, which is counted from the front."""
    return (*shape[:axis], extent, *shape[axis + 1 :])


def require_indices(indices: Array, extent: int, *, from_end: bool = True) -> None:
    """Refuse an index outside an axis of `extent`. If `from_end`, -1 is the last and so on."""
    if indices.size:
        for index in int(indices.min()), int(indices.max()):
            if not (-extent if from_end else 0) <= index < extent:
                raise ModelError(f"index {index} is out of range for an axis of extent {extent}")


def integers(spec: TensorSpec, name: str) -> list[int]:
    """The elements of an input such as a shape or a permutation, once they are known."""
    require_kind(spec, "iu", name)
    elements = spec.require_elements() if JUDGE.get() else spec.require_value()
    values: list[int] = elements.ravel().tolist()
    return values


def integer(spec: TensorSpec, name: str) -> int:
    require_one(spec, name, "iu")
    return integers(spec, name)[0]


def extents(spec: TensorSpec, name: str = "shape") -> Shape:
    """The elements of an input that is the shape of a tensor to make."""
    current_limits().check("max_rank", spec.size, f"the length of {name}")
    values = integers(spec, name)
    require(minimum(0, *values) >= 0, f"{name} must have no negative extent, found {values}")
    return tuple(values)


def count_in(spec: TensorSpec, count: Callable[[Array], Any]) -> int:
    """An extent that depends on the data in `spec`."""
    return unknown_extent() if spec.value is None else int(count(spec.value))


def unknown_shape(rank: int) -> Shape:
    """The shape of a result whose axes are arranged by an input that only a run can tell."""
    shape = tuple(unknown_extent() for _ in range(max(rank, 1)))
    return shape[: max(rank, 0)]
