"""TFLite as a source format, with LiteRT to run it."""

from __future__ import annotations

import io
import os
import sys
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opulate.base.errors import FormatError, import_extra
from opulate.converter.importers.graph import Imported
from opulate.converter.sources.base import (
    Inputs,
    Narrowness,
    Outline,
    OutlineNode,
    Port,
    SourceFormat,
    in_order,
)
from opulate.inputs.text import decode_text
from opulate.registry import Quantization
from opulate.schema.dtypes import Array, Shape

if TYPE_CHECKING:
    from opulate.converter.importers.tflite.file import TfliteFile


class Tflite(SourceFormat):
    name, title, layout = "tflite", "TFLite", "NHWC"
    runtime, runtime_module = "LiteRT", "ai_edge_litert"
    choosable = ("signature", "keep_state")

    def chosen_part(self, data: bytes) -> bytes:
        from opulate.converter.importers.tflite.file import with_signature

        return with_signature(data, name) if (name := self.choices.signature) else data

    def metadata(self, data: bytes) -> dict[str, str]:
        """The text files in the zip archive that TFLite's tools append, such as labels."""
        found = {}
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
            for file in archive.infolist():
                if file.filename.endswith(".txt") and file.file_size <= len(data):
                    with suppress(FormatError, RuntimeError, zlib.error):
                        found[file.filename] = decode_text(archive.read(file), file.filename)
        return found

    def import_model(
        self, data: bytes, path: Path | None, shapes: Mapping[str, Shape] | None, allow_custom: bool
    ) -> Imported:
        from opulate.converter.importers.tflite import import_tflite

        return import_tflite(
            data, input_shapes=shapes, allow_custom=allow_custom, keep_state=self.choices.keep_state
        )

    def input_names(self, data: bytes) -> list[str]:
        return _file(data).input_names()

    def outline(self, data: bytes) -> Outline:
        from opulate.converter.importers.tflite.file import has_scale, numbers

        outline, file = Outline(), _file(data)
        graph = file.subgraph(0)
        tensors = graph["tensors"] or []
        counts = Counter(tensor["name"] for tensor in tensors)
        # LiteRT's values come by name, so a tensor without one of its own goes unchecked.
        keys = [
            tensor["name"] if tensor["name"] and counts[tensor["name"]] == 1 else f"#{index}"
            for index, tensor in enumerate(tensors)
        ]

        def keys_of(indices: Any) -> list[str]:
            return [keys[i] for i in numbers(indices) if 0 <= i < len(keys)]

        by_key = dict(zip(keys, tensors, strict=True))
        for key, tensor in by_key.items():
            entry = tensor["quantization"]
            if has_scale(tensor) and len(entry["scale"]) == 1:
                outline.quant[key] = Quantization.per_tensor(
                    *entry["scale"], *numbers(entry["zero_point"])[:1]
                )
        for key in keys_of(graph["inputs"]):
            tensor = by_key[key]
            shape = numbers(tensor["shape_signature"]) or numbers(tensor["shape"])
            dtype = np.dtype(np.sctypeDict.get(str(tensor["type"]).lower(), object))
            outline.inputs[key] = Port(tuple(shape), dtype)
        outline.outputs = keys_of(graph["outputs"])
        for index, operator in enumerate(graph["operators"] or []):
            op = file.code_of(operator)
            inputs, outputs = keys_of(operator["inputs"]), keys_of(operator["outputs"])
            # TFLite's operators have no names. This is the one that MindSpore Lite makes up.
            outline.nodes.append(OutlineNode(f"{op}-{index}", op, inputs, outputs))
        return outline

    def narrowness(self, data: bytes) -> Narrowness:
        return Narrowness(is_quantized=_file(data).is_quantized())

    def run(
        self, data: bytes, path: Path | None, inputs: Inputs, intermediates: bool, optimized: bool
    ) -> dict[str, Array]:
        litert = import_extra("ai_edge_litert.interpreter", "tflite")

        def run(resolver: Any) -> dict[str, Array]:
            with _quiet():
                interpreter = litert.Interpreter(
                    model_content=data,
                    experimental_op_resolver_type=resolver,
                    experimental_preserve_all_tensors=intermediates,
                )
                return _invoke(interpreter, inputs, intermediates)

        if not optimized:
            try:
                return run(litert.OpResolverType.BUILTIN_REF)
            except (RuntimeError, ValueError):
                pass  # the reference kernels lack some operators, such as MediaPipe's
        return run(litert.OpResolverType.AUTO)


def _file(data: bytes) -> TfliteFile:
    from opulate.converter.importers.tflite.file import TfliteFile  # loads the whole importer

    return TfliteFile(data)


def _invoke(interpreter: Any, inputs: Inputs, intermediates: bool) -> dict[str, Array]:
    wanted = interpreter.get_input_details()
    values = in_order(inputs, [spec["name"] for spec in wanted])
    for spec, value in zip(wanted, values, strict=True):
        if np.shape(value) != tuple(spec["shape"]):
            interpreter.resize_tensor_input(spec["index"], np.shape(value))
    interpreter.allocate_tensors()
    for spec, value in zip(wanted, values, strict=True):
        interpreter.set_tensor(spec["index"], np.array(value, spec["dtype"], order="C"))
    interpreter.invoke()
    results: dict[str, Array] = {}
    for position, spec in enumerate(interpreter.get_output_details()):
        name = spec["name"]
        key = name if name and name not in results else f"{name or 'output'}_{position}"
        results[key] = interpreter.get_tensor(spec["index"])
    for spec in interpreter.get_tensor_details() if intermediates else ():
        try:
            results.setdefault(spec["name"], interpreter.get_tensor(spec["index"]))
        except ValueError:
            continue  # a tensor that the run never allocated
    return results


@contextmanager
def _quiet() -> Iterator[None]:
    """LiteRT announces its delegate on the process's standard error, and has no switch for it."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as sink, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            os.dup2(sink.fileno(), 2)
            yield
    finally:
        os.dup2(original, 2)
        os.close(original)
