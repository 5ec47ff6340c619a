"""Python's own operators on tuples and numbers, which open shapes bring into a graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.importers.mindir.arithmetic import divide
from opulate.converter.importers.mindir.operands import (
    RULES,
    extents,
    integer,
    plain,
    promoted,
    tensor,
    typed,
)
from opulate.graph import Tensor
from opulate.schema.dtypes import BOOL

_SCALAR: dict[str, Callable[..., Tensor]] = {
    "ScalarAdd scalar_add": operator.add,
    "ScalarSub scalar_sub": operator.sub,
    "ScalarMul scalar_mul": operator.mul,
    "ScalarDiv scalar_div": divide,
    "ScalarFloorDiv ScalarFloordiv scalar_floordiv": operator.floordiv,
    "ScalarMod scalar_mod": operator.mod,
    "ScalarPow scalar_pow": lambda a, b: emit.cast(emit.power(emit.real(a), emit.real(b)), a.dtype),
    "ScalarMax": emit.maximum,
    "ScalarMin": emit.minimum,
    "ScalarEq scalar_eq": emit.equal,
    "ScalarNe scalar_ne": emit.not_equal,
    "ScalarLt scalar_lt": operator.lt,
    "ScalarLe scalar_le": operator.le,
    "ScalarGt scalar_gt": operator.gt,
    "ScalarGe scalar_ge": operator.ge,
    "ScalarUsub scalar_usub": operator.neg,
    "ScalarUadd scalar_uadd": lambda x: x,
    "ScalarBool": lambda x: emit.cast(x, BOOL),
    "BoolNot bool_not": lambda x: ~emit.cast(x, BOOL),
    "bool_and BoolAnd bit_and": operator.and_,
    "bool_or BoolOr bit_or": operator.or_,
}


def _of_numbers(function: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda *operands: plain(function(*promoted(*operands)))


def _items(x: Any) -> tuple[Any, ...]:
    return tuple(map(plain, extents(x)))


@RULES("TupleGetItem", "RealTupleGetItem", "ListGetItem", "tuple_getitem", "list_getitem")
def item_at(items: tuple[Any, ...], index: Any) -> Any:
    if isinstance(index := plain(index), Tensor):
        stacked = emit.stack(list(map(tensor, items)), 0)
        return emit.gather(stacked, emit.from_front(emit.scalar(index), len(items)), 0)
    emit.require(index < len(items), f"output {index} of the node that it reads is not supported")
    return items[index]


@RULES("tuple_setitem", "list_setitem", "TupleSetItem", "ListSetItem")
def with_item(items: tuple[Any, ...], index: Any, item: Any) -> tuple[Any, ...]:
    changed = list(items)
    changed[integer(index, "the index")] = item
    return tuple(changed)


@RULES("SequenceSlice")
def cut(items: tuple[Any, ...], start: Any, stop: Any, step: Any) -> tuple[Any, ...]:
    return items[slice(*(x and integer(x, "a bound") for x in (start, stop, step)))]


@RULES("SequenceMul")
def repeated(items: tuple[Any, ...], times: Any) -> tuple[Any, ...]:
    count = max(integer(times, "the count"), 0)
    emit.graph().spend(len(items) * count)
    return items * count


@RULES("tuple_equal", "list_equal")
def are_equal(first: tuple[Any, ...], second: tuple[Any, ...]) -> Any:
    return len(first) == len(second) and _joined(operator.and_, map(_is_equal, first, second), True)


@RULES("InSequence")
def contains(item: Any, items: tuple[Any, ...]) -> Any:
    return _joined(operator.or_, (_is_equal(item, other) for other in items), False)


def _is_equal(a: Any, b: Any) -> Tensor:
    if all(isinstance(x, Tensor | int | float) for x in (a, b)):
        return emit.equal(*promoted(a, b))
    return tensor(are_equal(a, b) if isinstance(a, tuple) and isinstance(b, tuple) else a == b)


def _joined(function: Callable[..., Tensor], truths: Iterable[Tensor], neutral: bool) -> Any:
    """A truth that is known decides the whole, or else drops out."""
    undecided = [truth for truth in truths if not emit.is_all(truth, neutral)]
    if any(truth.is_constant for truth in undecided):
        return not neutral
    return functools.reduce(function, undecided) if undecided else neutral


@RULES("is_", "is_not")
def is_same(a: Any, b: Any, *, op: str) -> Any:
    """Only ever against None, True or False."""
    is_truth = all(
        isinstance(x, bool) or (isinstance(x, Tensor) and x.dtype == BOOL) for x in (a, b)
    )
    same = _is_equal(a, b) if is_truth else tensor(a is b)
    return plain(same if op == "is_" else ~same)


@RULES("raise")
def fail(*parts: Any) -> None:
    message = " ".join(part for part in parts if isinstance(part, str))
    raise ConversionError(f"the model always raises {message[:200]}")


RULES.add({ops: _of_numbers(function) for ops, function in _SCALAR.items()})
RULES.add(
    {
        "MakeTuple RealMakeTuple MakeList make_tuple make_list": lambda *items: items,
        "JoinedStr": lambda *parts: "".join(part for part in parts if isinstance(part, str)),
        "SequenceAdd": lambda a, b: (*a, *b),
        "ListAppend": lambda items, item: (*items, item),
        "sequence_len SequenceLen": lambda items: len(items),
        "ListToTuple TupleToList": lambda items: items,
        "Shape": lambda x: _items(tuple(emit.dims(x))),
        "TensorShape DynamicShape": emit.shape_of,
        "Rank": lambda x: x.ndim,
        "Size": lambda x: plain(emit.product(emit.dims(x))),
        "DType": lambda x: x.dtype,
        "shape_mul": lambda items: plain(emit.product(extents(items))),
        "TupleToTensor ListToTensor ScalarToTensor TupleToArray": lambda x, to=None: typed(
            tensor(x), to
        ),
        "TensorToTuple TensorToList": _items,
        "TensorToScalar": lambda x: plain(emit.scalar(x)),
        "ScalarCast": lambda x, to: plain(typed(emit.scalar(tensor(x)), to)),
    }
)
