import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opulate
from opulate import InputError, KernelError, LimitError, Limits, Session, UnsupportedError

WEIGHT = np.random.default_rng(0).normal(size=(5, 1, 1, 3)).astype(np.float32)


@pytest.fixture(params=["numpy", "jit"])
def backend(request):
    return request.param


def pointwise(shape=(1, 4, 6, 3)):
    builder = opulate.Builder()
    mixed = builder.add("Conv2DFusion", builder.input("x", shape), WEIGHT, name="mixed")
    return builder.finish(
        y=builder.add("Sqrt", builder.add("Abs", mixed, name="size"), name="root")
    )


def by_hand(x):
    return np.sqrt(np.abs(x @ WEIGHT[:, 0, 0].T))


def image(*shape, seed=0):
    return np.random.default_rng(seed).random(shape or (1, 4, 6, 3), np.float32)


def assert_right(result, x):
    np.testing.assert_allclose(result["y"] ** 2, by_hand(x) ** 2, atol=1e-5)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        lambda x: x.tolist(),
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=2)[:, :, ::2],
        lambda x: np.frombuffer(x.tobytes(), np.float32).reshape(x.shape),
    ],
)
def test_inputs_are_accepted_in_any_form(form, backend):
    assert_right(Session(pointwise(), backend).run({"x": form(image())}), image())


@pytest.mark.parametrize(
    ("feeds", "words"),
    [
        (
            {"x": image(1, 3, 4, 6)},
            r"'x': expected float32 of shape \(1, 4, 6, 3\).*NCHW given for",
        ),
        ({"x": image(4, 6, 3)}, "lacks the batch axis"),
        ({"z": image()}, "'x' is missing, there is no input 'z'; the model takes 'x' float32"),
        ([image(), image()], "expected 1 inputs, found 2"),
        ([image() + 1j], "imaginary part"),
        ([image().astype(np.float64) * 1e300], "does not fit"),
        (["text"], "found 'text'"),
        (None, "expected a dict or a list"),
    ],
)
def test_a_wrong_input_is_told_what_is_expected(feeds, words):
    with pytest.raises(InputError, match=words):
        Session(pointwise(), "numpy").run(feeds)


def test_int64_is_taken_only_if_it_fits():
    builder = opulate.Builder()
    session = Session(builder.finish(y=builder.add("Neg", builder.input("x", (1,), np.int32))))
    assert session.run([np.array([2**31 - 1])])["y"].tolist() == [1 - 2**31]
    with pytest.raises(InputError, match="2147483648, which does not fit"):
        session.run([np.array([2**31])])


def test_results_belong_to_the_caller(backend):
    builder = opulate.Builder()
    x = builder.input("x", (2,))
    doubled, fixed = builder.add("AddFusion", x, x), opulate.Tensor.constant([7.0])
    session, given = Session(builder.finish(doubled, doubled, x, fixed), backend), np.ones(2, "f")
    first = list(session.run([given]).values())
    for array in first:
        array += 1
    second = session.run([given]).values()
    assert [a.tolist() for a in first] == [[3, 3], [3, 3], [2, 2], [8]]
    assert [a.tolist() for a in second] == [[2, 2], [2, 2], [1, 1], [7]]


def test_later_edits_do_not_reach_a_session(backend):
    model = pointwise((-1, 4, 6, 3))
    session = Session(model, backend)
    model.nodes[0].inputs[1].data = WEIGHT * 0
    assert_right(session.run([image()]), image())


def test_any_shape_runs_and_old_plans_are_dropped(backend):
    session = Session(pointwise((-1, -1, -1, 3)), backend, limits=Limits(max_plans=2))
    tracemalloc.start()
    try:
        for height in [*range(200, 220), 200]:
            assert_right(session.run([x := image(1, height, 100, 3)]), x)
        arenas = [t for t in tracemalloc.take_snapshot().traces if t.size > 2 * x.nbytes]
    finally:
        tracemalloc.stop()
    assert len(arenas) in ((1, 2) if backend == "numpy" else (0,))  # which uses the caller's arrays
    assert session.run([image(0, 4, 6, 3)])["y"].shape == (0, 4, 6, 5)


def test_a_large_batch_is_run_a_sample_at_a_time(backend):
    x = image(3, 150, 150, 3)
    session = Session(pointwise(x.shape), backend)
    assert_right(session.run([x]), x)
    assert {len(step.spans) for step in session.profile([x], runs=1)} == {3}


def test_large_arrays_are_used_where_they_are_and_left_as_they_were(backend):
    builder, shape = opulate.Builder(), (1, 300, 400)
    a, b = builder.input("a", shape), builder.input("b", shape)
    total = builder.add("AddFusion", a, builder.add("Reshape", b, [300, 400]))
    turned, flat = builder.add("Transpose", total, [0, 2, 1]), builder.add("Reshape", a, [-1])
    session, runs = Session(builder.finish(total, turned, flat), backend), []
    for seed, layout in enumerate([np.asarray, np.asfortranarray, np.asarray]):
        feeds = [layout(image(*shape, seed=seed + n)) for n in (0, 10)]
        runs.append(session.run(feeds))
        session.profile([x * 0 for x in feeds], runs=1)
        np.testing.assert_array_equal(feeds[1], image(*shape, seed=seed + 10))
    for seed, results in enumerate(runs):
        p, q = (image(*shape, seed=seed + n) for n in (0, 10))
        for got, wanted in zip(results.values(), [p + q, (p + q).mT, p.ravel()], strict=True):
            np.testing.assert_array_equal(got, wanted)


def test_shapes_may_depend_on_values_in_the_middle(backend):
    builder = opulate.Builder()
    values, _ = builder.add_multi("Unique", builder.input("x", (6,)), outputs=2)
    session = Session(builder.finish(y=builder.add("MulFusion", values, 2.0)), backend)
    for count in range(1, 7):
        assert session.run([np.arange(6) % count])["y"].tolist() == list(range(0, 2 * count, 2))


def test_many_threads_share_a_session(backend):
    session = Session(pointwise((1, -1, 64, 3)), backend, threads=2)
    inputs = [image(1, 60 + seed % 3, 64, 3, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for x, result in zip(inputs, pool.map(lambda x: session.run([x]), inputs), strict=True):
            assert_right(result, x)


def test_a_session_pickles(backend):
    twin = pickle.loads(pickle.dumps(Session(pointwise(), backend, threads=3)))
    assert (twin.backend, twin.threads) == (backend, 3)
    assert_right(twin.run([image()]), image())


def test_intermediates_can_be_asked_for_even_if_fused(backend):
    session = Session(pointwise(), backend)
    result = session.run([image()], outputs=["size", "y"])
    np.testing.assert_allclose(result["size"], by_hand(image()) ** 2, atol=1e-5)
    with pytest.raises(InputError, match="did you mean 'mixed'"):
        session.run([image()], outputs=["mixd"])


def test_tensors_go_by_the_names_that_the_model_gives_them():
    builder = opulate.Builder()
    negated = builder.add("Neg", builder.input("x", (1,)))
    doubled = builder.add("AddFusion", negated, negated)
    size, square = builder.add("Abs", doubled), builder.add("Square", doubled)
    model = builder.finish(size, square, square)
    negated.name, doubled.name, size.name, square.name = "output_0", "y_2", "", "y"
    session = Session(model, "numpy")
    results = session.run([[3]], outputs=list(model.tensors_by_name()))
    assert {key: value.item() for key, value in results.items()} == {
        "output_0": 6, "y": 36, "y_2": 36, "x": 3, "output_0_": -3, "y_2_": -6,
    }  # fmt: skip
    with pytest.raises(InputError, match="no tensor 'tensor_0'"):
        session.run([[3]], outputs=["tensor_0"])


def test_a_callback_sees_every_node_and_may_replace_results(backend):
    seen = []

    def on_node(node, outputs):
        seen.append(node.name)
        return [np.full_like(outputs[0], -9)] if node.name == "mixed" else None

    assert (Session(pointwise(), backend).run([image()], on_node=on_node)["y"] == 3).all()
    assert seen == ["mixed", "size", "root"]


def test_the_first_nan_is_traced_to_its_node(backend):
    builder = opulate.Builder()
    root = builder.add("Sqrt", builder.input("x", (3,)), name="root")
    session = Session(builder.finish(builder.add("Neg", root)), backend)
    with pytest.raises(KernelError, match=r"'root' \(Sqrt\).*NaN at \[1\]"):
        session.run([[1, -1, 4]], check_finite=True)
    with pytest.raises(InputError, match=r"input 'x' has infinity at \[2\]"):
        session.run([[1, 1, np.inf]], check_finite=True)


def test_every_operator_without_a_kernel_is_listed():
    builder = opulate.Builder()
    y = builder.add("Custom:Second", builder.add("Custom:First", builder.input("x", (1,))))
    with pytest.raises(UnsupportedError, match=r"Custom:First.*Custom:Second.*no plugin"):
        Session(builder.finish(y))


def test_buffers_are_reused_once_their_tensor_is_dead(backend):
    builder = opulate.Builder()
    y = builder.input("x", (100, 250))
    for _ in range(40):
        y = builder.add("Transpose", y, [1, 0])
    model, x = builder.finish(y=y), image(100, 250)
    session = Session(model, backend, limits=Limits(max_memory_bytes=int(2.1 * x.nbytes)))
    np.testing.assert_array_equal(session.run([x])["y"], x)
    with pytest.raises(LimitError, match="max_memory_bytes"):
        Session(model, backend, limits=Limits(max_memory_bytes=int(1.9 * x.nbytes)))


@pytest.mark.parametrize("seed", range(12))
def test_fusion_and_the_memory_plan_keep_a_tangled_graph_right(seed, backend):
    random, builder = np.random.default_rng(seed), opulate.Builder()
    x = image(1, 5, 5, 3, seed=seed)
    values = [(builder.input("x", x.shape), x)]
    for _ in range(25):
        (a, p), (b, q) = (values[-min(len(values), random.geometric(0.5))] for _ in "ab")
        match random.integers(5):
            case 0:
                values.append((builder.add("SubFusion", a, b), p - q))
            case 1:
                values.append((builder.add("Activation", a, activation_type="TANH"), np.tanh(p)))
            case 2:
                values.append((builder.add("Reshape", a, list(x.shape)), p))
            case 3:
                values.append(
                    (builder.add("Conv2DFusion", a, WEIGHT[:3] / 2), p @ WEIGHT[:3, 0, 0].T / 2)
                )
            case _:
                pooled = builder.add(
                    "MaxPoolFusion", a, kernel_size=[2, 1], strides=1, pad=[1, 0, 0, 0]
                )
                values.append((pooled, np.maximum(p, p[:, [0, 0, 1, 2, 3]])))
    kept = [values[-1], values[random.integers(len(values) - 1)]]
    results = Session(builder.finish(*(tensor for tensor, _ in kept)), backend).run([x])
    for got, (_, wanted) in zip(results.values(), kept, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"backend": "gpu"}, "no backend 'gpu'; choose from auto"), ({"threads": 0}, "from 1 to")],
)
def test_bad_options_are_refused(arguments, words):
    with pytest.raises(InputError, match=words):
        Session(pointwise(), **arguments)
