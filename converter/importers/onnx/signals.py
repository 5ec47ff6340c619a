"""Fourier transforms, as products with their matrices. That suits the short frames of audio."""

from __future__ import annotations

import numpy as np

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.converter.importers.onnx.table import OnnxNode, reg_onnx_import
from opulate.graph import Tensor

_LONGEST = 4096
"""The matrix grows with the square of the length."""


def _transformed(x: Tensor, length: int, *, inverse: bool, onesided: bool) -> Tensor:
    """Along the last axis but one. The last holds the real part, and perhaps the imaginary."""
    if not 0 < length <= _LONGEST:
        raise ConversionError(f"expected a length from 1 to {_LONGEST}, found {length}")
    if inverse and not onesided:
        raise ConversionError("the inverse transform is supported only with onesided=1")
    used = min(emit.fixed_extent(x, -2), length // 2 + 1 if inverse else length)
    # The transform is linear, so its matrix is what it makes of each single real or imaginary 1.
    parts = emit.fixed_extent(x, -1)
    impulses = np.kron(np.eye(used), np.array([[1], [1j]])[:parts])
    if inverse:
        matrix = np.fft.irfft(impulses, length)[..., None]
    else:
        spectra = np.fft.fft(impulses, length)
        spectra = spectra[:, : length // 2 + 1] if onesided else spectra
        matrix = np.stack([spectra.real, spectra.imag], -1)
    lead = emit.dims(x)[:-2]
    rows = emit.reshape(emit.cut(x, -2, 0, used), [*lead, len(matrix)])
    y = emit.matmul(rows, emit.const(matrix.reshape(len(matrix), -1), x.dtype))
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
