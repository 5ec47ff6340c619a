"""The table of rules, and the readings of an argument, which may be a tensor or a Python value."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from opulate.converter import emit
from opulate.converter.emit import functions, halves
from opulate.converter.importers.mindir.file import BFLOAT16_ID
from opulate.converter.importers.walk import Rules
from opulate.graph import Tensor
from opulate.graph.edit.emit import alike
from opulate.schema.dtypes import computed_as, dtype_of

RULES = Rules(
    format=(0, "NCHW", "NCDHW", "ND", "DefaultFormat"),
    padding_mode=("CALCULATED",),
    base=(-1,),
    scale=(1,),
    shift=(0,),
    offset_x=(0,),
)

_KINDS = "buif"


def tensor(x: Any) -> Tensor:
    if isinstance(x, tuple) and any(isinstance(item, Tensor) for item in x):
        return emit.vector(x)
    return emit.vector(()) if isinstance(x, tuple) and not x else emit.as_tensor(x)


def plain(x: Any) -> Any:
    """A constant scalar as the number that it is."""
    return x.data.item() if isinstance(x, Tensor) and not x.shape and x.data is not None else x


def integers(x: Any, role: str) -> list[int]:
    return [] if x is None else emit.ints(tensor(x), role)


def integer(x: Any, role: str) -> int:
    return emit.one_int(tensor(x), role)


def number(x: Any, role: str) -> float:
    return float(emit.values(tensor(x), role).item())


def extents(x: Any) -> list[Tensor]:
    """A shape's items, each a scalar."""
    return list(map(tensor, x)) if isinstance(x, tuple) else emit.scalars(tensor(x))


def bounds(x: Any) -> Tensor:
    """Indices into an axis, for which anything past int32 means "no limit"."""
    items = x if isinstance(x, tuple) else [x]
    return emit.vector([emit.cast(emit.saturated(tensor(item)), "int32") for item in items])


def typed(x: Tensor, to: Any) -> Tensor:
    """`x` cast to a dtype or to a type's number, if one is given."""
    if to is None:
        return x
    if isinstance(to, np.dtype):
        return functions.converted(x, to)
    return halves.to_bfloat16(x) if to == BFLOAT16_ID else functions.converted(x, dtype_of(to))


def promoted(*operands: Any) -> list[Tensor]:
    """In one type. A number has a say in its kind, but not in its width."""
    tensors = list(map(tensor, operands))
    kind = max((x.dtype.kind for x in tensors), key=_KINDS.index)
    types = [x.dtype for x in operands if isinstance(x, Tensor) and x.dtype.kind == kind]
    types = types or [x.dtype for x in tensors if x.dtype.kind == kind]
    common = computed_as(functools.reduce(np.promote_types, types))
    first = next((x for x in operands if isinstance(x, Tensor)), tensors[0])
    rest = (emit.cast(x, common) if isinstance(x, Tensor) else x for x in operands)
    return alike(emit.cast(first, common), *rest)[1:]


def promoting(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Any, Any], Tensor]:
    return lambda a, b: function(*promoted(a, b))


def require_nchw(*formats: Any) -> None:
    emit.require(all(x in (0, "NCHW", "NCDHW") for x in formats), "only channels first convert")
