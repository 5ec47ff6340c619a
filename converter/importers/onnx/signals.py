"""DFT and STFT, on pairs of real and imaginary parts."""

from __future__ import annotations

from opulate.converter import emit
from opulate.converter.emit.spectra import matrix_of
from opulate.converter.importers.onnx.table import OnnxNode, reg_onnx_import
from opulate.graph import Tensor
from opulate.graph.marks import as_formula


def _transformed(x: Tensor, length: int, *, inverse: bool, onesided: bool) -> Tensor:
    """Along the last axis but one. The last holds the real part, and perhaps the imaginary."""
    matrix = matrix_of(emit.fixed_extent(x, -2), length, inverse=inverse, onesided=onesided)
    used = len(matrix)
    matrix = matrix[:, : emit.fixed_extent(x, -1)].reshape(-1, *matrix.shape[2:])
    lead = emit.dims(x)[:-2]
    rows = emit.reshape(emit.cut(x, -2, 0, used), [*lead, len(matrix)])
    y = emit.matmul(rows, as_formula(emit.const(matrix.reshape(len(matrix), -1), x.dtype)))
    return emit.reshape(y, [*lead, *matrix.shape[1:]])


@reg_onnx_import("DFT")
def dft(
    node: OnnxNode,
    x: Tensor,
    length: Tensor | None = None,
    axis_input: Tensor | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    if node.opset >= 20:
        axis = emit.ints(axis_input, "the axis")[0] if axis_input else -2
    extent = emit.fixed_extent(x, axis)
    usual = 2 * (extent - 1) if inverse and onesided else extent
    points = emit.ints(length, "the length")[0] if length else usual
    rows = emit.move_axis(x, axis, -2)
    y = _transformed(rows, points, inverse=bool(inverse), onesided=bool(onesided))
    return emit.move_axis(y, -2, axis)


@reg_onnx_import("STFT")
def stft(
    node: OnnxNode,
    signal: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = emit.unsqueeze(signal, [2]) if signal.ndim == 2 else signal
    if length:
        (points,) = emit.ints(length, "the frame length")
    else:
        points = emit.fixed_extent(window, 0) if window else emit.fixed_extent(signal, 1)
    (hop,) = emit.ints(step, "the frame step")
    starts = emit.arange((emit.dim(signal, 1) - points) / hop + 1) * hop
    frames = emit.gather(signal, emit.unsqueeze(starts, [1]) + emit.arange(points), 1)
    if window:
        frames = frames * emit.unsqueeze(window, [1])
    return _transformed(frames, points, inverse=False, onesided=bool(onesided))
