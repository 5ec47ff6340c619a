"""PyTorch as a source: its own exporter writes the ONNX, and PyTorch itself runs the module."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opulate.base.errors import ConversionError, InputError, import_extra, printable
from opulate.base.guard import note_read
from opulate.converter.sources.base import Choices, Inputs, SourceFile, in_order
from opulate.converter.sources.onnx import Onnx
from opulate.schema.dtypes import Array


def is_pytorch(source: object) -> bool:
    """Loading a .pt2 can run code in it, so only its name selects this, and never its content."""
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() == ".pt2"
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(source, torch.nn.Module | torch.export.ExportedProgram))


def open_pytorch(source: Any, choices: Choices) -> SourceFile:
    torch, _ = (import_extra(module, "torch") for module in ("torch", "onnxscript"))
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path:
        note_read(path)
        with _failing("cannot load it"), path.open("rb") as file:
            source = torch.export.load(file)
    module, example = source, choices.example_inputs
    if isinstance(source, torch.export.ExportedProgram):
        if example is not None or choices.dynamic_shapes is not None:
            raise InputError("an exported program has its example_inputs and dynamic_shapes")
        module, example = source.module(), source.example_inputs
    elif example is not None:
        args = tuple(example) if isinstance(example, list | tuple) else (example,)
        example = ((), dict(example)) if isinstance(example, Mapping) else (args, {})
        example = _trees().tree_map_only(np.ndarray, torch.tensor, example)
    if example is None:
        raise InputError("a PyTorch module needs example_inputs, as in example_inputs=(x,)")
    with _failing("cannot run the module on the example inputs"):
        result = _call(module, *_trees().tree_map_only(torch.Tensor, torch.clone, example))
    with _failing("cannot export the module"), _evaluating(module):
        program = torch.onnx.export(
            source,
            args=example[0],
            kwargs=example[1],
            dynamic_shapes=choices.dynamic_shapes,
            input_names=choices.input_names or None,
            output_names=choices.output_names or _output_names(result),
            dynamo=True,
            verbose=False,
        )
        data = program.model_proto.SerializeToString()
    return SourceFile(Pytorch(module, example, data), data, path)


@dataclass
class Pytorch(Onnx):
    module: Any
    example: tuple[tuple[Any, ...], dict[str, Any]]
    """Its arguments and keywords. The tensors among them are the model's inputs."""
    exported: bytes

    title = runtime = "PyTorch"
    runtime_module = ""
    choosable = ("input_names", "output_names", "example_inputs", "dynamic_shapes")

    def require_runtime(self) -> None:
        """It has been imported, to export."""

    def chosen_part(self, data: bytes) -> bytes:
        return self.exported

    def stand_ins(self, data: bytes) -> list[str]:
        return []

    def metadata(self, data: bytes) -> dict[str, str]:
        """A transformers model has its classes' names, or else LABEL_0 and so on."""
        labels = getattr(getattr(self.module, "config", None), "id2label", None)
        has_names = isinstance(labels, dict) and labels.get(0, "LABEL_0") != "LABEL_0"
        return {"id2label": json.dumps(labels)} if has_names else {}

    def example_arrays(self) -> list[Array]:
        return _arrays(self.example)

    def run(
        self, data: bytes, path: Path | None, inputs: Inputs, intermediates: bool, optimized: bool
    ) -> dict[str, Array]:
        if intermediates:  # only the exported graph has names for them
            return Onnx().run(data, path, inputs, intermediates, optimized)
        torch, given = sys.modules["torch"], iter(in_order(inputs, self.input_names(data)))
        arguments = _trees().tree_map_only(
            torch.Tensor, lambda x: torch.tensor(np.array(next(given))).to(x), self.example
        )
        results = _arrays(_call(self.module, *arguments))
        return dict(zip(self.outline(data).outputs, results, strict=True))

    def tensors(
        self, data: bytes, path: Path | None, inputs: Sequence[Array]
    ) -> Iterator[tuple[str, Array]]:
        """The outputs are PyTorch's, so that a fault of its exporter is not taken for rounding."""
        outputs = self.run(data, path, inputs, False, False)
        for name, value in Onnx().tensors(data, path, inputs):
            yield name, outputs.get(name, value)


def _call(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with sys.modules["torch"].no_grad(), _evaluating(module):
        return module(*args, **kwargs)


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """Without dropout, and with the stored statistics. An exported program refuses `eval()`."""
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


@contextmanager
def _failing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a module may raise anything
        cause = error.__cause__ or error  # the exporter wraps it in a page of advice
        reason = printable(" ".join(str(cause).split())[:500])
        raise ConversionError(f"PyTorch {what}: {type(cause).__name__}: {reason}") from error


def _output_names(result: Any) -> list[str]:
    count = len(_arrays(result))
    if isinstance(result, Mapping) and len(result) == count:
        return list(map(str, result))
    return ["output"] if count == 1 else [f"output_{position}" for position in range(count)]


def _arrays(tree: Any) -> list[Array]:
    torch = sys.modules["torch"]
    tensors = (x for x in _trees().tree_leaves(tree) if isinstance(x, torch.Tensor))
    return [(x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True) for x in tensors]


def _trees() -> Any:
    """The exporter's own way through nested arguments."""
    return import_extra("torch.utils._pytree", "torch")
