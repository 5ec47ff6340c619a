"""A model that was converted at one size is right at another, or the change is refused."""

import re

import numpy as np
import pytest

import opulate
from opulate.compat import mindspore_lite as mslite
from support.command import invoke
from support.device import PYTHON, run_on_device
from support.onnx_text import assert_same, convert, floats, model_of, run, run_source
from support.tflite import fed, out, single

END = 2**63 - 1
WEIGHTS = {
    "w": floats(2, 2, 3, 3),
    "minus": -1,
    "zero": [0],
    "one": [1],
    "two": [2],
    "three": [3],
    "six": [6],
    "back": [-1],
    "back2": [-2],
    "end": [END],
    "front": [-END],
    "edges": [0, 0, 1, 2] * 2,
    "twice": np.float32([1, 1, 2, 2]),
    "more": np.float32([1, 1, 1.5, 1.5]),
}
# From one NCHW image of two channels, `a`, to another, `b`.
LASTING = {
    "last": "g = Gather<axis=2>(a, minus) b = Unsqueeze(g, two)",
    "tail": "b = Slice(a, back2, end, three)",
    "all but the last": "b = Slice(a, zero, back, two)",
    "same": 'b = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(a, w)',
    "same pool": 'b = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[3, 3], strides=[2, 2]>(a)',
    "padded": "b = Conv<pads=[1, 1, 1, 1]>(a, w)",
    "zoom": 'b = Resize<mode="linear">(a, , twice)',
    "gate": "m = GlobalAveragePool(a) b = Mul(a, m)",
}
FOLDING = {
    "height": "s = Shape(a) g = Gather(s, two) c = Cast<to=1>(g) b = Div(a, c)",
    "batch": "s = Shape(a) g = Gather(s, zero) c = Cast<to=1>(g) b = Add(a, c)",
    "first six": "b = Slice(a, zero, six, two)",
    "first sample": "b = Slice(a, zero, one, zero)",
    "mirror": "b = Slice(a, back, front, three, back)",
    "lower": 'b = Conv<auto_pad="SAME_LOWER", strides=[2, 2]>(a, w)',
    "ceil": "b = AveragePool<ceil_mode=1, kernel_shape=[2, 2], strides=[2, 2]>(a)",
    "stretch": "b = Resize(a, , more)",
    "wrap": 'b = Pad<mode="wrap">(a, edges)',
    "halves": "l, r = Split<axis=2, num_outputs=2>(a) b = Concat<axis=2>(r, l)",
    "turn": "b = Transpose<perm=[0, 1, 3, 2]>(a)",
    "flat": "s = Shape(a) f = Flatten(a) p = Softmax(f) b = Reshape(p, s)",
    "across": "b = Softmax<axis=0>(a)",
    "triangle": "b = Trilu(a)",
    "mean": "m = ReduceMean(a, two) b = Sub(a, m)",
    "ones": "s = Shape(a) b = ConstantOfShape<value=float[1] {1}>(s)",
}
STEPS = LASTING | FOLDING


def chain(names):
    """The steps one after another, open along all axes but the channels."""
    texts = [
        re.sub(r"\b([b-z])\b(?<!w)", rf"\1_{at}", STEPS[name]) for at, name in enumerate(names)
    ]
    texts = [re.sub(r"\ba\b", f"b_{at - 1}" if at else "x", text) for at, text in enumerate(texts)]
    text = f"{' '.join(texts)} y = Identity(b_{len(names) - 1})"
    weights = {k: v for k, v in WEIGHTS.items() if re.search(rf"\b{k}\b", text)}
    return model_of(text, 19, dynamic={"x": (0, 2, 3)}, x=floats(1, 2, 6, 6), **weights)


def is_resized(source, model, shape):
    """Whether the change is accepted, in which case the result is onnxruntime's."""
    model, x = model.copy(), floats(*shape)
    try:
        model.set_input_shapes({"x": shape})
    except (opulate.InputError, opulate.ModelError):
        return False
    assert_same(run(model, [x]), run_source(source, {"x": x}), atol=1e-4)
    return True


@pytest.mark.parametrize("seed", range(40))
def test_another_size_gives_the_sources_result_or_a_refusal(seed):
    random = np.random.default_rng(seed)
    names = [list(STEPS)[seed % len(STEPS)], *random.choice(list(STEPS), seed // len(STEPS) * 2)]
    source, old = chain(names), (random.integers(1, 3), 2, *random.integers(5, 8, 2))
    model = convert(source, input_shapes={"x": tuple(map(int, old))})
    assert is_resized(source, model, old)
    for axes in [0], [2], [3], [0, 2, 3]:
        is_resized(
            source, model, [n + random.integers(1, 6) * (a in axes) for a, n in enumerate(old)]
        )


@pytest.mark.parametrize("name", LASTING)
def test_forms_that_hold_at_every_size_are_kept(name):
    source = chain([name])
    model = convert(source, input_shapes={"x": (1, 2, 6, 6)})
    assert is_resized(source, model, (1, 2, 9, 7))
    assert is_resized(source, model, (3, 2, 6, 6))
    if PYTHON:
        x = floats(1, 2, 6, 6)
        assert_same(run_on_device(model, [x]), run_source(source, {"x": x}), 2e-3, 2e-3)


def test_a_folded_extent_pins_its_own_input_only():
    text = "s = Size(x) c = Cast<to=1>(s) y = Div(x, c) y1 = Neg(x1)"
    model = convert(model_of(text, x=floats(4), x1=floats(3)))
    with pytest.raises(opulate.InputError, match=r"extent of 4 on axis 0.*convert the source"):
        model.set_input_shapes({"x": (-1,)})
    model.set_input_shapes({"x1": (5,)})
    assert run(model, [np.ones(4), np.ones(5)])[1].tolist() == [-1] * 5


def test_a_tflite_shape_that_is_folded_is_pinned():
    source = single("SHAPE", fed(floats(2, 3)), to=out("int32"))
    with pytest.warns(opulate.PortabilityWarning):
        model = opulate.convert(source.to_bytes())
    with pytest.raises(opulate.InputError, match="has that built in"):
        model.set_input_shapes({model.inputs[0].name: (2, 4)})


def test_fix_pins_what_a_device_rewrite_folds():
    builder = opulate.Builder()
    y = builder.add("StridedSlice", builder.input("x", (9,)), [2], [20], [1])
    with pytest.raises(opulate.InputError, match="has that built in"):
        opulate.fix(builder.finish(y)).set_input_shapes({"x": (30,)})


def test_pins_outlast_every_way_to_a_new_model(tmp_path):
    model = convert(chain(["padded", "height", "padded"]), input_shapes={"x": (1, 2, 6, 6)})
    builder = opulate.Builder()
    (y,) = builder.include(model, builder.input("x", (1, 2, 6, 6)) * 2)
    cut = model.extract(inputs=[model.nodes[0].outputs[0]])
    small = opulate.quantize_weights(model)
    for other in opulate.optimize(model), opulate.fix(model), small, builder.finish(y), cut:
        (x,) = other.inputs
        with pytest.raises(opulate.InputError, match="has that built in"):
            other.set_input_shapes({x.name: [9 if n == 6 else n for n in x.shape]})


def test_pins_follow_the_axes_of_an_nhwc_input():
    text = "m = ReduceMean<axes=[2]>(x) s = Shape(m) g = Gather(s, three) c = Cast<to=1>(g)"
    model = convert(
        model_of(f"{text} y = Div(m, c)", x=floats(1, 2, 5, 6), three=3), nhwc_inputs=True
    )
    with pytest.raises(opulate.InputError, match="extent of 6 on axis 2"):
        model.set_input_shapes({"x": (1, 5, 7, 2)})


def test_optimize_pins_what_it_folds():
    builder = opulate.Builder()
    x = builder.input("x", (4,))
    model = builder.finish(y=x / builder.add("Cast", builder.add("Shape", x), [43]))
    with pytest.raises(opulate.InputError, match="has that built in"):
        opulate.optimize(model).set_input_shapes({"x": (8,)})
    model.set_input_shapes({"x": (8,)})
    assert run(model, [np.ones(8)])[0].tolist() == [1 / 8] * 8


def test_the_command_and_the_official_interface_refuse_too(tmp_path):
    convert(chain(["height"]), input_shapes={"x": (1, 2, 6, 6)}).save(path := tmp_path / "net.ms")
    model = mslite.Model()
    model.build_from_file(path, mslite.ModelType.MINDIR_LITE)
    with pytest.raises(RuntimeError, match="has that built in"):
        model.resize(model.get_inputs(), [[1, 2, 9, 6]])
    assert "has that built in" in invoke("run", path, "--shape", "x=1,2,9,6").error
