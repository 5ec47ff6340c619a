"""`Join`: what is known of a tensor that gets its value along several paths."""

from __future__ import annotations

import numpy as np

from opulate.base.dims import is_same, symbol
from opulate.registry import TensorSpec
from opulate.schema.dtypes import UNRANKED


class Join:
    """What holds for a tensor that gets its value along several paths, as a loop's state does.

    An axis on which they once disagreed keeps its own symbol, so that loops come to rest.
    """

    def __init__(self) -> None:
        self._symbols: dict[int, int] = {}
        self._is_unranked = False

    def __call__(self, first: TensorSpec, *others: TensorSpec) -> TensorSpec:
        specs = first, *others
        self._is_unranked |= any(s.shape == UNRANKED or s.ndim != first.ndim for s in specs)
        if self._is_unranked:
            return first.with_value(None).with_shape(UNRANKED)
        for axis, extent in enumerate(first.shape):
            if not all(is_same([extent], [spec.shape[axis]]) for spec in others):
                self._symbols.setdefault(axis, symbol())
        if not self._symbols and all(is_alike(first, spec) for spec in others):
            return first
        shape = [self._symbols.get(axis, extent) for axis, extent in enumerate(first.shape)]
        return first.with_value(None).with_shape(shape)


def is_alike(a: TensorSpec, b: TensorSpec) -> bool:
    """Whether two specs say the same of a tensor's shape and elements."""
    if not is_same(a.shape, b.shape) or (a.elements is None) != (b.elements is None):
        return False
    if a.elements is not None and b.elements is not None:
        return is_same(list(a.elements.flat), list(b.elements.flat))
    return a.value is b.value or np.array_equal(a.value, b.value)
