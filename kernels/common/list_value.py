"""`TensorList`: the value that the tensor list operators pass around."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from opulate.base.errors import ModelError
from opulate.base.limits import current_limits
from opulate.kernels.common.checks import require
from opulate.schema.dtypes import FLOAT32, Array, DType, Shape, computed_as, dtype_of

MAX_LENGTH = 2**31 - 1

_Trie: TypeAlias = dict[int, Any]
_SHIFTS = (24, 18, 12, 6, 0)
_BYTES_BESIDE_AN_ITEM = 256  # so that countless empty items count against the limit too


@dataclass(frozen=True, eq=False)
class TensorList:
    """Slots that may each hold an array.

    A list never changes, since other nodes may still read it. Its items sit in a trie that it
    shares with the list that it was made from, so a loop fills n slots in O(n), not O(n²).
    """

    length: int = 0
    element_shape: Shape | None = None
    """The shape of slots that are not set. -1 is an unknown extent, and None an unknown rank."""
    element_dtype: DType | None = None
    can_grow: bool = True
    _items: _Trie = field(default_factory=dict, repr=False)
    nbytes: int = 0

    @classmethod
    def of(cls, value: object) -> TensorList:
        """`value` as a list. Bytes are a file's description of one that nothing has filled."""
        if isinstance(value, TensorList):
            return value
        if not isinstance(value, bytes):
            found = f"a {value.dtype} tensor" if isinstance(value, np.ndarray) else "a closure"
            raise ModelError(f"expected a tensor list, found {found}")
        words = np.frombuffer(value, "<i4", len(value) // 4).tolist()
        is_whole = len(words) >= 2 and 0 <= words[1] <= len(words) - 2
        require(is_whole, f"the description of a tensor list is cut short: {words[:8]}")
        type_id, rank, *rest = words
        length = max(rest[rank], 0) if len(rest) > rank else 0
        return cls(length, tuple(rest[:rank]) or None, element_type(type_id))

    def get(self, index: int) -> Array | None:
        if not 0 <= index < self.length:
            raise ModelError(f"index {index} is out of range for a list of {self.length}")
        return self._find(index)

    def with_item(self, index: int, item: Array) -> TensorList:
        """The list with `item` in slot `index`, lengthened to reach it if it can grow."""
        return self.with_items([(index, item)])

    def with_items(self, additions: Iterable[tuple[int, Array]]) -> TensorList:
        root, length, dtype, size = dict(self._items), self.length, self.element_dtype, self.nbytes
        limits, leaf, leaf_number = current_limits(), root, -1
        for index, item in additions:
            if not 0 <= index < (MAX_LENGTH if self.can_grow else self.length):
                raise ModelError(f"index {index} is out of range for a list of {length}")
            if root and item.dtype != dtype:
                raise ModelError(f"a list of {dtype} cannot take an item of {item.dtype}")
            if index >> _SHIFTS[-2] != leaf_number:
                leaf, leaf_number = _own_leaf(root, index), index >> _SHIFTS[-2]
            size += _cost(item) - _cost(leaf.get(index & 63))
            limits.check("max_memory_bytes", size, "the size in bytes of the tensor list")
            leaf[index & 63], length, dtype = item, max(length, index + 1), item.dtype
        return replace(self, length=length, element_dtype=dtype, _items=root, nbytes=size)

    @classmethod
    def of_rows(cls, x: Array) -> TensorList:
        """A list of the rows of `x`, which are not copied."""
        size = x.nbytes + len(x) * _BYTES_BESIDE_AN_ITEM
        current_limits().check("max_memory_bytes", size, "the size in bytes of the tensor list")
        rows = ((index, x[index, ...]) for index in range(len(x)))
        return cls(len(x), x.shape[1:], x.dtype).with_items(rows)

    def items(self) -> Iterator[tuple[int, Array]]:
        """The slots that are set, in no particular order."""
        return _walk(self._items, 0, len(_SHIFTS))

    def blank(self, hint: Shape | None = None, dtype: DType | None = None) -> Array:
        """What a slot that is not set reads as: zeros, shaped like the items if there are any."""
        if first := next(self.items(), None):
            shape: Shape | None = first[1].shape
        else:
            shape = _merged(self.element_shape, hint)
        if shape is None or min(shape, default=0) < 0:
            require(not self.length, "the list has no item yet, and its element shape is not known")
            shape = tuple(max(extent, 0) for extent in shape or ())
        dtype = next(d for d in (self.element_dtype, dtype, FLOAT32) if d is not None)
        current_limits().check_tensor(shape, dtype.itemsize)
        return np.broadcast_to(np.array(b"" if dtype.kind == "O" else 0, dtype), shape)

    def stacked(self, hint: Shape | None = None, dtype: DType | None = None) -> Array:
        blank = self.blank(hint, dtype)
        current_limits().check_tensor((self.length, *blank.shape), blank.itemsize)
        result = np.broadcast_to(blank, (self.length, *blank.shape)).copy()
        for index, item in self.items():
            if item.shape != blank.shape:
                raise ModelError(
                    f"items of shapes {list(blank.shape)} and {list(item.shape)} cannot be stacked"
                )
            result[index, ...] = item
        return result

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        """Callers receive a list as its items, stacked."""
        return np.asarray(self.stacked(), dtype)

    def _find(self, index: int) -> Array | None:
        node: Any = self._items
        for key in _path(index):
            if (node := node.get(key)) is None:
                return None
        item: Array = node
        return item


def element_type(type_id: int) -> DType | None:
    """Files write 0 for a type that only the first item will tell."""
    return computed_as(dtype_of(type_id)) if type_id > 0 else None


def _path(index: int) -> list[int]:
    return [index >> _SHIFTS[0], *(index >> shift & 63 for shift in _SHIFTS[1:])]


def _own_leaf(root: _Trie, index: int) -> _Trie:
    """The node that holds `index`, after copying the way to it, which other lists may share."""
    node = root
    for key in _path(index)[:-1]:
        node[key] = dict(node.get(key, ()))
        node = node[key]
    return node


def _walk(node: _Trie, prefix: int, depth: int) -> Iterator[tuple[int, Array]]:
    for key, child in node.items():
        if depth == 1:
            yield prefix << 6 | key, child
        else:
            yield from _walk(child, prefix << 6 | key, depth - 1)


def _cost(item: Array | None) -> int:
    return 0 if item is None else item.nbytes + _BYTES_BESIDE_AN_ITEM


def _merged(own: Shape | None, hint: Shape | None) -> Shape | None:
    if own is None or hint is None or len(own) != len(hint):
        return hint if own is None else own
    return tuple(other if extent < 0 else extent for extent, other in zip(own, hint, strict=True))
