"""`Items`: a list of tensors that a source reads and writes by index, as loops do."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from opulate.converter import emit
from opulate.graph import Node, Tensor
from opulate.graph.weights.storage import Stored
from opulate.schema.dtypes import INT32, OBJECT, UNRANKED, DType, Shape, computed_as, type_id_of


def tensor_list(name: str, element_type: DType) -> Tensor:
    """A tensor for a computed list. It carries words that describe it: type, rank and count."""
    words = np.array([type_id_of(element_type), 0, -1], "<i4")
    return Tensor(name, (), OBJECT, stored=Stored(words.view(np.uint8), is_description=True))


def list_node(op: str, name: str, element_type: DType, *operands: Tensor) -> Node:
    """A tensor list operator, whose output is a list until the caller gives it another."""
    attrs = {"element_dtype": type_id_of(element_type)}
    attrs |= {"num_elements": -1} if op == "TensorListStack" else {}
    attrs |= {"shape_type": type_id_of(INT32)} if op.endswith(("Reserve", "FromTensor")) else {}
    return Node(op, operands, [tensor_list(name, element_type)], attrs, name=name)


@dataclass(frozen=True, eq=False)
class Items:
    """A source's list, which becomes a .ms tensor list only once something is written to it."""

    length: Tensor
    dtype: DType
    shape: Shape = UNRANKED
    """An item's shape, as far as it is known."""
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
        return replace(items, handle=self._list_node(op, *operands))

    def get(self, index: Tensor) -> Tensor:
        if self.rows:
            return emit.gather(self.rows, emit.scalar(index), 0)
        handle = self.held(self.shape).handle
        return self._read("TensorListGetItem", self.shape, handle, index)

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
        return self._read("TensorListStack", (length, *self.shape), self.held(self.shape).handle)

    @property
    def _hint(self) -> Tensor:
        emit.require(self.shape != UNRANKED, "the rank of the list's items is not known yet")
        return emit.const(self.shape, INT32)

    def _node(self, op: str, *operands: Tensor | None) -> Node:
        return list_node(op, emit.graph().fresh_name(op), self.dtype, *filter(None, operands))

    def _list_node(self, op: str, *operands: Tensor | None) -> Tensor:
        emit.graph().steps.append(node := self._node(op, *operands))
        return node.outputs[0]

    def _read(self, op: str, shape: Shape, *operands: Tensor | None) -> Tensor:
        node = self._node(op, *operands, self._hint)
        node.outputs = [Tensor("", shape, self.dtype)]
        return emit.graph().insert(node)[0]
