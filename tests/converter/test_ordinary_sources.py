"""Bundles, choices that a file leaves open, and sources whose own runtime rounds otherwise."""

import io
import zipfile

import numpy as np
import pytest

import opulate
from support import tflite
from support.onnx_text import floats, model_of
from support.tflite import const, fed, out, state, weights

litert = pytest.importorskip("ai_edge_litert.interpreter")


def one(code, *operands, **options):
    graph = tflite.Graph()
    graph.add(code, *operands, **options)
    return graph.to_bytes()


def task(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name.replace("_", "."), data)
    return b"\0\0" + file.getvalue()


def test_a_task_s_models_are_chosen_by_name():
    x = floats(3)
    data = task(a_tflite=one("NEG", fed(x)), b_task=task(c_tflite=one("ABS", fed(x))))
    with pytest.raises(opulate.InputError, match=r"--signature.*'a', 'b/c'"):
        opulate.convert(data)
    (found,) = opulate.Session(opulate.convert(data, signature="b/c")).run([x]).values()
    np.testing.assert_array_equal(found, abs(x))


def test_a_sequence_layer_keeps_its_state_if_asked():
    x = floats(2, 5, 3)
    operands = fed(x), weights(4, 3), weights(4, 4), weights(4), state(2, 4)
    data = one("UNIDIRECTIONAL_SEQUENCE_RNN", *operands, fused_activation_function="TANH")
    interpreter, expected = litert.Interpreter(model_content=data), []
    interpreter.allocate_tensors()
    for _ in range(2):
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        interpreter.invoke()
        expected.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    with pytest.warns(UserWarning, match="--keep-state"):
        opulate.convert(data)
    for keeps in False, True:
        session = opulate.Session(opulate.convert(data, keep_state=keeps), "numpy")
        for wanted in expected[0], expected[keeps]:
            np.testing.assert_allclose(next(iter(session.run([x]).values())), wanted, atol=1e-5)


def test_soft_suppression_is_litert_s():
    feeds = [floats(20, 4), abs(floats(20))]
    limits = [const(np.int32(9)), *(const(np.float32(x)) for x in (0.4, 0.2, 0.1))]
    results = [out("int32", shape=[9]), out(shape=[9]), out("int32")]
    data = one("NON_MAX_SUPPRESSION_V5", *map(fed, feeds), *limits, to=results)
    assert opulate.verify(data, opulate.convert(data), feeds).ok


def test_an_unsorted_top_k_verifies():
    data = model_of("y, y1 = TopK<sorted=0>(x, k)", x=floats(3, 50), k=np.int64([20]))
    assert opulate.verify(data, opulate.convert(data)).ok


def test_a_plugin_s_rule_takes_the_place_of_one_that_yields():
    x = floats(3)
    with opulate.scoped_registrations():
        opulate.reg_tflite_import("ATAN2")(lambda op, a, b: a - b)
        model = opulate.convert(one("ATAN2", fed(x), fed(x)))
    assert [node.op for node in model.nodes] == ["SubFusion"]
