"""Caffe as a source format, with OpenCV's dnn module to run it."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from opulate.base.errors import FileError, UnsupportedError, in_file, printable
from opulate.base.files import read_source
from opulate.converter.importers.graph import Imported
from opulate.converter.sources.base import (
    Framework,
    Inputs,
    Narrowness,
    Outline,
    OutlineNode,
    in_order,
    ports_of,
)
from opulate.inputs.text import decode_text
from opulate.schema.dtypes import FLOAT32, Array, Shape

if TYPE_CHECKING:
    from opulate.converter.importers.caffe.file import Net


class Caffe(Framework):
    name, title, layout = "caffe", "Caffe", "NCHW"
    runtime, runtime_module, package = "OpenCV", "cv2", '"opencv-python-headless<5"'
    choosable = ("weight_file", "output_names")

    def import_model(
        self, data: bytes, path: Path | None, shapes: Mapping[str, Shape] | None, allow_custom: bool
    ) -> Imported:
        from opulate.converter.importers.caffe import import_caffe

        net = _net(data)
        weights, place = self._weights(net, path)
        with in_file(place):
            net.load_weights(weights)
        return import_caffe(net, self.choices.output_names, shapes, allow_custom)

    def outline(self, data: bytes) -> Outline:
        net = _net(data)
        outputs = net.outputs(self.choices.output_names)
        nodes = [OutlineNode(x.name, x.type, x.bottoms, x.tops) for x in net.layers_for(outputs)]
        return Outline(ports_of(net.inputs), outputs, nodes)

    def narrowness(self, data: bytes) -> Narrowness:
        return Narrowness()

    def run(
        self, data: bytes, path: Path | None, inputs: Inputs, intermediates: bool, optimized: bool
    ) -> dict[str, Array]:
        dnn, net = importlib.import_module("cv2").dnn, _net(data)
        if not hasattr(dnn, "readNetFromCaffe"):
            raise UnsupportedError(f"this OpenCV reads no Caffe nets; pip install {self.package}")
        files = _text(data).encode(), self._weights(net, path)[0]
        runner = dnn.readNetFromCaffe(*(np.frombuffer(file, np.uint8) for file in files))
        runner.enableFusion(optimized)
        for name, x in zip(net.inputs, in_order(inputs, list(net.inputs)), strict=True):
            runner.setInput(np.ascontiguousarray(x, FLOAT32), name)
        writers = {top: (x.name, at) for x in net.layers for at, top in enumerate(x.tops)}
        outputs = net.outputs(self.choices.output_names)
        outputs += [name for name in writers if intermediates and name not in outputs]
        found = runner.forwardAndRetrieve([writers[name][0] for name in outputs])
        return {name: tops[writers[name][1]] for name, tops in zip(outputs, found, strict=True)}

    def _weights(self, net: Net, path: Path | None) -> tuple[bytes, Path | None]:
        if self.choices.weight_file is not None:
            return read_source(self.choices.weight_file)
        if path and (beside := path.with_suffix(".caffemodel")).exists():
            return read_source(beside)
        if net.has_weights:
            lack = f"there is no {printable(beside.name)} beside it" if path else "it has no path"
            raise FileError(f"{lack}; name the net's weights with weight_file (--weightFile)")
        return b"", None


def _text(data: bytes) -> str:
    from opulate.converter.importers.caffe.text import without_comments  # loads the whole importer

    return decode_text(data, "the net", without_comments)


def _net(data: bytes) -> Net:
    from opulate.converter.importers.caffe.file import Net  # loads the whole importer

    return Net(_text(data))
