"""Small .tflite files, written with opulate's writer, and their results on LiteRT."""

import itertools
from dataclasses import dataclass, field

import numpy as np

import opulate
from opulate.converter.importers.tflite.file import tflite_schema
from opulate.converter.sources.running import run_source
from opulate.schema.writer import write

_OPTIONS = {
    "CONV_2D": "Conv2D",
    "CONV_3D": "Conv3D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    **dict.fromkeys(["MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"], "Pool2D"),
    **dict.fromkeys(["MEAN", "SUM"], "Reducer"),
    **{f"REDUCE_{kind}": "Reducer" for kind in ("MAX", "MIN", "PROD", "ALL", "ANY")},
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
}
_TABLES = {name.lower(): name for name in tflite_schema().enums["BuiltinOptions"].numbers}


@dataclass
class Value:
    """A tensor: an input if `is_fed`, a constant if it has `data` otherwise, or else computed."""

    data: np.ndarray | None = None
    dtype: str = "float32"
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    is_fed: bool = False
    fields: dict = field(default_factory=dict)
    """Fields of the file's Tensor table, which replace the usual ones."""


def const(data, scale=None, zero_point=0, axis=0, **fields):
    if not hasattr(data, "dtype"):
        data = np.array(data)
        data = data.astype({"f": "float32", "i": "int32", "b": "bool"}[data.dtype.kind])
    return Value(np.asarray(data), data.dtype.name, scale, zero_point, axis, False, fields)


def fed(data, *args, **fields):
    value = const(data, *args, **fields)
    value.is_fed = True
    return value


def out(dtype="float32", scale=None, zero_point=0, **fields):
    return Value(None, dtype, scale, zero_point, fields=fields)


def state(*shape):
    return out(shape=shape, is_variable=True)


_seeds = itertools.count()


def floats(*shape, low=-1.0, high=1.0):
    return np.random.default_rng(shape or 0).uniform(low, high, shape).astype(np.float32)


def weights(*shape):
    """As `floats`, but different at each call."""
    return np.random.default_rng(next(_seeds)).uniform(-1, 1, shape).astype(np.float32)


def integers(*shape, low=-127, high=128, dtype="int8"):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


class Graph:
    def __init__(self, *inputs):
        self.inputs = list(inputs)
        self.outputs = []
        self.operators = []

    def add(self, code, *operands, to=None, **options):
        """Add an operator, whose results become the graph's outputs. Return them, or the one."""
        values = [v if v is None or isinstance(v, Value) else const(v) for v in operands]
        known = {id(value) for value in self.inputs}
        self.inputs += [v for v in values if v and v.is_fed and id(v) not in known]
        first = next((v for v in values if v), out())
        to = to or out(first.dtype, first.scale, first.zero_point)
        self.outputs = to if isinstance(to, list) else [to]
        self.operators.append((code, values, self.outputs, options))
        return to

    @property
    def feeds(self):
        return [value.data for value in self.inputs]

    def to_bytes(self, *subgraphs):
        return write(tflite_schema(), self.to_record(*subgraphs))

    def to_record(self, *subgraphs):
        model = {"version": 3, "operator_codes": [], "buffers": [{}]}
        return model | {"subgraphs": [graph._record(model) for graph in (self, *subgraphs)]}

    def _record(self, model):
        tensors, places = [], {}

        def indices(values):
            for value in values:
                if value and id(value) not in places:
                    places[id(value)] = len(tensors)
                    tensors.append(_tensor(value, f"t{len(tensors)}", model["buffers"]))
            return [places[id(value)] if value else -1 for value in values]

        inputs = indices(self.inputs)
        operators = [
            {"inputs": indices(reads), "outputs": indices(writes)}
            | _operator(code, options, model["operator_codes"])
            for code, reads, writes, options in self.operators
        ]
        outputs = indices(self.outputs)
        return {"tensors": tensors, "inputs": inputs, "outputs": outputs, "operators": operators}


def single(code, *operands, **options):
    graph = Graph()
    graph.add(code, *operands, **options)
    return graph


def _tensor(value, name, buffers):
    record = {"name": name, "type": value.dtype.upper(), "shape": []}
    if value.data is not None:
        record["shape"] = value.data.shape
        if not value.is_fed:
            record["buffer"] = len(buffers)
            buffers.append({"data": value.data.tobytes()})
    if value.scale is not None:
        scale = np.ravel(value.scale)
        zero_point = np.broadcast_to(value.zero_point, scale.shape).copy()
        entries = {"scale": scale, "zero_point": zero_point, "quantized_dimension": value.axis}
        record["quantization"] = entries
    return record | value.fields


def _operator(code, options, codes):
    record = {"opcode_index": len(codes)}
    if code.startswith("Custom:"):
        custom = {"builtin_code": "CUSTOM", "custom_code": code.removeprefix("Custom:")}
        codes.append(custom | {"deprecated_builtin_code": 32})
        return record | options
    number = tflite_schema().enums["BuiltinOperator"].numbers[code]
    codes.append({"builtin_code": code, "deprecated_builtin_code": min(number, 127)})
    if code == "BROADCAST_TO":
        codes[-1]["version"] = 2  # LiteRT has no first version of it
    if code == "STABLEHLO_COMPOSITE":
        table = "StableHLOCompositeOptions"
        return record | {"builtin_options_2_type": table, "builtin_options_2": options}
    if table := _TABLES.get(f"{_OPTIONS.get(code, code.replace('_', ''))}Options".lower()):
        record |= {"builtin_options_type": table, "builtin_options": options}
    return record


def run(model, feeds):
    """The outputs of a model that has been through a file."""
    return list(opulate.Session(opulate.load(model.to_bytes()), "numpy").run(feeds).values())


def assert_like_litert(found, data, feeds, *, steps=0, rtol=2e-5, optimized=False):
    """`steps` is how far quantised outputs may be off, and `rtol` a share of the largest float."""
    wanted = list(run_source(data, feeds, optimized=optimized).values())
    assert len(found) == len(wanted)
    for got, want in zip(found, wanted, strict=True):
        assert got.shape == want.shape
        assert got.dtype == (np.int32 if want.dtype == np.int64 else want.dtype)
        allowed = rtol * np.abs(want).max(initial=0) + 1e-7 if want.dtype.kind == "f" else steps
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=0, atol=allowed)
