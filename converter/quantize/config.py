"""The quantisation keys of converter_lite's configuration file."""

from __future__ import annotations

import configparser
import re
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

import pydantic

from opulate.base.errors import InputError, in_file, printable
from opulate.base.files import PathLike
from opulate.inputs.text import read_text

Sections: TypeAlias = Mapping[str, Mapping[str, str]]

_COMMENT = re.compile(r"(^|\s)#.*|^\s*;.*")
_WITHOUT_EFFECT = ("debug_info_save_path", "enable_encode", "workspace")


def _items(text: Any) -> Any:
    parts = text.strip("[] ").split(",") if isinstance(text, str) else text
    return [part.strip() if isinstance(part, str) else part for part in parts if part != ""]


_Word = pydantic.BeforeValidator(lambda text: str(text).upper())
_List = pydantic.BeforeValidator(_items)


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Common(_Section):
    quant_type: Annotated[
        Literal["QUANT_NONE", "WEIGHT_QUANT", "FULL_QUANT", "DYNAMIC_QUANT"], _Word
    ] = "QUANT_NONE"
    bit_num: Annotated[int, pydantic.Field(ge=0, le=16)] = 8
    """0 asks for mixed bits."""
    min_quant_weight_size: pydantic.NonNegativeInt = 0
    min_quant_weight_channel: pydantic.NonNegativeInt = 16
    skip_quant_node: Annotated[tuple[str, ...], _List] = ()


class Weights(_Section):
    per_channel: bool = True
    dequant_strategy: Annotated[Literal["DEFAULT"], _Word] = "DEFAULT"
    quant_strategy: Annotated[Literal["MAX_MIN_ALGORITHM"], _Word] = "MAX_MIN_ALGORITHM"
    bias_correction: bool = True
    """Either value does: rounding to the nearest step leaves little to correct."""


class MixedBits(_Section):
    init_scale: Annotated[float, pydantic.Field(gt=0, lt=1)] = 0.02
    auto_tune: Annotated[Literal["FALSE"], _Word] = "FALSE"


class Dynamic(_Section):
    quant_strategy: Annotated[Literal["ALWC"], _Word] = "ALWC"
    """A scale for each layer's activations, and for each channel of its weights."""


class Full(_Section):
    activation_quant_method: Annotated[Literal["MAX_MIN", "KL", "REMOVAL_OUTLIER"], _Word] = (
        "MAX_MIN"
    )
    bias_correction: bool = True
    per_channel: bool = True
    target_device: Annotated[Literal["CPU"], _Word] = "CPU"


class Data(_Section):
    calibrate_path: Annotated[tuple[str, ...], _List] = ()
    calibrate_size: pydantic.PositiveInt | None = None
    input_type: Annotated[Literal["IMAGE", "BIN"], _Word] | None = None
    image_to_format: Annotated[Literal["RGB", "BGR", "GRAY"], _Word] = "RGB"
    normalize_mean: Annotated[tuple[float, ...], _List] = ()
    normalize_std: Annotated[tuple[pydantic.PositiveFloat, ...], _List] = ()
    resize_width: pydantic.PositiveInt | None = None
    resize_height: pydantic.PositiveInt | None = None
    resize_method: Annotated[Literal["LINEAR", "NEAREST", "CUBIC"], _Word] = "LINEAR"
    center_crop_width: pydantic.PositiveInt | None = None
    center_crop_height: pydantic.PositiveInt | None = None


class Config(_Section):
    common_quant_param: Common = Common()
    weight_quant_param: Weights = Weights()
    mixed_bit_weight_quant_param: MixedBits = MixedBits()
    dynamic_quant_param: Dynamic = Dynamic()
    full_quant_param: Full = Full()
    data_preprocess_param: Data = Data()


def load_config(path: PathLike) -> Config:
    sections = read_config(path)
    with in_file(path):
        if not any(sections.values()):
            raise InputError("the configuration file has no keys")
        return parse_config(sections)


def read_config(path: PathLike) -> dict[str, dict[str, str]]:
    """The file's values by section and key, both in lower case."""
    parser = _Parser(delimiters="=", interpolation=None, default_section="")
    try:
        parser.read_string(read_text(path, _uncommented), printable(str(path)))
    except configparser.Error as error:
        raise InputError(" ".join(str(error).split())) from None
    return {
        section: {key: value.strip("\"'") for key, value in parser.items(section)}
        for section in parser.sections()
    }


class _Parser(configparser.ConfigParser):
    SECTCRE = re.compile(r"\[\s*(?P<header>[^]\s]+)\s*]$")  # the default drops what follows "]"


def _uncommented(text: str) -> str:
    """Each line also loses its indent, which to configparser would continue the value above."""
    lines = (_COMMENT.sub("", line).strip() for line in text.split("\n"))
    return "\n".join(line.lower() if line.startswith("[") else line for line in lines)


def parse_config(sections: Sections) -> Config:
    """Check every key. One that opulate cannot honour is an error that names it."""
    given: dict[str, dict[str, str]] = {}
    for section, values in sections.items():
        for key, value in values.items():
            if key.lower() in _WITHOUT_EFFECT:
                warnings.warn(f"[{section}] {key} has no effect in opulate", stacklevel=2)
            elif value != "":
                given.setdefault(section.lower(), {})[key.lower()] = value
    try:
        config = Config.model_validate(given)
    except pydantic.ValidationError as invalid:
        raise InputError("; ".join(map(_describe, invalid.errors()))) from None
    common = config.common_quant_param
    if given and "quant_type" not in common.model_fields_set:
        raise InputError(
            "[common_quant_param] needs quant_type=WEIGHT_QUANT, FULL_QUANT or DYNAMIC_QUANT"
        )
    if common.quant_type in ("FULL_QUANT", "DYNAMIC_QUANT") and common.bit_num != 8:
        raise InputError(
            f"[common_quant_param] bit_num: {common.quant_type} needs 8, found {common.bit_num}"
        )
    if common.bit_num == 1:
        raise InputError("[common_quant_param] bit_num: expected 2 to 16, or 0; found 1")
    return config


def _describe(error: Any) -> str:
    section, *key = error["loc"][:2]
    place = " ".join([f"[{section}]", *key])
    if error["type"] != "extra_forbidden":
        return printable(
            f"{place}: {error['msg'].lower()[0]}{error['msg'][1:]}, found {error['input']!r}"
        )
    keys = "" if key else f" ({', '.join(error['input'])})"
    return printable(f"{place}{keys} is not supported")
