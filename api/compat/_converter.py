"""Converting, with the official names and defaults."""

from __future__ import annotations

import os
from enum import Enum
from typing import TYPE_CHECKING

import opulate
from opulate.base.errors import ConversionError, InputError, UnsupportedError
from opulate.base.files import PathLike, why_unreadable
from opulate.base.guard import guarding
from opulate.compat._checks import Setting, attempting, check_type, describe, settings_of
from opulate.compat._model import ModelType
from opulate.compat._tensor import DataType, Format
from opulate.converter.sources import FORMATS, TITLES, read_model
from opulate.schema.dtypes import INT8, UINT8

if TYPE_CHECKING:
    from opulate.converter.quantize.recipe import Recipe

_INTEGER_TYPES = {DataType.INT8: INT8, DataType.UINT8: UINT8}
_BOUNDARY_TYPES = (DataType.FLOAT32, *_INTEGER_TYPES, DataType.UNKNOWN)


class FmkType(Enum):
    TF = 0
    CAFFE = 1
    ONNX = 2
    MINDIR = 3
    TFLITE = 4
    PYTORCH = 5


_FORMATS = {FmkType[kind.fmk]: kind for kind in FORMATS}


def _quantized(model: opulate.Model, recipe: Recipe) -> opulate.Model:
    """`model` after `recipe`, unless that loses more than `opulate convert` allows by default."""
    from opulate.converter.checking.samples import accepted_inputs
    from opulate.converter.quantize.bound import require_small_loss, some_of

    samples = recipe.calibration.read(model) if recipe.calibration.places else []
    smaller = recipe.apply(model, samples)
    tried = some_of(samples) or [accepted_inputs(model)]
    try:
        loss = opulate.measure_loss(model, smaller, tried)
        require_small_loss(model, smaller, tried, loss, are_random=not samples)
    except ConversionError as error:
        raise ConversionError(f"{error} (options of `opulate convert --configFile`)") from None
    return smaller


class Converter:
    """Turns a source model into a .ms file. By default, images go in as NHWC and as floats."""

    weight_fp16 = Setting(False)
    input_shape: Setting[dict[str, list[int]]] = Setting({}, dict[str, list[int]])
    input_format = Setting(Format.NHWC, choices=(Format.NCHW, Format.NHWC))
    input_data_type = Setting(DataType.FLOAT32, choices=_BOUNDARY_TYPES)
    output_data_type = Setting(DataType.FLOAT32, choices=_BOUNDARY_TYPES)
    save_type = Setting(ModelType.MINDIR_LITE)
    decrypt_key = Setting("")
    decrypt_mode = Setting("AES-GCM", choices=("AES-GCM", "AES-CBC"))
    enable_encryption = Setting(False)
    encrypt_key = Setting("")
    infer = Setting(False)
    optimize = Setting("general", choices=("none", "general", "gpu_oriented", "ascend_oriented"))
    device = Setting("", choices=("Ascend",))
    device_id = Setting(0, least=0, is_printed=False)
    rank_id = Setting(0, least=0, is_printed=False)

    def __init__(self) -> None:
        self._sections: dict[str, dict[str, str]] = {}

    def get_config_info(self) -> dict[str, dict[str, str]]:
        return {section: dict(keys) for section, keys in self._sections.items()}

    def set_config_info(self, section: str = "", config_info: dict[str, str] | None = None) -> None:
        """Set one section, as a config file would."""
        check_type("section", section, str)
        if config_info is not None:
            check_type("config_info", config_info, dict[str, str])
            if section:
                self._sections[section] = dict(config_info)

    def convert(
        self,
        fmk_type: FmkType,
        model_file: PathLike,
        output_file: PathLike,
        weight_file: PathLike = "",
        config_file: PathLike = "",
    ) -> None:
        """Write `output_file`, with ".ms" added if it lacks that."""
        check_type("fmk_type", fmk_type, FmkType)
        source, target = os.fspath(model_file), os.fspath(output_file)
        with attempting("convert"), guarding():
            self._refuse_unsupported(fmk_type)
            data = read_model(source)[0]
            if not _FORMATS[fmk_type].recognizes(data):
                advice = f": {reason}" if (reason := why_unreadable(data)) else ""
                raise InputError(
                    f"fmk_type is {fmk_type.name}, but {source} is no such model{advice}"
                )
            model = self._converted(source, weight_file, config_file)
            model.save(target.removesuffix(".ms") + ".ms")

    def _converted(
        self, source: str, weight_file: PathLike, config_file: PathLike
    ) -> opulate.Model:
        from opulate.converter.quantize import ports, to_float16
        from opulate.converter.quantize.config import parse_config, read_config
        from opulate.converter.quantize.recipe import Recipe

        sections = read_config(config_file) if config_file else {}
        for section, keys in self._sections.items():
            sections[section] = sections.get(section, {}) | keys
        recipe = Recipe.from_config(parse_config(sections))
        if recipe and self.weight_fp16:
            raise InputError("weight_fp16 cannot be combined with quantisation")
        model = opulate.convert(
            source,
            weight_file=weight_file or None,
            input_shapes={name: tuple(shape) for name, shape in self.input_shape.items()} or None,
            nhwc_inputs=self.input_format == Format.NHWC,
            float_inputs=self.input_data_type == DataType.FLOAT32,
            float_outputs=self.output_data_type == DataType.FLOAT32,
        )
        if recipe:
            model = _quantized(model, recipe)
        elif self.weight_fp16:
            model = to_float16(model)
        if self.input_data_type in _INTEGER_TYPES:
            ports.make_inputs_integer(model, _INTEGER_TYPES[self.input_data_type])
        if self.output_data_type in _INTEGER_TYPES:
            ports.make_outputs_integer(model, _INTEGER_TYPES[self.output_data_type])
        return model

    def _refuse_unsupported(self, fmk_type: FmkType) -> None:
        refusals = {
            f"fmk_type is {fmk_type.name}, but opulate reads only {TITLES}": (
                fmk_type not in _FORMATS
            ),
            "opulate writes only .ms files; set save_type to ModelType.MINDIR_LITE": (
                self.save_type != ModelType.MINDIR_LITE
            ),
            "opulate does not encrypt or decrypt models": (
                self.enable_encryption or self.decrypt_key
            ),
            "opulate does not convert for Ascend devices or GPUs": (
                self.device or self.optimize.endswith("_oriented")
            ),
        }
        if reasons := [reason for reason, applies in refusals.items() if applies]:
            raise UnsupportedError("; ".join(reasons))

    def __str__(self) -> str:
        return describe(config_info=self.get_config_info(), **settings_of(self))
