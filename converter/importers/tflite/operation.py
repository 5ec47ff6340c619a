"""What an import rule is given, and how one is registered."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from flatbuffers import flexbuffers

from opulate.base.errors import FormatError, PluginError
from opulate.converter import emit
from opulate.converter.emit import require as require
from opulate.converter.importers.rules import Rules, SourceNode
from opulate.converter.importers.tflite.file import CUSTOM_PREFIX, tflite_schema
from opulate.converter.importers.tflite.graph import TfliteImport
from opulate.converter.importers.tflite.variables import Variables
from opulate.graph import Tensor
from opulate.graph.edit.emit import real_type
from opulate.graph.quantization import float_values
from opulate.schema import Record
from opulate.schema.dtypes import Array

R = TypeVar("R", bound=Callable[..., Tensor | Sequence[Tensor]])

RULES = Rules("TFLite")


def reg_tflite_import(*codes: str, override: bool = False) -> Callable[[R], R]:
    """Register `rule(op, *inputs)` for builtin operators such as "CONV_2D", or "Custom:NAME".

    `op` is a `TfliteOperator`. The rule adds nodes with `op.add`, and returns the tensor, or the
    list of tensors, that holds the result. It is written for real numbers: quantised inputs and
    outputs are converted around it. A parameter with a default of None is an optional input.
    To refuse, raise `ConversionError` with the reason.
    """
    builtins = tflite_schema().enums["BuiltinOperator"].numbers
    for code in codes or (None,):
        if not isinstance(code, str) or not (code in builtins or code.startswith(CUSTOM_PREFIX)):
            raise PluginError(
                f"reg_tflite_import takes names such as 'CONV_2D' or 'Custom:NAME', found {code!r}"
            )
    return RULES(*codes, override=override)


@dataclass(eq=False)
class TfliteOperator(SourceNode):
    """One operator of a .tflite file."""

    outputs: Sequence[Tensor]
    """The results as the file declares them. An extent of -1 is unknown."""
    custom_options: bytes
    """A custom operator's options, undecoded."""
    _record: Record
    _graph: TfliteImport
    _variables: Variables
    _shifts: Sequence[int]
    """What was taken from the stored integers of each input, and then of each output."""
    _inputs: Sequence[Tensor | None] = ()
    """As they are stored."""

    @property
    def code(self) -> str:
        """Such as "CONV_2D" or "Custom:NAME"."""
        return self.op

    def options(self, table: str) -> Record:
        """The builtin options of that type, such as "Conv2DOptions", or else their defaults."""
        for union in ("builtin_options", "builtin_options_2"):
            if self._record[f"{union}_type"] == table and self._record[union]:
                return dict(self._record[union])
        return dict(tflite_schema().tables[table].defaults)

    def attributes(self) -> dict[str, Any]:
        """The numbers, strings and lists of numbers in a custom operator's FlexBuffers map."""
        if not self.custom_options:
            return {}
        # The decoder checks nothing, so damage surfaces as any kind of exception.
        with contextlib.suppress(Exception):
            found = flexbuffers.GetRoot(self.custom_options).AsMap
            if len(found) <= len(self.custom_options):
                pairs = zip(found.Keys, found.Values, strict=True)
                return {key.AsKey: _flat(value, len(self.custom_options)) for key, value in pairs}
        raise FormatError("its custom options are not a FlexBuffers map of plain values")

    def declare(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """State the shape of a result, for when dynamic inputs hide it. Returns `tensor`."""
        return self._graph.declare(tensor, tuple(shape))

    def value(self, tensor: Tensor) -> Array | None:
        """The values of `tensor`, if they are known before the model runs."""
        return float_values(tensor, None, dequantize=False) if tensor.is_constant else None

    def constant(self, tensor: Tensor, what: str) -> Array:
        """As `value`, but refuse the operator if there is none. `what` names the input."""
        return emit.values(tensor, what).astype(real_type(tensor), copy=False)

    def rank(self, tensor: Tensor, *allowed: int) -> int:
        """The rank of `tensor`, which must be known, and one of `allowed` if any are given."""
        rank, expected = tensor.ndim, " or ".join(map(str, allowed))
        require(rank in allowed or not allowed, f"{tensor} must have rank {expected}, found {rank}")
        return rank

    def extent(self, tensor: Tensor, axis: int) -> int:
        """The extent of `tensor` along `axis`, which must be fixed."""
        return emit.fixed_extent(tensor, axis)


def _flat(value: Any, longest: int) -> Any:
    if value.IsString or value.IsBlob or not (value.IsVector or value.IsTypedVector):
        return value.Value
    items = value.AsVector if value.IsVector else value.AsTypedVector
    if value.IsMap or len(items) > longest or not all(i.IsNumeric or i.IsBool for i in items):
        raise ValueError("nested")
    return [item.Value for item in items]
