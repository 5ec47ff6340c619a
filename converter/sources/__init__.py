"""The table of source formats."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

from opulate.base.errors import FormatError, InputError, in_file
from opulate.base.files import Source, file_kind, read_source, why_unreadable
from opulate.converter.sources.base import Choices, SourceFile, SourceFormat
from opulate.converter.sources.bundles import frozen, is_saved_model, is_task, model_in_task
from opulate.converter.sources.caffe import Caffe
from opulate.converter.sources.mindir import Mindir
from opulate.converter.sources.onnx import Onnx
from opulate.converter.sources.pytorch import Pytorch, is_pytorch, open_pytorch
from opulate.converter.sources.registered import registered_formats
from opulate.converter.sources.tensorflow import Tensorflow
from opulate.converter.sources.tflite import Tflite

FORMATS: tuple[SourceFormat, ...] = (Onnx(), Tflite(), Mindir(), Tensorflow(), Caffe())
TITLES = f"{', '.join(source.title for source in FORMATS[:-1])} or {FORMATS[-1].title}"
_FLAGS = {
    "weight_file": "--weightFile",
    "input_names": "--input-name",
    "output_names": "--output-name",
    "signature": "--signature",
    "keep_state": "--keep-state",
}


@runtime_checkable
class _Proto(Protocol):
    """Such as onnx.ModelProto."""

    def SerializeToString(self) -> bytes: ...  # noqa: N802


class _Module(Protocol):
    """A torch.nn.Module or an ExportedProgram."""

    def named_parameters(self) -> Any: ...


Convertible: TypeAlias = Source | _Proto | _Module


def find_format(data: bytes) -> SourceFormat | None:
    return next(
        (source for source in (*registered_formats(), *FORMATS) if source.recognizes(data)), None
    )


def format_of(data: bytes) -> SourceFormat:
    """As `find_format`, with an error that says what else the file seems to be."""
    if found := find_format(data):
        return found
    if file_kind(data) == "ms":
        raise FormatError(f"this is already a .ms model; expected {TITLES}")
    if reason := why_unreadable(data):
        raise FormatError(reason)
    raise FormatError(f"expected an {TITLES} model, but the file starts with {data[:8]!r}")


def open_source(
    source: Convertible | SourceFile,
    weight_file: Source | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    signature: str | None = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    keep_state: bool | None = None,
) -> SourceFile:
    if isinstance(source, SourceFile):
        return source
    inputs, outputs = (
        [x] if isinstance(x, str) else list(x or ()) for x in (input_names, output_names)
    )
    choices = Choices(
        weight_file, inputs, outputs, signature, example_inputs, dynamic_shapes, keep_state
    )
    if is_pytorch(source):
        with in_file(source if isinstance(source, str | os.PathLike) else None):
            _require_heeded(choices, Pytorch)
            return open_pytorch(source, choices)
    path: Path | None
    if is_saved_model(source):
        with in_file(path := Path(source)):  # type: ignore[arg-type]
            data, results = frozen(path, signature)
        choices = choices._replace(output_names=outputs or results, signature=None)
    else:
        given: Any = source.SerializeToString() if isinstance(source, _Proto) else source
        data, path = read_source(given)
    with in_file(path):
        if is_task(data) and not find_format(data) and (inner := model_in_task(data, signature)):
            data, choices = inner, choices._replace(signature=None)
        _require_heeded(choices, kind := format_of(data))
        kind = kind.with_choices(choices)
        return SourceFile(kind, kind.chosen_part(data), path)


def _require_heeded(choices: Choices, kind: SourceFormat | type[SourceFormat]) -> None:
    for field, value in choices._asdict().items():
        is_given = bool(value) if isinstance(value, list | str) else value is not None
        if is_given and field not in kind.choosable:
            takers = [other.title for other in FORMATS if field in other.choosable]
            flag = f" ({_FLAGS[field]})" if field in _FLAGS else ""
            raise InputError(
                f"{field}{flag} is for {' and '.join(takers) or Pytorch.title}, not {kind.title}"
            )
