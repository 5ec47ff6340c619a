"""`Model`: a graph in memory, with the methods that edit, check and save it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy.typing as npt

from opulate.base.collector import collector_paused
from opulate.base.errors import InputError, OpulateError
from opulate.base.files import PathLike, Piece, Source
from opulate.base.limits import Limits, current_limits
from opulate.graph import display
from opulate.graph.edit import changes, reals
from opulate.graph.edit.emit import Operand
from opulate.graph.edit.extract import extract
from opulate.graph.io import encode
from opulate.graph.io.decode import read_into
from opulate.graph.node import Node
from opulate.graph.structure import Structure
from opulate.graph.tensor import Tensor
from opulate.graph.validate import raise_problems, validate
from opulate.schema.dtypes import Array


class Model(Structure):
    """A graph of nodes and tensors, which starts at `subgraphs[0]`.

    The editing methods take tensors and nodes, or their names. One that fails changes nothing.
    """

    def insert_after(
        self, tensor: str | Tensor, op: str, /, *operands: Operand, name: str = "", **attrs: Any
    ) -> Node:
        """Add the node `op(tensor, *operands)`. All that read `tensor` now read its result."""
        return changes.insert_after(self, self.tensor(tensor), op, operands, attrs, name)

    def replace_node(self, node: str | Node, op: str, /, *inputs: Operand, **attrs: Any) -> Node:
        """Have `op` compute the outputs of `node`, from the same inputs unless others are given."""
        return changes.replace_node(self, self.node(node), op, inputs, attrs)

    def remove_node(self, node: str | Node) -> None:
        """Drop `node`. All that read its output now read its first input that is no constant."""
        changes.remove_node(self, self.node(node))

    def add_output(self, tensor: str | Tensor, name: str = "") -> None:
        """Have the model return `tensor` too, after its other outputs, as `name` if given."""
        changes.add_output(self, self.tensor(tensor), name)

    def rename(self, tensor: str | Tensor, name: str) -> None:
        """Give `tensor` a name that no other has."""
        changes.rename(self, self.tensor(tensor), name)

    def set_input_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Declare other shapes for the named inputs, with -1 for a dynamic extent."""
        changes.set_input_shapes(self, shapes)

    def real_values(self, tensor: str | Tensor) -> Array:
        """A new array of the numbers that a constant stands for, dequantised if need be."""
        return reals.real_values(self, self.tensor(tensor))

    def set_real_values(
        self, tensor: str | Tensor, values: npt.ArrayLike, *, allow_saturation: bool = False
    ) -> None:
        """Make a constant stand for `values`, which have its shape. A quantised one stays so.

        Values that may drive an int8 tensor past its range are refused, unless that is allowed.
        """
        reals.set_real_values(self, self.tensor(tensor), values, allow_saturation)

    def extract(
        self,
        *,
        inputs: Sequence[str | Tensor] | None = None,
        outputs: Sequence[str | Tensor] | None = None,
    ) -> Model:
        """A new model that computes `outputs` from `inputs`. Both default to this model's."""

        def found(names: Sequence[str | Tensor]) -> list[Tensor]:
            return [self.tensor(name) for name in ([names] if isinstance(names, str) else names)]

        starts = None if inputs is None else found(inputs)
        return extract(self, starts, self.outputs if outputs is None else found(outputs))

    def validate(self) -> None:
        """Raise a `ModelError` if the structure or a parameter is at fault."""
        validate(self)

    def to_bytes(self) -> bytes:
        """The .ms file. Equal models give equal bytes."""
        return encode.encode_model(self)

    def save(self, path: PathLike, *, external_data: bool = False) -> None:
        """Write the .ms file whole, or leave `path` as it was.

        With `external_data`, and always near 2 GiB, the weights go in a .msw file beside it.
        """
        encode.save_model(self, path, external_data)

    def __repr__(self) -> str:
        return display.model_repr(self)

    def _repr_html_(self) -> str:
        return display.model_html(self)


def load(source: Source, *, limits: Limits | None = None) -> Model:
    """Read and validate a .ms model from a path or from bytes. Weights are read-only views."""
    model, problems = load_leniently(source, limits)
    raise_problems(problems, model.source)
    return model


def as_model(model: Model | Source) -> Model:
    if not isinstance(model, Model | str | os.PathLike | Piece):
        raise InputError(f"expected a Model, a path or bytes; found {type(model).__name__}")
    return model if isinstance(model, Model) else load(model)


def load_leniently(
    source: Source, limits: Limits | None = None
) -> tuple[Model, list[OpulateError]]:
    """As much of the model as can be read, and all that is wrong with it."""
    model = Model()
    with collector_paused():
        return model, read_into(model, source, limits or current_limits())
