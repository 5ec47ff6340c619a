import numpy as np
import pytest

import opulate
from support.device import needs_device, run_on_device
from support.tflite import Graph, const, fed, floats, integers, out, single, state, weights

pytestmark = pytest.mark.slow

litert = pytest.importorskip("ai_edge_litert.interpreter")


def handle(graph, name):
    return graph.add("VAR_HANDLE", to=out("resource"), container="", shared_name=name)


def assign(graph, name, value):
    kept = graph.outputs
    graph.operators.append(("ASSIGN_VARIABLE", [handle(graph, name), value], [], {}))
    graph.outputs = kept


def with_variables(**initial):
    """A main graph, and the one that it calls once."""
    main, first = Graph(), Graph()
    for name, value in initial.items():
        assign(first, name, value)
    main.operators.append(("CALL_ONCE", [], [], {"init_subgraph_index": 1}))
    return main, first


def ring_buffer(initial, x):
    """The last three inputs, as streaming convolutions keep them."""
    graph, first = with_variables(ring=initial)
    like = out(x.dtype, x.scale, x.zero_point, shape=[1, 2])
    old = graph.add("READ_VARIABLE", handle(graph, "ring"), to=like)
    window = graph.add("CONCATENATION", old, x, axis=1)
    assign(graph, "ring", graph.add("SLICE", window, [0, 1], [1, 2]))
    graph.outputs = [window]
    return graph.to_bytes(first)


def scaled_sum():
    graph, first = with_variables(total=const(floats(1, 3)), gain=const(weights(3)))
    total, gain = (
        graph.add("READ_VARIABLE", handle(graph, name), to=out()) for name in ("total", "gain")
    )
    assign(graph, "total", graph.add("ADD", total, graph.add("MUL", fed(floats(1, 3)), gain)))
    graph.add("READ_VARIABLE", handle(graph, "total"), to=out())
    return graph.to_bytes(first)


def layer(code, *operands, **options):
    graph = single(code, fed(floats(2, 3)), *operands, fused_activation_function="TANH", **options)
    return graph.to_bytes()


STREAMS = {
    "float ring": lambda: ring_buffer(const(np.zeros((1, 2), np.float32)), fed(floats(1, 1))),
    "int8 ring": lambda: ring_buffer(
        const(np.int8([[-9, -9]]), 0.1, -9), fed(integers(1, 1), 0.1, -9)
    ),
    "ring that starts under another scale": lambda: ring_buffer(
        const(np.int8([[5, 70]]), 1.0, 0), fed(integers(1, 1), 0.1, -9)
    ),
    "sum and a variable that never changes": scaled_sum,
    "RNN": lambda: layer("RNN", weights(4, 3), weights(4, 4), weights(4), state(2, 4)),
    "SVDF": lambda: layer("SVDF", weights(4, 3), weights(4, 5), weights(2), state(2, 20), rank=2),
    "LSTM": lambda: layer(
        "LSTM",
        *(weights(4, width) for width in (3, 4) for _ in range(4)),
        *[None] * 3,
        *(weights(4) for _ in range(4)),
        *(None, None, state(2, 4), state(2, 4)),
    ),
}


def converted(data):
    with pytest.warns(opulate.PortabilityWarning, match="the model streams"):
        return opulate.load(opulate.convert(data).to_bytes())


def on_litert(data, steps=4):
    """Pairs of an input and an output."""
    runner = litert.Interpreter(
        model_content=data, experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF
    )
    runner.allocate_tensors()
    (port,), (result,) = runner.get_input_details(), runner.get_output_details()
    for noise in np.random.default_rng(0).uniform(-1, 1, (steps, *port["shape"])):
        x = (noise * (100 if port["dtype"] == np.int8 else 1)).astype(port["dtype"])
        runner.set_tensor(port["index"], x)
        runner.invoke()
        yield x, runner.get_tensor(result["index"])


@pytest.mark.parametrize("name", STREAMS)
def test_a_session_carries_the_state(name):
    data = STREAMS[name]()
    model = converted(data)
    session = opulate.Session(model, "numpy")
    for _ in range(2):
        for x, expected in on_litert(data):
            (y,) = session.run([x]).values()
            np.testing.assert_allclose(y, expected, atol=1e-5)
        session.reset_state()
    assert opulate.verify(data, model, [x]).ok


@needs_device
@pytest.mark.parametrize("name", list(STREAMS)[1:4])
def test_a_device_starts_from_zeros_and_feeds_the_state_back(name):
    data = STREAMS[name]()
    model = converted(data)
    carried = [np.zeros(x.shape, x.dtype) for x in model.inputs[1:]]
    for x, expected in on_litert(data, 3):
        y, *carried = run_on_device(model, [x, *carried])
        np.testing.assert_allclose(y, expected, atol=1e-5)


def test_a_caller_may_hold_the_state_instead():
    session = opulate.Session(converted(STREAMS["float ring"]()), "numpy")
    (x_name, ring), (y_name, next_ring) = session.inputs, session.output_names
    assert (ring, next_ring) == ("carried_in/ring", "carried_out/ring")
    assert session.run({x_name: [[1.0]]}, outputs=[next_ring])[next_ring].tolist() == [[0, 1]]
    results = session.run({x_name: [[9.0]], ring: [[7.0, 8.0]]})
    assert [results[name].tolist() for name in (y_name, next_ring)] == [[[7, 8, 9]], [[8, 9]]]
    with pytest.raises(opulate.InputError):
        session.run([np.zeros(5)])
    assert session.state[ring].tolist() == [[0, 1]]


def test_state_that_grows_or_has_no_start_is_refused():
    graph, first = with_variables(ring=const(floats(1, 2)))
    old = graph.add("READ_VARIABLE", handle(graph, "ring"), to=out())
    assign(graph, "ring", graph.add("CONCATENATION", old, fed(floats(1, 1)), axis=1))
    with pytest.raises(opulate.ConversionError, match=r"'ring' starts with the shape \[1, 2\]"):
        opulate.convert(graph.to_bytes(first))
    with pytest.raises(opulate.ConversionError, match="'ring' has no constant first value"):
        opulate.convert(graph.to_bytes(Graph()))
