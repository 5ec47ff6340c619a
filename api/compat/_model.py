"""Loading and running, with the official names."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from pathlib import Path

import numpy as np

import opulate
from opulate.base.errors import FileError, InputError, OpulateError, UnsupportedError
from opulate.base.files import PathLike
from opulate.compat._checks import CallFailed, attempting, check_type, describe
from opulate.compat._context import Context
from opulate.compat._tensor import (
    Tensor,
    TensorMeta,
    is_nchw_of,
    layout_cause,
    make_tensor,
)
from opulate.graph.tensor import checked_shape
from opulate.runtime.feeds import bind_inputs, fits
from opulate.runtime.session import MAX_THREADS
from opulate.schema.dtypes import Array


class ModelType(Enum):
    MINDIR = 0
    MINDIR_LITE = 4


class _Built:
    """A model, the present shapes of its inputs, and a session that takes those."""

    def __init__(self, path: PathLike, context: Context | None) -> None:
        context = Context() if context is None else context
        check_type("context", context, Context)
        if devices := [device for device in context.target if device.lower() != "cpu"]:
            warnings.warn(f"opulate runs on the CPU, not on {devices[0]}", stacklevel=3)
        self.threads = min(context.cpu.thread_num, MAX_THREADS) or None
        self.model = opulate.load(path)
        self.session = self._own_session = opulate.Session(self.model, threads=self.threads)
        self.inputs = self.session.inputs

    def blank_inputs(self) -> list[Tensor]:
        specs = self.inputs.items()
        return [make_tensor(name, spec.shape, spec.dtype, spec.format) for name, spec in specs]

    def outputs(self) -> tuple[TensorMeta, ...]:
        from opulate.converter.hints import annotate, forget_unknown_hints

        model = self._resized(self.inputs)
        annotate(model)  # the file's own hints may be stale or absent
        forget_unknown_hints(model)
        pairs = zip(self.session.output_names, model.outputs, strict=True)
        return tuple(TensorMeta._of(make_tensor(name, y.shape, y.dtype)) for name, y in pairs)

    def resize(self, shapes: list[list[int]]) -> None:
        """Open extents need no new session, which would pack the weights again."""
        self._require_count(len(shapes))
        if [list(spec.shape) for spec in self.inputs.values()] == shapes:
            return
        session, declared = self._own_session, self._own_session.inputs
        with self._explaining_layouts(shapes):
            inputs = {}
            for (name, spec), shape in zip(declared.items(), shapes, strict=True):
                if is_nchw_of(shape, spec.shape):  # it could fit, where C equals W
                    raise InputError(f"input {name!r} has the shape {list(spec.shape)}")
                inputs[name] = spec.with_shape(checked_shape(shape))
            if all(fits(inputs[name].shape, spec.shape) for name, spec in declared.items()):
                session._plan_for(inputs)
            else:
                session = opulate.Session(self._resized(inputs), threads=self.threads)
        self.session, self.inputs = session, inputs

    def _resized(self, inputs: Mapping[str, opulate.TensorSpec]) -> opulate.Model:
        model = self.model.copy()
        model.set_input_shapes({name: spec.shape for name, spec in inputs.items()})
        return model

    def predict(self, inputs: Sequence[Tensor | Array]) -> list[Tensor]:
        self._require_count(len(inputs))
        arrays = [
            _data_of(x, name) if isinstance(x, Tensor) else _as_input(x, name, spec)
            for x, (name, spec) in zip(inputs, self.inputs.items(), strict=True)
        ]
        with self._explaining_layouts([x.shape for x in arrays]):
            results = self.session.run(bind_inputs(self.inputs, arrays))
        return [make_tensor(name, y.shape, y.dtype, data=y) for name, y in results.items()]

    def _require_count(self, count: int) -> None:
        if count != len(self.inputs):
            raise InputError(f"the model takes {len(self.inputs)} inputs, found {count}")

    @contextmanager
    def _explaining_layouts(self, shapes: Sequence[Sequence[int]]) -> Iterator[None]:
        try:
            yield
        except OpulateError as error:
            causes = map(layout_cause, shapes, (x.shape for x in self.model.inputs))
            error.args = (f"{error}{max(causes, default='')}",)
            raise


def _data_of(tensor: Tensor, name: str) -> Array:
    if tensor._data is None and tensor.element_num:
        raise InputError(
            f"input {name!r} has no data; call set_data_from_numpy, and again after each resize"
        )
    return tensor.get_data_to_numpy()


def _as_input(array: Array, name: str, spec: opulate.TensorSpec) -> Array:
    """By the rules of `set_data_from_numpy`, except that an array settles a dynamic shape."""
    if spec.dtype == object:
        return array
    tensor = make_tensor(name, array.shape if -1 in spec.shape else spec.shape, spec.dtype)
    tensor.set_data_from_numpy(array)
    return tensor.get_data_to_numpy()


def _fill(outputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """In place, since the caller may hold the tensors' arrays."""
    wanted, given = ([f"{y.dtype} {y.shape}" for y in ys] for ys in (results, outputs))
    if wanted != given:
        raise InputError(f"outputs must be {', '.join(wanted)}, found {', '.join(given)}")
    for output, result in zip(outputs, results, strict=True):
        if not (array := output.get_data_to_numpy()).flags.writeable:
            raise InputError(f"the tensor given for output {result.name!r} is read-only")
        array[...] = result.get_data_to_numpy()


class _Runner:
    def __init__(self) -> None:
        self.model_path_ = ""
        self._built: _Built | None = None

    def predict(
        self, inputs: Sequence[Tensor | Array], outputs: Sequence[Tensor] | None = None
    ) -> list[Tensor]:
        """Run on tensors or arrays in input order. The results are new, or fill `outputs`."""
        check_type("inputs", inputs, list)
        for index, item in enumerate(inputs):
            check_type(f"inputs[{index}]", item, (Tensor, np.ndarray))
        if outputs is not None:
            check_type("outputs", outputs, list[Tensor])
        with attempting("predict"):
            results = self._require_built().predict(inputs)
            if outputs:
                _fill(outputs, results)
        return list(outputs or results)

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
        config_dict: dict[str, dict[str, str]] | None = None,
        dec_key: bytes | None = None,
        dec_mode: str = "AES-GCM",
        dec_num_parallel: int = 0,
    ) -> None:
        """Load a .ms file, whatever `model_type` says. A runtime config has nothing to set."""
        path = os.fspath(model_path)
        check_type("model_type", model_type, ModelType)
        check_type("config_dict", config_dict or {}, dict[str, dict[str, str]])
        with attempting("build_from_file"):
            if dec_key:
                raise UnsupportedError("dec_key is given, but opulate does not decrypt models")
            if config_path and not Path(config_path).exists():
                raise FileError(f"config_path {os.fspath(config_path)!r} does not exist")
            self._built = _Built(path, context)
        self.model_path_, self._inputs = path, self._built.blank_inputs()

    def get_inputs(self) -> list[Tensor]:
        """The model's own input tensors: every call gives the same ones."""
        return list(self._inputs)

    def get_outputs(self) -> tuple[TensorMeta, ...]:
        """The outputs at the present input shapes, with -1 for an extent that is not known."""
        with attempting("get_outputs"):
            return self._built.outputs() if self._built else ()

    def resize(self, inputs: Sequence[Tensor], dims: Sequence[Sequence[int]]) -> None:
        """Give each input its shape from `dims`. Data of another shape must be set again."""
        check_type("inputs", inputs, list[Tensor])
        check_type("dims", dims, list[list[int]])
        if len(inputs) != len(dims):
            raise ValueError(f"there are {len(inputs)} inputs, but {len(dims)} shapes in dims")
        with attempting("resize"):
            self._require_built().resize(list(map(list, dims)))
        for given, own, shape in zip(inputs, self._inputs, dims, strict=True):
            for tensor in given, own:
                if tensor.shape != list(shape):
                    tensor.shape, tensor._data = list(shape), None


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
