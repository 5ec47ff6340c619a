"""What is fuzzed. Each target takes any bytes, and may raise only an OpulateError."""

import math
import struct
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from fuzz.mutate import damage_message, damage_words

import opulate
from opulate.converter.importers.mindir import file as mindir
from opulate.converter.importers.tensorflow import file as tensorflow
from opulate.converter.importers.tflite.file import tflite_schema
from opulate.schema import ms_schema
from support import packing

RECORDED = Path(__file__).parents[1] / "recorded"

TIGHT = opulate.Limits(
    max_tensor_bytes=1 << 22, max_memory_bytes=1 << 25, max_decompressed_bytes=1 << 22, max_calls=99
)
"""Keeps each attempt to milliseconds, so that a slow one is a fault."""

_CODECS = ("BITPACKING", "INDEXING", "SPARSE", "FSE_INT", "FSE", "Huffman")
_WEIGHT_HEADER = struct.Struct("<BBBH")  # codec, bits, zero points, elements
_MOST_FED = 1 << 21


def read_model(data, limits):
    model = opulate.load(data, limits=limits)
    repr(model)
    with limits.in_force():
        for tensor in model.tensors:
            _ = tensor.data
    saved = model.to_bytes()
    try:
        again = opulate.load(saved, limits=limits).to_bytes()
    except opulate.OpulateError as error:
        raise AssertionError("what was saved cannot be loaded") from error
    assert again == saved


def decode_weight(data, limits):
    codec, bits, zero_points, count = _WEIGHT_HEADER.unpack_from(data.ljust(_WEIGHT_HEADER.size))
    codec, bits = _CODECS[codec % len(_CODECS)], bits % 18
    like = np.empty(count, "f4" if codec == "FSE" else "i1" if bits <= 8 else "i2")
    raw = data[_WEIGHT_HEADER.size :]
    with limits.in_force():
        values = packing.packed_tensor(raw, like, codec, bits, range(zero_points % 4)).data
    assert (values.shape, values.dtype) == (like.shape, like.dtype)


def load_and_run(data, limits):
    """Both backends see the file, even if one refuses it."""
    model = opulate.load(data, limits=limits)
    try:
        _run(model, "numpy")
    finally:
        _run(model, "auto")


def convert_and_run(data, limits, **options):
    with limits.in_force(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = opulate.convert(data, **options)
    _run(opulate.load(model.to_bytes(), limits=limits), "numpy")


def convert_caffe(data, limits):
    """A NUL parts the net's text from its weights."""
    text, _, weights = data.partition(b"\0")
    convert_and_run(text, limits, weight_file=weights)


def _run(model, backend):
    session = opulate.Session(model, backend, threads=1)
    rng, feeds = np.random.default_rng(0), []
    for spec in session.inputs.values():
        shape = [2 if extent < 0 else extent for extent in spec.shape]
        if math.prod(filter(None, shape)) > _MOST_FED:
            return
        values = rng.uniform(-2 if spec.dtype.kind == "f" else 0, 3, shape)
        feeds.append(np.full(shape, b"a b") if spec.dtype == object else values.astype(spec.dtype))
    session.run(feeds)


def _recorded(suffix, *archives):
    for name in archives:
        with zipfile.ZipFile(RECORDED / f"{name}.zip") as archive:
            yield from (archive.read(n) for n in sorted(archive.namelist()) if n.endswith(suffix))


def _models():
    from fuzz.rare_models import rare_models

    return [*_recorded(".ms", "ops", "nets"), *(model.to_bytes() for model in rare_models())]


def _weights():
    q = np.random.default_rng(0).geometric(0.5, 200).astype(np.int8) - np.int8(1)
    return [
        _WEIGHT_HEADER.pack(codec, 5, 1, q.size) + tensor.stored.raw.tobytes()
        for codec, tensor in enumerate(packing.one_of_each(q))
    ]


def _tflite_files():
    from support.tflite_cases import FLOAT, QUANTIZED

    graphs = [*FLOAT.values(), *QUANTIZED.values()]
    return [*_recorded(".tflite", "sources"), *(graph.to_bytes() for graph in graphs)]


def _caffe_nets():
    files = (_recorded(suffix, "frameworks") for suffix in (".prototxt", ".caffemodel"))
    return [text + b"\0" + weights for text, weights in zip(*files, strict=True)]


def _protobuf_target(suffix, messages, root):
    def seeds():
        return list(_recorded(suffix, "frameworks"))

    return Target(convert_and_run, seeds, None, partial(damage_message, messages, root))


class Target(NamedTuple):
    attempt: Callable
    seeds: Callable
    schema: Callable | None
    damage: Callable | None = None
    """For a format that has no flatbuffers schema."""


TARGETS = {
    "reader": Target(read_model, _models, ms_schema),
    "weights": Target(decode_weight, _weights, None),
    "tflite": Target(convert_and_run, _tflite_files, tflite_schema),
    "mindir": _protobuf_target(".mindir", mindir.MESSAGES, "Model"),
    "tensorflow": _protobuf_target(".pb", tensorflow.MESSAGES, "Graph"),
    "caffe": Target(convert_caffe, _caffe_nets, None, damage_words),
    "run": Target(load_and_run, _models, ms_schema),
}
