"""`SourceFormat`: all that the converter knows about a format that it reads."""

from __future__ import annotations

import copy
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from opulate.base.errors import InputError, UnsupportedError, import_extra
from opulate.base.files import Source, file_kind
from opulate.converter.importers.graph import Imported
from opulate.graph import Tensor
from opulate.registry import Quantization
from opulate.schema.dtypes import UNRANKED, Array, DType, Shape

Inputs: TypeAlias = Mapping[str, Array] | Sequence[Array]


class OutlineNode(NamedTuple):
    """A node, with its tensors by key."""

    name: str
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]


class Port(NamedTuple):
    """An input. Its shape has -1 for any extent, and is None if even the rank is unknown."""

    shape: Shape | None
    dtype: DType


@dataclass
class Outline:
    """A model's main graph, without its weights and attributes."""

    inputs: dict[str, Port] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    nodes: list[OutlineNode] = field(default_factory=list)
    quant: dict[str, Quantization] = field(default_factory=dict)


def ports_of(inputs: Mapping[str, Tensor]) -> dict[str, Port]:
    return {k: Port(None if x.shape == UNRANKED else x.shape, x.dtype) for k, x in inputs.items()}


class Narrowness(NamedTuple):
    """The ways in which a model computes with fewer bits than float32 has."""

    is_quantized: bool = False
    has_halves: bool = False


class Choices(NamedTuple):
    """What some formats' files leave for the caller to say."""

    weight_file: Source | None = None
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    signature: str | None = None
    example_inputs: Any = None
    dynamic_shapes: Any = None
    keep_state: bool | None = None


class SourceFormat(ABC):
    """Each method takes the file's bytes. `path` is for the files that a model names beside it."""

    name: str
    """As `file_kind` says it, and the name of any extra that installs its runtime."""
    title: str
    layout: str
    """The usual layout of this format's images."""
    runtime: str
    runtime_module: str
    choosable: Sequence[str] = ()
    """The fields of `Choices` that it heeds."""
    choices = Choices()

    def with_choices(self, choices: Choices) -> SourceFormat:
        chosen = copy.copy(self)
        chosen.choices = choices
        return chosen

    def chosen_part(self, data: bytes) -> bytes:
        """The file that every other method takes, where `choices` pick one of several models."""
        return data

    @property
    def fmk(self) -> str:
        """As converter_lite names it."""
        return self.title.upper()

    def metadata(self, data: bytes) -> dict[str, str]:
        """What the file says of the model, apart from what it computes."""
        return {}

    def stand_ins(self, data: bytes) -> list[str]:
        """The operators that its runtime lacks, for which `run` takes a plugin's kernels."""
        return []

    def require_runtime(self) -> None:
        if self.runtime_module:  # a plugin brings its own
            import_extra(self.runtime_module, self.name)

    def recognizes(self, data: bytes) -> bool:
        return file_kind(data) == self.name

    @abstractmethod
    def import_model(
        self, data: bytes, path: Path | None, shapes: Mapping[str, Shape] | None, allow_custom: bool
    ) -> Imported:
        """The model that computes the same, before any pass."""

    @abstractmethod
    def input_names(self, data: bytes) -> list[str]: ...

    @abstractmethod
    def outline(self, data: bytes) -> Outline: ...

    @abstractmethod
    def narrowness(self, data: bytes) -> Narrowness: ...

    @abstractmethod
    def run(
        self, data: bytes, path: Path | None, inputs: Inputs, intermediates: bool, optimized: bool
    ) -> dict[str, Array]:
        """As `run_source`."""

    def tensors(
        self, data: bytes, path: Path | None, inputs: Sequence[Array]
    ) -> Iterator[tuple[str, Array]]:
        """The computed tensors and the outputs, by their keys in the outline, a few at a time."""
        outline, values = self.outline(data), self.run(data, path, inputs, True, False)
        yield from zip(outline.outputs, values.values(), strict=False)
        for key in (key for node in outline.nodes for key in node.outputs):
            if key in values and key not in outline.outputs:
                yield key, values.pop(key)


class Framework(SourceFormat):
    """A format whose runtime is a whole framework: no extra installs it, and it loads slowly."""

    package: str

    def require_runtime(self) -> None:
        if importlib.util.find_spec(self.runtime_module) is None:
            raise UnsupportedError(f"{self.runtime} is not installed: pip install {self.package}")

    def input_names(self, data: bytes) -> list[str]:
        return list(self.outline(data).inputs)


class SourceFile(NamedTuple):
    """A model that has been read and recognised."""

    kind: SourceFormat
    data: bytes
    path: Path | None


def in_order(inputs: Inputs, names: Sequence[str]) -> Sequence[Array]:
    if isinstance(inputs, Mapping):
        if missing := [name for name in names if name not in inputs]:
            raise InputError(f"the source's input {missing[0]!r} is missing")
        return [inputs[name] for name in names]
    if len(inputs) != len(names):
        raise InputError(f"the source takes {len(names)} inputs, found {len(inputs)}")
    return inputs
