"""Custom:Frame cuts the last axis into overlapping frames, as the first step of a spectrogram."""

from typing import Any

import numpy as np
import pydantic

import opulate


class FrameParameter(opulate.OpParameter):
    length: pydantic.PositiveInt
    hop: pydantic.PositiveInt
    """The distance between the starts of two frames."""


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
def frame_from_onnx(node: Any, signal: Any, *, length: int, hop: int | None = None) -> Any:
    return node.add("Custom:Frame", signal, length=length, hop=length if hop is None else hop)


@opulate.reg_onnx_export(FrameParameter)
def frame_to_onnx(params: FrameParameter, graph: Any, signal: Any) -> Any:
    """In standard operators, so that any ONNX runtime can run the result."""
    samples = graph.scalar(graph.extent(signal, signal.ndim - 1))
    end = graph.op("Sub", samples, params.length - 1)
    starts = graph.op("Unsqueeze", graph.op("Range", 0, end, params.hop), [1])
    return graph.op("Gather", signal, graph.op("Add", starts, np.arange(params.length)), axis=-1)
