"""Rfft, FftReal, FftImag, AudioSpectrogram and Mfcc, as TensorFlow defines them."""

from __future__ import annotations

import math
from typing import Annotated, Literal

import numpy as np
import pydantic
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from opulate.base.dims import maximum
from opulate.base.limits import current_limits
from opulate.kernels.common.checks import Positive, require, require_kind, require_rank
from opulate.registry import OpParameter, TensorSpec, reg_kernel, reg_populate, reg_shape
from opulate.schema.dtypes import Array

QUIETEST_BAND = 1e-12
_DOUBLE, _COMPLEX = 8, 16  # bytes of the elements that the work is done in


@reg_populate("Rfft")
class RfftParameter(OpParameter):
    fft_length: Positive


@reg_populate("FftReal", "FftImag")
class FftPartParameter(OpParameter):
    op: Literal["FftReal", "FftImag"]


@reg_populate("AudioSpectrogram")
class AudioSpectrogramParameter(OpParameter):
    window_size: Annotated[Positive, Field(ge=2)]
    stride: Positive
    mag_square: bool = False

    @property
    def fft_length(self) -> int:
        return 1 << (self.window_size - 1).bit_length()

    def window(self) -> Array:
        return np.asarray(
            0.5 - 0.5 * np.cos(2 * np.pi / self.window_size * np.arange(self.window_size))
        )


@reg_populate("Mfcc")
class MfccParameter(OpParameter):
    freq_lower_limit: Annotated[float, Field(ge=0)]
    freq_upper_limit: Annotated[float, Field(allow_inf_nan=False)]
    filter_bank_channel_num: Positive
    dct_coeff_num: Positive

    @pydantic.model_validator(mode="after")
    def _limits_are_ordered(self) -> MfccParameter:
        if self.freq_upper_limit <= self.freq_lower_limit:
            raise ValueError("freq_upper_limit: must be above freq_lower_limit")
        if self.dct_coeff_num > self.filter_bank_channel_num:
            raise ValueError("dct_coeff_num: must be at most filter_bank_channel_num")
        return self

    def cosines(self) -> Array:
        """[bands, coefficients]: the matrix of the cosine transform."""
        bands = self.filter_bank_channel_num
        angles = np.outer(np.arange(bands) + 0.5, np.arange(self.dct_coeff_num)) * (np.pi / bands)
        return np.asarray(np.cos(angles) * math.sqrt(2 / bands))


@reg_shape(RfftParameter)
def rfft_shape(
    params: RfftParameter, x: TensorSpec, length: TensorSpec | None = None
) -> TensorSpec:
    require_kind(x, "f")
    require(x.ndim, "x must have an axis to transform, found a scalar")
    bins = *x.shape[:-1], params.fft_length // 2 + 1
    current_limits().check_tensor(bins, _COMPLEX)
    return x.like((*bins, 2))


@reg_kernel(RfftParameter)
def rfft(params: RfftParameter, x: Array, length: Array | None = None) -> Array:
    """Along the last axis, cut or padded to `fft_length`. A new last axis is real, imaginary."""
    if not x.size:
        return np.zeros((*x.shape[:-1], params.fft_length // 2 + 1, 2), x.dtype)
    spectrum = np.fft.rfft(x, params.fft_length)
    return np.stack([spectrum.real, spectrum.imag], axis=-1, dtype=x.dtype)


@reg_shape(FftPartParameter)
def fft_part_shape(params: FftPartParameter, x: TensorSpec) -> TensorSpec:
    require_kind(x, "fc")
    if x.dtype.kind == "c":
        return x.like(dtype=np.finfo(x.dtype).dtype)
    require(x.shape[-1:] == (2,), f"x must be complex or end in pairs, found {x}")
    return x.like(x.shape[:-1])


@reg_kernel(FftPartParameter)
def fft_part(params: FftPartParameter, x: Array) -> Array:
    if x.dtype.kind == "c":
        return x.real if params.op == "FftReal" else x.imag
    return x[..., int(params.op == "FftImag")]


@reg_shape(AudioSpectrogramParameter)
def spectrogram_shape(params: AudioSpectrogramParameter, x: TensorSpec) -> TensorSpec:
    require_rank(x, 2)
    require_kind(x, "f")
    samples, channels = x.shape
    frames = maximum((samples - params.window_size) // params.stride + 1, 0)
    shape = channels, frames, params.fft_length // 2 + 1
    current_limits().check_tensor(shape, _COMPLEX)
    return x.like(shape)


@reg_kernel(AudioSpectrogramParameter)
def spectrogram(params: AudioSpectrogramParameter, x: Array) -> Array:
    """[samples, channels] to [channels, frames, bins], under a periodic Hann window."""
    size = params.window_size
    if len(x) < size or not x.size:
        return np.empty(spectrogram_shape(params, TensorSpec.of(x)).shape, x.dtype)
    frames = sliding_window_view(x.T, size, axis=1)[:, :: params.stride]
    magnitudes = np.abs(np.fft.rfft(frames * params.window(), params.fft_length))
    return np.asarray(magnitudes**2 if params.mag_square else magnitudes, x.dtype)


@reg_shape(MfccParameter)
def mfcc_shape(params: MfccParameter, power: TensorSpec, sample_rate: TensorSpec) -> TensorSpec:
    require_rank(power, 3, "the spectrogram")
    require_kind(power, "f", "the spectrogram")
    require_kind(sample_rate, "iuf", "the sample rate")
    require(sample_rate.size == 1, f"the sample rate must be one number, found {sample_rate}")
    channels, frames, bins = power.shape
    require(bins >= 2, f"the spectrogram must have at least 2 bins, found {bins}")
    rows = maximum(channels * frames, bins, params.dct_coeff_num)
    current_limits().check_tensor((rows, params.filter_bank_channel_num), _DOUBLE)
    return power.like((channels, frames, params.dct_coeff_num))


@reg_kernel(MfccParameter)
def mfcc(params: MfccParameter, power: Array, sample_rate: Array) -> Array:
    """From squared magnitudes: mel bands, their logarithms, and a cosine transform of those."""
    rate = sample_rate.item()
    require(0 < rate < math.inf, f"the sample rate must be positive, found {rate}")
    energies = np.sqrt(power) @ mel_filters(params, power.shape[-1], rate)
    return np.asarray(np.log(np.maximum(energies, QUIETEST_BAND)) @ params.cosines(), power.dtype)


def mel_filters(params: MfccParameter, bins: int, rate: float) -> Array:
    """[bins, bands]: triangles, evenly spaced in mels, each reaching its neighbours' peaks."""
    lower, upper = params.freq_lower_limit, params.freq_upper_limit
    bin_width, index = np.float64(rate / 2 / (bins - 1)), np.arange(bins)
    spacing = (_mel(upper) - _mel(lower)) / (params.filter_bank_channel_num + 1)
    places = (_mel(index * bin_width) - _mel(lower)) / spacing
    peaks = np.arange(params.filter_bank_channel_num) + 1
    filters: Array = np.maximum(1 - np.abs(places[:, None] - peaks), 0)
    filters[index < np.floor(1.5 + lower / bin_width)] = 0
    return filters


def _mel(hertz: float | Array) -> Array:
    return np.asarray(1127 * np.log1p(hertz / 700))
