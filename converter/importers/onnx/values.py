"""What an importer is given besides tensors: `Body` and `Series`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.graph import Tensor

OnnxOperand = Tensor
"""The manual's name for what an importer gets for each input."""


@dataclass(frozen=True)
class Body:
    """A graph attribute. Calling it lowers its nodes, with these values for its inputs."""

    lower: Callable[..., list[Any]]
    input_ranks: Sequence[int]
    """As declared, and 0 if not."""

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.lower(*inputs)


@dataclass(frozen=True)
class Series:
    """An ONNX sequence. It leaves no trace in the converted model."""

    items: tuple[Tensor, ...] = ()

    def place(self, position: Tensor | None, default: int, room: int = 0) -> int:
        at = default if position is None else emit.ints(position, "the position")[0]
        if not -len(self.items) <= at < len(self.items) + room:
            raise ConversionError(f"position {at} is outside a sequence of {len(self.items)}")
        return at + len(self.items) * (at < 0)
