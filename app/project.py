"""`write_app`: a model's files, each in its place in a DevEco module."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from opulate.app import arkts, c
from opulate.app.plan import plan_app
from opulate.base.errors import FileError, InputError, in_file, printable
from opulate.base.files import PathLike, Source, write_atomically
from opulate.base.guard import claim_output
from opulate.graph import Model
from opulate.graph.model import as_model
from opulate.runtime.feeds import Feeds

Language: TypeAlias = Literal["arkts", "c"]

_WRITERS = {"arkts": ("ets", arkts.sources), "c": ("cpp", c.sources)}


@dataclass(frozen=True)
class App:
    files: Sequence[Path]
    threads: int
    float16: bool
    reason: str
    """Why float16 is off, if it is."""


def write_app(
    model: Model | Source,
    folder: PathLike,
    *,
    name: str = "",
    language: Language = "arkts",
    inputs: Feeds | None = None,
    allow_float16: bool = True,
    runtime: str | os.PathLike[str] | None = None,
) -> App:
    """Write the model, code that runs it, and a self-test, into the DevEco module `folder`.

    The self-test records `inputs`, or else random ones. float16 is enabled only if `check` finds it
    safe on `inputs`. `runtime` is as for `check`.
    """
    if language not in _WRITERS:
        raise InputError(f"expected the language to be 'arkts' or 'c', found {language!r}")
    model = as_model(model)
    with in_file(model.source):
        name = name or Path(model.source).stem or "model"
        plan = plan_app(model, name, inputs, allow_float16, runtime)
    code, sources = _WRITERS[language]
    files = {
        f"resources/rawfile/opulate/{plan.name}.ms": plan.model.to_bytes(),
        f"resources/rawfile/opulate/{plan.name}.test": plan.recording,
        **{f"{code}/opulate/{file}": text.encode() for file, text in sources(plan).items()},
    }
    return App(
        write_files(Path(folder, "src/main"), files), plan.threads, plan.float16, plan.reason
    )


def write_files(folder: Path, files: Mapping[str, bytes]) -> list[Path]:
    paths = [folder / name for name in files]
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileError(f"{printable(str(path))}: cannot write it: {error.strerror}") from error
        claim_output(path)
    for path, data in zip(paths, files.values(), strict=True):
        write_atomically(path, data)
    return paths
