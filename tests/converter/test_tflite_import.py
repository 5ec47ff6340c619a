"""Whole .tflite models: their boundary, storage formats, control flow, refusals and damage."""

import re
from pathlib import Path

import numpy as np
import pytest
from flatbuffers import flexbuffers

import opulate
from opulate.base.errors import ConversionError, FormatError, InputError, PluginError
from opulate.converter.importers.tflite import import_tflite, reg_tflite_import
from opulate.converter.importers.tflite.file import tflite_schema
from opulate.converter.importers.tflite.operation import RULES
from opulate.registry import scoped_registrations
from opulate.schema.writer import write
from support.device import needs_device, run_on_device
from support.tflite import (
    Graph,
    assert_like_litert,
    const,
    fed,
    floats,
    integers,
    out,
    run,
    single,
    weights,
)
from support.tflite_cases import FLOAT, QUANTIZED, window

pytest.importorskip("ai_edge_litert")
pytestmark = pytest.mark.filterwarnings("ignore::opulate.PortabilityWarning")


def check(graph, *subgraphs, feeds=None, **how):
    data, feeds = graph.to_bytes(*subgraphs), feeds or graph.feeds
    model = opulate.convert(data)
    assert_like_litert(run(model, feeds), data, feeds, **how)
    return model


def refusal(graph, *subgraphs):
    with pytest.raises(ConversionError) as caught:
        import_tflite(graph.to_bytes(*subgraphs))
    return str(caught.value)


def described(tensors):
    return [(t.name, t.shape, t.dtype.name, [q[:2] for q in t.quant]) for t in tensors]


def test_int64_arithmetic_that_may_pass_32_bits_is_announced():
    ids, factor = fed(np.int64([29000])), const(np.int64([7919113]))
    with pytest.warns(RuntimeWarning, match="may overflow"):
        opulate.convert(single("MUL", ids, factor, to=out("int64")).to_bytes())


def test_the_boundary_keeps_names_order_and_quantised_types():
    pixels = fed(integers(1, 4, low=0, high=256, dtype="uint8"), 0.5, 128, name="pixels")
    ids = fed(np.array([1, 0], np.int64), name="ids")
    graph = Graph(ids, pixels)
    real = graph.add("DEQUANTIZE", pixels, to=out(name="real"))
    picked = graph.add("GATHER", pixels, ids, to=out("uint8", 0.5, 128, name="picked"), axis=1)
    graph.outputs = [picked, real]
    model = check(graph)
    entry = [(0.5, 128)]
    assert described(model.inputs) == [
        ("ids", (2,), "int32", []),
        ("pixels", (1, 4), "uint8", entry),
    ]
    assert described(model.outputs) == [
        ("picked", (1, 2), "uint8", entry),
        ("real", (1, 4), "float32", []),
    ]


def test_outputs_may_be_inputs_constants_or_aliases():
    x = fed(floats(2, 3), name="x")
    graph = Graph(x)
    same = graph.add("SUM", x, np.zeros(0, np.int32), to=out(name="same"))
    shape = graph.add("SHAPE", x, to=out("int32", name="shape"), out_type="INT32")
    rank = graph.add("RANK", x, to=out("int32", name="rank"))
    graph.outputs = [same, shape, rank, x]
    assert [tensor.name for tensor in check(graph).outputs] == ["same", "shape", "rank", "x"]


def test_input_shapes_replace_stale_ones():
    x = fed(floats(1, 4, 4, 2), name="x")
    graph = Graph(x)
    y = graph.add("CONV_2D", x, weights(3, 3, 3, 2), weights(3), **window())
    y.fields["shape"] = [1, 4, 4, 3]
    graph.add("RESIZE_NEAREST_NEIGHBOR", y, [8, 8], half_pixel_centers=True)
    data, feeds = graph.to_bytes(), [floats(2, 7, 5, 2)]
    for shape in (2, 7, 5, 2), (-1, -1, -1, 2):
        model = opulate.convert(data, input_shapes={"x": shape})
        assert model.inputs[0].shape == shape
        assert_like_litert(run(model, feeds), data, feeds)
    with pytest.raises(InputError, match="no input 'y'; it has 'x'"):
        import_tflite(data, input_shapes={"y": (1,)})
    with pytest.raises(InputError, match="so it cannot take"):
        import_tflite(data, input_shapes={"x": (1, 2)})


@pytest.mark.parametrize("name", ["DILATE-0", "RESIZE_NEAREST_NEIGHBOR-4", "TRANSPOSE_CONV-3"])
def test_image_operators_take_dynamic_extents(name):
    graph = FLOAT[name]
    data = graph.to_bytes()
    image = import_tflite(data).model.inputs[-1]
    model = opulate.convert(data, input_shapes={image.name: (-1, -1, -1, *image.shape[3:])})
    assert_like_litert(run(model, graph.feeds), data, graph.feeds)


def test_float16_weights_stay_small():
    graph = Graph()
    weight = graph.add("DEQUANTIZE", weights(8, 64).astype(np.float16), to=out())
    graph.add("FULLY_CONNECTED", fed(floats(2, 64)), weight, None)
    assert check(graph).nodes[0].inputs[1].dtype == np.float16


@pytest.mark.parametrize("axis", [0, 3])
def test_hybrid_weights_are_scaled_along_their_own_axis(axis):
    stored, scales, x = integers(4, 1, 1, 4), np.float32([0.1, 0.2, 0.3, 0.4]), floats(1, 2, 2, 4)
    graph = single("CONV_2D", fed(x), const(stored, scales, axis=axis), None, **window())
    weight = stored[:, 0, 0] * (scales if axis else scales[:, None])
    (y,) = run(opulate.convert(graph.to_bytes()), [x])
    np.testing.assert_allclose(y, x @ weight.T, rtol=1e-5, atol=1e-5)


def test_int4_weights_are_unpacked():
    packed = const(np.uint8([0x87, 0x1F, 0x0E]), 0.5, type="INT4", shape=[5])
    graph = Graph()
    graph.add("MUL", fed(np.ones(5, np.float32)), graph.add("DEQUANTIZE", packed, to=out()))
    assert run(check(graph), graph.feeds)[0].tolist() == [3.5, -4, -0.5, 0.5, -1]


def rows(segments, indices):
    vectors = {"array_segments": {"values": segments}, "array_indices": {"values": indices}}
    return {"format": "SPARSE_CSR"} | vectors | {f"{k}_type": "Int32Vector" for k in vectors}


def sparse_layer(levels, order, blocks=()):
    layout = {"traversal_order": order, "block_map": blocks, "dim_metadata": levels}
    count = 3 * (2 if blocks else 1)
    stored = const(np.arange(1, count + 1, dtype=np.float32), shape=[2, 4], sparsity=layout)
    graph = Graph()
    weight = graph.add("DENSIFY", stored, to=out(shape=[2, 4]))
    graph.add("FULLY_CONNECTED", fed(floats(3, 4)), weight, None)
    return graph


@pytest.mark.parametrize(
    "layout",
    [
        ([{"dense_size": 2}, rows([0, 2, 3], [0, 3, 1])], [0, 1]),
        ([{"dense_size": 4}, rows([0, 1, 1, 3, 3], [1, 0, 1])], [1, 0]),
        ([{"dense_size": 2}, rows([0, 1, 3], [1, 0, 1]), {"dense_size": 2}], [0, 1, 2], [1]),
    ],
)
def test_sparse_weights_are_filled_in(layout):
    check(sparse_layer(*layout))


def test_a_sparse_index_out_of_range_is_refused():
    graph = sparse_layer([{"dense_size": 2}, rows([0, 2, 3], [0, 4, 1])], [0, 1])
    assert "array_indices" in refusal(graph)


def growing_loop():
    """Doubles a row and appends it to a matrix, `limit` times."""

    def parameters():
        return fed(0), fed(0), fed(floats(1, 3)), fed(floats(1, 3))

    count, limit, row, _ = inputs = parameters()
    test = Graph(*inputs)
    test.add("LESS", count, limit, to=out("bool"))
    count, limit, row, matrix = inputs = parameters()
    body = Graph(*inputs)
    doubled = body.add("MUL", row, 2.0)
    grown = body.add("CONCATENATION", matrix, doubled, axis=0)
    body.outputs = [body.add("ADD", count, 1), limit, doubled, grown]
    main, x = Graph(), fed(floats(1, 3))
    results = [out("int32"), out("int32"), out(), out()]
    main.inputs = [limit := fed(3), x]
    main.add("WHILE", 0, limit, x, x, to=results, cond_subgraph_index=1, body_subgraph_index=2)
    size = main.add("SHAPE", results[3], to=out("int32"), out_type="INT32")
    main.outputs = [main.add("ADD", results[3], x), size]
    return main, test, body


def branches():
    x = fed(floats(2, 3))
    main = Graph(condition := fed([True]), x)
    y = main.add("IF", condition, x, to=out(), then_subgraph_index=1, else_subgraph_index=2)
    main.add("MUL", y, x)
    return main, single("TANH", fed(floats(2, 3))), single("MEAN", fed(floats(2, 3)), [0])


@pytest.mark.parametrize("limit", [0, 1, 4])
def test_a_loop_may_grow_a_value(limit):
    check(*growing_loop(), feeds=[np.array(limit, np.int32), floats(1, 3)])


@pytest.mark.parametrize("condition", [True, False])
def test_branches_may_differ_in_shape(condition):
    check(*branches(), feeds=[np.array([condition]), floats(2, 3)])


@needs_device
def test_branches_run_on_a_device():
    main, *arms = branches()
    data = main.to_bytes(*arms)
    found = run_on_device(opulate.convert(data), main.feeds)
    assert_like_litert(found, data, main.feeds, rtol=1e-3)


def test_a_composite_is_replaced_by_its_decomposition():
    graph = Graph()
    options = {"name": "odml.twice", "decomposition_subgraph_index": 1}
    y = graph.add("STABLEHLO_COMPOSITE", graph.add("ABS", fed(floats(4))), **options)
    graph.add("NEG", y)
    model = import_tflite(graph.to_bytes(single("MUL", fed(floats(4)), 2.0))).model
    np.testing.assert_array_equal(run(model, graph.feeds)[0], -2 * np.abs(floats(4)))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_a_cast_through_16_bits_rounds(half):
    graph = Graph(x := fed(np.float32([1 / 3, -2049, 259, 1e-7])))
    graph.add("SUB", x, graph.add("CAST", graph.add("CAST", x, to=out(half)), to=out()))
    assert run(check(graph, rtol=0), graph.feeds)[0][:2].all()


def test_one_of_several_signatures_has_to_be_chosen():
    x = floats(4)
    record = single("ABS", fed(x)).to_record(single("TANH", fed(x)), single("NEG", fed(x)))
    names = {"size": np.abs, "squash": np.tanh, "negate": np.negative}
    entries = [{"signature_key": name, "subgraph_index": at} for at, name in enumerate(names)]
    data = write(tflite_schema(), record | {"signature_defs": entries})
    with pytest.raises(ConversionError, match=r"\['size', 'squash', 'negate'\].*--signature"):
        opulate.convert(data)
    with pytest.raises(InputError, match="no signature 'other'"):
        opulate.convert(data, signature="other")
    for name, function in names.items():
        model = opulate.convert(data, signature=name)
        np.testing.assert_allclose(run(model, [x]), [function(x)], rtol=1e-6)
        assert opulate.verify(data, model, [x], signature=name).ok


def test_a_subgraph_that_calls_itself_is_refused():
    graph = single("IF", fed([True]), to=out(), then_subgraph_index=0, else_subgraph_index=0)
    assert "subgraph 0 calls itself" in refusal(graph)


def test_every_refusal_is_listed_with_its_reason():
    graph, x = Graph(), fed(floats(1, 4))
    y = graph.add("SKIP_GRAM", x, x, to=out(name="angle"))
    graph.add("RELU", graph.add("Custom:Roll", y, to=out(name="rolled")))
    graph.add("ARG_MAX", x, fed(0), to=out("int32", name="best"))
    heading, *lines = refusal(graph).splitlines()
    assert heading == "3 parts of the model cannot be converted:"
    wanted = [
        ("'angle' (SKIP_GRAM)", "no .ms operators"),
        ("'rolled' (Custom:Roll)", "--allow-custom"),
        ("'best' (ARG_MAX)", "the axis must be constant"),
    ]
    for line, (node, reason) in zip(lines, wanted, strict=True):
        assert node in line
        assert reason in line


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (
            single("ADD", fed(np.int64([1])), np.int64([1 << 40])),
            "1099511627776, which does not fit int32",
        ),
        (single("ADD", fed(floats(2, 3)), floats(4)), r"\[4\]"),
        (single("ADD", fed(floats(2)), None), "input 1 .b. is missing"),
        (single("ABS", fed(floats(2)), floats(2)), "at most 1 inputs, found 2"),
        (single("ABS", fed(floats(2)), to=out("int32")), "declared int32"),
        (single("ABS", out(), to=out()), "no earlier operator computes it"),
        (single("ABS", fed(np.complex64([1]))), "COMPLEX64"),
        (
            single(
                "UNIDIRECTIONAL_SEQUENCE_RNN",
                *(fed(floats(1, 2, 3)), floats(3, 3), floats(3, 3), floats(3), fed(floats(1, 3))),
            ),
            "its first state is given",
        ),
        (single("FULLY_CONNECTED", fed(floats(1, 2)), floats(2, 2), quant_spec=b"1"), "a scheme"),
        (single("ABS", const(floats(2), shape=[3])), "need 12 bytes, found 8"),
        (
            single("RESHAPE", fed(integers(4), 0.1), [2, 2], to=out("int8", 0.2)),
            "same quantisation",
        ),
        (single("MUL", fed(floats(2)), 2.0, fused_activation_function="SIGN_BIT"), "SIGN_BIT"),
    ],
)
def test_what_would_change_the_result_is_refused(graph, reason):
    with pytest.raises(ConversionError, match=reason):
        import_tflite(graph.to_bytes())


def test_a_custom_node_is_written_only_on_request():
    options = bytes(flexbuffers.Dumps({"amount": 2, "name": "x", "axes": [0, 1]}))
    data = single("Custom:Roll", fed(floats(4)), custom_options=options).to_bytes()
    (node,) = import_tflite(data, allow_custom=True).model.nodes
    assert node.op == "Custom:Roll"
    assert dict(node.primitive.attrs) == {"amount": b"2", "name": b"x", "axes": b"0,1"}


def test_a_plugin_adds_a_rule_that_also_serves_quantised_tensors():
    options = bytes(flexbuffers.Dumps({"factor": 3.0}))
    x, y = fed(np.int8([-4, 0, 6]), 0.5), out("int8", 0.25, 1)
    data = single("Custom:Scale", x, to=y, custom_options=options).to_bytes()
    with scoped_registrations():

        @reg_tflite_import("Custom:Scale")
        def scale(op, x):
            assert x.dtype == np.float32
            return op.add("MulFusion", x, op.attributes()["factor"])

        assert run(import_tflite(data).model, [x.data])[0].tolist() == [-23, 1, 37]
    with pytest.raises(ConversionError, match="custom operator"):
        import_tflite(data)


def test_a_plugin_is_named_when_it_conflicts_or_fails():
    with scoped_registrations():
        with pytest.raises(PluginError, match="opulate already has"):
            reg_tflite_import("ABS")(lambda op, x: x)
        with pytest.raises(PluginError, match="found 'Abs'"):
            reg_tflite_import("Abs")
        reg_tflite_import("ABS", override=True)(lambda op, x: 1 / 0)
        assert "failed: ZeroDivisionError" in refusal(single("ABS", fed(floats(2))))


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[2] / "docs" / "converting.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"\w+", manual))
    codes = [code for code, entry in RULES.table.entries.items() if entry.owner == "opulate"]
    assert {code.removeprefix("Custom:") for code in codes} - listed == set()


def test_a_file_of_another_version_or_cut_short_is_refused():
    graph = FLOAT["CONV_2D-0"]
    with pytest.raises(FormatError, match="version 3, found 2"):
        import_tflite(write(tflite_schema(), graph.to_record() | {"version": 2}))
    with pytest.raises(FormatError, match="cut short"):
        import_tflite(graph.to_bytes()[:200])


def test_damage_gives_an_opulate_error_or_a_valid_model():
    random, refused, converted = np.random.default_rng(0), 0, 0
    main, *subgraphs = growing_loop()
    files = [graph.to_bytes() for graph in (*FLOAT.values(), *QUANTIZED.values())]
    for data in [*files, *[main.to_bytes(*subgraphs)] * 50] * 2:
        words = np.frombuffer(data, np.int32).copy()
        words[random.integers(2, words.size)] = random.choice([-2, -1, 0, 1, 2, 7, 2**31 - 1])
        try:
            model = import_tflite(words.tobytes()).model
        except opulate.OpulateError:
            refused += 1
        else:
            assert opulate.load(model.to_bytes()).outputs
            converted += 1
    assert refused and converted


def test_squeezing_a_dynamic_batch_leaves_the_rank_open():
    graph = Graph()
    y = graph.add("SQUEEZE", fed(floats(1, 1, 4), shape_signature=[-1, 1, 4]))
    graph.add("SHAPE", y, to=out("int32"), out_type="INT32")
    for batch in 1, 3:
        check(graph, feeds=[floats(batch, 1, 4)])
