"""`reg_source_format`: a plugin's format, which it reads into a model with a `Builder`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from opulate.base.errors import ConversionError, OpulateError, PluginError, UnsupportedError
from opulate.converter.hints import annotate
from opulate.converter.importers.graph import Imported
from opulate.converter.sources.base import Inputs, Narrowness, Outline, Port, SourceFormat, in_order
from opulate.graph import Model
from opulate.graph.names import unique_names
from opulate.registry.lowering import find_lowering
from opulate.registry.plugins import import_installed
from opulate.registry.signature import check_signature
from opulate.registry.table import Table, owner_of
from opulate.schema.dtypes import Array, Shape

F = TypeVar("F", bound=Callable[..., Any])

SOURCE_FORMATS: Table[str, SourceFormat] = Table("source format")


def reg_source_format(
    title: str,
    *,
    recognizes: Callable[[bytes], object],
    run: Callable[[bytes, Sequence[Array]], Sequence[Array]] | None = None,
    override: bool = False,
) -> Callable[[F], F]:
    """Register `read(data) -> Model`, for `convert` to take the files that it `recognizes`.

    `run(data, inputs)` gives the outputs by the format's own means, to verify the result against.
    """

    def register(read: F) -> F:
        check_signature(read, "reader", ["data"])
        kind = _Registered(title, owner_of(read), read, recognizes, run)
        SOURCE_FORMATS.add(title, kind, source=read, label=title, override=override)
        return read

    return register


def registered_formats() -> list[SourceFormat]:
    import_installed()
    return [entry.value for entry in SOURCE_FORMATS.entries.values()]


@dataclass
class _Registered(SourceFormat):
    title: str
    owner: str
    read: Callable[[bytes], Model]
    test: Callable[[bytes], object]
    runner: Callable[[bytes, Sequence[Array]], Sequence[Array]] | None

    def __post_init__(self) -> None:
        self.name, self.layout = self.title.lower(), "NHWC"
        self.runtime, self.runtime_module = f"the {self.title} plugin", ""

    def recognizes(self, data: bytes) -> bool:
        return bool(self._call(self.test, data))

    def import_model(
        self, data: bytes, path: Path | None, shapes: Mapping[str, Shape] | None, allow_custom: bool
    ) -> Imported:
        model = self._model(data)
        if shapes:
            model.set_input_shapes(shapes)
        for node in () if allow_custom else model.nodes:
            if node.primitive.is_custom and not find_lowering(node.params):
                raise ConversionError("it needs allow_custom=True (--allow-custom)", at=node)
        return Imported(model, annotate(model))

    def input_names(self, data: bytes) -> list[str]:
        return unique_names(self._model(data).inputs, "input")

    def outline(self, data: bytes) -> Outline:
        model = self._model(data)
        ports = [Port(tensor.shape, tensor.dtype) for tensor in model.inputs]
        inputs = dict(zip(unique_names(model.inputs, "input"), ports, strict=True))
        return Outline(inputs, unique_names(model.outputs, "output"))

    def narrowness(self, data: bytes) -> Narrowness:
        return Narrowness(is_quantized=any(tensor.quant for tensor in self._model(data).tensors))

    def run(
        self, data: bytes, path: Path | None, inputs: Inputs, intermediates: bool, optimized: bool
    ) -> dict[str, Array]:
        if self.runner is None:
            raise UnsupportedError(f"plugin {self.owner!r} has no way to run a {self.title} file")
        outline = self.outline(data)
        outputs = self.runner(data, in_order(inputs, list(outline.inputs)))
        return dict(zip(outline.outputs, map(np.asarray, outputs), strict=True))

    def _model(self, data: bytes) -> Model:
        model = self._call(self.read, data)
        if not isinstance(model, Model):
            raise PluginError(
                f"the {self.title} reader from plugin {self.owner!r} must return a Model, as "
                f"`builder.finish` does; found {type(model).__name__}"
            )
        return model.copy()

    def _call(self, function: Callable[[bytes], object], data: bytes) -> object:
        try:
            return function(data)
        except (OpulateError, MemoryError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ConversionError(f"plugin {self.owner!r} cannot read it: {cause}") from error
