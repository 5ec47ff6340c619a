"""The losses, gradients and optimisers of a training export."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from opulate.converter import emit
from opulate.converter.gradients import arithmetic, pulled_back
from opulate.converter.importers.mindir.layers import layer_norm
from opulate.converter.importers.mindir.operands import RULES, bounds, integer, require_nchw, tensor
from opulate.converter.importers.mindir.windows import convolve
from opulate.converter.importers.rules import SourceNode
from opulate.graph import Tensor
from opulate.kernels.operators.softmax import LogSoftmaxParameter, SoftmaxParameter

_REDUCTIONS = {0: "sum", 1: "mean", 2: "none"}

_GRADIENTS = {
    "AbsGrad": "Abs x dy",
    "AvgPoolGrad": "AvgPool x _ dy",
    "BinaryCrossEntropyWithLogitsBackward": "BCEWithLogitsLoss dy x",
    "FastGeLUGrad": "FastGeLU dy x",
    "GatherDGradV2": "GatherD x = = dy",
    "GeLUGrad": "GeLU dy x _",
    "HSigmoidGrad": "HSigmoid dy x",
    "HSwishGrad": "HSwish dy x",
    "MaximumGrad": "Maximum x x dy _ _",
    "MaxPool3DGradWithArgmax": "MaxPool3DWithArgmax x dy _",
    "MaxPoolGrad": "MaxPool x _ dy",
    "MinimumGrad": "Minimum x x dy _ _",
    "PReLUGrad": "PReLU dy x x",
    "ReLU6Grad": "ReLU6 dy x",
    "ReluGrad": "ReLU dy x",
    "SiLUGrad": "SiLU dy x",
    "SliceGrad": "Slice dy x",
    "SoftplusGrad": "Softplus dy x",
    "StridedSliceGrad": "StridedSlice dy shape",
}
"""The forward operator, and what the gradient's first inputs are. Any others are handed on.

`x` gets a gradient, `shape` stands for such an input, `=` is handed on, and `_` is not needed.
"""


def _of_forward(forward: str, roles: list[str], *inputs: Any, **attrs: Any) -> Any:
    given = list(zip([*roles, *"=" * len(inputs)], inputs, strict=False))
    operands = [(role, x) for role, x in given if role not in ("dy", "_")]
    varied = [_zeros(x) if role == "shape" else tensor(x) for role, x in operands if role != "="]
    rule, node = RULES.get(forward), SourceNode(forward, emit.graph().label)
    attrs = {key: value for key, value in attrs.items() if key not in ("grad_x", "grad_y")}

    def compute(*xs: Tensor) -> Any:
        assert rule
        rest = iter(xs)
        y = rule(node, [x if role == "=" else next(rest) for role, x in operands], attrs)
        return y[0] if isinstance(y, tuple) else y

    found = pulled_back(compute, tensor(inputs[roles.index("dy")]), *varied)
    return found if found[1:] else found[0]


def _zeros(shape: Any) -> Tensor:
    return emit.full(bounds(shape), 0.0)


def _last(x: Tensor) -> Tensor:
    return emit.move_axis(x, 1, -1)


def filter_grad(
    dy: Tensor,
    x: Tensor,
    shape: Any,
    *,
    stride: Any = 1,
    dilation: Any = 1,
    pad_list: Any = (),
    pad: Any = 0,
    pad_mode: Any = "valid",
    group: int = 1,
    **_: Any,
) -> Tensor:
    pad = pad_list if min(pad_list or [-1]) >= 0 else pad
    forward = partial(
        convolve, x, stride=stride, dilation=dilation, pad_mode=pad_mode, pad=pad, group=group
    )
    return pulled_back(forward, dy, _zeros(shape))[0]


def resize_grad(dy: Tensor, x_or_size: Any, *modes: bool, op: str, **attrs: Any) -> Any:
    is_image = isinstance(x_or_size, Tensor) and x_or_size.ndim == 4
    x = x_or_size if is_image else _zeros((*emit.dims(dy)[:2], *emit.scalars(bounds(x_or_size))))
    forward = op.removesuffix("Grad") + "V2"
    return _of_forward(forward, ["dy", "x"], dy, x, tuple(emit.dims(dy)[2:]), *modes, **attrs)


def adaptive_pool_grad(dy: Tensor, x_or_shape: Any) -> Any:
    role = "x" if isinstance(x_or_shape, Tensor) and x_or_shape.dtype.kind == "f" else "shape"
    return _of_forward("AdaptiveAvgPool2D", ["dy", role], dy, x_or_shape, dy.shape[-2:])


def layer_norm_grad(
    x: Tensor,
    dy: Tensor,
    variance: Tensor,
    mean: Tensor,
    scale: Tensor,
    begin_norm_axis: int = 1,
    begin_params_axis: int = 1,
    epsilon: float = 1e-12,
) -> Any:
    def forward(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return layer_norm(x, scale, bias, begin_norm_axis, begin_params_axis, epsilon)[0]

    return pulled_back(forward, dy, x, scale, scale)


def batch_norm_grad(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    mean: Tensor,
    variance: Tensor,
    reserve: Any,
    is_training: bool = False,
    epsilon: float = 1e-5,
    format: Any = 0,
) -> Any:
    require_nchw(format)
    operands = _last(dy), _last(x), scale, mean, variance, scale
    fields = {"is_training": is_training, "epsilon": epsilon}
    dx, *sums = emit.add_multi("BatchNormGrad", *operands, outputs=3, **fields)
    return emit.move_axis(dx, -1, 1), *sums


def bias_grad(dy: Tensor, format: Any = 0) -> Tensor:
    return emit.add("BiasAddGrad", dy if format in (1, "NHWC") else _last(dy))


def _reduction(stated: Any) -> str:
    emit.one_of("reduction", name := _REDUCTIONS.get(stated, stated), *_REDUCTIONS.values())
    return str(name)


def _reduced(losses: Tensor, reduction: Any) -> Tensor:
    name = _reduction(reduction)
    return losses if name == "none" else emit.reduce(name.title(), losses, range(losses.ndim))


def _spread(dy: Any, x: Tensor, reduction: Any) -> Tensor:
    """The gradient of each of the losses that were reduced."""
    return pulled_back(lambda losses: _reduced(losses, reduction), tensor(dy), x)[0]


def _weighted(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * weight


def logistic_loss(
    x: Tensor, label: Tensor, weight: Any = None, pos_weight: Any = None, reduction: Any = "mean"
) -> Tensor:
    yes, no = (emit.activation("SOFTPLUS", signed) for signed in (-x, x))
    losses = _weighted(label * yes, pos_weight) + (1 - label) * no
    return _reduced(_weighted(losses, weight), reduction)


def binary_loss(x: Tensor, label: Tensor, weight: Any = None, reduction: Any = "mean") -> Tensor:
    losses = emit.add("BinaryCrossEntropy", x, label, reduction="NONE")
    return _reduced(_weighted(losses, weight), reduction)


def binary_loss_grad(
    x: Tensor, label: Tensor, dy: Any, weight: Any = None, reduction: Any = "mean"
) -> Tensor:
    slopes = _weighted(_spread(dy, x, reduction), weight)
    return emit.add("BinaryCrossEntropyGrad", x, label, slopes, reduction="NONE")


def smooth_loss(
    x: Tensor, label: Tensor, beta: float = 1, reduction: Any = "none", *, sigma: Any = None
) -> Tensor:
    return _reduced(emit.add("SmoothL1Loss", x, label, beta=beta), reduction)


def smooth_loss_grad(
    x: Tensor,
    label: Tensor,
    dy: Any,
    beta: float = 1,
    reduction: Any = "none",
    *,
    sigma: Any = None,
) -> Tensor:
    return emit.add("SmoothL1LossGrad", x, label, _spread(dy, x, reduction), beta=beta)


def softmax_loss(x: Tensor, label: Tensor) -> Any:
    losses, slopes = emit.add_multi("SoftmaxCrossEntropyWithLogits", x, label, outputs=2)
    return emit.reshape(losses, [-1]), slopes


def sparse_loss(x: Tensor, label: Tensor, is_grad: bool = False, *, sens: Any = None) -> Tensor:
    y = emit.add("SparseSoftmaxCrossEntropyWithLogits", x, label, is_grad=is_grad)
    return y if is_grad else emit.scalar(y)


def _primitive(op: str, *kept: str, inputs: int | None = None, **fields: Any) -> Callable[..., Any]:
    """A rule for an operator that is a primitive, with those attributes and its first inputs."""

    def rule(*operands: Any, **attrs: Any) -> Tensor:
        given = {key: attrs[key] for key in kept if key in attrs}
        return emit.add(op, *map(tensor, operands[:inputs]), **given, **fields)

    return rule


# A release's plugin may have its own rule for any of these.
RULES.add(
    {
        **{
            op: partial(_of_forward, spec.split()[0], spec.split()[1:])
            for op, spec in _GRADIENTS.items()
        },
        "SigmoidGrad": _primitive("ActivationGrad", activation_type="SIGMOID"),
        "TanhGrad": _primitive("ActivationGrad", activation_type="TANH"),
        "EluGrad": _primitive("ActivationGrad", activation_type="ELU", alpha=1.0),
        "SqrtGrad": _primitive("SqrtGrad"),
        "RsqrtGrad": _primitive("RsqrtGrad"),
        "ReciprocalGrad": lambda y, dy: -dy * y * y,
        "DropoutGrad": _primitive("DropoutGrad", "keep_prob"),
        "SoftmaxBackward": lambda dy, y, dim=-1: arithmetic.of_softmax(
            SoftmaxParameter(axis=(integer(dim, "the axis"),)), emit.graph(), dy, y, y
        ),
        "LogSoftmaxGrad": lambda y, dy, axis=-1: arithmetic.of_log_softmax(
            LogSoftmaxParameter(axis=axis), emit.graph(), dy, y, y
        ),
        "BiasAddGrad": bias_grad,
        "Conv2DBackpropFilter": filter_grad,
        "ResizeBilinearGrad ResizeNearestNeighborGrad": resize_grad,
        "AdaptiveAvgPool2DGrad": adaptive_pool_grad,
        "LayerNormGrad": layer_norm_grad,
        "BatchNormGrad": batch_norm_grad,
        "BCEWithLogitsLoss": logistic_loss,
        "BinaryCrossEntropy": binary_loss,
        "BinaryCrossEntropyGrad": binary_loss_grad,
        "SmoothL1Loss": smooth_loss,
        "SmoothL1LossGrad": smooth_loss_grad,
        "SigmoidCrossEntropyWithLogits": _primitive("SigmoidCrossEntropyWithLogits"),
        "SigmoidCrossEntropyWithLogitsGrad": _primitive("SigmoidCrossEntropyWithLogitsGrad"),
        "SoftmaxCrossEntropyWithLogits": softmax_loss,
        "SparseSoftmaxCrossEntropyWithLogits": sparse_loss,
    },
    yields=True,
)
