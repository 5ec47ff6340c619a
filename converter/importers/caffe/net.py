"""Walking a net's layers, each of which may overwrite the blob that it reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from opulate.base.errors import ConversionError, FormatError
from opulate.converter import emit
from opulate.converter.importers.caffe.file import RULES, Layer, Net, squashed
from opulate.converter.importers.graph import Imported
from opulate.converter.importers.rules import Rule
from opulate.converter.importers.walker import PortWalker
from opulate.graph import Tensor
from opulate.schema.dtypes import Shape

_FOR_TRAINING = ("data", "loss", "accuracy")


def import_caffe(
    net: Net, output_names: Sequence[str], shapes: Mapping[str, Shape] | None, allow_custom: bool
) -> Imported:
    """The model that computes what `net` does, up to the named blobs if any are."""
    walk = PortWalker(net.size, net.inputs, shapes, allow_custom)
    outputs = net.outputs(output_names)
    types, blobs = {squashed(name): name for name in RULES.table.entries}, dict(walk.inputs)
    with walk.active():
        for layer in net.layers_for(outputs):
            if missing := [name for name in layer.bottoms if name not in blobs]:
                raise FormatError(f"layer {layer.name!r} reads {missing[0]!r}, which nothing gives")
            bottoms = [blobs[name] for name in layer.bottoms]
            convert = partial(_convert, walk, layer, types.get(squashed(layer.type)), bottoms)
            tops = walk.attempt(layer.name, layer.type, bottoms, convert)
            for at, name in enumerate(layer.tops):
                y = blobs[name] = tops[at] if isinstance(tops, list) else tops
                y.name = y.name or (layer.name if name in layer.bottoms else name)
        for name in outputs:  # an earlier value of the blob gives up the name
            for tensor in (y for step in walk.steps for y in step.outputs if y.name == name):
                tensor.name = ""
        return walk.close(
            [*walk.inputs.values()], [(name, blobs[name]) for name in outputs], net.name
        )


def _convert(walk: PortWalker, layer: Layer, op: str | None, bottoms: list[Tensor]) -> list[Tensor]:
    if op is None and squashed(layer.type).endswith(_FOR_TRAINING):
        raise ConversionError("it is for training; convert the net's deploy version")
    blobs = layer.blobs or ()
    if op and (rule := RULES.get(op)) and rule.is_terse:
        result = walk.operator(RULES, op, [layer, *bottoms], _checked_parameters(layer, op, rule))
        emit.require(
            len(blobs) <= layer.blobs_read,
            f"the weight file has {len(blobs)} blobs for it, but it takes {layer.blobs_read}",
        )
    else:
        weights = [layer.blob(at, *blob.shape or [-1]) for at, blob in enumerate(blobs)]
        result = walk.operator(RULES, op or layer.type, [*bottoms, *weights], layer.parameters)
    tops = result if isinstance(result, list) else [result]
    emit.require(len(tops) == len(layer.tops), f"it gives {len(tops)} tops, not {len(layer.tops)}")
    return tops


def _checked_parameters(layer: Layer, op: str, rule: Rule) -> dict[str, Any]:
    """The text has no schema, so the rule's signature says what is known, and what is a truth."""
    parameters, known = layer.parameters, rule.parameters
    # Caffe ignores the parameters of another of its layers. Any others are a fork's.
    ignored = {f"{squashed(kind)}param" for kind in (*RULES.table.entries, *_FOR_TRAINING)} | {
        "param"
    }
    blocks = {key for key in layer.block if key.endswith("param") and squashed(key) not in ignored}
    if unknown := (parameters.keys() - known.keys()) | blocks.difference(layer.own_blocks):
        raise ConversionError(f"the parameter {min(unknown)!r} is not supported")
    for key, value in parameters.items():
        if isinstance(known[key].default, bool):
            emit.one_of(key, value, True, False)
    if layer.block.get("phase", ["TEST"])[-1] not in ("TEST", 1):
        is_alike = op != "Dropout" and (op != "BatchNorm" or "use_global_stats" in parameters)
        emit.require(is_alike, "its own `phase` makes it compute as in training; remove that field")
    return parameters
