"""Small MindIR, TensorFlow and Caffe files, written field by field."""

import numpy as np

import opulate
from opulate.converter.importers.caffe import file as caffe
from opulate.converter.importers.mindir import file as mindir
from opulate.converter.importers.tensorflow import file as tensorflow


def run(model, *inputs):
    session = opulate.Session(opulate.load(model.to_bytes()), "numpy")
    return list(session.run(inputs).values())


def mindir_model(shape, *nodes, parameters=()):
    """A model of input `x`. A node is (output, op, inputs, *attributes); the last is the result."""
    graph = {
        "name": "g",
        "inputs": [{"name": "g:x", "tensors": [{"dims": shape, "data_type": 1}]}],
        "outputs": [{"name": f"g:{nodes[-1][0]}"}],
        "parameters": parameters,
        "nodes": [
            {
                "outputs": [f"g:{name}"],
                "op_type": op,
                "inputs": [f"g:{read}" for read in inputs.split()],
                "attributes": attributes,
            }
            for name, op, inputs, *attributes in nodes
        ],
    }
    model = mindir.MESSAGES["Model"](ir_version="0.1.0", producer="MindSpore", graph=graph)
    return model.SerializeToString()


def frozen_graph(*nodes):
    """A node is (name, op, inputs), and perhaps a dict of attribute values."""
    protos = [
        {
            "name": name,
            "op": op,
            "inputs": inputs.split(),
            "attributes": [{"key": k, "value": v} for listed in attrs for k, v in listed.items()],
        }
        for name, op, inputs, *attrs in nodes
    ]
    return tensorflow.MESSAGES["Graph"](nodes=protos).SerializeToString()


def _shape(extents):
    return {"unknown_rank": True} if extents is None else {"axes": [{"size": n} for n in extents]}


def placeholder(name, shape):
    return name, "Placeholder", "", {"dtype": {"type": 1}, "shape": {"shape": _shape(shape)}}


def constant(name, shape, **fields):
    tensor = {"dtype": 1, "shape": _shape(shape), **fields}
    return name, "Const", "", {"dtype": {"type": tensor["dtype"]}, "value": {"tensor": tensor}}


def caffe_weights(field="layers", repeats=(), **layers):
    """`repeats` are further pairs of a name and its blobs."""

    def blob(values):
        return {"floats": [np.float32(values).tobytes()], "shape": {"dims": np.shape(values)}}

    pairs = *layers.items(), *repeats
    protos = [{"name": name, "blobs": list(map(blob, blobs))} for name, blobs in pairs]
    return caffe.MESSAGES["Net"](name="net", **{field: protos}).SerializeToString()
