"""Converting, with the official names and defaults."""

from __future__ import annotations

import os
from enum import Enum

import opulate
from opulate.base.errors import InputError, UnsupportedError
from opulate.base.files import PathLike, read_source, why_unreadable
from opulate.base.guard import guarding
from opulate.compat._checks import Setting, attempting, check_type, describe, settings_of
from opulate.compat._model import ModelType
from opulate.compat._tensor import DataType, Format
from opulate.converter.sources import FORMATS, TITLES, open_source
from opulate.converter.sources.bundles import is_saved_model

_PORT_TYPES = {
    DataType.FLOAT32: "float32",
    DataType.INT8: "int8",
    DataType.UINT8: "uint8",
    DataType.UNKNOWN: None,
}
_BOUNDARY_TYPES = tuple(_PORT_TYPES)


class FmkType(Enum):
    TF = 0
    CAFFE = 1
    ONNX = 2
    MINDIR = 3
    TFLITE = 4
    PYTORCH = 5


_FORMATS = {FmkType[kind.fmk]: kind for kind in FORMATS}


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
            is_folder = fmk_type is FmkType.TF and is_saved_model(source)
            if not (is_folder or _FORMATS[fmk_type].recognizes(data := read_source(source)[0])):
                advice = f": {reason}" if (reason := why_unreadable(data)) else ""
                raise InputError(
                    f"fmk_type is {fmk_type.name}, but {source} is no such model{advice}"
                )
            model = self._converted(source, weight_file, config_file)
            model.save(target.removesuffix(".ms") + ".ms")

    def _converted(
        self, source: str, weight_file: PathLike, config_file: PathLike
    ) -> opulate.Model:
        from opulate.converter.pipeline import Checks, Options, run
        from opulate.converter.quantize.config import parse_config, read_config
        from opulate.converter.quantize.recipe import Recipe

        sections = read_config(config_file) if config_file else {}
        for section, keys in self._sections.items():
            sections[section] = sections.get(section, {}) | keys
        recipe = Recipe.from_config(parse_config(sections))
        if recipe and self.weight_fp16:
            raise InputError("weight_fp16 cannot be combined with quantisation")
        options = Options(
            input_shapes={name: tuple(shape) for name, shape in self.input_shape.items()} or None,
            input_layout="NHWC" if self.input_format == Format.NHWC else None,
            input_type=_PORT_TYPES[self.input_data_type],
            output_type=_PORT_TYPES[self.output_data_type],
            recipe=Recipe("float16") if self.weight_fp16 else recipe,
        )
        opened = open_source(source, weight_file or None)
        return run(opened, options, Checks(opened.path))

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
