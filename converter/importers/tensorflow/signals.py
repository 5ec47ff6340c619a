"""The spectra with which speech models start."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opulate.base.limits import current_limits
from opulate.converter import emit
from opulate.converter.importers.tensorflow.file import RULES
from opulate.graph import Tensor
from opulate.schema.dtypes import FLOAT32


@dataclass(frozen=True)
class _Spectrum:
    """Complex numbers, which a device has no type for."""

    real: Tensor
    imaginary: Tensor


@RULES("RFFT")
def rfft(x: Tensor, length: Tensor) -> _Spectrum:
    """As two matrix products. A frame is cut to the length, or filled up with zeros."""
    size = emit.one_int(length, "the length")
    taken = min(size, emit.fixed_extent(x, -1))
    current_limits().check_tensor([taken, size], 16)
    basis = np.fft.rfft(np.eye(taken), size)
    x = emit.cut(x, -1, 0, taken)
    return _Spectrum(*(emit.matmul(x, emit.const(b, FLOAT32)) for b in (basis.real, basis.imag)))


@RULES("Mfcc")
def mfcc(
    spectrogram: Tensor,
    rate: Tensor,
    *,
    upper_frequency_limit: float = 4000,
    lower_frequency_limit: float = 20,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Tensor:
    return emit.add(
        "Mfcc",
        spectrogram,
        rate,
        freq_upper_limit=upper_frequency_limit,
        freq_lower_limit=lower_frequency_limit,
        filter_bank_channel_num=filterbank_channel_count,
        dct_coeff_num=dct_coefficient_count,
    )


RULES.add(
    {
        "Real": lambda z: z.real,
        "Imag": lambda z: z.imaginary,
        "ComplexAbs": lambda z: emit.sqrt(emit.square(z.real) + emit.square(z.imaginary)),
        "AudioSpectrogram": lambda x, window_size, stride, magnitude_squared=False: emit.add(
            "AudioSpectrogram",
            x,
            window_size=window_size,
            stride=stride,
            mag_square=magnitude_squared,
        ),
    }
)
