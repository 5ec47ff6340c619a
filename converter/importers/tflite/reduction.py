"""Operators that sum up, rank or normalise along an axis."""

from __future__ import annotations

from opulate.converter import emit
from opulate.converter.importers.tflite.operation import TfliteOperator, reg_tflite_import, require
from opulate.graph import Tensor

_MODES = {
    "MEAN": "ReduceMean",
    "SUM": "ReduceSum",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
    "REDUCE_ALL": "ReduceAll",
    "REDUCE_ANY": "ReduceAll",
}

_LEAST_NORM = 1e-6


@reg_tflite_import(*_MODES)
def reduce(op: TfliteOperator, x: Tensor, axes: Tensor) -> Tensor:
    if axes.data is not None:
        listed = sorted({emit.axis_of(x, axis) for axis in emit.ints(axes, "the axes")})
        if not listed:
            return x
        axes = Tensor.constant(listed, axes.name)
    else:
        # To a .ms node no axes mean all of them.
        require(min(axes.shape, default=1) > 0, "the number of its axes must be fixed")
    attrs = {"mode": _MODES[op.code], **op.options("ReducerOptions")}
    if op.code == "REDUCE_ANY":
        return ~emit.add("ReduceFusion", ~x, axes, **attrs)
    return emit.add("ReduceFusion", x, axes, **attrs)


@reg_tflite_import("ARG_MAX", "ARG_MIN")
def arg_extreme(op: TfliteOperator, x: Tensor, axis: Tensor) -> Tensor:
    primitive = "ArgMaxFusion" if op.code == "ARG_MAX" else "ArgMinFusion"
    return emit.add(primitive, x, axis=emit.axis_of(x, emit.one_int(axis, "the axis")), top_k=1)


@reg_tflite_import("TOPK_V2")
def top_k(op: TfliteOperator, x: Tensor, k: Tensor) -> list[Tensor]:
    return emit.add_multi("TopKFusion", x, k, outputs=2, axis=x.ndim - 1, largest=1, sorted=True)


@reg_tflite_import("CUMSUM")
def cumsum(op: TfliteOperator, x: Tensor, axis: Tensor) -> Tensor:
    return emit.add("CumSum", x, axis, **op.options("CumsumOptions"))


@reg_tflite_import("SOFTMAX")
def softmax(op: TfliteOperator, x: Tensor) -> Tensor:
    beta = op.options("SoftmaxOptions")["beta"]
    return emit.add("Softmax", x if beta == 1 else x * beta, axis=-1)


@reg_tflite_import("LOG_SOFTMAX")
def log_softmax(op: TfliteOperator, x: Tensor) -> Tensor:
    return emit.add("LogSoftmax", x, axis=-1)


@reg_tflite_import("L2_NORMALIZATION")
def l2_normalization(op: TfliteOperator, x: Tensor) -> Tensor:
    """Not L2NormalizeFusion, which stops scaling up at a norm a thousand times larger."""
    activation = op.options("L2NormOptions")["fused_activation_function"]
    require(activation == "NONE", f"its fused activation {activation} is not supported")
    last = [emit.axis_of(x, -1)]
    squares = emit.add("ReduceFusion", emit.square(x), last, mode="ReduceSum", keep_dims=True)
    return x / emit.maximum(emit.sqrt(squares), _LEAST_NORM)


@reg_tflite_import("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(op: TfliteOperator, x: Tensor) -> Tensor:
    options = op.options("LocalResponseNormalizationOptions")
    return emit.add("LRN", x, depth_radius=options.pop("radius"), **options)
