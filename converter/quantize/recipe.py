"""`Recipe`: how to make a model smaller, as the command line or a configuration file asks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

from opulate.base.errors import InputError, printable
from opulate.converter.passes.storage import with_float_weights
from opulate.converter.quantize.budget import Fit, quantize_within
from opulate.converter.quantize.config import Config, Data
from opulate.converter.quantize.dynamic import quantize_dynamic
from opulate.converter.quantize.folders import SampleFiles
from opulate.converter.quantize.int8 import quantize_int8
from opulate.converter.quantize.samples import Progress, Samples
from opulate.converter.quantize.weights import quantize_weights, to_float16
from opulate.graph import Model
from opulate.inputs import images

_RANGES = {"MAX_MIN": "minmax", "KL": "entropy", "REMOVAL_OUTLIER": "percentile"}
_MOST_MEASURED = 16
"""Of the samples that a model was calibrated on, where none can be held out."""


class Quantized(NamedTuple):
    model: Model
    samples: Samples | None
    """Those to measure its loss on."""
    are_unseen: bool


@dataclass(frozen=True)
class Recipe:
    kind: str
    """One of "float32", "float16", "weights", "dynamic" and "int8"."""
    options: dict[str, Any] = field(default_factory=dict)
    calibration: SampleFiles = field(default_factory=SampleFiles)
    budget: float | Mapping[str, float] | None = None
    """The loss to stay within on the samples, by leaving nodes in float."""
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

    def apply(self, model: Model, progress: Progress = iter) -> Quantized:
        samples = Samples.of(self.calibration, model) if self.calibration.places else None
        known, unseen = samples.split() if samples else (None, None)
        if self.kind.startswith("float"):
            smaller = to_float16(model) if self.kind == "float16" else with_float_weights(model)
        elif samples and self.budget is not None:
            options: dict[str, Any] = self.options | {"kind": self.kind, "progress": progress}
            self.on_fit(fit := quantize_within(model, samples, self.budget, **options))
            smaller, unseen = fit.model, unseen if isinstance(self.budget, Mapping) else None
        elif self.kind == "int8":
            smaller = quantize_int8(model, cast(Samples, known), progress=progress, **self.options)
        else:
            quantize = quantize_dynamic if self.kind == "dynamic" else quantize_weights
            smaller = quantize(model, samples=known, progress=progress, **self.options)
        return Quantized(smaller, unseen or (known and known.spread(_MOST_MEASURED)), bool(unseen))


def _calibration(data: Data, has_nhwc_bytes: bool) -> SampleFiles:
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
    return SampleFiles(places, image, data.calibrate_size, resized, has_nhwc_bytes)


def _place(text: str) -> str:
    """From "NAME:FOLDER". Both may hold colons, as in "x:0:C:/data"."""
    for colon in (position for position, character in enumerate(text) if character == ":"):
        if (folder := text[colon + 1 :].strip()) and Path(folder).exists():
            return f"{text[:colon].strip()}={folder}"
    if not Path(text).exists():
        raise InputError(f"calibrate_path: there is no folder for '{printable(text)}'")
    return text
