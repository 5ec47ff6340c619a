"""`Items`: a list of tensors that a source reads and writes by index, as loops do."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opulate.converter import emit
from opulate.converter.emit.subgraphs import tensor_list
from opulate.graph import Node, Tensor
from opulate.schema.dtypes import INT32, UNRANKED, DType, Shape, computed_as, type_id_of


@dataclass(frozen=True, eq=False)
class Items:
    """It becomes a .ms tensor list only once something is written to it."""

    length: Tensor
    dtype: DType
    shape: Shape = UNRANKED
    """Of an item, as far as is known."""
    rows: Tensor | None = None
    handle: Tensor | None = None

    @classmethod
    def of_rows(cls, x: Tensor) -> Items:
        return cls(emit.dim(x, 0), computed_as(x.dtype), emit.known_shape(x)[1:], rows=x)

    def held(self, shape: Shape) -> Items:
        """As a tensor list, whose items have that shape."""
        items = replace(self, shape=shape, rows=None)
        if self.handle:
            return items
        op = "TensorListFromTensor" if self.rows else "TensorListReserve"
        operands = (self.rows, items._hint) if self.rows else (items._hint, self.length)
        return replace(items, handle=self._list_node(op, *operands, shape_type=type_id_of(INT32)))

    def get(self, index: Tensor) -> Tensor:
        if self.rows:
            return emit.gather(self.rows, emit.scalar(index), 0)
        handle = self.held(self.shape).handle
        return self._node("TensorListGetItem", self._result(self.shape), handle, index, self._hint)

    def with_item(self, index: Tensor, item: Tensor, *, grows: bool = False) -> Items:
        shape = emit.known_shape(item)
        if self.handle or self.rows:
            emit.require(len(shape) == len(self.shape), "the items of a list differ in rank")
            shape = tuple(a if a == b else -1 for a, b in zip(shape, self.shape, strict=True))
        items = self.held(shape)
        handle = self._list_node("TensorListSetItem", items.handle, index, item)
        length = emit.maximum(self.length, index + 1) if grows else self.length
        return replace(items, handle=handle, length=length)

    def stacked(self) -> Tensor:
        if self.rows:
            return self.rows
        length = -1 if self.length.data is None else self.length.data.item()
        y, handle = self._result((length, *self.shape)), self.held(self.shape).handle
        return self._node("TensorListStack", y, handle, self._hint, num_elements=-1)

    @property
    def _hint(self) -> Tensor:
        emit.require(self.shape != UNRANKED, "the rank of the list's items is not known yet")
        return emit.const(self.shape, INT32)

    def _result(self, shape: Shape) -> Tensor:
        return Tensor("", shape, self.dtype)

    def _list_node(self, op: str, *operands: Tensor | None, **attrs: int) -> Tensor:
        return self._node(op, tensor_list("", self.dtype), *operands, **attrs)

    def _node(self, op: str, y: Tensor, *operands: Tensor | None, **attrs: int) -> Tensor:
        attrs["element_dtype"] = type_id_of(self.dtype)
        node = Node(op, filter(None, operands), [y], attrs, name=emit.graph().fresh_name(op))
        if y.stored:
            emit.graph().steps.append(node)
            return y
        return emit.graph().insert(node)[0]
