"""A net's layers and inputs, from its .prototxt; and their blobs, from its .caffemodel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opulate.base.errors import ConversionError, FormatError, InputError
from opulate.converter import emit
from opulate.converter.importers.caffe.text import Block, parse
from opulate.converter.importers.protobuf import Messages, declared_shape
from opulate.converter.importers.rules import Rules
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32, UNRANKED, Array, Shape

RULES = Rules("Caffe", terse=True)
"""A rule takes the `Layer`, then its bottoms, then the fields of its parameters by name."""

# Caffe packs its numbers, so they can be had as bytes, which is many times faster.
MESSAGES = Messages(
    "Caffe weights",
    Net="string name 1, OldLayer* old_layers 2, Layer* layers 100",
    Layer="string name 1, Blob* blobs 7",
    OldLayer="OldestLayer inner 1, string name 4, Blob* blobs 6",
    OldestLayer="string name 1, Blob* blobs 50",
    Blob="""int32 num 1, int32 channels 2, int32 height 3, int32 width 4, bytes* floats 5,
        Shape shape 7, bytes* doubles 8, int32 raw_type 10, bytes raw 12""",
    Shape="int64* dims 1",
)

_RAW_TYPES = ("<f8", "<f4", "<f2")
_TRAINING_FIELDS = ("weight_filler", "bias_filler", "filler", "scale_filler", "engine")
_WEIGHTED = (
    *("convolution", "deconvolution", "depthwise", "innerproduct"),
    *("batchnorm", "prelu", "embed", "normalize"),
)
_BLOCKS = {
    "deconvolution": "convolution",
    "convolutiondepthwise": "convolution",
    "depthwiseconvolution": "convolution",
    "depthwiseconv": "convolution",
    "normalize": "norm",
    "relu6": "relu",
}
"""The layers whose parameters are not named after them."""


def squashed(name: str) -> str:
    """The same for `InnerProduct`, V1's `INNER_PRODUCT`, and `inner_product` in a field's name."""
    return name.replace("_", "").lower()


def many(value: Any) -> tuple[Any, ...]:
    """A field that may repeat."""
    return value if isinstance(value, tuple) else (value,)


class Blob(NamedTuple):
    values: Array
    """Flat."""
    shape: Shape | None
    """As the weight file states it, if it does."""


@dataclass
class Layer:
    name: str
    type: str
    bottoms: list[str]
    tops: list[str]
    block: Block
    blobs: Sequence[Blob] | None = field(default=None, repr=False)
    blobs_read: int = 0

    @property
    def takes_weights(self) -> bool:
        kind = squashed(self.type)
        if kind in ("scale", "bias"):  # a second bottom takes the place of a blob
            return len(self.bottoms) == 1 or bool(self.parameters.get("bias_term"))
        return kind.startswith(_WEIGHTED)

    @property
    def own_blocks(self) -> list[str]:
        """The fields that hold its parameters."""
        kind = squashed(self.type)
        names = {f"{kind}param", f"{_BLOCKS.get(kind, kind)}param"}
        return [key for key in self.block if squashed(key) in names]

    @property
    def parameters(self) -> dict[str, Any]:
        found = [block for key in self.own_blocks for block in self.block[key]]
        return {
            key: values[0] if len(values) == 1 else tuple(values)
            for block in found
            for key, values in block.items()
            if key not in _TRAINING_FIELDS
        }

    def blob(self, position: int, *shape: int) -> Tensor:
        """The text gives the shape. The blob's own has to agree, but for axes of length 1."""
        if self.blobs is None or position >= len(self.blobs):
            count = (
                "no layer of its name" if self.blobs is None else f"{len(self.blobs)} blobs for it"
            )
            raise ConversionError(f"the weight file has {count}")
        values, stated = self.blobs[position]
        try:
            values = values.reshape(shape)
        except ValueError:
            raise ConversionError(
                f"its blob of {values.size} numbers does not fit {list(shape)}"
            ) from None
        if stated is not None and [n for n in stated if n != 1] != list(values.squeeze().shape):
            raise ConversionError(f"its blob of {list(stated)} does not fit {list(values.shape)}")
        self.blobs_read = max(self.blobs_read, position + 1)
        tensor = emit.const(values)
        tensor.name = f"{self.name}/blob{position}"
        return tensor


class Net:
    """As Caffe loads it for inference: in the TEST phase, at level 0, with the text's stages."""

    def __init__(self, text: str) -> None:
        root = parse(text)
        self.name = str(root.get("name", [""])[-1])
        try:
            blocks = [*root.get("layers", ()), *root.get("layer", ())]
            stages = {stage for state in root.get("state", ()) for stage in state.get("stage", ())}
            layers = [_layer(block) for block in blocks if _is_included(block, stages)]
            self.inputs = _inputs(root, [x for x in layers if x.type == "Input"])
            self.has_weights = sum(layer.takes_weights for layer in layers) > 0
        except (AttributeError, TypeError) as error:  # with no schema, any field can hold anything
            raise FormatError(f"a field of the net has the wrong kind of value: {error}") from None
        self.layers = [layer for layer in layers if layer.type != "Input"]
        self.size = len(text)
        """In bytes, with the weights once those are loaded."""

    def outputs(self, names: Sequence[str] = ()) -> list[str]:
        """The blobs named, or else those that nothing reads after their last writing."""
        unread: dict[str, None] = {}
        for layer in self.layers:
            for name in (*layer.bottoms, *layer.tops):
                unread.pop(name, None)
            unread |= dict.fromkeys(layer.tops)
        tops = {*self.inputs, *(top for layer in self.layers for top in layer.tops)}
        if unknown := [name for name in names if name not in tops]:
            raise InputError(f"the net has no blob {unknown[0]!r}")
        silenced = (
            name for x in self.layers if squashed(x.type) == "silence" for name in x.bottoms
        )
        return list(names or unread or dict.fromkeys(silenced))

    def layers_for(self, outputs: Sequence[str]) -> list[Layer]:
        needed, kept = set(outputs), []
        for layer in reversed(self.layers):
            if not needed.isdisjoint(layer.tops):
                needed = needed.difference(layer.tops).union(layer.bottoms)
                kept.append(layer)
        return kept[::-1]

    def load_weights(self, data: bytes) -> None:
        proto = MESSAGES.parse("Net", data)
        old = [layer.inner if layer.HasField("inner") else layer for layer in proto.old_layers]
        self.size += len(data)
        stored, named = defaultdict(list), defaultdict(list)
        for entry in (*old, *proto.layers):
            if entry.blobs:
                stored[entry.name].append(entry.blobs)
        for layer in self.layers:
            named[layer.name].append(layer)
        for name in filter(stored.__contains__, named):
            # Layers of one name take their weights in turn, as Caffe saved them.
            takers = [layer for layer in named[name] if layer.takes_weights] or named[name][:1]
            if len(takers) != len(stored[name]):
                raise ConversionError(
                    f"it has weights for {len(stored[name])} layers named {name!r}, but the net "
                    f"has {len(takers)}; give each layer a name of its own in both files"
                )
            for layer, blobs in zip(takers, stored[name], strict=True):
                layer.blobs = [Blob(_numbers(blob), _stated_shape(blob)) for blob in blobs]


def _stated_shape(blob: Any) -> Shape | None:
    if any(padded := (blob.num, blob.channels, blob.height, blob.width)):
        return padded
    return tuple(blob.shape.dims) or None


def _numbers(blob: Any) -> Array:
    raw, dtype = (blob.doubles, np.dtype("<f8")) if blob.doubles else (blob.floats, FLOAT32)
    data = b"".join(raw)
    if blob.raw:  # as NVIDIA's fork and OpenCV store them
        if blob.raw_type not in range(len(_RAW_TYPES)):
            raise FormatError(f"a blob has raw data of type {blob.raw_type}, which is no float")
        data, dtype = blob.raw, np.dtype(_RAW_TYPES[blob.raw_type])
    with np.errstate(over="ignore"):
        return np.frombuffer(data, dtype, len(data) // dtype.itemsize).astype(FLOAT32, copy=False)


def _layer(block: Block) -> Layer:
    if "layer" in block:
        raise ConversionError("the net has V0 layers; Caffe's upgrade_net_proto_text renews them")
    name, kind = (str(block.get(key, [""])[-1]) for key in ("name", "type"))
    bottoms, tops = (list(map(str, block.get(key, ()))) for key in ("bottom", "top"))
    return Layer(name, kind, bottoms, tops, block)


def _is_included(block: Block, stages: set[str]) -> bool:
    def holds(rule: Block) -> bool:
        is_level = rule.get("min_level", [0])[-1] <= 0 <= rule.get("max_level", [0])[-1]
        is_staged = stages.issuperset(rule.get("stage", ()))
        is_staged = is_staged and stages.isdisjoint(rule.get("not_stage", ()))
        return rule.get("phase", ["TEST"])[-1] in ("TEST", 1) and is_level and is_staged

    if "include" in block:
        return any(map(holds, block["include"]))
    return not any(map(holds, block.get("exclude", ())))


def _inputs(root: Block, layers: Sequence[Layer]) -> dict[str, Tensor]:
    flat = root.get("input_dim", [])
    shapes = [shape.get("dim", []) for shape in root.get("input_shape", ())]
    shapes = shapes or [flat[at : at + 4] for at in range(0, len(flat), 4)]
    found = {str(name): shapes[at : at + 1] for at, name in enumerate(root.get("input", ()))}
    for layer in layers:
        shapes = [shape.get("dim", []) for shape in many(layer.parameters.get("shape", ()))]
        found |= {top: shapes[at : at + 1] or shapes for at, top in enumerate(layer.tops)}
    if not all(type(n) is int for listed in found.values() for shape in listed for n in shape):
        raise FormatError("the shape of an input must be whole numbers")
    return {
        name: Tensor("", declared_shape([n or -1 for n in listed[0]]) if listed else UNRANKED)
        for name, listed in found.items()
    }
