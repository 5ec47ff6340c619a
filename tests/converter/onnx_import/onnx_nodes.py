"""ONNX's own node tests, through convert, save, load and run."""

import warnings

import numpy as np
import onnx

import opulate

RANDOM = ("Bernoulli", "Multinomial", "Random")


def node_tests():
    """The cases whose inputs and outputs are all tensors."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    return [case for case in cases if has_only_tensors(case.model.graph)]


def has_only_tensors(graph):
    return all(entry.type.HasField("tensor_type") for entry in (*graph.input, *graph.output))


def outcome(case, convert=opulate.convert):
    """One of match, random, refused and wrong, with the reason."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", opulate.PortabilityWarning)
            model = convert(case.model.SerializeToString(), allow_device_faults=True)
    except opulate.OpulateError as error:
        return "refused", str(error)
    try:
        session = opulate.Session(opulate.load(model.to_bytes()), backend="numpy")
        runs = [
            (list(session.run([as_array(x) for x in inputs]).values()), outputs)
            for inputs, outputs in case.data_sets
        ]
    except opulate.OpulateError as error:
        return "refused", f"when run: {error}"
    if any(node.op_type.startswith(RANDOM) for node in case.model.graph.node):
        return "random", ""
    for found, expected in runs:
        for got, wanted in zip(found, map(as_array, expected), strict=True):
            if fault := difference(got, wanted, case.rtol, case.atol):
                return "wrong", fault
    return "match", ""


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def difference(got, wanted, rtol, atol):
    """Element by element, at the case's own tolerance. Integers must be equal."""
    if got.shape != wanted.shape or got.dtype.kind != wanted.dtype.kind:
        return f"expected {wanted.dtype}{wanted.shape}, found {got.dtype}{got.shape}"
    if wanted.dtype.kind == "f":
        agrees = np.isclose(got, wanted.astype(np.float64), rtol, atol, equal_nan=True)
    else:
        agrees = got == wanted
    if agrees.all():
        return None
    return f"expected {wanted[~agrees][:3]} ({wanted.dtype}), found {got[~agrees][:3]}"
