"""The populators of the V0 schema. Where releases differ, they follow the runtime of 1.1."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from opulate.base.errors import ModelError, UnsupportedError
from opulate.graph.io.v0 import Upgrade
from opulate.graph.tensor import Tensor
from opulate.registry import Primitive, reg_populate
from opulate.registry.primitive import V0
from opulate.schema import ms_schema
from opulate.schema.dtypes import FLOAT32, type_id_of

Attrs: TypeAlias = Mapping[str, Any]
Form: TypeAlias = tuple[str, dict[str, Any], Sequence[Any]]

reg_v0: Callable[..., Callable[[Any], Any]] = partial(reg_populate, version=V0)

# ---- Those that differ only in names

_SAME = """Abs AddN All Assert AudioSpectrogram BatchNorm BiasAdd BroadcastTo Ceil Clip Concat Cos
    Crop CustomExtractFeatures CustomNormalize CustomPredict DepthToSpace Eltwise Equal FftImag
    FftReal Flatten Floor FloorDiv FloorMod FullConnection FusedBatchNorm GatherNd Greater
    GreaterEqual HashtableLookup InstanceNorm Less LessEqual Log LogicalAnd LogicalNot LogicalOr
    LpNormalization LshProjection Maximum Mfcc Minimum Mod Neg NonMaxSuppression NotEqual OneHot
    OnesLike PriorBox QuantDTypeCast ROIPooling Range Rank RealDiv Reciprocal ReverseSequence Rfft
    Round Rsqrt Select Shape Sin SkipGram SpaceToDepth SparseToDense Split Sqrt Square
    SquaredDifference Squeeze Stack TensorListFromTensor TensorListGetItem TensorListReserve
    TensorListSetItem TensorListStack Unique Unsqueeze Unstack Where ZerosLike"""
_RENAMED = {
    **{op: op for op in _SAME.split()},
    **{op: f"{op}Fusion" for op in ("Add", "Sub", "Mul", "Div", "Exp", "Scale", "MatMul")},
    **{op: f"{op}Fusion" for op in ("ArgMax", "ArgMin", "EmbeddingLookup")},
    "Dropout": "Dropout",
    "Identity": "Dropout",
    "L2Norm": "L2NormalizeFusion",
    "LocalResponseNormalization": "LRN",
    "Reverse": "ReverseV2",
}
_FIELDS = {
    "batchAxis": "batch_dim",
    "dst_shape": "shape",
    "elementDType": "element_dtype",
    "numberSplit": "output_num",
    "seqAxis": "seq_dim",
    "sizeSplits": "size_splits",
    "splitDim": "axis",
}
_WHOLE_SAMPLE = 2
"""The `axisType` of a Caffe ArgMax that names no axis."""


def _carried(primitive: Primitive, op: str) -> dict[str, Any]:
    """The attributes that `op` still has, in snake case. Images were NHWC whatever `format` was."""
    fields = ms_schema().tables[op].fields
    renamed = {
        _FIELDS.get(name) or re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower(): value
        for name, value in primitive.attrs.items()
    }
    return {k: v for k, v in (renamed | {"format": "NHWC"}).items() if k in fields}


def _refuse_batch_dims(primitive: Primitive) -> None:
    if primitive.attrs.get("batchDims"):
        raise UnsupportedError("batchDims: no runtime has had a kernel for any but 0")


@reg_v0(*_RENAMED)
def renamed(primitive: Primitive) -> Upgrade:
    _refuse_batch_dims(primitive)
    if primitive.attrs.get("axisType") == _WHOLE_SAMPLE:
        raise UnsupportedError("axisType: no runtime has had a kernel that searches a whole sample")
    return Upgrade(op=(op := _RENAMED[primitive.op]), attrs=_carried(primitive, op))


# ---- Windows


def _pair(attrs: Attrs, name: str) -> tuple[int, int]:
    return attrs[f"{name}H"], attrs[f"{name}W"]


def _pads(attrs: Attrs) -> tuple[int, ...]:
    return tuple(attrs[f"pad{side}"] for side in ("Up", "Down", "Left", "Right"))


def _pad_mode(attrs: Attrs) -> str:
    """Under any other mode, SAME_LOWER too, the pads hold."""
    return {"SAME_UPPER": "SAME", "VALID": "VALID"}.get(attrs["padMode"], "PAD")


class _Depthwise(Upgrade):
    multiplier: int

    def form(self, inputs: list[Tensor]) -> Form:
        # `channelIn` is often 0.
        channels = inputs[1].shape[0] if len(inputs) > 1 and inputs[1].shape else 1
        return self.op, self.attrs | {"group": channels // self.multiplier}, inputs


@reg_v0("Conv2D", "DepthwiseConv2D", "DeConv2D", "DeDepthwiseConv2D", "Adder")
def convolution(primitive: Primitive) -> Upgrade:
    old, is_transposed = primitive.attrs, primitive.op.startswith(("DeConv", "DeDepthwise"))
    op = "Conv2dTransposeFusion" if is_transposed else "Conv2DFusion"
    attrs = {
        "format": "NHWC",
        "kernel_size": _pair(old, "kernel"),
        "stride": _pair(old, "stride"),
        "dilation": tuple(extent or 1 for extent in _pair(old, "dilate")),
        "pad_mode": "PAD" if primitive.op == "DeDepthwiseConv2D" else _pad_mode(old),
        "pad_list": _pads(old),
        "activation_type": old["activationType"],
    }
    if is_transposed and attrs["pad_mode"] != "PAD":
        attrs["pad_list"] = (0,) * 4
    if "Depthwise" in primitive.op:
        multiplier = 1 if is_transposed else max(old["channelMultiplier"], 1)
        return _Depthwise(op=op, attrs=attrs, multiplier=multiplier)
    op = "AdderFusion" if primitive.op == "Adder" else op
    return Upgrade(op=op, attrs=attrs | {"group": old["group"] or 1})


@reg_v0("Pooling")
def pooling(primitive: Primitive) -> Upgrade:
    old = primitive.attrs
    ops = {"MAX_POOLING": "MaxPoolFusion", "MEAN_POOLING": "AvgPoolFusion"}
    if old["poolingMode"] not in ops:
        raise ModelError(f"poolingMode: expected one of {list(ops)}, found {old['poolingMode']}")
    attrs = {key: old[name] for key, name in (("round_mode", "roundMode"), ("global", "global"))}
    if not old["global"]:
        attrs |= {"kernel_size": _pair(old, "window"), "strides": _pair(old, "stride")}
        attrs |= {"pad": _pads(old), "pad_mode": _pad_mode(old)}
    attrs["activation_type"] = old["activationType"]
    op = ops[old["poolingMode"]]
    if op == "AvgPoolFusion" and old["avgMode"] == 1 and not old["global"]:
        return _counting_pads(attrs)
    return Upgrade(op=op, attrs=attrs)


def _counting_pads(attrs: Attrs) -> Upgrade:
    """A mean that always divides by the whole window. Today's counts only pixels of the image."""
    pads, (height, width) = list(attrs["pad"]), attrs["kernel_size"]
    if attrs["pad_mode"] == "SAME":
        if attrs["strides"] != (1, 1):
            raise UnsupportedError("avgMode: 1 is not supported with SAME padding and a stride")
        pads = [(height - 1) // 2, height // 2, (width - 1) // 2, width // 2]
    elif attrs["round_mode"] == "CEIL":
        pads[1] += attrs["strides"][0] - 1
        pads[3] += attrs["strides"][1] - 1
    inner = {**attrs, "pad": (0,) * 4, "pad_mode": "PAD", "round_mode": "FLOOR"}
    if min(pads) < 0:
        raise ModelError(f"expected pads of at least 0 and positive strides, found the pads {pads}")
    return Upgrade(op="AvgPoolFusion", attrs=inner, paddings=(0, 0, *pads, 0, 0) * any(pads))


@reg_v0("BatchToSpace", "BatchToSpaceND", "SpaceToBatch", "SpaceToBatchND")
def blocks(primitive: Primitive) -> Upgrade:
    old = primitive.attrs
    op, block, edges = "SpaceToBatchND", "block_shape", "paddings"
    if primitive.op.startswith("Batch"):  # today's runtime refuses the ND type
        op, block, edges = "BatchToSpace", "block_size", "crops"
    rows = old[edges] and (old[edges][:2], old[edges][2:])
    return Upgrade(op=op, attrs={block: old["blockShape"], edges: rows})


class _Resize(Upgrade):
    def form(self, inputs: list[Tensor]) -> Form:
        """Four numbers are scales, even if they are integers, in the layout of their tensor."""
        op, attrs, operands = super().form(inputs)
        if len(inputs) != 2 or inputs[1].shape != (4,):
            return op, attrs, operands
        if (scales := inputs[1].data) is None:
            raise UnsupportedError("its scales are computed as the model runs")
        is_nchw = inputs[1].format == "NCHW" and not self.operands
        return op, attrs, [inputs[0], (scales[2:] if is_nchw else scales[1:3]).astype(FLOAT32)]


@reg_v0("Resize")
def resize(primitive: Primitive) -> Upgrade:
    # The runtime never read `coordinateTransformMode`.
    mode = "ALIGN_CORNERS" if primitive.attrs["alignCorners"] else "ASYMMETRIC"
    attrs = _carried(primitive, "Resize") | {"coordinate_transform_mode": mode}
    return _Resize(op="Resize", attrs=attrs | {"nearest_mode": "NORMAL"})


@reg_v0("Upsample")
def upsample(primitive: Primitive) -> Upgrade:
    mode, scales = primitive.attrs["mode"], primitive.attrs["scales"]
    attrs = {"format": "NHWC", "method": "NEAREST" if mode in (None, "nearest") else "LINEAR"}
    return _Resize(op="Resize", attrs=attrs, operands=(scales and np.float32(scales[1:3]),))


# ---- Attributes that have become inputs


@reg_v0("Transpose", "Permute", "Nchw2Nhwc", "Nhwc2Nchw")
def transpose(primitive: Primitive) -> Upgrade:
    fixed = {"Nchw2Nhwc": (0, 2, 3, 1), "Nhwc2Nchw": (0, 3, 1, 2)}.get(primitive.op)
    order = fixed or primitive.attrs.get("perm") or primitive.attrs.get("order")
    return Upgrade(op="Transpose", operands=(order,), outranks_inputs=True)


@reg_v0("Reshape")
def reshape(primitive: Primitive) -> Upgrade:
    return Upgrade(op="Reshape", operands=(primitive.attrs["shape"],))


@reg_v0("Fill")
def fill(primitive: Primitive) -> Upgrade:
    return Upgrade(op="Fill", operands=(primitive.attrs["dims"],))


@reg_v0("Cast")
def cast(primitive: Primitive) -> Upgrade:
    return Upgrade(op="Cast", operands=([primitive.attrs["dstT"]],), outranks_inputs=True)


@reg_v0("ExpandDims")
def expand_dims(primitive: Primitive) -> Upgrade:
    return Upgrade(op="ExpandDims", operands=([primitive.attrs["dim"]],), outranks_inputs=True)


@reg_v0("Gather")
def gather(primitive: Primitive) -> Upgrade:
    _refuse_batch_dims(primitive)
    axis = [primitive.attrs["axis"]]
    return Upgrade(op="Gather", operands=(axis,), start=2, outranks_inputs=True)


@reg_v0("UnsortedSegmentSum")
def segment_sum(primitive: Primitive) -> Upgrade:
    return Upgrade(op=primitive.op, operands=([primitive.attrs["numSegments"]],), start=2)


@reg_v0("Power")
def power(primitive: Primitive) -> Upgrade:
    attrs = _carried(primitive, "PowFusion")
    return Upgrade(op="PowFusion", attrs=attrs, operands=([primitive.attrs["power"]],))


@reg_v0("PReLU")
def prelu(primitive: Primitive) -> Upgrade:
    attrs = _carried(primitive, "PReLUFusion")
    return Upgrade(op="PReLUFusion", attrs=attrs, operands=(primitive.attrs["slope"],))


@reg_v0("TopK")
def top_k(primitive: Primitive) -> Upgrade:
    attrs = {"sorted": primitive.attrs["sorted"], "axis": -1, "largest": 1}
    return Upgrade(op="TopKFusion", attrs=attrs, operands=([primitive.attrs["k"]],))


@reg_v0("Tile")
def tile(primitive: Primitive) -> Upgrade:
    attrs = {"dims": primitive.attrs["dims"] or None}
    return Upgrade(op="TileFusion", attrs=attrs, operands=(primitive.attrs["multiples"],))


@reg_v0("Reduce", "Mean")
def reduce(primitive: Primitive) -> Upgrade:
    axes = primitive.attrs["axis" if primitive.op == "Mean" else "axes"]
    attrs = _carried(primitive, "ReduceFusion") | {"keep_dims": bool(primitive.attrs["keepDims"])}
    operands = (axes,) if axes else ()
    return Upgrade(op="ReduceFusion", attrs=attrs, operands=operands, outranks_inputs=bool(axes))


@reg_v0("StridedSlice")
def strided_slice(primitive: Primitive) -> Upgrade:
    operands = tuple(primitive.attrs[name] for name in ("begin", "end", "stride"))
    return Upgrade(op="StridedSlice", attrs=_carried(primitive, "StridedSlice"), operands=operands)


class _Slice(Upgrade):
    def form(self, inputs: list[Tensor]) -> Form:
        if len(inputs) == 5 and None in self.operands:
            return "StridedSlice", {}, inputs  # ONNX's starts, ends, axes and steps
        return super().form(inputs)


@reg_v0("Slice")
def slice_(primitive: Primitive) -> Upgrade:
    operands = tuple(primitive.attrs[name] or None for name in ("begin", "size"))
    attrs = {"axes": primitive.attrs["axes"] or None}
    return _Slice(op="SliceFusion", attrs=attrs, operands=operands, outranks_inputs=True)


class _Pad(Upgrade):
    def form(self, inputs: list[Tensor]) -> Form:
        """Release 1.0 states the paddings of four axes, whatever the rank."""
        op, attrs, (x, paddings, *rest) = super().form(inputs)
        if isinstance(paddings, tuple) and x.shape and not any(paddings[: -2 * len(x.shape)]):
            paddings = paddings[-2 * len(x.shape) :]
        return op, attrs, [x, paddings, *rest]


@reg_v0("Pad")
def pad(primitive: Primitive) -> Upgrade:
    attrs = _carried(primitive, "PadFusion") | {"paddings": None}
    return _Pad(op="PadFusion", attrs=attrs, operands=(primitive.attrs["paddings"],))


# ---- The rest


@reg_v0("Activation", "Elu", "LeakyReLU", "GeLU")
def activation(primitive: Primitive) -> Upgrade:
    old, kinds = primitive.attrs, {"Elu": "ELU", "LeakyReLU": "LEAKY_RELU", "GeLU": "GELU"}
    attrs = {"activation_type": kinds.get(primitive.op) or old["type"]}
    if not isinstance(attrs["activation_type"], str):  # the numbers past SWISH have changed
        raise ModelError(f"type: there is no activation {old['type']}")
    if attrs["activation_type"] != "HSIGMOID":  # which had a fixed slope
        attrs |= _carried(primitive, "Activation")
    if primitive.op == "LeakyReLU":
        attrs["alpha"] = old["negativeSlope"]
    return Upgrade(op="Activation", attrs=attrs)


@reg_v0("SoftMax")
def softmax(primitive: Primitive) -> Upgrade:
    axis = primitive.attrs["axis"]
    return Upgrade(op="Softmax", attrs={"axis": [-1 if axis is None else axis]})


class _LayerNorm(Upgrade):
    def form(self, inputs: list[Tensor]) -> Form:
        """With no normalised shape it stood for an instance norm."""
        if self.attrs["begin_norm_axis"] == 1 and inputs and inputs[0].format == "NCHW":
            return "InstanceNorm", {"epsilon": self.attrs["epsilon"]}, inputs
        return super().form(inputs)


@reg_v0("LayerNorm")
def layer_norm(primitive: Primitive) -> Upgrade:
    first = -len(primitive.attrs["normalizedShape"] or ()) or 1
    axes = {"begin_norm_axis": first, "begin_params_axis": first}
    return _LayerNorm(op="LayerNormFusion", attrs=_carried(primitive, "LayerNormFusion") | axes)


class _Lstm(Upgrade):
    def form(self, inputs: list[Tensor]) -> Form:
        if len(inputs) != 6 or len(inputs[1].shape) != 3:
            raise ModelError("expected x, weights of rank 3 for x and h, a bias, h and c")
        directions, gates, width = inputs[1].shape
        sizes = {"num_directions": directions, "hidden_size": gates // 4, "input_size": width}
        return self.op, self.attrs | sizes, inputs


@reg_v0("Lstm")
def lstm(primitive: Primitive) -> Upgrade:
    attrs = {"bidirectional": primitive.attrs["bidirection"], "has_bias": True, "num_layers": 1}
    return _Lstm(op="LSTM", attrs=attrs)


class _ShapeLast(Upgrade):
    def form(self, inputs: list[Tensor]) -> Form:
        return self.op, self.attrs, inputs[1:] + inputs[:1]


@reg_v0("ScatterND")
def scatter(primitive: Primitive) -> Upgrade:
    return _ShapeLast(op="ScatterNd")


@reg_v0("ConstantOfShape")
def constant_of_shape(primitive: Primitive) -> Upgrade:
    attrs = _carried(primitive, primitive.op)
    if attrs["value"] is None:  # release 1.0 has one field, a float, where the type now is
        value = np.array([attrs["data_type"]], np.int32).view(FLOAT32)
        attrs = {"data_type": type_id_of(FLOAT32), "value": value}
    return Upgrade(op=primitive.op, attrs=attrs)


@reg_v0("DetectionPostProcess")
def detection(primitive: Primitive) -> Upgrade:
    scale = [primitive.attrs[f"{name}Scale"] for name in "hwxy"]
    return Upgrade(op=primitive.op, attrs=_carried(primitive, primitive.op) | {"scale": scale})
