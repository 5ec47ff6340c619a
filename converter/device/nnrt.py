"""Device rules for HarmonyOS's NPU path, the Neural Network Runtime. All were read from source."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.device import (
    arithmetic,
    float16_range,
    masks,
    matrices,
    normalization,
    primitives,
    reshaping,
)
from opulate.converter.device.helpers import spelled
from opulate.converter.device.quantized import through_float
from opulate.converter.device.rules import ANY, DeviceRule, FileRule
from opulate.converter.device.rules import RULES as CPU_RULES
from opulate.converter.passes.activations import is_unusual_ramp
from opulate.converter.passes.editor import Editor, Replacement, Rule
from opulate.converter.passes.operands import is_float, is_quantized
from opulate.converter.passes.windows import block_and_edges
from opulate.graph import Model, Node
from opulate.graph.edit.expansion import lower_in
from opulate.kernels.operators.activation import ActivationParameter
from opulate.registry.lowering import find_lowering
from opulate.registry.primitive import THIRD_PARTY_MODEL
from opulate.schema.dtypes import computed_as, type_id_of

FROM_SOURCE = "(read from OpenHarmony's source, not run)"

_TRANSLATED = """
    Activation AddFusion All ArgMaxFusion Assert AvgPoolFusion BatchToSpaceND BiasAdd BroadcastTo
    Cast Ceil Clip Concat ConstantOfShape Conv2DFusion Conv2dTransposeFusion Cos Crop DepthToSpace
    DetectionPostProcess DivFusion Eltwise Equal Erf ExpandDims ExpFusion Fill Flatten Floor
    FullConnection FusedBatchNorm Gather GatherNd Greater GreaterEqual InstanceNorm
    L2NormalizeFusion LayerNormFusion Less LessEqual Log LogicalAnd LogicalNot LogicalOr LogSoftmax
    LRN LSTM MatMulFusion Maximum MaxPoolFusion Minimum Mod MulFusion Neg NotEqual OneHot PadFusion
    PowFusion PReLUFusion QuantDTypeCast Range Rank Reciprocal ReduceFusion Reshape Resize Round
    Rsqrt ScaleFusion ScatterNd Select Shape Sin SliceFusion Softmax SpaceToBatchND SpaceToDepth
    SparseToDense Split Sqrt Square SquaredDifference Squeeze Stack StridedSlice SubFusion
    TileFusion TopKFusion Transpose Unsqueeze Unstack Where
"""
PRIMITIVES = frozenset(_TRANSLATED.split())
_ACTIVATIONS = (
    *("RELU", "RELU6", "SIGMOID", "TANH", "LEAKY_RELU"),
    *("ABS", "HSWISH", "HSIGMOID", "SWISH", "GELU"),
)


def _blocks(editor: Editor, node: Node[Any]) -> Replacement:
    if not (geometry := block_and_edges(node)):
        return editor.redo(node, op=f"{node.op}ND")
    block, edges = geometry
    name = "crops" if node.op == "BatchToSpace" else "paddings"
    attrs: dict[str, Any] = {"block_shape": block, name: [edges[:2], edges[2:]]}
    return editor.redo(node, node.inputs[:1], op=f"{node.op}ND", **attrs)


def _absolute(editor: Editor, node: Node) -> Replacement:
    x = node.inputs[0]
    return emit.activation("ABS", x) if is_float(x) else emit.maximum(x, -x)


def _floor_mod(editor: Editor, node: Node) -> Replacement:
    a, b = node.inputs
    rest = emit.fmod(a, b)
    is_across = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    return emit.where(is_across, rest + b, rest)


def _floor_div(editor: Editor, node: Node) -> Replacement:
    a, b = node.inputs
    return emit.floor(a / b) if is_float(a) else emit.add("DivFusion", a - a % b, b)


def _filled_like(editor: Editor, node: Node) -> Replacement:
    x = node.inputs[0]
    kind, value = type_id_of(computed_as(x.dtype)), float(node.op == "OnesLike")
    return emit.add("ConstantOfShape", emit.shape_of(x), data_type=kind, value=[value])


def _size(editor: Editor, node: Node) -> Replacement:
    return emit.reshape_like(emit.product(emit.dims(node.inputs[0])), node.outputs[0])


def _arg_min(editor: Editor, node: Node[Any]) -> Replacement:
    if len(node.outputs) > 1 or node.params.out_max_value or not is_float(node.inputs[0]):
        return None
    return editor.redo(node, [-node.inputs[0]], op="ArgMaxFusion", **node.primitive.attrs)


_EQUIVALENTS: dict[str, Rule] = {
    "Abs": _absolute,
    "AddN": arithmetic.add_in_pairs,
    "ArgMinFusion": _arg_min,
    "BatchNorm": normalization.batch_norm,
    "BatchToSpace": _blocks,
    "Depend": primitives.identity,
    "Dropout": primitives.identity,
    "Elu": primitives.elu,
    "FillV2": primitives.fill,
    "FloorDiv": _floor_div,
    "FloorMod": _floor_mod,
    "FormatTranspose": primitives.format_transpose,
    "GroupNormFusion": normalization.group_norm,
    "IsFinite": arithmetic.is_finite,
    "LeakyRelu": primitives.leaky_relu,
    "LpNormalization": normalization.lp_normalize,
    "OnesLike": _filled_like,
    "RealDiv": lambda editor, node: editor.redo(node, op="DivFusion"),
    "ReverseV2": reshaping.reverse_by_gathering,
    "Size": _size,
    "SpaceToBatch": _blocks,
    "Splice": matrices.splice,
    "ZerosLike": _filled_like,
}
_KEEP_SCALES = ("BatchToSpace", "SpaceToBatch", "RealDiv")


def _translate(editor: Editor, node: Node) -> Replacement:
    rewrite = _EQUIVALENTS.get(node.op) or (lower_in if find_lowering(node.params) else None)
    if rewrite and is_quantized(node) and node.op not in _KEEP_SCALES:
        return through_float(editor, node)
    return rewrite(editor, node) if rewrite else None


def _activation(editor: Editor, node: Node[ActivationParameter]) -> Replacement:
    x, params = node.inputs[0], node.params
    kind = params.activation_type
    if kind == "HARD_TANH":
        return editor.redo(node, op="Clip", min=params.min_val, max=params.max_val)
    if is_quantized(node):
        return through_float(editor, node)
    if kind == "HSIGMOID":
        return arithmetic.spell_out_ramp(editor, node)
    if kind == "ELU":
        return emit.maximum(x, 0) + (emit.exp(emit.minimum(x, 0)) - 1) * params.alpha
    if kind == "SOFTPLUS":
        return emit.maximum(x, 0) + emit.log(emit.exp(-emit.absolute(x)) + 1)
    return arithmetic.spell_out_activation(editor, node)


def _is_untranslated(node: Node) -> bool:
    return node.op not in PRIMITIVES and node.op != THIRD_PARTY_MODEL


def _is_unbuilt(node: Node) -> bool:
    return node.op == "Activation" and spelled(node, "activation_type") not in _ACTIVATIONS


def _has_bound_inputs(node: Node) -> bool:
    return len(node.inputs) > 1


def _is_refused(model: Model) -> bool:
    return any(map(_is_untranslated, model.nodes)) or any(map(_is_unbuilt, model.nodes))


def _rule(ops: str, text: str, when: Callable[[Node[Any]], object], rewrite: Rule) -> DeviceRule:
    return DeviceRule(f"{text} {FROM_SOURCE}", [ops], when, rewrite=rewrite, seen_on=None)


def _of_range(rewrite: Rule, safer: Rule | None = None) -> DeviceRule:
    """A rule of float16's range on the CPU, for the NPU, which computes in nothing else."""
    rule = next(r for r in CPU_RULES if isinstance(r, DeviceRule) and r.rewrite is rewrite)
    text = f"an NPU computes in float16, and so {rule.text} {FROM_SOURCE}"
    return replace(rule, text=text, rewrite=safer or rewrite, seen_on=None, advice="")


RULES: list[DeviceRule | FileRule] = [
    _rule(ANY, "NNRt cannot pass this primitive to a driver", _is_untranslated, _translate),
    _rule("Activation", "NNRt has no operator for this activation", _is_unbuilt, _activation),
    _rule("Activation", "NNRt does not pass on HSIGMOID's `beta`", is_unusual_ramp, _activation),
    replace(
        _rule("Clip", "NNRt's Clip takes no bounds as inputs", _has_bound_inputs, arithmetic.clip),
        is_silent=True,
    ),
    _of_range(masks.cap_scores),
    _of_range(masks.spare_the_zeros),
    _of_range(float16_range.shrink_beforehand),
    # Nothing says that an NPU's ReduceL2 sums in float32.
    _of_range(float16_range.root_by_norms, float16_range.root_of_shrunk_squares),
    FileRule(
        "a Kirin device refuses the whole model unless every node reaches its driver, whose own "
        f"list may be shorter; other devices may fall back to the CPU {FROM_SOURCE}",
        _is_refused,
        seen_on=None,
        severity="risk",
    ),
    FileRule(
        "NNRt cannot resize an input unless the app lists the sizes in the device option "
        f"`DynamicDims`; fix the input shapes, or set that {FROM_SOURCE}",
        lambda model: not all(is_static(x.shape) for x in model.inputs),
        seen_on=None,
        severity="risk",
    ),
]
