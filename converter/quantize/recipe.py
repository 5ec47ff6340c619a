"""`Recipe`: how to make a model smaller, as the command line or a configuration file asks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opulate.base.errors import InputError, printable
from opulate.converter.passes.storage import with_float_weights
from opulate.converter.quantize.budget import Fit, quantize_within
from opulate.converter.quantize.config import Config, Data
from opulate.converter.quantize.dynamic import quantize_dynamic
from opulate.converter.quantize.folders import Calibration
from opulate.converter.quantize.int8 import quantize_int8
from opulate.converter.quantize.weights import quantize_weights, to_float16
from opulate.graph import Model
from opulate.inputs import images
from opulate.schema.dtypes import Array

_RANGES = {"MAX_MIN": "minmax", "KL": "entropy", "REMOVAL_OUTLIER": "percentile"}
_WITHOUT_SAMPLES: dict[str, Callable[..., Model]] = {
    "float32": with_float_weights,
    "float16": to_float16,
    "weights": quantize_weights,
    "dynamic": quantize_dynamic,
}


@dataclass(frozen=True)
class Recipe:
    kind: str
    """One of "float32", "float16", "weights", "dynamic" and "int8"."""
    options: dict[str, Any] = field(default_factory=dict)
    calibration: Calibration = field(default_factory=Calibration)
    budget: float | None = None
    """The error to stay within on the calibration samples, by leaving nodes in float."""
    on_fit: Callable[[Fit], None] = lambda fit: None
    """Is told what the budget came to."""

    @classmethod
    def from_config(cls, config: Config, *, has_nhwc_bytes: bool = False) -> Recipe | None:
        common, full = config.common_quant_param, config.full_quant_param
        options: dict[str, Any] = {"skip": common.skip_quant_node}
        if common.quant_type in ("WEIGHT_QUANT", "DYNAMIC_QUANT"):
            options |= {
                "per_channel": config.weight_quant_param.per_channel,
                "min_size": common.min_quant_weight_size,
                "min_channels": common.min_quant_weight_channel,
            }
            if common.quant_type == "DYNAMIC_QUANT":
                return cls("dynamic", options)
            error = config.mixed_bit_weight_quant_param.init_scale
            return cls("weights", options | {"bits": common.bit_num, "weight_error": error})
        if common.quant_type == "FULL_QUANT":
            options |= {
                "ranges": _RANGES[full.activation_quant_method],
                "per_channel": full.per_channel,
                "correct_bias": full.bias_correction,
            }
            return cls("int8", options, _calibration(config.data_preprocess_param, has_nhwc_bytes))
        return None

    def apply(
        self,
        model: Model,
        samples: Sequence[Sequence[Array]] | None = None,
        progress: Callable[..., Iterable[Any]] = iter,
    ) -> Model:
        """The smaller model. `samples` saves reading the calibration files again."""
        if self.budget is None and self.kind in _WITHOUT_SAMPLES:
            return _WITHOUT_SAMPLES[self.kind](model, **self.options)
        samples = samples or self.calibration.read(model)
        if self.budget is not None:
            fit = quantize_within(model, samples, self.budget, kind=self.kind, **self.options)
            self.on_fit(fit)
            return fit.model
        return quantize_int8(model, samples, progress=progress, **self.options)


def _calibration(data: Data, has_nhwc_bytes: bool) -> Calibration:
    if not data.calibrate_path:
        raise InputError("FULL_QUANT needs calibrate_path=INPUT:FOLDER in [data_preprocess_param]")
    image = images.ImageOptions(
        mean=data.normalize_mean or None,
        scale=tuple(1 / std for std in data.normalize_std) or None,
        channel_order="bgr" if data.image_to_format == "BGR" else "rgb",
        resize_method=data.resize_method,
    )
    height, width = data.resize_height, data.resize_width
    resized = (height, width) if height and width else None
    if (data.center_crop_height or data.center_crop_width) and not resized:
        raise InputError("center_crop_height and _width need resize_height and resize_width")
    places = [_place(text) for text in data.calibrate_path]
    return Calibration(places, image, data.calibrate_size, resized, has_nhwc_bytes)


def _place(text: str) -> str:
    """From "NAME:FOLDER". Both may hold colons, as in "x:0:C:/data"."""
    for colon in (position for position, character in enumerate(text) if character == ":"):
        if (folder := text[colon + 1 :].strip()) and Path(folder).exists():
            return f"{text[:colon].strip()}={folder}"
    if not Path(text).exists():
        raise InputError(f"calibrate_path: there is no folder for '{printable(text)}'")
    return text
