"""What parameter classes and shape rules have in common."""

from __future__ import annotations

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from opulate.registry import TensorSpec
from opulate.schema.errors import ModelError

_INT32_MAX = 2**31 - 1

Positive: TypeAlias = Annotated[int, Field(gt=0, le=_INT32_MAX)]
NonNegative: TypeAlias = Annotated[int, Field(ge=0, le=_INT32_MAX)]
FusedActivation: TypeAlias = Literal["NO_ACTIVATION", "RELU", "RELU6"]


def require(condition: object, message: str) -> None:
    """Refuse the node unless `condition` holds. The caller's node is named for it."""
    if not condition:
        raise ModelError(message)


def require_rank(spec: TensorSpec, rank: int, name: str = "x") -> None:
    require(spec.ndim == rank, f"{name} must have rank {rank}, found shape {list(spec.shape)}")


def require_kind(spec: TensorSpec, kinds: str, name: str = "x") -> None:
    """`kinds` are numpy's letters: b bool, i and u integer, f float, c complex, O string."""
    words = {
        "b": "bool",
        "i": "integer",
        "u": "unsigned",
        "f": "float",
        "c": "complex",
        "O": "string",
    }
    expected = " or ".join(words[kind] for kind in kinds)
    require(spec.dtype.kind in kinds, f"{name} must be of type {expected}, found {spec.dtype}")


def checked_axis(axis: int, rank: int, name: str = "axis") -> int:
    """`axis` counted from the front."""
    require(-rank <= axis < rank, f"{name} {axis} is out of range for rank {rank}")
    return axis % rank


def integers(spec: TensorSpec, name: str) -> list[int]:
    """The elements of an input such as a shape or a permutation, once they are known."""
    require_kind(spec, "iu", name)
    values: list[int] = spec.require_value().ravel().tolist()
    return values


def integer(spec: TensorSpec, name: str) -> int:
    require(spec.size == 1, f"{name} must be one number, found shape {list(spec.shape)}")
    return integers(spec, name)[0]
