"""Running an ONNX or TFLite model on its own runtime, as the yardstick for a conversion."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from opulate.schema.dtypes import Array
from opulate.schema.errors import (
    FormatError,
    InputError,
    OpulateError,
    UnsupportedError,
    import_extra,
    printable,
)
from opulate.schema.files import Source, file_kind, read_source

Inputs: TypeAlias = Mapping[str, Array] | Sequence[Array]

RUNTIME_NAMES = {"onnx": "onnxruntime", "tflite": "LiteRT"}

_ONNX_DTYPES = {"float": "float32", "double": "float64", "string": "object"}
_MODULES = {"onnx": "onnxruntime", "tflite": "ai_edge_litert"}
_PATIENCE_SECONDS = 600


def run_source(
    source: Source, inputs: Inputs, *, intermediates: bool = False, optimized: bool = False
) -> dict[str, Array]:
    """The outputs of `source` by name, in order, from onnxruntime or LiteRT.

    `inputs`, a dict or a list in order, are cast to the source's types. `intermediates` appends
    every other computed tensor of the main graph. `optimized` takes the runtime's fastest kernels,
    which round in their own way, instead of its plainest.
    """
    data, path = read_source(source)
    kind = file_kind(data)
    if kind not in RUNTIME_NAMES:
        raise FormatError("expected an ONNX or TFLite model as the source")
    run = _run_onnx if kind == "onnx" else _run_tflite
    try:
        return run(data, path, inputs, intermediates, optimized)
    except (InputError, UnsupportedError):
        raise
    except Exception as error:  # neither runtime's errors share a base class
        reason = printable(" ".join(str(error).split())[:300])
        raise InputError(f"{RUNTIME_NAMES[kind]} cannot run the source: {reason}") from error


def run_isolated(source: Source, inputs: Inputs, *, optimized: bool = False) -> list[Array]:
    """As `run_source`, in another process: a runtime may abort on inputs that it dislikes."""
    data, path = read_source(source)
    kind = file_kind(data)
    import_extra(_MODULES[kind], kind)
    # The child must find opulate wherever this process did, and nothing else in its folder.
    script = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._serve()"
    try:
        child = subprocess.run(
            [sys.executable, "-c", script, *sys.path],
            input=pickle.dumps((path or data, inputs, optimized)),
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            check=True,
        )
    except subprocess.TimeoutExpired:
        raise UnsupportedError(f"{RUNTIME_NAMES[kind]} ran for {_PATIENCE_SECONDS} s") from None
    except subprocess.CalledProcessError as error:
        raise InputError(f"{RUNTIME_NAMES[kind]} crashed, with code {error.returncode}") from None
    answer: list[Array] | OpulateError = pickle.loads(child.stdout)
    if isinstance(answer, OpulateError):
        raise answer
    return answer


def _serve() -> None:
    source, inputs, optimized = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "wb") as reply:
        os.dup2(2, 1)  # whatever a runtime prints stays out of the reply
        try:
            pickle.dump(list(run_source(source, inputs, optimized=optimized).values()), reply)
        except OpulateError as error:
            pickle.dump(error, reply)


def input_names(source: Source) -> list[str]:
    """The names of the inputs of an ONNX or TFLite model, in order."""
    data = read_source(source)[0]
    if file_kind(data) == "tflite":
        from opulate.converter.tflite_import.file import TfliteFile

        return TfliteFile(data).input_names()
    graph = _onnx_graph(data)
    constants = {tensor.name for tensor in graph.initializer}
    return [value.name for value in graph.input if value.name not in constants]


def _onnx_graph(data: bytes) -> Any:
    onnx = import_extra("onnx", "onnx")
    try:
        return onnx.load_model_from_string(data).graph
    except Exception as error:  # protobuf's errors depend on its implementation
        raise FormatError(f"expected an ONNX or a TFLite model: {error}") from error


def rounds_coarsely(data: bytes) -> bool:
    """Whether the ONNX or TFLite model computes anything in fewer bits than float32 has."""
    if file_kind(data) == "tflite":
        from opulate.converter.tflite_import.file import TfliteFile

        return TfliteFile(data).is_quantized()
    onnx, graph = import_extra("onnx", "onnx"), _onnx_graph(data)
    types = {tensor.data_type for tensor in graph.initializer}
    types |= {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    return bool(types & {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}) or any(
        node.op_type.endswith("QuantizeLinear") or node.op_type.startswith("QLinear")
        for node in graph.node
    )


def _in_order(inputs: Inputs, names: Sequence[str]) -> Sequence[Array]:
    if isinstance(inputs, Mapping):
        if missing := [name for name in names if name not in inputs]:
            raise InputError(f"the source's input {missing[0]!r} is missing")
        return [inputs[name] for name in names]
    if len(inputs) != len(names):
        raise InputError(f"the source takes {len(names)} inputs, found {len(inputs)}")
    return inputs


def _run_onnx(
    data: bytes, path: Path | None, inputs: Inputs, intermediates: bool, optimized: bool
) -> dict[str, Array]:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    if not optimized:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if path is not None:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(path.resolve().parent))
    if intermediates:
        data = _with_every_output(data)
    session = runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    wanted = session.get_inputs()
    feeds = {}
    for spec, value in zip(wanted, _in_order(inputs, [w.name for w in wanted]), strict=True):
        element = spec.type.removeprefix("tensor(").removesuffix(")")
        feeds[spec.name] = np.array(value, _ONNX_DTYPES.get(element, element), order="C")
    results = zip(session.get_outputs(), session.run(None, feeds), strict=True)
    return {spec.name: value for spec, value in results if isinstance(value, np.ndarray)}


def _with_every_output(data: bytes) -> bytes:
    model = import_extra("onnx", "onnx").load_model_from_string(data)
    listed = {output.name for output in model.graph.output}
    for node in model.graph.node:
        for name in node.output:
            if name and name not in listed:
                model.graph.output.add().name = name
    return bytes(model.SerializeToString())


def _run_tflite(
    data: bytes, _path: Path | None, inputs: Inputs, intermediates: bool, optimized: bool
) -> dict[str, Array]:
    litert = import_extra("ai_edge_litert.interpreter", "tflite")

    def run(resolver: Any) -> dict[str, Array]:
        with _quiet():
            interpreter = litert.Interpreter(
                model_content=data,
                experimental_op_resolver_type=resolver,
                experimental_preserve_all_tensors=intermediates,
            )
            return _invoke(interpreter, inputs, intermediates)

    if not optimized:
        try:
            return run(litert.OpResolverType.BUILTIN_REF)
        except (RuntimeError, ValueError):
            pass  # the reference kernels lack some operators, such as MediaPipe's
    return run(litert.OpResolverType.AUTO)


def _invoke(interpreter: Any, inputs: Inputs, intermediates: bool) -> dict[str, Array]:
    wanted = interpreter.get_input_details()
    values = _in_order(inputs, [spec["name"] for spec in wanted])
    for spec, value in zip(wanted, values, strict=True):
        if np.shape(value) != tuple(spec["shape"]):
            interpreter.resize_tensor_input(spec["index"], np.shape(value))
    interpreter.allocate_tensors()
    for spec, value in zip(wanted, values, strict=True):
        interpreter.set_tensor(spec["index"], np.array(value, spec["dtype"], order="C"))
    interpreter.invoke()
    results: dict[str, Array] = {}
    for position, spec in enumerate(interpreter.get_output_details()):
        name = spec["name"]
        key = name if name and name not in results else f"{name or 'output'}_{position}"
        results[key] = interpreter.get_tensor(spec["index"])
    for spec in interpreter.get_tensor_details() if intermediates else ():
        try:
            results.setdefault(spec["name"], interpreter.get_tensor(spec["index"]))
        except ValueError:
            continue  # a tensor that the run never allocated
    return results


@contextmanager
def _quiet() -> Iterator[None]:
    """LiteRT announces its delegate on the process's standard error, and has no switch for it."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as sink, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            os.dup2(sink.fileno(), 2)
            yield
    finally:
        os.dup2(original, 2)
        os.close(original)
