"""Loading and running, with the official names."""

from __future__ import annotations

import os
import warnings
from enum import Enum
from pathlib import Path

import opulate
from opulate.compat._checks import CallFailed, attempting, check_type, describe
from opulate.compat._context import Context
from opulate.compat._tensor import Tensor, make_tensor
from opulate.runtime.session import MAX_THREADS
from opulate.schema.errors import FileError, InputError
from opulate.schema.files import PathLike


class ModelType(Enum):
    MINDIR = 0
    MINDIR_LITE = 4


class _Built:
    """A session, and the model from which to make another when the inputs are resized."""

    def __init__(self, path: PathLike, context: Context | None) -> None:
        context = Context() if context is None else context
        check_type("context", context, Context)
        if devices := [device for device in context.target if device.lower() != "cpu"]:
            warnings.warn(f"opulate runs on the CPU, not on {devices[0]}", stacklevel=3)
        self.threads = min(context.cpu.thread_num, MAX_THREADS) or None
        self.model = opulate.load(path)
        self.session = opulate.Session(self.model, threads=self.threads)

    def blank_inputs(self) -> list[Tensor]:
        specs = self.session.inputs.items()
        return [make_tensor(name, spec.shape, spec.dtype, spec.format) for name, spec in specs]

    def resize(self, shapes: list[list[int]]) -> None:
        names = list(self.session.inputs)
        if len(shapes) != len(names):
            raise InputError(f"the model takes {len(names)} inputs, found {len(shapes)}")
        if [list(spec.shape) for spec in self.session.inputs.values()] != shapes:
            model = self.model.copy()
            model.set_input_shapes(dict(zip(names, shapes, strict=True)))
            self.session = opulate.Session(model, threads=self.threads)

    def predict(self, inputs: list[Tensor]) -> list[Tensor]:
        results = self.session.run([tensor.get_data_to_numpy() for tensor in inputs])
        return [make_tensor(name, y.shape, y.dtype, data=y) for name, y in results.items()]


class _Runner:
    def __init__(self) -> None:
        self.model_path_ = ""
        self._built: _Built | None = None

    def predict(self, inputs: list[Tensor]) -> list[Tensor]:
        """Run on tensors in input order. Later calls leave the results as they are."""
        check_type("inputs", inputs, list[Tensor])
        with attempting("predict"):
            return self._require_built().predict(inputs)

    def _require_built(self) -> _Built:
        if self._built is None:
            raise CallFailed("there is no model yet; call build_from_file first")
        return self._built

    def __str__(self) -> str:
        return describe(model_path=self.model_path_)


class Model(_Runner):
    """A model that is ready to run once `build_from_file` has been called."""

    def __init__(self) -> None:
        super().__init__()
        self._inputs: list[Tensor] = []

    def build_from_file(
        self,
        model_path: PathLike,
        model_type: ModelType,
        context: Context | None = None,
        config_path: PathLike = "",
    ) -> None:
        """Load a .ms file, whatever `model_type` says. A runtime config has nothing to set."""
        path = os.fspath(model_path)
        check_type("model_type", model_type, ModelType)
        with attempting("build_from_file"):
            if config_path and not Path(config_path).exists():
                raise FileError(f"config_path {os.fspath(config_path)!r} does not exist")
            self._built = _Built(path, context)
        self.model_path_, self._inputs = path, self._built.blank_inputs()

    def get_inputs(self) -> list[Tensor]:
        """The model's own input tensors: every call gives the same ones."""
        return list(self._inputs)

    def resize(self, inputs: list[Tensor], dims: list[list[int]]) -> None:
        """Give each input its shape from `dims`. Data of another size must be set again."""
        check_type("inputs", inputs, list[Tensor])
        check_type("dims", dims, list[list[int]])
        if len(inputs) != len(dims):
            raise ValueError(f"there are {len(inputs)} inputs, but {len(dims)} shapes in dims")
        with attempting("resize"):
            self._require_built().resize(dims)
        for given, own, shape in zip(inputs, self._inputs, dims, strict=True):
            for tensor in given, own:
                tensor.shape = shape
                if tensor._data is not None and tensor._data.size != tensor.element_num:
                    tensor._data = None


class ModelParallelRunner(_Runner):
    """A model for many threads at once, each with tensors of its own."""

    def build_from_file(self, model_path: PathLike, context: Context | None = None) -> None:
        path = os.fspath(model_path)
        with attempting("build_from_file"):
            self._built = _Built(path, context)
        self.model_path_ = path

    def get_inputs(self) -> list[Tensor]:
        """New input tensors. Set the shape of a dynamic one before its data."""
        return self._built.blank_inputs() if self._built else []
