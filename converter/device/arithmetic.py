"""Device rules for activations, arithmetic, rounding and logic."""

from __future__ import annotations

import math
from collections.abc import Callable

from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.helpers import counted_forwards, has_type, is_late, rank, unfused
from opulate.converter.device.rules import PHONE, loud, note, silent
from opulate.converter.passes.activations import is_unusual_ramp
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import (
    activation_of,
    integers,
    is_quantized,
    is_unfused,
    number,
    operand,
)
from opulate.graph import Node, Tensor
from opulate.graph.edit.expansion import lower_in
from opulate.kernels.operators.activation import (
    FAST_GELU_SCALE,
    SELU_ALPHA,
    SELU_SCALE,
    ActivationParameter,
    ClipParameter,
)
from opulate.kernels.operators.unary import ExpParameter
from opulate.schema.dtypes import BOOL, FLOAT32, UNRANKED, computed_as


@silent("SubFusion DivFusion", "ignores the fused activation", lambda n: not is_unfused(n))
@loud(
    "AddFusion",
    "refuses a fused activation on int32",
    lambda n: not is_unfused(n) and has_type(n, "int32"),
)
def unfuse(editor: Editor, node: Node) -> Replacement:
    return emit.activation(activation_of(node), unfused(editor, node, node.inputs))


_ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "NO_ACTIVATION": lambda x, alpha: x,
    "LINEAR": lambda x, alpha: x,
    "ABS": lambda x, alpha: emit.absolute(x),
    "RELU1": lambda x, alpha: emit.clamp(x, -1, 1),
    "SIGN": lambda x, alpha: emit.sign(x),
    "SOFTSIGN": lambda x, alpha: emit.softsign(x),
    "CELU": emit.celu,
    "SELU": lambda x, alpha: emit.activation("ELU", x, alpha=SELU_ALPHA) * SELU_SCALE,
    "FAST_GELU": lambda x, alpha: x * emit.activation("SIGMOID", x * FAST_GELU_SCALE),
    "THRESHOLDRELU": lambda x, alpha: emit.where(x <= alpha, 0, x),
}


@loud("Activation", "refuses this type of activation", lambda n: activation_of(n) in _ACTIVATIONS)
def spell_out_activation(editor: Editor, node: Node[ActivationParameter]) -> Replacement:
    return _ACTIVATIONS[activation_of(node)](node.inputs[0], node.params.alpha)


@silent("Activation", "ignores HSIGMOID's `alpha` and `beta`", is_unusual_ramp)
def spell_out_ramp(editor: Editor, node: Node[ActivationParameter]) -> Replacement:
    scaled = node.inputs[0] * node.params.alpha
    return emit.clamp(scaled + node.params.beta, 0, 1)


@loud(
    "Activation",
    "has no int32 RELU",
    lambda n: has_type(n, "int32") and activation_of(n) == "RELU",
    seen_on=PHONE,
)
@loud(
    "Activation",
    "has only RELU for int32",
    lambda n: has_type(n, "int32") and activation_of(n) in ("RELU6", "HARD_TANH"),
)
def clamp_integers(editor: Editor, node: Node[ActivationParameter]) -> Replacement:
    if activation_of(node) != "HARD_TANH":
        return emit.activation(activation_of(node), node.inputs[0])
    return emit.clamp(node.inputs[0], node.params.min_val, node.params.max_val)


def _is_never_positive(context: Context, x: Tensor) -> bool:
    negation = context.producer(x, "Neg")
    return bool(negation and context.producer(negation.inputs[0], "Abs"))


@silent(
    "Activation",
    "lets SOFTPLUS rise no higher than 88",
    lambda n: activation_of(n) == "SOFTPLUS",
    given=lambda context, n: not _is_never_positive(context, n.inputs[0]),
    severity="risk",
)
def softplus(editor: Editor, node: Node) -> Replacement:
    x = node.inputs[0]
    tail = emit.activation("SOFTPLUS", -emit.absolute(x))
    return emit.activation("RELU", x) + tail


@silent("Clip", "ignores bounds that come as inputs", lambda n: len(n.inputs) > 1)
def clip(editor: Editor, node: Node[ClipParameter]) -> Replacement:
    x, low, high = node.inputs[0], node.inputs[1], operand(node, 2)
    raised = emit.maximum(x, emit.reshape(low, ()))
    bound = emit.reshape(high, ()) if high else node.params.max
    return emit.minimum(raised, bound)


@silent(
    "Clip",
    "overflows on a bound that is beyond int32",
    lambda n: has_type(n, "int32") and max(-n.params.min, n.params.max) >= 2**31,
)
def clip_integers(editor: Editor, node: Node[ClipParameter]) -> Replacement:
    return emit.clamp(node.inputs[0], node.params.min, node.params.max)


def _misreads_exp(node: Node[ExpParameter]) -> bool:
    base, scale, shift = node.params.base, node.params.scale, node.params.shift
    return bool((base != -1 and (scale == 1 or shift)) or (scale != 1 and shift))


@silent(
    "ExpFusion", "ignores `base` when `scale` is 1, and `scale` beside a `shift`", _misreads_exp
)
@silent(
    "ExpFusion",
    "mixes up the elements on several threads, given a `scale` or a `shift`",
    lambda n: n.params.scale != 1 or n.params.shift,
    severity="risk",
)
def exp(editor: Editor, node: Node[ExpParameter]) -> Replacement:
    log = 1 if node.params.base == -1 else math.log(node.params.base)
    scaled = node.inputs[0] * (node.params.scale * log)
    shifted = scaled + node.params.shift * log
    return emit.exp(shifted)


@silent("Cos", "is off by up to 2e-3", lambda n: not is_quantized(n), severity="risk")
def cos(editor: Editor, node: Node) -> Replacement:
    """1 - 2 sin(x/2)^2: halving is exact, which adding a quarter turn is not."""
    sine = emit.sin(node.inputs[0] * 0.5)
    return 1.0 - sine * 2.0 * sine


@note("Rsqrt", "is off by 3e-3", lambda n: not is_quantized(n), seen_on=PHONE, is_said_once=False)
def rsqrt(editor: Editor, node: Node) -> Replacement:
    return 1 / emit.sqrt(node.inputs[0])


@silent(
    "IsFinite", "takes every number for finite", lambda n: has_type(n, "float32"), seen_on=PHONE
)
def is_finite(editor: Editor, node: Node) -> Replacement:
    return emit.absolute(node.inputs[0]) < math.inf


def _keeps_fraction(context: Context, cut: Node) -> bool:
    """Rounding and interpolating also use x - floor(x), which makes up for a small error in x."""
    readers = context.readers(cut.inputs[0])
    clipped = [n.outputs[0] for n in readers if n.op in ("Activation", "Clip")]
    readers = [*readers, *(n for x in clipped for n in context.readers(x))]
    return any(n.op == "SubFusion" and context.producer(n.inputs[1], "Floor") for n in readers)


def _is_truncated(context: Context, node: Node) -> bool:
    """Whether the result, scaled and shifted by constants, is cut to a whole number."""
    pending = list(context.readers(node.outputs[0]))
    while pending:
        reader = pending.pop()
        is_cast = reader.op == "Cast" and reader.outputs[0].dtype.kind in "iu"
        if (is_cast or reader.op in ("Floor", "Ceil")) and not _keeps_fraction(context, reader):
            return True
        is_linear = reader.op in ("MulFusion", "DivFusion", "AddFusion", "SubFusion")
        if is_linear and any(x.is_constant for x in reader.inputs):
            pending += context.readers(reader.outputs[0])
    return False


@silent(
    "Log",
    "is low by a rounding error, so a result that should be whole is truncated to the number "
    "below, as in the position buckets of T5 and MPNet",
    lambda n: has_type(n, "float32"),
    given=_is_truncated,
    severity="risk",
)
def rounded_log(editor: Editor, node: Node) -> Replacement:
    """MindSpore Lite's Log1p rounds correctly, and these differences are exact at powers of 2."""
    x = node.inputs[0]
    above, below = emit.maximum(x, 1.0), emit.minimum(x, 1.0) + 0.0  # -0 would give NaN
    return emit.log1p(above - 1.0) - emit.log1p((1.0 - below) / below)


def _multiplies_by_reciprocal(node: Node) -> bool:
    """The kernel for one divisor a row does so for whole vectors. A power of 2 stays exact."""
    divisor, y = node.inputs[1], node.outputs[0]
    is_exact = abs(math.frexp(number(divisor) or 0)[0]) == 0.5 or emit.known_size(y) in range(4)
    is_broadcast = divisor.shape[-1:] in ((), (1,)) and divisor.shape != y.shape
    return has_type(node, "float32") and is_broadcast and not is_exact


@silent(
    "DivFusion RealDiv",
    "multiplies by the reciprocal, so a quotient that should be whole is cut to its neighbour",
    _multiplies_by_reciprocal,
    given=_is_truncated,
    severity="risk",
    seen_on=PHONE,
)
def divide_element_by_element(editor: Editor, node: Node) -> Replacement:
    a, b = node.inputs
    is_row = a.shape != UNRANKED and a.shape[-1] > 1
    return editor.redo(node, [a, emit.expand(b, a.shape[-1:] if is_row else emit.shape_of(a))])


@loud("Round Floor Ceil", "has no int32 kernel", lambda n: has_type(n, "int32"))
def already_whole(editor: Editor, node: Node) -> Replacement:
    return node.inputs[0]


@silent(
    "Round",
    "sends the last few halves away from zero",
    lambda n: has_type(n, "float32"),
    severity="risk",
)
def round_to_even(editor: Editor, node: Node) -> Replacement:
    x = node.inputs[0]
    # Beyond 2**23 all floats are whole; the bound keeps infinity out of the differences.
    bounded = emit.clamp(x, -(2.0**23), 2.0**23)
    whole = emit.floor(bounded)
    fraction = bounded - whole
    is_odd = whole % 2.0
    tie = emit.cast(emit.equal(fraction, 0.5), FLOAT32) * is_odd
    step = emit.cast(fraction > 0.5, FLOAT32) + tie
    return emit.floor(x) + step


def _is_exact_division(context: Context, node: Node) -> bool:
    difference = context.producer(node.inputs[0], "SubFusion")
    rest = difference and context.producer(difference.inputs[1], "Mod", "FloorMod")
    return bool(difference and rest and rest.inputs == [difference.inputs[0], node.inputs[1]])


@silent(
    "FloorDiv",
    "truncates int32 quotients that are negative",
    lambda n: has_type(n, "int32"),
    given=lambda context, n: not _is_exact_division(context, n),
    severity="risk",
)
@loud(
    "DivFusion RealDiv",
    "divides int32 only by a single number",
    lambda n: has_type(n, "int32") and (n.op == "RealDiv" or not _divides_by_number(n)),
)
def divide_exactly(editor: Editor, node: Node) -> Replacement:
    a, b = node.inputs
    rest = emit.add("FloorMod" if node.op == "FloorDiv" else "Mod", a, b)
    return (a - rest) // b


def _is_too_fine(divisor: int) -> bool:
    """A multiple of a large power of two has few bits, and `divide_exactly` makes it one."""
    return abs(divisor) > 2**24 and abs(divisor).bit_count() > 1


silent(
    "FloorDiv DivFusion",
    "divides int32 in float32, which is inexact beyond 2**24",
    lambda n: any(map(_is_too_fine, integers(n, 1) or ())),
)


def _divides_by_number(node: Node) -> bool:
    return emit.is_single(node.inputs[1])


@loud("Square SquaredDifference", "has no int32 kernel", lambda n: has_type(n, "int32"))
def square_integers(editor: Editor, node: Node) -> Replacement:
    x = node.inputs[0] if node.op == "Square" else emit.add("SubFusion", *node.inputs)
    return x * x


@loud(
    "AddN",
    "refuses int32, and operands that are scalars or need broadcasting",
    given=lambda context, n: (
        has_type(n, "int32") or not context.are_aligned(n.inputs) or not rank(n)
    ),
)
def add_in_pairs(editor: Editor, node: Node) -> Replacement:
    return emit.total(node.inputs)


@silent(
    "LogicalAnd LogicalOr LogicalNot",
    "refuses or miscomputes operands that are not bool",
    lambda n: not has_type(n, "bool", *["float32"] * (n.op == "LogicalNot")),
)
def logic_on_bools(editor: Editor, node: Node) -> Replacement:
    bools = [emit.cast(x, BOOL) for x in node.inputs]
    return emit.cast(emit.add(node.op, *bools), computed_as(node.inputs[0].dtype))


@loud(
    "PReLUFusion",
    "refuses a shape that it does not know at load, or a rank other than 4",
    given=lambda context, n: rank(n) != 4 or is_late(context, n),
)
@silent(
    "PReLUFusion",
    "looks for the channels on axis 1 of an input that it takes to be NCHW",
    lambda n: not emit.is_single(n.inputs[1]),
    given=lambda context, n: "NCHW" in context.loading.labels(n.inputs[0]),
)
def prelu(editor: Editor, node: Node) -> Replacement:
    x, slope = node.inputs
    if (value := number(slope)) is not None:
        return emit.activation("LEAKY_RELU", x, alpha=value)
    slopes = emit.reshape(slope, () if emit.is_single(slope) else (-1,))
    return emit.prelu(x, slopes)


@silent(
    "GLU", "gives a wrong shape for axis 0", lambda n: counted_forwards(n, [n.params.axis]) == [0]
)
def glu(editor: Editor, node: Node) -> Replacement:
    return lower_in(editor, node)
