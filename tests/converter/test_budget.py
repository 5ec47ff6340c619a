"""Small sources that expand to any number of nodes, or to constants of any size."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import opulate
from opulate.converter.importers.mindir import file as mindir
from opulate.converter.importers.tensorflow import file as tensorflow
from support import tflite
from support.onnx_text import model_of
from support.sources import constant, frozen_graph, placeholder, run

X = np.float32([3])
LARGE = 1 << 16
"""Elements, which take a quarter of a MiB."""


def doubling_tensorflow(depth):
    def call(name, read, level):
        callee = {"key": "f", "value": {"func": {"name": f"f{level}"}}}
        if level == depth:
            return {"name": name, "op": "Neg", "inputs": [read]}
        return {"name": name, "op": "PartitionedCall", "inputs": [read], "attributes": [callee]}

    functions = [
        {
            "signature": {"name": f"f{n}", "inputs": [{"name": "a"}], "outputs": [{"name": "r"}]},
            "nodes": [call("b", "a", n + 1), call("c", "b:output:0", n + 1)],
            "results": [{"key": "r", "value": "c:output:0"}],
        }
        for n in range(depth)
    ]
    rest = tensorflow.MESSAGES["Graph"](nodes=[call("y", "x", 0)], library={"functions": functions})
    return frozen_graph(placeholder("x", [1])) + rest.SerializeToString()


def doubling_mindir(depth):
    def graph(n):
        op = f"REF::f{n + 1}" if n + 1 < depth else "Neg"
        a, b, c = (f"f{n}:{name}" for name in "abc")
        return {
            "name": f"f{n}",
            "inputs": [{"name": a, "tensors": [{"dims": [1], "data_type": 1}]}],
            "nodes": [{"inputs": [x], "outputs": [y], "op_type": op} for x, y in [(a, b), (b, c)]],
            "outputs": [{"name": c}],
        }

    main, *functions = map(graph, range(depth))
    fields = {"ir_version": "0.1.0", "producer": "MindSpore", "graph": main, "functions": functions}
    return mindir.MESSAGES["Model"](**fields).SerializeToString()


def doubling_onnx(depth):
    def function(n):
        op = f"test.f{n + 1}" if n + 1 < depth else "Neg"
        header = '<domain: "test", opset_import: ["": 17, "test": 1]>'
        return f"{header} f{n} (a) => (c) {{ b = {op}(a) c = {op}(b) }}"

    functions = " ".join(map(function, range(depth)))
    return model_of("y = test.f0(x)", functions=functions, x=X).SerializeToString()


def doubling_tflite(depth):
    def graph(n):
        op = "STABLEHLO_COMPOSITE" if n + 1 < depth else "NEG"
        options = {"decomposition_subgraph_index": n + 1} if n + 1 < depth else {}
        graph = tflite.Graph()
        graph.add(op, graph.add(op, tflite.fed(X), **options), **options)
        return graph

    main, *others = map(graph, range(depth))
    return main.to_bytes(*others)


@pytest.mark.parametrize(
    "source", [doubling_tensorflow, doubling_mindir, doubling_onnx, doubling_tflite]
)
def test_calls_that_double_at_each_level(source):
    with opulate.Limits(max_operations=1000).in_force():
        assert run(opulate.convert(source(3)), X) == [X]
        with pytest.raises(opulate.LimitError, match="max_operations"):
            opulate.convert(source(30))


def test_nodes_beyond_the_size_of_the_source_cost_more():
    data = doubling_tensorflow(11)  # 4,095 nodes in 1 kB, of which half add one
    with opulate.Limits(max_operations=10_000).in_force(), pytest.raises(opulate.LimitError):
        opulate.convert(data)


def test_a_raised_nesting_limit_ends_in_an_error_too():
    limits = opulate.Limits(max_nesting=10_000)
    with limits.in_force(), pytest.raises(opulate.ConversionError, match="deeper than Python"):
        opulate.convert(doubling_onnx(500))


def filled_tensorflow(count):
    constants = [constant(f"c{at}", [LARGE], floats=[at]) for at in range(count)]
    total = "y", "AddN", " ".join(["x", *(node[0] for node in constants)])
    return frozen_graph(placeholder("x", [1]), *constants, total)


def folded_onnx(count):
    chain = " ".join(f"c{at + 1} = Neg(c{at})" for at in range(count - 1))
    text = f"c0 = ConstantOfShape(s) {chain} y = Add(x, c{count - 1})"
    return model_of(text, x=X, s=[LARGE]).SerializeToString()


def sparse_onnx(count):
    model = model_of(f"y = Sum(x, {', '.join(f'c{at}' for at in range(count))})", x=X)
    for at in range(count):
        parts = numpy_helper.from_array(X, f"c{at}"), numpy_helper.from_array(np.int64([at]))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [LARGE]))
    return model.SerializeToString()


def filled_tflite(count):
    graph = tflite.Graph(y := tflite.fed(X))
    for at in range(count):
        y = graph.add("ADD", y, graph.add("FILL", [LARGE], float(at), to=tflite.out()))
    return graph.to_bytes()


@pytest.mark.parametrize("source", [filled_tensorflow, folded_onnx, sparse_onnx, filled_tflite])
def test_constants_count_together(source):
    with opulate.Limits(max_decompressed_bytes=1 << 20).in_force():
        assert run(opulate.convert(source(2)), X)[0].shape == (LARGE,)
        with pytest.raises(opulate.LimitError, match="max_decompressed_bytes"):
            opulate.convert(source(12))


def test_weights_that_the_source_stores_are_not_counted():
    weight = np.arange(LARGE, dtype=np.float32)
    nodes = constant("w", [LARGE], content=weight.tobytes()), ("y", "Add", "x w")
    with opulate.Limits(max_decompressed_bytes=0).in_force():
        model = opulate.convert(frozen_graph(placeholder("x", [1]), *nodes))
    assert np.array_equal(run(model, X)[0], weight + X)
