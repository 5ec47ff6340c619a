"""MindIR as a source format, with MindSpore to run it."""

from __future__ import annotations

import importlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opulate.converter.importers.graph import Imported
from opulate.converter.sources.base import (
    Framework,
    Inputs,
    Narrowness,
    Outline,
    in_order,
    ports_of,
)
from opulate.schema.dtypes import Array, Shape

if TYPE_CHECKING:
    from opulate.converter.importers.mindir.file import MindirFile

VERIFIED_STEPS = 3
"""The result of a training export is the loss of each of so many steps, on one batch."""


class Mindir(Framework):
    name, title, layout = "mindir", "MindIR", "NCHW"
    runtime, runtime_module, package = "MindSpore", "mindspore", "mindspore"

    def import_model(
        self, data: bytes, path: Path | None, shapes: Mapping[str, Shape] | None, allow_custom: bool
    ) -> Imported:
        from opulate.converter.importers.mindir import import_mindir

        return import_mindir(data, path.parent if path else None, shapes, allow_custom)

    def outline(self, data: bytes) -> Outline:
        file = _file(data)
        return Outline(ports_of(file.ports()), file.output_names(file.output_count()))

    def narrowness(self, data: bytes) -> Narrowness:
        return Narrowness(has_halves=_file(data).has_halves())

    def run(
        self, data: bytes, path: Path | None, inputs: Inputs, intermediates: bool, optimized: bool
    ) -> dict[str, Array]:
        from opulate.converter.importers.mindir.variables import is_for_training

        os.environ.setdefault("MS_OM_PATH", tempfile.gettempdir())  # where it reports a failure
        mindspore, file = importlib.import_module("mindspore"), _file(data)
        mindspore.set_context(mode=mindspore.GRAPH_MODE)
        pairs = zip(in_order(inputs, list(file.ports())), file.ports().values(), strict=True)
        feeds = [mindspore.Tensor(np.array(x, port.dtype, order="C")) for x, port in pairs]
        with tempfile.TemporaryDirectory(prefix="opulate-") as folder:
            if path is None or path.suffix != ".mindir":  # the only thing that MindSpore loads
                (path := Path(folder, "model.mindir")).write_bytes(data)
            cell = mindspore.nn.GraphCell(mindspore.load(str(path)))
            results = _flattened(cell(*feeds))
            if is_for_training(file):
                later = (_flattened(cell(*feeds)) for _ in range(VERIFIED_STEPS - 1))
                results = [np.array([step[0].mean() for step in (results, *later)])]
        return dict(zip(file.output_names(len(results)), results, strict=True))


def _file(data: bytes) -> MindirFile:
    from opulate.converter.importers.mindir.file import MindirFile  # loads the whole importer

    return MindirFile(data)


def _flattened(value: Any) -> list[Array]:
    if isinstance(value, tuple | list):
        return [array for item in value for array in _flattened(item)]
    return [np.asarray(value.asnumpy() if hasattr(value, "asnumpy") else value)]
