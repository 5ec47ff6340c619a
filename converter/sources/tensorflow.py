"""TensorFlow's frozen graphs as a source format, with TensorFlow to run them."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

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
from opulate.schema.dtypes import Array, Shape

if TYPE_CHECKING:
    from opulate.converter.importers.tensorflow.file import FrozenGraph


class Tensorflow(Framework):
    name, title, layout = "tensorflow", "TensorFlow", "NHWC"
    runtime, runtime_module, package = "TensorFlow", "tensorflow", "tensorflow"
    choosable = ("input_names", "output_names")

    @property
    def fmk(self) -> str:
        return "TF"

    def import_model(
        self, data: bytes, path: Path | None, shapes: Mapping[str, Shape] | None, allow_custom: bool
    ) -> Imported:
        from opulate.converter.importers.tensorflow import import_tensorflow

        names = self.choices.input_names, self.choices.output_names
        return import_tensorflow(data, *names, shapes, allow_custom)

    def outline(self, data: bytes) -> Outline:
        from opulate.converter.importers.tensorflow import ports

        graph, wanted = _graph(data), self.choices.output_names
        inputs = ports.inputs_of(graph, self.choices.input_names, wanted)
        outputs = ports.outputs_of(graph, wanted)
        nodes = [
            OutlineNode(node.name, node.op, list(map(str, node.inputs)), [node.name])
            for node in ports.nodes_between(graph, list(inputs), outputs)
        ]
        named = {str(ref): port for ref, port in inputs.items()}
        return Outline(ports_of(named), list(map(str, outputs)), nodes)

    def narrowness(self, data: bytes) -> Narrowness:
        graph = _graph(data)
        return Narrowness(graph.is_quantized(), graph.has_halves())

    def run(
        self, data: bytes, path: Path | None, inputs: Inputs, intermediates: bool, optimized: bool
    ) -> dict[str, Array]:
        tf, outline = importlib.import_module("tensorflow").compat.v1, self.outline(data)
        config = tf.ConfigProto()
        # Its optimiser can change results, as for the maximum of a sigmoid of part of a split.
        config.graph_options.rewrite_options.disable_meta_optimizer = not optimized
        with tf.Graph().as_default() as graph, tf.Session(config=config) as session:
            tf.import_graph_def(tf.GraphDef.FromString(data), name="")
            keys = [*outline.inputs, *outline.outputs, *(node.name for node in outline.nodes)]
            tensors = {k: graph.get_tensor_by_name(k if ":" in k else f"{k}:0") for k in keys}
            wanted = {key: tensors[key] for key in outline.outputs}
            if intermediates:
                wanted |= {k: y for k, y in tensors.items() if y.dtype.is_floating}
            values = in_order(inputs, list(outline.inputs))
            feeds = {tensors[key]: x for key, x in zip(outline.inputs, values, strict=True)}
            found = session.run(wanted, feeds)
        return {key: np.asarray(found[key]) for key in wanted}


def _graph(data: bytes) -> FrozenGraph:
    from opulate.converter.importers.tensorflow.file import FrozenGraph  # loads the whole importer

    return FrozenGraph(data)
