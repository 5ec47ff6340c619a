"""TensorList and TensorArray, in which loops keep their steps."""

from __future__ import annotations

from typing import Any

from opulate.converter import emit
from opulate.converter.emit import indexing, structures
from opulate.converter.emit.lists import Items
from opulate.converter.importers.tensorflow.file import RULES
from opulate.graph import Tensor
from opulate.schema.dtypes import UNRANKED, DType, Shape, computed_as


@RULES("TensorListReserve")
def reserve(shape: Tensor, length: Tensor, *, element_dtype: DType) -> Items:
    known = tuple(emit.ints(shape, "it")) if shape.is_constant and shape.shape else UNRANKED
    return Items(length, computed_as(element_dtype), known)


@RULES("TensorArrayV3")
def array(
    size: Tensor, *, dtype: DType, element_shape: Shape = UNRANKED, dynamic_size: bool = False
) -> list[Any]:
    """The items travel with the flow, so the handle only has to say whether they may grow."""
    return [dynamic_size, Items(size, computed_as(dtype), element_shape)]


@RULES("TensorArrayScatterV3")
def scatter(grows: bool, indices: Tensor, rows: Tensor, items: Items) -> Items:
    is_whole = grows or emit.has_same_value(items.length, emit.dim(rows, 0))
    is_whole = is_whole or not (items.length.is_constant and rows.shape[0] >= 0)
    emit.require(is_whole and not (items.rows or items.handle), "it must fill a whole new array")
    if indices.data is None or indices.data.tolist() != list(range(rows.shape[0])):
        rows = indexing.scatter(rows, emit.unsqueeze(indices, [1]), rows)
    return Items.of_rows(rows)


def _gather(items: Items, indices: Tensor) -> Tensor:
    rows = items.stacked()
    is_all = indices.data is not None and indices.data.tolist() == list(range(rows.shape[0]))
    return rows if is_all and indices.size else emit.gather(rows, indices, 0)


@RULES("TensorArrayConcatV3", yields=True)
def concat(grows: bool, items: Items, *, element_shape_except0: Any = None) -> Tensor:
    return _joined(items)


def _joined(items: Items) -> Tensor:
    if items.rows or items.shape == UNRANKED or min(items.shape[:1], default=0) >= 0:
        rows = items.stacked()
        return emit.reshape(rows, [-1, *emit.dims(rows)[2:]])
    # Items of different lengths cannot be stacked.
    _, joined = structures.loop(
        lambda at, _: at < items.length,
        lambda at, so_far: (at + 1, emit.concat([so_far, items.get(at)], 0)),
        [emit.const(1), items.get(emit.const(0))],
    )
    return joined  # type: ignore[no-any-return]


RULES.add(
    {
        "EmptyTensorList": lambda shape, most, element_dtype: reserve(
            shape, emit.const(0), element_dtype=element_dtype
        ),
        "TensorListFromTensor": lambda x, shape: Items.of_rows(x),
        "TensorListGetItem": lambda items, index, shape: items.get(index),
        "TensorListSetItem": lambda items, index, item, resize_if_index_out_of_bounds=False: (
            items.with_item(index, item, grows=resize_if_index_out_of_bounds)
        ),
        "TensorListPushBack": lambda items, item: items.with_item(items.length, item, grows=True),
        "TensorListLength": lambda items: items.length,
        "TensorListStack": lambda items, shape: items.stacked(),
        "TensorListGather": lambda items, indices, shape: _gather(items, indices),
        "TensorListConcatV2": lambda items, *_: _joined(items),
        "TensorArrayReadV3": lambda grows, index, items: items.get(index),
        "TensorArrayWriteV3": lambda grows, index, item, items: items.with_item(
            index, item, grows=grows
        ),
        "TensorArrayGatherV3": lambda grows, indices, items: _gather(items, indices),
        "TensorArraySizeV3": lambda grows, items: items.length,
    }
)
