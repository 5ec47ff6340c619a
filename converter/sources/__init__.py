"""The table of source formats."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from opulate.base.errors import FormatError, InputError, in_file
from opulate.base.files import HOW_TO_FREEZE, Source, file_kind, read_source, why_unreadable
from opulate.converter.sources.base import Choices, SourceFile, SourceFormat
from opulate.converter.sources.caffe import Caffe
from opulate.converter.sources.mindir import Mindir
from opulate.converter.sources.onnx import Onnx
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
}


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


def read_model(source: Source) -> tuple[bytes, Path | None]:
    """As `read_source`, with advice for a SavedModel's folder."""
    if isinstance(source, str | os.PathLike) and os.path.isfile(Path(source, "saved_model.pb")):  # noqa: PTH113 (it never raises)
        with in_file(source):
            raise FormatError(HOW_TO_FREEZE)
    return read_source(source)


def open_source(
    source: Source | SourceFile,
    weight_file: Source | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    signature: str | None = None,
) -> SourceFile:
    if isinstance(source, SourceFile):
        return source
    data, path = read_model(source)
    inputs, outputs = (
        [x] if isinstance(x, str) else list(x or ()) for x in (input_names, output_names)
    )
    choices = Choices(weight_file, inputs, outputs, signature)
    with in_file(path):
        kind = format_of(data)
        for field, value in choices._asdict().items():
            if value and field not in kind.choosable:
                takers = " and ".join(other.title for other in FORMATS if field in other.choosable)
                raise InputError(f"{field} ({_FLAGS[field]}) is for {takers}, not {kind.title}")
        kind = kind.with_choices(choices)
        return SourceFile(kind, kind.chosen_part(data), path)
