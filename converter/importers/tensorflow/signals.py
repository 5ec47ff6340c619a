"""The spectra with which speech models start."""

from __future__ import annotations

from opulate.converter import emit
from opulate.converter.emit.spectra import Complex, fourier, real_fourier
from opulate.converter.importers.tensorflow.file import RULES
from opulate.graph import Tensor


@RULES("FFT", "IFFT", "FFT2D", "IFFT2D", yields=True)
def transform(z: Complex, *, op: str) -> Complex:
    for axis in range(-2 if op.endswith("2D") else -1, 0):
        z = fourier(z, emit.fixed_extent(z.real, axis), axis, inverse=op.startswith("I"))
    return z


@RULES("IRFFT", "IRFFT2D", yields=True)
def inverse_real_transform(z: Complex, lengths: Tensor) -> Tensor:
    *others, last = emit.ints(lengths, "the lengths")
    for length in others:
        z = fourier(z, length, -2, inverse=True)
    return fourier(z, last, inverse=True, onesided=True).real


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
        "ComplexAbs": lambda z: z.magnitude(),
        "RFFT": real_fourier,
        "AudioSpectrogram": lambda x, window_size, stride, magnitude_squared=False: emit.add(
            "AudioSpectrogram",
            x,
            window_size=window_size,
            stride=stride,
            mag_square=magnitude_squared,
        ),
    }
)
RULES.add(
    {
        "RFFT2D": real_fourier,
        "Complex": lambda real, imaginary: Complex(real + imaginary * 0, imaginary + real * 0),
        "Conj": lambda z: Complex(z.real, -z.imaginary),
        "Angle": lambda z: z.angle(),
    },
    yields=True,
)
