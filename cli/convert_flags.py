"""converter_lite's spellings of the options of `opulate convert`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from opulate.cli import official
from opulate.converter.sources import FORMATS, TITLES
from opulate.converter.sources.base import SourceFormat

_FRAMEWORKS = (*(kind.fmk for kind in FORMATS), "MSLITE")

_ONLY_MS = "opulate writes .ms files, not MindIR"
_NO_CIPHERS = "opulate does not encrypt or decrypt models"
_OTHERS = (
    official.switch("NoFusion", "no_fusion"),
    official.switch("infer", "infer"),
    official.accepted("saveType", ("MINDIR_LITE",), _ONLY_MS),
    official.accepted("exportMindIR", ("MINDIR_LITE",), _ONLY_MS),
    official.accepted("device", ("CPU",), "opulate converts for the CPU"),
    official.switch("trainModel", "train_model"),
    official.accepted("optimizeTransformer", official.OFF, "opulate writes no fused transformers"),
    official.accepted("encryption", official.OFF, _NO_CIPHERS),
    official.accepted("encryptKey", (), _NO_CIPHERS),
    official.accepted("decryptKey", (), _NO_CIPHERS),
    official.unused("decryptMode"),
)


@dataclass(frozen=True)
class LiteFlags:
    fmk: str | None
    model_file: Path | None
    weight_file: str | None
    output_file: str | None
    input_format: str | None
    output_format: str | None
    input_type: str | None
    output_type: str | None
    fp16: str | None
    config_file: Path | None
    optimize: str | None
    no_fusion: bool | None
    infer: bool | None
    train_model: bool | None

    @property
    def output(self) -> Path | None:
        """converter_lite takes a name without the suffix."""
        if self.output_file is None:
            return None
        return Path(self.output_file + ".ms" * (not self.output_file.endswith((".ms", ".onnx"))))

    def makes_inputs_nhwc(self, kind: SourceFormat | None) -> bool:
        """converter_lite does so unasked for MindIR, and keeps the other formats' layouts."""
        is_lite = bool(self.fmk or self.model_file)
        default = "NHWC" if is_lite and kind and kind.fmk == "MINDIR" else None
        return kind is not None and (self.input_format or default) == "NHWC"

    def check_source(self, kind: SourceFormat | None) -> None:
        found = kind.fmk if kind else "MSLITE"
        if self.fmk not in (None, found):
            raise click.UsageError(f"--fmk is {self.fmk}, but the file is {found}")
        if self.input_format == "NCHW" and kind is None:
            raise click.UsageError("--inputDataFormat=NCHW needs the source, not a .ms file")


def _framework(context: click.Context, option: click.Parameter, name: str | None) -> str | None:
    if name is not None and name.upper() not in _FRAMEWORKS:
        raise click.UsageError(f"--fmk={name} is not supported: export the model as {TITLES}")
    return name and name.upper()


def lite_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add converter_lite's flags. `command` takes them under the names of `LiteFlags`' fields."""

    def choice(*words: str, **settings: Any) -> dict[str, Any]:
        kind = click.Choice(words, case_sensitive=False)
        return {"type": kind, "metavar": "|".join(words), **settings}

    types = ("DEFAULT", "FLOAT", "FLOAT32", "INT8", "UINT8")
    file = click.Path(path_type=Path)
    options = [
        click.option(
            "--fmk",
            callback=_framework,
            metavar="|".join(_FRAMEWORKS[:-1]),
            help="Check the format.",
        ),
        click.option("--modelFile", "model_file", type=file, help="As SOURCE."),
        click.option("--weightFile", "weight_file", metavar="PATH", help="A Caffe net's weights."),
        click.option("--outputFile", "output_file", metavar="PATH", help="As -o; adds .ms."),
        click.option("--inputDataFormat", "input_format", **choice("NHWC", "NCHW")),
        click.option("--outputDataFormat", "output_format", **choice("NHWC", "NCHW")),
        click.option("--inputDataType", "input_type", **choice(*types, "INT32")),
        click.option("--outputDataType", "output_type", **choice(*types)),
        click.option("--fp16", **choice("on", "off", is_flag=False, flag_value="on")),
        click.option("--configFile", "config_file", type=file, help="Quantisation keys."),
        click.option("--optimize", **choice("general", "none")),
    ]
    return official.with_options(command, [*options, *_OTHERS])
