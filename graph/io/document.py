"""The JSON form of a model, which `dump` writes and `pack` reads.

Nodes refer to tensors by key. A key is the tensor's name, unless that is absent or repeated.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

import pydantic

from opulate.graph.structure import WRITTEN_VERSION

FORMAT = "opulate-dump"
FORMAT_VERSION = 1
WEIGHTS_MARK = b"opulate weights "

Int32 = Annotated[int, pydantic.Field(ge=-(1 << 31), lt=1 << 31)]
Bytes = list[Annotated[int, pydantic.Field(ge=0, le=255)]]
Member = Annotated[Any, pydantic.AfterValidator(lambda v: v if isinstance(v, int) else str(v))]
"""An enum's member by name, or the number of one that the schema lacks."""


class Entry(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")


class PackedEntry(Entry):
    """Says that a tensor's array holds the file's own bytes, not its values."""

    compression: Member = "NONE"
    is_huffman_coded: bool = False
    clusters: list[float] | None = None
    is_description: bool = False


class TensorEntry(Entry):
    name: str | None = None
    """If it is not the key."""
    dtype: str
    shape: list[Int32]
    format: Member = "NHWC"
    values: list[Any] | None = None
    """A small constant, flattened."""
    array: str | None = None
    """The name of a larger one in the weights file."""
    packed: PackedEntry | None = None
    quant: list[dict[str, Any]] = []
    wire: dict[Literal["nodeType", "dataType", "refCount", "offset"], Int32] = {}
    """Fields that mean nothing to opulate."""


class NodeEntry(Entry):
    name: str = ""
    op: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any] = {}
    quant_type: Member = "QUANT_NONE"
    device_type: Int32 = -1


class SubgraphEntry(Entry):
    name: str = ""
    inputs: list[str]
    outputs: list[str] = []
    """For the first subgraph, the model's outputs stand in."""
    nodes: list[NodeEntry]


class OpenHarmonyWire(Entry):
    encrypt: bool = False
    decrypt_table: Bytes | None = None


class ModelWire(Entry):
    source_framework: Int32 = 0
    memory_pool_size: pydantic.NonNegativeInt = 0
    obfuscation_data: Bytes | None = None
    openharmony: OpenHarmonyWire | None = None
    """Present for a file of OpenHarmony's variant."""


class Document(Entry):
    format: Literal["opulate-dump"]
    format_version: Literal[1]
    name: str = ""
    version: str | None = WRITTEN_VERSION
    weights: str | None = None
    """The .npz file beside this one."""
    weights_id: str | None = None
    """What `dump` also wrote as that file's zip comment. A file that numpy saved again has none."""
    outputs: list[str]
    subgraphs: Annotated[list[SubgraphEntry], pydantic.Field(min_length=1)]
    unused_nodes: list[NodeEntry] = []
    tensors: dict[str, TensorEntry]
    wire: ModelWire = ModelWire()
