"""Two operators for audio: Custom:Frame, which has a kernel, and Custom:Snake, a formula."""

from typing import Literal

import numpy as np
import pydantic

import opulate


class FrameParameter(opulate.OpParameter):
    """Cuts the last axis into overlapping frames, as the first step of a spectrogram."""

    only_moves = True

    length: pydantic.PositiveInt
    hop: pydantic.PositiveInt
    """The distance between the starts of two frames."""

    def int8_form(self) -> Literal["selects"]:
        return "selects"


@opulate.reg_populate("Custom:Frame")
def populate_frame(primitive: opulate.Primitive) -> FrameParameter:
    length = int(primitive.attrs["length"])
    return FrameParameter(length=length, hop=int(primitive.attrs.get("hop", length)))


@opulate.reg_shape(FrameParameter)
def frame_shape(params: FrameParameter, signal: opulate.TensorSpec) -> opulate.TensorSpec:
    if not signal.shape or signal.shape[-1] < params.length:
        raise opulate.ModelError(f"expected at least {params.length} samples, found {signal}")
    count = (signal.shape[-1] - params.length) // params.hop + 1
    return signal.like((*signal.shape[:-1], count, params.length))


@opulate.reg_kernel(FrameParameter)
def frame(params: FrameParameter, signal: np.ndarray) -> np.ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(signal, params.length, axis=-1)
    return windows[..., :: params.hop, :]


@opulate.reg_onnx_import("Frame", domain="com.example")
def frame_from_onnx(
    node: opulate.OnnxNode, signal: opulate.OnnxOperand, *, length: int, hop: int | None = None
) -> opulate.OnnxOperand:
    return node.add("Custom:Frame", signal, length=length, hop=length if hop is None else hop)


@opulate.reg_onnx_export(FrameParameter)
def frame_to_onnx(
    params: FrameParameter, graph: opulate.OnnxGraph, signal: opulate.OnnxValue
) -> opulate.OnnxValue:
    """In standard operators, so that any ONNX runtime can run the result."""
    samples = graph.scalar(graph.extent(signal, signal.ndim - 1))
    end = graph.op("Sub", samples, params.length - 1)
    starts = graph.op("Unsqueeze", graph.op("Range", 0, end, params.hop), [1])
    return graph.op("Gather", signal, graph.op("Add", starts, np.arange(params.length)), axis=-1)


@opulate.reg_populate("Custom:Snake")
class SnakeParameter(opulate.OpParameter):
    """x + sin(alpha x)^2 / alpha, the activation of some vocoders."""

    alpha: pydantic.PositiveFloat = 1.0


@opulate.reg_lowering(SnakeParameter)
def snake(params: SnakeParameter, graph: opulate.Emitter, x: opulate.Tensor) -> opulate.Tensor:
    wave = graph.add("Sin", x * params.alpha)
    return x + wave * wave / params.alpha


@opulate.reg_pass("MulFusion")
def drop_square_of_abs(editor: opulate.Editor, node: opulate.Node) -> opulate.Tensor | None:
    """The power of a signal needs no magnitude first: |x| * |x| is x * x."""
    first, second = node.inputs
    magnitude = editor.producer(first, "Abs")
    if magnitude is None or first is not second:
        return None
    return editor.redo(node, [magnitude.inputs[0]] * 2)[0]
