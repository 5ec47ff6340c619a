"""What the commands that run a model have in common.

Options in camelCase are the spellings of MindSpore Lite's `benchmark` tool.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from opulate.base.errors import in_file
from opulate.cli import official
from opulate.cli.input_options import image_options, input_option, seed_option, shape_option
from opulate.graph import Model, load
from opulate.graph.display import counted
from opulate.inputs.arrays import by_name, gather_inputs, input_specs
from opulate.inputs.images import ImageOptions
from opulate.runtime import Session
from opulate.schema.dtypes import Array, Shape

FILE = click.Path(path_type=Path)

model_argument = click.argument("path", metavar="MODEL", type=FILE)


def load_with_shapes(path: Path, shapes: Mapping[str, Shape]) -> Model:
    """The model at `path`, with the input shapes that `--shape` gives."""
    model = load(path)
    if shapes:
        with in_file(path):
            model.set_input_shapes(by_name(shapes, list(input_specs(model))))
    return model


@dataclass(frozen=True)
class Workload:
    """A model that is ready to run, and where its inputs come from."""

    model: Model
    session: Session
    sources: Sequence[str]
    seed: int
    image: ImageOptions

    def feeds(self, sources: Sequence[str] | None = None) -> dict[str, Array]:
        sources = self.sources if sources is None else sources
        return gather_inputs(self.session.inputs, sources, seed=self.seed, image=self.image)

    def describe(self) -> dict[str, Any]:
        session = self.session
        return {"model": self.model.source, "backend": session.backend, "threads": session.threads}

    def __str__(self) -> str:
        threads = counted(self.session.threads, "thread")
        return f"{self.model.source} on {self.session.backend}, {threads}"


_ON_THE_CPU = "opulate runs on the CPU, with its own kernels"
_NOT_PINNED = "opulate leaves it to the system where threads run"
_IN_TURN = "opulate runs one node at a time, on all its threads"

_BENCHMARK_FLAGS = (
    # The official default is MindIR, even for a .ms file; the content tells.
    official.accepted(
        "modelType", ("MindIR_Lite", "MindIR", "MindIR_Opt"), "opulate runs .ms files"
    ),
    official.accepted("device", ("CPU", "Auto"), _ON_THE_CPU),
    official.accepted("provider", ("litert",), _ON_THE_CPU),
    official.accepted("delegateMode", (), _ON_THE_CPU),
    official.accepted("enableGLTexture", official.OFF, _ON_THE_CPU),
    official.accepted("GroupInfoFile", (), _ON_THE_CPU),
    official.accepted("decryptKey", (), "opulate does not decrypt models"),
    official.accepted("perfProfiling", official.OFF, "opulate reads no hardware counters"),
    official.accepted("enableParallelPredict", official.OFF, "opulate times one caller"),
    official.ignored("configFile", (), "opulate takes no runtime configuration"),
    official.ignored("cpuBindMode", ("0", "1"), _NOT_PINNED),
    official.ignored("cpuCoreList", (), _NOT_PINNED),
    official.ignored("enableParallel", official.OFF, _IN_TURN),
    official.ignored("interOpParallelNum", ("1",), _IN_TURN),
    *map(official.unused, ("deviceId", "rankId", "cryptoLibPath", "perfEvent", "parallelNum")),
    *map(official.unused, ("parallelTaskNum", "workersNum", "enableSharedThreadPool")),
    *map(official.unused, ("threadNumLimitPerWorker", "threadNumRemainingPerWorker")),
)

_JOB_OPTIONS = (
    click.argument("files", metavar="MODEL [[NAME=]INPUT]...", nargs=-1),
    click.option("--modelFile", "model_file", hidden=True),
    click.option("--inDataFile", "data_files", hidden=True),
    official.switch("enableFp16", "is_float16"),
    *_BENCHMARK_FLAGS,
    input_option,
    shape_option,
    seed_option,
    click.option("--backend", default="auto", help="auto, numpy, jit or a plugin's provider."),
    click.option("--threads", "--numThreads", type=int, help="[default: all cores, up to 8]"),
    image_options,
)


def job_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the arguments and options of a `Workload`, which `command` then takes first."""

    @functools.wraps(command)
    def with_job(
        files: tuple[str, ...],
        model_file: str | None,
        data_files: str | None,
        is_float16: bool | None,
        sources: tuple[str, ...],
        shapes: Mapping[str, Shape],
        seed: int,
        backend: str,
        threads: int | None,
        image: ImageOptions,
        **others: Any,
    ) -> None:
        files = (model_file, *files) if model_file else files
        if not files:
            raise click.UsageError("Missing argument 'MODEL'.")
        listed = [name.strip() for name in (data_files or "").split(",") if name.strip()]
        model = load_with_shapes(Path(files[0]), shapes)
        session = Session(model, backend, threads, precision="float16" if is_float16 else "float32")
        command(Workload(model, session, [*files[1:], *sources, *listed], seed, image), **others)

    return official.with_options(with_job, _JOB_OPTIONS)
