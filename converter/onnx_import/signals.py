"""Fourier transforms, as products with their matrices. That suits the short frames of audio."""

from __future__ import annotations

import numpy as np

from opulate.converter.onnx_import import calc, move
from opulate.converter.onnx_import.table import OnnxNode, reg_onnx_import
from opulate.converter.onnx_import.values import Value, const
from opulate.schema.errors import ConversionError

_LONGEST = 4096
"""The matrix grows with the square of the length."""


def _transformed(x: Value, length: int, *, inverse: bool, onesided: bool) -> Value:
    """Along the last axis but one. The last holds the real part, and perhaps the imaginary."""
    if not 0 < length <= _LONGEST:
        raise ConversionError(f"expected a length from 1 to {_LONGEST}, found {length}")
    if inverse and not onesided:
        raise ConversionError("the inverse transform is supported only with onesided=1")
    used = min(x.extent(-2), length // 2 + 1 if inverse else length)
    # The transform is linear, so its matrix is what it makes of each single real or imaginary 1.
    parts = x.extent(-1)
    impulses = np.kron(np.eye(used), np.array([[1], [1j]])[:parts])
    if inverse:
        matrix = np.fft.irfft(impulses, length)[..., None]
    else:
        spectra = np.fft.fft(impulses, length)
        spectra = spectra[:, : length // 2 + 1] if onesided else spectra
        matrix = np.stack([spectra.real, spectra.imag], -1)
    lead = move.dims(x)[:-2]
    rows = move.reshape(move.cut(x, -2, 0, used), [*lead, len(matrix)])
    y = calc.matmul(rows, const(matrix.reshape(len(matrix), -1), x.dtype))
    return move.reshape(y, [*lead, *matrix.shape[1:]])


@reg_onnx_import("DFT")
def dft(
    node: OnnxNode,
    x: Value,
    length: Value | None = None,
    axis_input: Value | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    if node.opset >= 20:
        axis = axis_input.ints("the axis")[0] if axis_input else -2
    extent = x.extent(axis)
    usual = 2 * (extent - 1) if inverse and onesided else extent
    points = length.ints("the length")[0] if length else usual
    rows = move.move_axis(x, axis, -2)
    y = _transformed(rows, points, inverse=bool(inverse), onesided=bool(onesided))
    return move.move_axis(y, -2, axis)


@reg_onnx_import("STFT")
def stft(
    node: OnnxNode,
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    signal = move.unsqueeze(signal, [2]) if signal.rank == 2 else signal
    if length:
        (points,) = length.ints("the frame length")
    else:
        points = window.extent(0) if window else signal.extent(1)
    (hop,) = step.ints("the frame step")
    starts = move.arange((move.dim(signal, 1) - points) / hop + 1) * hop
    frames = move.gather(signal, move.unsqueeze(starts, [1]) + move.arange(points), 1)
    if window:
        frames = frames * move.unsqueeze(window, [1])
    return _transformed(frames, points, inverse=False, onesided=bool(onesided))
