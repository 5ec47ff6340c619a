"""BatchToSpace and SpaceToBatch: trading a block of pixels for as many images, and back."""

from __future__ import annotations

from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np
import pydantic

from opulate.base.errors import ModelError
from opulate.kernels.common.checks import (
    NonNegative,
    Positive,
    integers,
    require,
    require_rank,
    unknown_shape,
)
from opulate.registry import (
    OpParameter,
    Primitive,
    Site,
    TensorSpec,
    reg_kernel,
    reg_populate,
    reg_shape,
)
from opulate.registry.populate import describe_invalid
from opulate.schema.dtypes import Array

Block: TypeAlias = tuple[Positive, Positive]
Edges: TypeAlias = tuple[NonNegative, NonNegative, NonNegative, NonNegative]
"""Top, bottom, left, right."""

P = TypeVar("P", bound="_BlockParameter")


class _BlockParameter(OpParameter):
    """With no block here, block and edges are the node's inputs 1 and 2. Inputs win either way."""

    edges_field: ClassVar[str]

    block_shape: Block | None = None

    @pydantic.model_validator(mode="after")
    def _block_needs_edges(self) -> _BlockParameter:
        if self.block_shape is not None and getattr(self, self.edges_field) is None:
            raise ValueError(f"{self.edges_field}: required when the block is given, but absent")
        return self

    def to_attrs(self, op: str) -> dict[str, Any]:
        edges = getattr(self, self.edges_field)
        return {
            _block_field(op): self.block_shape,
            self.edges_field: edges and (edges[:2], edges[2:]),
        }

    def flops(self, site: Site) -> int:
        return 0

    def geometry(self, *operands: TensorSpec | None) -> tuple[Block, Edges]:
        """Block and edges, from the node's inputs after x if it has them."""
        block, edges = operands
        name, params = self.edges_field, self
        if block is not None:
            if edges is None:
                raise ModelError(f"a block input needs a {name} input after it")
            given = {"block_shape": integers(block, "block"), name: integers(edges, name)}
            params = _validated(type(self), given, "the block input")
        if params.block_shape is None:
            raise ModelError(f"no block: expected the attribute, or block and {name} as inputs")
        return params.block_shape, getattr(params, name)


class BatchToSpaceParameter(_BlockParameter):
    edges_field = "crops"

    crops: Edges | None = None


class SpaceToBatchParameter(_BlockParameter):
    edges_field = "paddings"

    paddings: Edges | None = None


@reg_populate("BatchToSpace", "BatchToSpaceND")
def populate_batch_to_space(primitive: Primitive) -> BatchToSpaceParameter:
    return _populate(BatchToSpaceParameter, primitive)


@reg_populate("SpaceToBatch", "SpaceToBatchND")
def populate_space_to_batch(primitive: Primitive) -> SpaceToBatchParameter:
    return _populate(SpaceToBatchParameter, primitive)


def _block_field(op: str) -> str:
    return "block_shape" if op.endswith("ND") else "block_size"


def _populate(cls: type[P], primitive: Primitive) -> P:
    """Each primitive type is read from its own table, whose names for the block differ."""
    block_field = _block_field(primitive.op)
    block, rows = primitive.attrs[block_field], primitive.attrs[cls.edges_field]
    if not block:
        return cls()
    edges = None if rows is None else [edge for row in rows for edge in row or ()]
    return _validated(cls, {"block_shape": block, cls.edges_field: edges}, block_field)


def _validated(cls: type[P], fields: dict[str, Any], block_name: str) -> P:
    for name, field, count in (block_name, "block_shape", 2), (cls.edges_field, cls.edges_field, 4):
        values = fields[field]
        if values is not None and len(values) != count:
            raise ModelError(f"{name}: expected {count} values, found {len(values)}: {values[:8]}")
    try:
        return cls(**fields)
    except pydantic.ValidationError as error:
        raise ModelError(describe_invalid(error).replace("block_shape", block_name)) from None


@reg_shape(BatchToSpaceParameter)
def batch_to_space_shape(
    params: BatchToSpaceParameter,
    x: TensorSpec,
    block: TensorSpec | None = None,
    crops: TensorSpec | None = None,
) -> TensorSpec:
    require_rank(x, 4)
    if any(spec and spec.value is None for spec in (block, crops)):
        return x.like((*unknown_shape(3), x.shape[3]))
    (rows, columns), (top, bottom, left, right) = params.geometry(block, crops)
    batch, height, width, channels = x.shape
    require(
        batch % (rows * columns) == 0,
        f"the batch of {batch} is not divisible by the {rows}x{columns} block",
    )
    height, width = height * rows, width * columns
    require(
        top + bottom < height and left + right < width,
        f"crops {[top, bottom, left, right]} leave nothing of {height}x{width}",
    )
    return x.like(
        (batch // (rows * columns), height - top - bottom, width - left - right, channels)
    )


@reg_kernel(BatchToSpaceParameter)
def batch_to_space(
    params: BatchToSpaceParameter,
    x: Array,
    block: Array | None = None,
    crops: Array | None = None,
    *,
    site: Site,
) -> Array:
    (rows, columns), (top, _, left, _) = params.geometry(*_operands(block, crops))
    _, height, width, channels = x.shape
    batch, out_height, out_width, _ = site.outputs[0].shape
    blocks = x.reshape(rows, columns, batch, height, width, channels).transpose(2, 3, 0, 4, 1, 5)
    whole = blocks.reshape(batch, height * rows, width * columns, channels)
    return whole[:, top : top + out_height, left : left + out_width]


@reg_shape(SpaceToBatchParameter)
def space_to_batch_shape(
    params: SpaceToBatchParameter,
    x: TensorSpec,
    block: TensorSpec | None = None,
    paddings: TensorSpec | None = None,
) -> TensorSpec:
    require_rank(x, 4)
    if any(spec and spec.value is None for spec in (block, paddings)):
        return x.like((*unknown_shape(3), x.shape[3]))
    (rows, columns), (top, bottom, left, right) = params.geometry(block, paddings)
    batch, height, width, channels = x.shape
    height, width = top + height + bottom, left + width + right
    require(
        height % rows == 0 and width % columns == 0,
        f"the padded size {height}x{width} is not divisible by the {rows}x{columns} block",
    )
    return x.like((batch * rows * columns, height // rows, width // columns, channels))


@reg_kernel(SpaceToBatchParameter)
def space_to_batch(
    params: SpaceToBatchParameter,
    x: Array,
    block: Array | None = None,
    paddings: Array | None = None,
) -> Array:
    (rows, columns), (top, bottom, left, right) = params.geometry(*_operands(block, paddings))
    padded = np.pad(x, ((0, 0), (top, bottom), (left, right), (0, 0)))
    batch, height, width, channels = padded.shape
    height, width = height // rows, width // columns
    blocks = padded.reshape(batch, height, rows, width, columns, channels).transpose(
        2, 4, 0, 1, 3, 5
    )
    return blocks.reshape(rows * columns * batch, height, width, channels)


def _operands(*arrays: Array | None) -> list[TensorSpec | None]:
    return [None if array is None else TensorSpec.of(array) for array in arrays]
