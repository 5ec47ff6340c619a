"""The model's boundary, its refusals, and importers from plugins."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opulate
from support.onnx_text import assert_same, check, convert, floats, model_of, run

X = floats(2, 3)


def refusal(model, **options):
    with pytest.raises(opulate.ConversionError) as caught:
        convert(model, **options)
    return str(caught.value)


def test_inputs_and_outputs_keep_names_order_and_layout():
    text = "y3 = Relu(x1) y = Identity(x1) y2 = Identity(y3) y1 = Identity(w)"
    model = check(text, x2=[1, 2], x1=floats(1, 3, 4, 5), w=X)
    assert [(t.name, t.shape, t.dtype) for t in model.inputs] == [
        ("x2", (2,), np.int32),
        ("x1", (1, 3, 4, 5), np.float32),
    ]
    assert [tensor.name for tensor in model.outputs] == ["y3", "y", "y2", "y1"]


def test_input_shapes_fix_dynamic_extents():
    source = model_of("y = Relu(x)", dynamic=True, x=X)
    assert convert(source).inputs[0].shape == (-1, -1)
    assert convert(source, input_shapes={"x": (5, -1)}).inputs[0].shape == (5, -1)
    with pytest.raises(opulate.InputError, match="'z'"):
        convert(source, input_shapes={"z": (5, 3)})


def test_shape_arithmetic_on_symbolic_extents_folds_away():
    text = """s = Shape(x) n = Gather(s, zero) lead = Unsqueeze(n, axes)
        t = Concat<axis=0>(lead, rest) y = Reshape(x, t)"""
    model = check(text, dynamic=True, x=floats(5, 6), zero=0, axes=[0], rest=[2, 3])
    assert [node.op for node in model.nodes] == ["Reshape"]


def test_float16_outputs_hold_float16_values():
    x = np.array([1 / 3, 1e-7, -2049, 7e4, 65519, np.nan, -np.inf], np.float32)
    source = model_of("y = Cast<to=10>(x)", x=x)
    source.graph.output[0].CopyFrom(
        helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT16, [7])
    )
    with np.errstate(over="ignore"):
        assert_same(run(convert(source), [x]), [x.astype(np.float16)], rtol=0, atol=0)


@pytest.mark.parametrize("cast", ["Cast<to=10>(x)", "CastLike(x, like)"])
def test_a_cast_through_float16_rounds(cast):
    x = np.float32([1 / 3, 1e-7, -2049, 2051, 65519])
    source = model_of(f"h = {cast} f = Cast<to=1>(h) y = Sub(x, f)", x=x, like=np.float16([0]))
    assert_same(run(convert(source), [x]), [x - x.astype(np.float16)], rtol=0, atol=0)


def test_float64_narrows_unless_an_input_has_it():
    inside = check("d = Cast<to=11>(x) y = Mul(d, w)", x=X, w=np.float64(2))
    assert {tensor.dtype for tensor in inside.tensors} == {np.dtype(np.float32)}
    given = convert(model_of("y = Sub(x, w)", x=np.ones(1), w=np.ones(1)))
    assert run(given, [np.array([1 + 2**-40])])[0] == 2**-40


def test_a_constant_that_int32_would_change_is_refused():
    message = refusal(model_of("y = Add(x, big)", x=[1], big=2**31))
    assert "'big' holds 2147483648" in message and "Add" in message


def test_int64_constants_fold_before_they_narrow():
    check("small = Div(big, unit) y = Add(x, small)", x=[1], big=6 << 40, unit=1 << 40)


@pytest.mark.parametrize(
    "text",
    ["a = Mul(x, big) y = Mod(a, small)", "a = Mul(x, x) y = Div(a, big)", "y = ReduceProd(x)"],
)
def test_int64_arithmetic_that_may_pass_32_bits_is_announced(text):
    source = model_of(text, x=[29000, 29000, 3], big=7919113, small=1009)
    with pytest.warns(RuntimeWarning, match="may overflow in node '(Mul|ReduceProd)_0'"):
        convert(source)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "text",
    [
        "y = Add(x, small)",
        "a = Mod(x, small) y = Mul(a, small)",
        "s = Shape(x) a = Mul(s, s) y = Mul(a, small)",
    ],
)
def test_int64_arithmetic_that_stays_small_is_not(text):
    check(text, dynamic=True, x=[29000, 3], small=1009)


def test_every_node_at_fault_is_listed_and_no_other():
    text = """[first] a = test.Mystery(x) [fine] b = Softmax(a) [transposed] c = Transpose(b)
        [second] d = Det(c) [third] y = Resize<mode="odd">(d, , s) [fourth] y1 = Relu<slope=2>(x)
        [choice] y2 = If<then_branch = t () => (float[] u) { [fifth] u = test.Riddle(x) },
                         else_branch = e () => (float[] v) { v = Neg(x) }>(x1)"""
    heading, *lines = refusal(model_of(text, x=X, x1=True, s=[1.0, 2])).splitlines()
    assert heading.startswith("5 parts")
    expected = [
        ("'first' (Mystery)", "no importer for test.Mystery"),
        ("'second' (Det)", "no importer for Det"),
        ("'third' (Resize)", "found 'odd'"),
        ("'fourth' (Relu)", "attribute 'slope'"),
        ("'choice/then_branch/fifth' (Riddle)", "no importer"),
    ]
    for line, (place, reason) in zip(lines, expected, strict=True):
        assert place in line and reason in line


@pytest.mark.parametrize(
    ("text", "opset", "reason"),
    [
        ("y = Relu(x)", 6, "opset 7 or later"),
        ("y = Relu(x)", 9999, "upgrade that package"),
        ("y = Relu(ghost)", 17, "nothing computes 'ghost'"),
        ("a = Relu(y) y = Relu(a)", 17, "nothing computes"),
        ("y = Add(x, w)", 17, "do not broadcast"),
        ("y = Add(x, n)", 17, "expected one type"),
        ("y = Add(x)", 17, "input 1"),
        ("y = MatMul(x, w)", 17, "do not multiply"),
        ("y = Reshape(x, n)", 17, "cannot reshape"),
        ("y = Gather(x, n)", 17, "out of range"),
        ("y = Concat(x, x)", 17, "'axis' is missing"),
        ("y = Cast<to=16>(x)", 17, "bfloat16"),
        ("y = com.microsoft.DynamicQuantizeMatMul(x, w, x, , w)", 17, "would scale the bias"),
        ("y = Dropout(x, , yes)", 17, "training mode"),
    ],
)
def test_refusals_name_their_cause(text, opset, reason):
    assert reason in refusal(model_of(text, opset, x=X, w=floats(4), n=[5], yes=True))


def test_nodes_out_of_order_are_sorted():
    model = convert(model_of("y = Neg(a) a = Relu(x)", x=X))
    assert_same(run(model, [X]), [-np.maximum(X, 0)])


def test_sparse_weights():
    source = model_of("y = Add(x, w)", x=X)
    values, places = (
        numpy_helper.from_array(np.float32([7]), "w"),
        numpy_helper.from_array(np.int64([4])),
    )
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    assert_same(run(convert(source), [X]), [X + [[0, 0, 0], [0, 7, 0]]])  # noqa: RUF005


def test_a_huge_constant_is_not_built():
    text = "big = ConstantOfShape(s) y = Add(x, big)"
    model = convert(model_of(text, x=X, s=[1 << 10, 1 << 8, 2, 3]))
    assert len(model.to_bytes()) < 10_000
    assert_same(run(model, [X]), [np.broadcast_to(X, (1 << 10, 1 << 8, 2, 3))])


def test_a_window_that_would_unroll_for_ever_is_refused():
    text = "y = MaxPool<kernel_shape=[1000000000], dilations=[2]>(x)"
    with pytest.raises(opulate.LimitError, match="expands to over"):
        convert(model_of(text, dynamic=True, x=floats(1, 1, 4)))


@pytest.mark.slow
def test_damaged_files_give_opulate_s_errors():
    text = """c = Conv<strides=[2,1]>(x, w) p = MaxPool<kernel_shape=[2,2]>(c) r = Reshape(p, s)
        y, y1 = Split<axis=1>(r)"""
    data = model_of(text, x=floats(1, 1, 6, 4), w=floats(2, 1, 2, 2), s=[1, -1]).SerializeToString()
    random, refused = np.random.default_rng(0), 0
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] = random.integers(256)
        try:
            opulate.convert(bytes(damaged)).to_bytes()
        except opulate.OpulateError:
            refused += 1
    assert refused > len(data) // 2


@pytest.fixture
def external(tmp_path):
    """A model whose weight is in a file beside it."""
    source, path = model_of("y = Add(x, w)", x=X, w=X * 2), tmp_path / "inner" / "net.onnx"
    path.parent.mkdir()
    onnx.save(source, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


def test_external_data(external):
    assert_same(run(opulate.convert(external), [X]), [X * 3])
    with pytest.raises(opulate.FileError, match="by its path"):
        opulate.convert(external.read_bytes())
    (external.parent / "w.bin").write_bytes(b"short")
    with pytest.raises(opulate.FileError, match="which has 5"):
        opulate.convert(external)


@pytest.mark.parametrize("location", ["../w.bin", "{folder}/w.bin", "link.bin"])
def test_external_data_stays_in_the_folder(external, location, tmp_path):
    outside = (external.parent / "w.bin").rename(tmp_path / "w.bin")
    (external.parent / "link.bin").symlink_to(outside)
    source = onnx.load(external, load_external_data=False)
    source.graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    external.write_bytes(source.SerializeToString())
    with pytest.raises(opulate.FileError, match="outside the model's folder"):
        opulate.convert(external)


@pytest.mark.parametrize(
    ("text", "mean", "deviation"),
    [
        ("y = RandomNormal<shape=[4000], mean=3.0, scale=2.0, seed=1.0>()", 3, 2),
        ("y = RandomUniformLike<low=2.0, high=8.0, seed=0.0>(x)", 5, 3**0.5),
        ("y = Bernoulli<seed=2.0>(x)", 0.2, 0.4),
        ("y = Multinomial<sample_size=4000, seed=3.0>(logits)", 0.75, 0.433),
    ],
)
def test_random_operators_follow_their_distributions(text, mean, deviation):
    x, logits = np.full(4000, 0.2, np.float32), np.log(np.float32([[1, 3]]))
    (y,) = run(convert(model_of(text, x=x, logits=logits)), [x])
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), rel=0.1)


ROLL = "a = test.Roll<amount=1>(x) y = Neg(a)"


def test_a_custom_node_needs_to_be_asked_for():
    source = model_of(ROLL, x=X)
    assert "allow_custom" in refusal(source)
    node = convert(source, allow_custom=True).nodes[0]
    assert (node.op, dict(node.primitive.attrs)) == ("Custom:Roll", {"amount": b"1"})


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_plugin_adds_an_importer_for_its_scope(dynamic):
    source = model_of(ROLL + " y1 = Flatten(a)", dynamic=dynamic, x=X)
    with opulate.scoped_registrations():

        @opulate.reg_onnx_import("Roll", domain="test")
        def roll(node, x, *, amount):
            assert type(x) is opulate.OnnxOperand is opulate.Tensor
            return node.add("Gather", x, np.roll(np.arange(3), amount), 1) * 2

        rolled = 2 * np.roll(X, 1, 1)
        assert_same(run(convert(source), [X]), [-rolled, rolled])
    assert "no importer" in refusal(source)


@pytest.mark.parametrize(("length", "kept"), [(5, 5), (20, 12)])
def test_an_importer_s_slice_of_an_open_axis_has_no_fixed_length(length, kept):
    source = model_of("a = test.Head(x) y = Shape(a)", dynamic=True, x=floats(5))
    with opulate.scoped_registrations():

        @opulate.reg_onnx_import("Head", domain="test")
        def head(node, x):
            return node.add("StridedSlice", x, [0], [12], [1])

        assert run(convert(source), [floats(length)])[0].tolist() == [kept]


def test_replacing_an_importer_has_to_be_meant():
    source = model_of("y = Relu(x)", x=X)
    with opulate.scoped_registrations():
        with pytest.raises(opulate.PluginError, match="override=True"):
            opulate.reg_onnx_import("Relu")(lambda node, x: -x)
        opulate.reg_onnx_import("Relu", override=True)(lambda node, x: -x)
        assert_same(run(convert(source), [X]), [-X])
    assert_same(run(convert(source), [X]), [np.maximum(X, 0)])


@pytest.mark.parametrize(
    ("importer", "reason"),
    [
        (lambda node, x, *, amount: 1 / 0, "failed: ZeroDivisionError"),
        (lambda node, x, *, amount: None, "expected tensors"),
        (lambda node, x, *, amount: node.add("Custom:Roll", x), "allow_custom"),
    ],
)
def test_a_plugin_s_faults_name_it(importer, reason):
    with opulate.scoped_registrations():
        opulate.reg_onnx_import("Roll", domain="test")(importer)
        message = refusal(model_of(ROLL, x=X))
    assert reason in message and "plugin" in message
