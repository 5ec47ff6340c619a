"""The TensorList and TensorArray operators, in which loops collect their results."""

from __future__ import annotations

from typing import Any

import numpy as np

from opulate.base.errors import ModelError
from opulate.kernels.common.checks import integer, require, require_kind
from opulate.kernels.common.list_value import MAX_LENGTH, TensorList, element_type
from opulate.registry import (
    OpParameter,
    TensorSpec,
    reg_kernel,
    reg_populate,
    reg_shape,
)
from opulate.schema.dtypes import FLOAT32, OBJECT, Array, Shape

_LIST = TensorSpec((), OBJECT)


class _ListParameter(OpParameter):
    is_foldable = False


@reg_populate("TensorListFromTensor")
class ListFromTensorParameter(_ListParameter):
    element_dtype: int = 0


@reg_populate("TensorListReserve")
class ListReserveParameter(_ListParameter):
    element_dtype: int = 0


@reg_populate("TensorListGetItem")
class ListGetItemParameter(_ListParameter):
    element_dtype: int = 0


@reg_populate("TensorListSetItem")
class ListSetItemParameter(_ListParameter):
    element_dtype: int = 0


@reg_populate("TensorListStack")
class ListStackParameter(_ListParameter):
    num_elements: int = -1
    """The length that the list must have, if positive."""
    element_dtype: int = 0


@reg_populate("TensorArray")
class TensorArrayParameter(_ListParameter):
    dynamic_size: bool = False
    identical_element_shapes: bool = False
    element_shape: tuple[int, ...] | None = None
    data_type: int = 0


@reg_populate("TensorArrayRead")
class TensorArrayReadParameter(_ListParameter):
    pass


@reg_populate("TensorArrayWrite")
class TensorArrayWriteParameter(_ListParameter):
    pass


@reg_shape(ListFromTensorParameter)
def from_tensor_shape(
    params: ListFromTensorParameter, x: TensorSpec, element_shape: TensorSpec | None = None
) -> TensorSpec:
    require(x.ndim >= 1, "x must have an axis to be split along, found a scalar")
    return _LIST


@reg_kernel(ListFromTensorParameter)
@reg_kernel(ListFromTensorParameter, quantized=True)
def from_tensor(
    params: ListFromTensorParameter, x: Array, element_shape: Array | None = None
) -> TensorList:
    return TensorList.of_rows(x)


@reg_shape(ListReserveParameter)
def reserve_shape(
    params: ListReserveParameter, element_shape: TensorSpec, count: TensorSpec
) -> TensorSpec:
    require_kind(element_shape, "iu", "the element shape")
    require_kind(count, "iu", "the count")
    return _LIST


@reg_kernel(ListReserveParameter)
def reserve(params: ListReserveParameter, element_shape: Array, count: Array) -> TensorList:
    return TensorList(_length(count), _shape(element_shape), element_type(params.element_dtype))


@reg_shape(ListGetItemParameter)
def get_item_shape(
    params: ListGetItemParameter,
    items: TensorSpec,
    index: TensorSpec,
    element_shape: TensorSpec | None = None,
) -> TensorSpec:
    hint = None if element_shape is None else element_shape.require_value()
    return TensorSpec.of(
        get_item(params, items.require_value(), index.require_value(), hint)
    ).like()


@reg_kernel(ListGetItemParameter)
def get_item(
    params: ListGetItemParameter, items: Any, index: Array, element_shape: Array | None = None
) -> Array:
    found = TensorList.of(items)
    item = found.get(_index(index))
    if item is None:
        return found.blank(_shape(element_shape), element_type(params.element_dtype))
    return item


@reg_shape(ListSetItemParameter)
def set_item_shape(
    params: ListSetItemParameter, items: TensorSpec, index: TensorSpec, item: TensorSpec
) -> TensorSpec:
    return _LIST


@reg_kernel(ListSetItemParameter)
@reg_kernel(ListSetItemParameter, quantized=True)
def set_item(params: ListSetItemParameter, items: Any, index: Array, item: Array) -> TensorList:
    return TensorList.of(items).with_item(_index(index), _item(item))


@reg_shape(ListStackParameter)
def stack_shape(
    params: ListStackParameter, items: TensorSpec, element_shape: TensorSpec | None = None
) -> TensorSpec:
    found = TensorList.of(items.require_value())
    require(
        params.num_elements <= 0 or params.num_elements == found.length,
        f"num_elements is {params.num_elements}, but the list has {found.length}",
    )
    hint = None if element_shape is None else element_shape.require_value()
    blank = found.blank(_shape(hint), element_type(params.element_dtype))
    return TensorSpec((found.length, *blank.shape), blank.dtype)


@reg_kernel(ListStackParameter)
def stack(params: ListStackParameter, items: Any, element_shape: Array | None = None) -> Array:
    return TensorList.of(items).stacked(_shape(element_shape), element_type(params.element_dtype))


class TensorArray:
    """A handle to a list that writes replace. The order of the nodes is the order of effects."""

    def __init__(self, items: TensorList, has_one_shape: bool) -> None:
        self.items, self.has_one_shape = items, has_one_shape


_FLOW = TensorSpec((), FLOAT32)
"""TensorFlow threads a meaningless scalar through the users of an array, to order them."""


@reg_shape(TensorArrayParameter)
def tensor_array_shape(params: TensorArrayParameter, size: TensorSpec) -> list[TensorSpec]:
    require_kind(size, "iu", "the size")
    return [_LIST, _FLOW]


@reg_kernel(TensorArrayParameter)
def tensor_array(params: TensorArrayParameter, size: Array) -> tuple[TensorArray, Array]:
    dtype = element_type(params.data_type)
    items = TensorList(_length(size), params.element_shape, dtype, params.dynamic_size)
    return TensorArray(items, params.identical_element_shapes), np.zeros((), FLOAT32)


@reg_shape(TensorArrayReadParameter)
def array_read_shape(
    params: TensorArrayReadParameter,
    handle: TensorSpec,
    index: TensorSpec,
    flow: TensorSpec | None = None,
) -> TensorSpec:
    return TensorSpec.of(array_read(params, handle.require_value(), index.require_value())).like()


@reg_kernel(TensorArrayReadParameter)
def array_read(
    params: TensorArrayReadParameter, handle: Any, index: Array, flow: Array | None = None
) -> Array:
    items = _array(handle).items
    item = items.get(_index(index))
    return items.blank() if item is None else item


@reg_shape(TensorArrayWriteParameter)
def array_write_shape(
    params: TensorArrayWriteParameter,
    handle: TensorSpec,
    index: TensorSpec,
    item: TensorSpec,
    flow: TensorSpec | None = None,
) -> TensorSpec:
    return _FLOW


@reg_kernel(TensorArrayWriteParameter)
@reg_kernel(TensorArrayWriteParameter, quantized=True)
def array_write(
    params: TensorArrayWriteParameter,
    handle: Any,
    index: Array,
    item: Array,
    flow: Array | None = None,
) -> Array:
    array, item = _array(handle), _item(item)
    if array.has_one_shape and (first := next(array.items.items(), None)):
        require(
            first[1].shape == item.shape,
            f"identical_element_shapes: expected {list(first[1].shape)}, found {list(item.shape)}",
        )
    array.items = array.items.with_item(_index(index), item)
    return np.zeros((), FLOAT32)


def _array(handle: object) -> TensorArray:
    if not isinstance(handle, TensorArray):
        raise ModelError(f"expected the handle of a TensorArray, found {TensorSpec.of(handle)}")
    return handle


def _item(value: object) -> Array:
    if not isinstance(value, np.ndarray):
        raise ModelError("the item must be a tensor, not a list or a closure")
    return value


def _index(index: Array) -> int:
    return integer(TensorSpec.of(index), "the index")


def _length(count: Array) -> int:
    length = integer(TensorSpec.of(count), "the length")
    require(0 <= length <= MAX_LENGTH, f"a list cannot have the length {length}")
    return length


def _shape(element_shape: Array | None) -> Shape | None:
    """A scalar, which is -1, stands for an unknown rank."""
    if element_shape is None:
        return None
    require_kind(TensorSpec.of(element_shape), "iu", "the element shape")
    return tuple(element_shape.ravel().tolist()) if element_shape.ndim else None
