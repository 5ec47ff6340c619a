"""Device rules for the primitives that the official runtime does not run at all."""

from __future__ import annotations

import numpy as np

from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.rules import ANY, loud, silent
from opulate.converter.emit.spectra import fourier
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import is_quantized
from opulate.graph import Node
from opulate.graph.edit.expansion import lower_in
from opulate.graph.infer.constants import Constants
from opulate.graph.infer.inference import Inference
from opulate.graph.marks import as_formula
from opulate.graph.quantization import WEIGHT_QUANTIZED
from opulate.kernels.operators.activation import EluParameter, LeakyReluParameter
from opulate.kernels.operators.audio import (
    QUIETEST_BAND,
    AudioSpectrogramParameter,
    MfccParameter,
    mel_filters,
)
from opulate.kernels.operators.reduce import ReduceParameter
from opulate.kernels.operators.transpose import FormatTransposeParameter
from opulate.registry.lowering import find_lowering
from opulate.registry.primitive import THIRD_PARTY_MODEL, V0, primitive_types
from opulate.schema.dtypes import FLOAT32

UNREAD = "cannot read this primitive"
NO_KERNEL = "has no kernel for this primitive"

_TRAINING = (
    *(op for op in primitive_types() if "Grad" in op or "Backprop" in op or "CrossEntropy" in op),
    *("Assign", "AssignAdd", "SmoothL1Loss", "Adam", "AdamWeightDecay", "ApplyMomentum", "SGD"),
)


def _is_for_inference(context: Context, node: Node) -> bool:
    return not context.is_training


loud(
    _TRAINING,
    "has no training kernels in its inference runtime",
    given=_is_for_inference,
    is_said_once=True,
)
loud("FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel", UNREAD)
loud("FftReal FftImag Rfft GenOP", UNREAD)
loud("Attention LinSpace RandomStandardNormal", NO_KERNEL)
loud("UnsortedSegmentSum", NO_KERNEL, given=_is_for_inference)
loud("TensorArray TensorArrayRead TensorArrayWrite AllGather ReduceScatter", NO_KERNEL)
loud(ANY, "cannot run a model that was compiled for an NPU", lambda n: n.op == THIRD_PARTY_MODEL)
silent("AdderFusion", "computes wrong values")
silent("SparseToDense", "returns float32 bits labelled as int32")
loud("Call", "refuses a call that is no tail call", lambda n: not n.params.is_tail_call)
silent("EmbeddingLookupFusion", "does not scale by `max_norm`", lambda n: n.params.max_norm)


@loud(
    ANY,
    "runs a Custom node only if the app registers a kernel",
    lambda n: (n.primitive.is_custom and n.op != THIRD_PARTY_MODEL) or n.primitive.version == V0,
)
def as_lowering(editor: Editor, node: Node) -> Replacement:
    return lower_in(editor, node) if find_lowering(node.params) else None


@loud("Dropout", UNREAD, given=_is_for_inference)
@loud("Depend", NO_KERNEL)
def identity(editor: Editor, node: Node) -> Replacement:
    return node.inputs[0] if len(node.outputs) == 1 else None


@loud("AudioSpectrogram", NO_KERNEL)
def as_products(editor: Editor, node: Node[AudioSpectrogramParameter]) -> Replacement:
    params, sound = node.params, emit.transpose(node.inputs[0], [1, 0])
    count = (emit.dim(sound, 1) - params.window_size) // params.stride + 1
    starts = emit.unsqueeze(emit.arange(emit.maximum(count, 0)) * params.stride, [1])
    frames = emit.gather(sound, starts + emit.arange(params.window_size), 1) * params.window()
    z = fourier(frames, params.fft_length, onesided=True)
    return emit.square(z.real) + emit.square(z.imaginary) if params.mag_square else z.magnitude()


@loud("Mfcc", NO_KERNEL)
def as_mel_bands(editor: Editor, node: Node[MfccParameter]) -> Replacement:
    power, rate = node.inputs
    if rate.data is None or not 0 < rate.data.item() < np.inf:
        return None
    filters = mel_filters(node.params, emit.fixed_extent(power, -1), rate.data.item())
    mel, cosines = (as_formula(emit.const(x, FLOAT32)) for x in (filters, node.params.cosines()))
    bands = emit.maximum(emit.matmul(emit.sqrt(power), mel), QUIETEST_BAND)
    return emit.matmul(emit.log(bands), cosines)


@loud("Elu", UNREAD)
def elu(editor: Editor, node: Node[EluParameter]) -> Replacement:
    return emit.activation("ELU", node.inputs[0], alpha=node.params.alpha)


@loud("LeakyRelu", UNREAD)
def leaky_relu(editor: Editor, node: Node[LeakyReluParameter]) -> Replacement:
    return emit.activation("LEAKY_RELU", node.inputs[0], alpha=node.params.negative_slope)


@loud("All", UNREAD)
def reduce_all(editor: Editor, node: Node[ReduceParameter]) -> Replacement:
    return editor.redo(node, op="ReduceFusion", mode="ReduceAll", keep_dims=node.params.keep_dims)


@loud("FillV2", UNREAD)
def fill(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, node.inputs[::-1], op="Fill")


@loud("FormatTranspose", UNREAD)
def format_transpose(editor: Editor, node: Node[FormatTransposeParameter]) -> Replacement:
    source, result = node.params.src_format, node.params.dst_format
    if not {source, result} <= {"NCHW", "NHWC"}:
        return None
    return editor.redo(node, [node.inputs[0], list(map(source.index, result))], op="Transpose")


@loud("NonZero", NO_KERNEL)
def non_zero(editor: Editor, node: Node) -> Replacement:
    rows = emit.add("Where", node.inputs[0])
    return emit.transpose(rows, [1, 0])


@loud("QuantDTypeCast", "refuses scales that come as inputs", lambda n: len(n.inputs) > 1)
def dequantize_ahead(editor: Editor, node: Node) -> Replacement:
    if not all(tensor.is_constant for tensor in node.inputs):
        return None
    site, _ = Inference(Constants(editor.model.version)).advance(node)
    return emit.const(site.outputs[0].value)


def _has_int8_weight(node: Node) -> bool:
    weight = node.inputs[1]
    return weight.is_constant and weight.dtype == np.int8 and not is_quantized(node)


@loud(
    "MatMulFusion",
    "refuses an int8 weight on a node that is not marked as quantised",
    lambda n: n.quant_type == "QUANT_NONE" and _has_int8_weight(n),
)
def mark_weight_quantized(editor: Editor, node: Node) -> Replacement:
    twin = Node(node.primitive, node.inputs, name=node.name, quant_type=WEIGHT_QUANTIZED[0])
    return editor.redo(twin, like=node.outputs)
