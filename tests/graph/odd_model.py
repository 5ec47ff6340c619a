"""A model with one of everything that a save could lose, as the records of its file."""

import numpy as np

from opulate.schema import ms_schema, read, write

FLOAT, INT8, STRING, LIST = 43, 32, 12, 17


def _tensor(name, dims, data_type=FLOAT, data=None, **more):
    raw = None if data is None else np.frombuffer(bytes(data), np.uint8)
    return {"name": name, "dims": dims, "dataType": data_type, "data": raw, **more}


def _node(name, op, inputs, outputs, value=None, **more):
    primitive = {"value_type": op, "value": value or {}}
    return {
        "name": name,
        "primitive": primitive,
        "inputIndex": inputs,
        "outputIndex": outputs,
    } | more


def odd_record():
    entry = {"scale": 0.1, "zeroPoint": -3, "min": -np.inf, "max": 2.5, "varCorr": 1.5}
    custom = [{"name": "text", "data": b"a b"}, {"name": "raw", "data": b"\0\xff"}]
    floats = np.array([np.nan, -0.0, np.inf], np.float32)
    tensors = [
        _tensor("x", [-1, 3], format="NCHW", refCount=999),
        _tensor("same", [2], INT8, b"\x01\xff", quantParams=[entry, entry | {"inited": True}]),
        _tensor("same", [4], INT8, b"\x21\x43", quantParams=[{"numBits": 4}]),
        _tensor(None, [64], FLOAT, b"packed", weightQuantCompressType="FSE", quantParams=[entry]),
        _tensor("clustered", [2], INT8, b"\x80\x81", quantClusters=[0.5, 1.5]),
        _tensor("caf\udce9", [3], data=floats),
        _tensor("half", [2], 42, np.array([0.1, -np.inf], np.float16)),
        _tensor("words", [1], STRING, np.array([1, 12, 14], "<i4").tobytes() + b"hi"),
        _tensor("list", [], LIST, np.array([FLOAT, 1, 3, 0], "<i4")),
        _tensor("variable", [20], data=np.arange(20, dtype=np.float32), nodeType=1),
        _tensor("custom", [], nodeType=2),
        _tensor("clipped", [], nodeType=2),
        _tensor("gradient", [], nodeType=2),
        _tensor("closure", [], nodeType=2),
        _tensor("result", [], nodeType=2),
        _tensor("argument", [], nodeType=2),
        _tensor("y", [], nodeType=2),
        _tensor("unused", [1], 35, np.array([(1 << 62) + 1])),
    ]
    nodes = [
        _node("a", "Custom", list(range(10)), [10], {"type": "Odd", "attr": custom}, deviceType=1),
        _node("a", "Clip", [10], [11], {"min": -np.inf, "max": 0.1}, quantType="QUANT_WEIGHT"),
        _node("train", "ActivationGrad", [11, 0], [12], {"activation_type": "RELU"}),
        _node("bind", "PartialFusion", [12], [13], {"sub_graph_index": 1}),
        _node("call", "Call", [13], [14], {"is_tail_call": False}),
        _node("inner", "Neg", [15], [16]),
    ]
    graphs = [
        {"name": "main", "inputIndices": [0], "outputIndices": [14], "nodeIndices": range(5)},
        {"name": "body", "inputIndices": [15], "outputIndices": [16], "nodeIndices": [5]},
    ]
    header = {"name": "odd", "version": "MindSpore Lite 1.8.1", "fmkType": 3, "mempoolSize": 7}
    ends = {"inputIndex": [0], "outputIndex": [14]}
    return header | ends | {"nodes": nodes, "allTensors": tensors, "subGraph": graphs}


def odd_bytes():
    return write(ms_schema(), odd_record())


def contents(data):
    """All that a file says, in a form that does not depend on the order of its tensors."""
    root = read(ms_schema(), data).root

    def plain(value):
        if isinstance(value, np.ndarray):
            return value.tobytes() or None
        if isinstance(value, list):
            return [plain(item) for item in value] or None
        if not isinstance(value, dict):
            return repr(value) if value != "" and value is not None else None
        return {key: resolved(key, item) for key, item in value.items() if key != "tensorIndices"}

    def resolved(key, value):
        if key.endswith(("Index", "Indices")) and value is not None:
            items = root["nodes" if key == "nodeIndices" else "allTensors"]
            return [plain(items[index]) for index in value] or None
        if key in ("allTensors", "nodes"):
            return sorted(map(str, plain(value) or ()))
        return plain(value)

    return plain(root)
