from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import opulate
from opulate.inputs.arrays import gather_inputs
from opulate.inputs.images import ImageOptions
from support.command import EDGES, EXAMPLES, invoke

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def run(*arguments):
    return invoke("run", *arguments, "--backend", "numpy")


def doubler(shape=(2, 3), output="y"):
    builder = opulate.Builder()
    y = builder.add("MulFusion", builder.input("x", shape), 2.0)
    builder.finish(**{output: y}).save("m.ms")
    return "m.ms"


def two_inputs():
    """difference = a - b; root = sqrt(difference)."""
    builder = opulate.Builder()
    a, b = builder.input("a", (2, 3)), builder.input("b", (2, 3))
    difference = builder.add("SubFusion", a, b, name="difference")
    builder.finish(root=builder.add("Sqrt", difference, name="sqrt")).save("m.ms")
    np.save("a.npy", X * X + 1)
    np.save("b.npy", np.ones((2, 3)))
    return "m.ms"


def result_of(*arguments):
    done = run(*arguments, "-o", "result.npy")
    assert done.code == 0, done.err
    return np.load("result.npy")


def test_every_kind_of_array_file_gives_the_same_result():
    np.save("x.npy", X.astype(">f8"))
    np.savez("named.npz", other=X + 1, x=X)
    np.savez("unnamed.npz", X)
    X.tofile("X.BIN")
    for source in "x.npy", "x=x.npy", "named.npz", "unnamed.npz", "X.BIN":
        np.testing.assert_array_equal(result_of(doubler(), source), 2 * X)


@pytest.mark.parametrize(
    "sources",
    [
        ["a.npy", "b.npy"],
        ["-i", "b=b.npy", "-i", "a=a.npy"],
        ["b.npy", "a=a.npy"],
        ["--inDataFile=a.npy,b.npy"],
    ],
)
def test_inputs_go_by_name_or_by_position(sources):
    np.testing.assert_allclose(result_of(two_inputs(), *sources), X)


def test_the_size_of_a_raw_file_settles_a_dynamic_extent():
    X.tofile("x.bin")
    np.testing.assert_array_equal(result_of(doubler((-1, 3)), "x.bin"), 2 * X)
    assert "--shape x=N,N" in run(doubler((-1, -1)), "x.bin").error
    assert result_of("m.ms", "x.bin", "--shape", "x=3x2").shape == (3, 2)


def test_random_inputs_follow_the_seed():
    first, again, other = (result_of(doubler(), "--seed", seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert (first != other).all()


def test_the_summary_has_the_figures_of_each_output():
    np.save("x.npy", X)
    summary = run(doubler(), "x.npy", "--json").json["outputs"]["y"]
    assert [summary[key] for key in ("shape", "min", "max", "mean")] == [[2, 3], 0, 10, 5]
    last_line = run("m.ms", "x.npy").out.splitlines()[-1]
    assert " ".join(last_line.split()) == "output y float32[2, 3] 0 10 5 0 2 4 6 8 10"


def test_intermediate_tensors():
    sources = two_inputs(), "a.npy", "b.npy"
    np.testing.assert_array_equal(result_of(*sources, "-t", "difference"), X * X)
    run(*sources, "--all-tensors", "-o", "all.npz")
    assert list(np.load("all.npz")) == ["difference", "root"]
    assert "did you mean 'difference'" in run(*sources, "-t", "diference").error
    assert (
        "holds one output, but there are 2" in run(*sources, "--all-tensors", "-o", "a.bin").error
    )


def test_all_tensors_leaves_out_the_choice_of_a_branch():
    x, bound, y, inner, result = map(opulate.Tensor, ["x", "bound", "y", "inner", "result"])
    bind = opulate.Node("PartialFusion", [x], [bound], {"sub_graph_index": 1})
    call = opulate.Node("Call", [bound], [y], {"is_tail_call": False})
    model = opulate.Model([x], [y], [bind, call])
    body = [opulate.Node("Neg", [inner], [result])]
    model.subgraphs.append(opulate.Subgraph("body", [inner], [result], body))
    model.save("m.ms")
    assert list(run("m.ms", "--all-tensors", "--json").json["outputs"]) == ["y"]


def test_check_finite_names_the_node():
    sources = two_inputs(), "b.npy", "a.npy"
    assert "5 NaN or infinite values" in run(*sources).out
    assert run(*sources, "--json").json["outputs"]["root"]["not_finite"] == 5
    assert "node 'sqrt' (Sqrt)" in run(*sources, "--check-finite").error


def test_a_name_stays_plain_in_the_terminal_and_in_file_names():
    model = doubler(output="../[bold]\x1b[2Jy")
    done = run(model, "-o", "results")
    assert r"../[bold]\x1b[2Jy" in done.out and "\x1b" not in done.out
    assert sorted(map(str, Path().rglob("*.npy"))) == [str(Path("results/bold_2Jy.npy"))]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x1c\0\0\0TFL3" + bytes(32), "a TFLite model"),
        (b"\x08\x08\x12\x04test", "an ONNX model"),
        (EDGES.read_bytes()[:200], "damaged or cut short"),
    ],
)
@pytest.mark.parametrize("command", ["run", "inspect", "bench", "profile", "dump"])
def test_a_file_that_is_no_model_is_named_as_what_it_is(command, contents, message):
    Path("bad.ms").write_bytes(contents)
    error = invoke(command, "bad.ms").error
    assert "bad.ms: " in error and message in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nchw.npy"], "looks like NCHW given for NHWC"),
        (["short.bin"], "expected 288 bytes, found 24"),
        (["pickled.npy"], "allow_pickle"),
        (["absent.npy"], "absent.npy: cannot read it"),
        (["z=nchw.npy"], "there is no input 'z'"),
        (["nchw.npy", "nchw.npy"], "one file too many"),
        (["broken.png"], "cannot read it as an image"),
        (["--shape", "x=1,2"], "expected a shape of rank 4"),
        (["--shape", "big"], "expected a shape such as"),
        (["--shape", "99999,99999,99999,3"], "over the limit"),
        (["--mean", "grey"], "expected numbers"),
        (["--threads", "0"], "threads must be"),
        (["-o", "y.pdf"], "expected .npz"),
        (["-o", "absent/y.npy"], "cannot write it"),
    ],
)
def test_bad_input_gets_one_line(arguments, message):
    np.save("nchw.npy", np.zeros((1, 3, 4, 6)))
    np.save("pickled.npy", np.array([{}]))
    X.tofile("short.bin")
    Path("broken.png").write_bytes(b"\x89PNG")
    assert message in run(doubler((1, 4, 6, 3)), *arguments).error


def test_images_are_resized_normalised_and_laid_out():
    Image.new("RGB", (50, 30), (10, 20, 30)).save("photo.PNG")
    plain = result_of(doubler((1, 4, 6, 3)), "photo.PNG")
    np.testing.assert_array_equal(plain, np.broadcast_to([20, 40, 60], (1, 4, 6, 3)))

    options = "--channel-order", "BGR", "--mean", "10,0,5", "--scale", "1/10"
    planes = result_of(doubler((1, 3, 4, 6)), "photo.PNG", *options)
    np.testing.assert_allclose(planes[0, :, 2, 5], [4, 4, 1], rtol=1e-6)

    ambiguous = result_of(doubler((1, 3, 3, 3)), "photo.PNG", "--layout", "nchw")
    np.testing.assert_array_equal(ambiguous[0, :, 0, 0], [20, 40, 60])


GREYS = np.array([[0, 0.2], [0.6, 1]])


def pixels_of(name, channels=1):
    return result_of(doubler((1, 2, 2, channels)), name)[0] / 2


@pytest.mark.parametrize("white", [65535, 1000])
def test_a_deep_pgm_keeps_its_greys(white):
    samples = (GREYS * white).round().astype(">u2")
    Path("a.pgm").write_bytes(b"P5 2 2 %d\n" % white + samples.tobytes())
    np.testing.assert_allclose(pixels_of("a.pgm")[..., 0], 255 * GREYS, atol=0.01)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [("a.tif", "f4", 1), ("a.tif", "f4", 255), ("a.tif", "i4", 255), ("a.tif", ">u2", 65535),
     ("a.png", "u2", 65535)],
)  # fmt: skip
def test_deep_images_keep_their_greys(name, dtype, white):
    Image.fromarray((GREYS * white).round(3).astype(dtype)).save(name)
    expected = np.dstack([255 * GREYS] * 3 + [np.full((2, 2), 255)])
    np.testing.assert_allclose(pixels_of(name, 4), expected, atol=0.01)


def test_a_deep_image_is_rounded_for_an_input_of_bytes():
    Image.fromarray(np.array([[0.001, 0.5], [0.9, 1]], "f4")).save("a.tif")
    builder = opulate.Builder()
    builder.finish(builder.add("Reshape", builder.input("x", (2, 2), "uint8"), [4])).save("m.ms")
    assert result_of("m.ms", "a.tif").tolist() == [0, 128, 230, 255]


@pytest.mark.parametrize("value", [-3, 1.02, 4000, np.nan])
def test_floats_with_no_known_white_are_refused(value):
    Image.fromarray(np.array([[0, value]], "f4")).save("a.tif")
    assert "black and white are unknown" in run(doubler((1, 2, 2, 1)), "a.tif").error


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("ink", "expected"), [(0, 255 - 255 * GREYS), (255, 255 * GREYS)])
def test_a_drawing_in_the_alpha_channel_shows(mode, channels, ink, expected):
    alpha = (255 * GREYS).round().astype(np.uint8)
    if mode == "P":
        image = Image.frombytes("P", (2, 2), bytes(range(4)))
        image.putpalette([ink] * 12)
        image.save("a.png", transparency=alpha.tobytes())
    else:
        planes = [np.full_like(alpha, ink)] * (len(mode) - 1)
        Image.fromarray(np.dstack([*planes, alpha])).save("a.png")
    np.testing.assert_allclose(pixels_of("a.png", channels), np.dstack([expected] * channels))
    np.testing.assert_array_equal(pixels_of("a.png", 4)[..., 3], alpha)


@pytest.mark.parametrize("options", [[], ["--top", 1], ["--mean", 127.5]])
@pytest.mark.parametrize("source", ["in", "in/a.png"])
def test_classifying_must_be_told_the_scale(source, options):
    Path("in").mkdir()
    Image.new("L", (2, 2), 51).save("in/a.png")
    builder = opulate.Builder()
    builder.finish(y=builder.add("Reshape", builder.input("x", (1, 2, 2, 1)), [1, 4])).save("m.ms")
    assert "--scale 1/255" in run("m.ms", source, *options).error
    assert run("m.ms", source, *options, "--scale", 1).code == 0
    np.testing.assert_allclose(result_of("m.ms", "in/a.png", "--scale", "1/255"), [[0.2] * 4], 1e-6)


def test_an_image_is_resized_by_the_method_asked_for():
    Image.frombytes("L", (2, 1), bytes([0, 200])).save("a.png")
    specs = {"x": opulate.TensorSpec((1, 4), np.dtype("float32"))}
    for method, row in ("NEAREST", [0, 0, 200, 200]), ("LINEAR", [0, 50, 150, 200]):
        image = ImageOptions(resize_method=method)
        assert gather_inputs(specs, ["a.png"], image=image)["x"].tolist() == [row]


def test_a_browsers_name_for_a_jpeg():
    Image.new("L", (8, 8), 96).save("a.jfif", "JPEG")
    assert (pixels_of("a.jfif") == 96).all()


def test_the_example_draws_outlines():
    done = run(EDGES, EXAMPLES / "shapes.png", "--show", "-o", "edges.png")
    edges = np.asarray(Image.open("edges.png"))
    assert np.flatnonzero(edges[33, 64:128]).tolist() == [6, 7, 8, 9, 54, 55, 56, 57]
    assert "################" in done.out and "++              ++" in done.out


def test_a_folder_runs_each_file_and_goes_on_after_a_bad_one():
    Path("in").mkdir()
    np.save("in/a.npy", X)
    Path("in/b.bin").write_bytes(b"short")
    (X + 1).tofile("in/c.bin")
    Path("in/notes.md").write_text("no input")
    done = run(doubler(), "in", "-o", "out")
    assert "1 of 3 files failed, first b.bin" in done.error
    np.testing.assert_array_equal(np.load("out/a.npy.npz")["y"], 2 * X)
    np.testing.assert_array_equal(np.load("out/c.bin.npz")["y"], 2 * X + 2)
    assert "from 2 to 12" in done.out


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("labels.txt", "cat\n10 km/h\nBär\n".encode()),
        ("labels.txt", "\r\ncat \r\n\r\n10 km/h\r\nBär\r\n\r\n".encode("utf-8-sig")),
        ("LABELS.TXT", "cat\r10 km/h\rBär".encode("utf-16")),
        ("labels.txt", "0: cat\n2: Bär\n1: 10 km/h".encode()),
        ("labels.txt", "1 cat\n2 10 km/h\n3 Bär".encode()),
        ("labels.txt", "1. cat\n2. 10 km/h\n3. Bär".encode()),
        ("labels.json", '{"2": "10 km/h", "1": "cat", "3": "Bär"}'.encode()),
        ("labels.JSON", '["cat", "10 km/h", "Bär"]'.encode("utf-8-sig")),
        ("labels.json", '{"1": "10 km/h", "0": "cat", "2": "Bär"}'.encode()),
    ],
)
def test_labels_name_the_top_classes(name, contents):
    Path(name).write_bytes(contents)
    np.save("x.npy", [[2, 1, 3]])
    (top,) = run(doubler((1, 3)), "x.npy", "--labels", name, "--json").json["outputs"]["y"]["top"]
    assert [tuple(c.values()) for c in top] == [(2, "Bär", 6), (0, "cat", 4), (1, "10 km/h", 2)]


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        (["猫", "狗", "鸟"], "gbk"),
        (["向日葵", "鸊鷉", "cat"], "gbk"),
        (["café", "crème", "thé"], "cp1252"),
        (["Möwe", "cat", "dog"], "cp1252"),
        (["a", "b", "ö"], "utf-16-le"),
        (["+", "×", "÷"], "utf-8"),
        (["€5", "€10", "±"], "utf-8-sig"),
        (["猫", "狗", "鸟"], "utf-32"),
        (["1 star", "2 stars", "3 stars"], "utf-8"),
        (["1.5 l", "2.5 l", "3.5 kg"], "utf-8"),
    ],
)
def test_labels_come_out_as_they_were_typed(labels, encoding):
    Path("labels.txt").write_bytes("\r\n".join(labels).encode(encoding))
    np.save("x.npy", [[3, 2, 1]])
    arguments = [doubler((1, 3)), "x.npy", "--labels", "labels.txt", "--json"]
    if not encoding.startswith("utf"):
        assert "is not utf-8 text" in run(*arguments).error
        assert "--encoding" in run(*arguments).error
        arguments += ["--encoding", encoding]
    assert [c["label"] for c in run(*arguments).json["outputs"]["y"]["top"][0]] == labels


def test_a_byte_order_mark_counts_for_more_than_the_option():
    Path("labels.txt").write_text("Möwe\nBär\nSäge", "utf-8-sig")
    arguments = doubler((1, 3)), "--labels", "labels.txt", "--encoding"
    assert "Möwe" in run(*arguments, "gbk").out
    assert "expected an encoding" in run(*arguments, "hex").error


def test_an_input_of_strings_keeps_its_blank_lines_and_spaces():
    Path("a.txt").write_bytes(" a b \r\n\r\n猫\u2028\x0c\t\r\n\r\n".encode("utf-8-sig"))
    given = gather_inputs({"x": opulate.TensorSpec((-1,), np.dtype(object))}, ["a.txt"])
    assert given["x"].tolist() == [b" a b ", b"", "猫\u2028\x0c\t".encode(), b""]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("labels.txt", EDGES.read_bytes(), "save it as UTF-8"),
        ("labels.txt", "a\nb\nc".encode("utf-16")[:-1], "truncated"),
        ("labels.txt", b"", "holds no labels"),
        ("labels.json", b'{"0": "a", "1": "b", "3": "c"}', "a number is missing"),
        ("labels.json", b"3", "expected a JSON list"),
    ],
    ids=range(5),
)
def test_a_file_that_holds_no_labels_is_refused(name, contents, message):
    Path(name).write_bytes(contents)
    assert message in run(doubler((1, 3)), "--labels", name).error


def test_labels_that_do_not_match_the_classes_are_refused():
    Path("labels.txt").write_text("cat\ndog")
    assert "each of the 2 labels" in run(doubler((1, 3)), "--labels", "labels.txt").error


def like_the_official_tool(expected, *more, command="run"):
    X.tofile("x.bin")
    Path("y.out").write_bytes(expected)
    doubler((1, 3))
    flags = "--modelFile=m.ms", "--inDataFile=x.bin", "--inputShapes=2,3", "--device=CPU"
    return invoke(command, *flags, "--benchmarkDataFile=y.out", "--backend=numpy", *more)


@pytest.mark.parametrize(
    "expected",
    [
        b"y 2 2 3\n0 2 4 6 8 10 \n",
        b"\xef\xbb\xbf\r\nY 2 2 3\r\n\r\n0 2 4\r\n6.0 8E0\t10\r\n\r\n",
        b"node-name 4 1 1 2 3\n0 2 4 6 8 10",
    ],
)
def test_the_official_tools_expected_outputs(expected):
    assert like_the_official_tool(expected, "--json").json["outputs"]["y"]["error_percent"] == 0


def test_the_threshold_is_a_mean_relative_error_in_per_cent():
    expected = b"y 2 2 3\n0 2 4 6 10 8"  # off by 20 % and by 25 %
    assert "off by 22.5 %" in like_the_official_tool(expected).error
    assert like_the_official_tool(expected, "--accuracyThreshold=23").code == 0


@pytest.mark.parametrize(
    ("expected", "message"),
    [
        (b"", "holds no outputs"),
        (b"0 2 4 6.5 8 10.5", "line 1: expected a name"),
        pytest.param(b"1 " * 300_000 + b"0.5", "line 1: expected a name", id="long"),
        (b"y 2 2 3\n0 2 4", "expected 6 values"),
        (b"y 2 2 3\n0,0 2,0 4,0", "line 2"),
        (b"y 2 3 2\n0 2 4 6 8 10", "the shape [3, 2], not [2, 3]"),
        (b"y 2 2 3\n0 2 4 6 8 nan", "off by inf"),
    ],
)
def test_faulty_expected_outputs(expected, message):
    assert message in like_the_official_tool(expected).error


@pytest.mark.parametrize("name", ["y.txt", "y.npz", "y.npy"])
@pytest.mark.parametrize("output", ["a b", "stray \udcfe"], ids=["space", "stray byte"])
def test_saved_outputs_serve_as_expected_ones(name, output):
    run(doubler(output=output), "-o", name)
    assert run("m.ms", "--expect", name, "--threshold", 0).code == 0
    assert "over the threshold" in run("m.ms", "--expect", name, "--seed", 1).error


def test_the_official_flag_for_float16_rounds():
    np.save("x.npy", x := X + np.float32(0.1))
    found = result_of(doubler(), "x.npy", "--enableFp16=true")
    np.testing.assert_array_equal(found, 2 * x.astype(np.float16))


DOUBLED = b"y 2 2 3\n0 2 4 6 8 10"


@pytest.mark.parametrize("command", ["run", "bench"])
def test_a_line_from_the_official_guide(command):
    flags = """--modelType=MindIR_Lite --benchmarkDataType=FLOAT --loopCount=4 --warmUpLoopCount=1
        --cosineDistanceThreshold=0.99 --accuracyThreshold=3 --cpuBindMode=1 --enableFp16=false
        --timeProfiling=false --perfProfiling=false --perfEvent=CYCLE --numThreads=2 --json"""
    done = like_the_official_tool(DOUBLED, *flags.split(), command=command)
    timing = done.json.get("timing", done.json)
    assert (timing["runs"], timing["warmup"], done.err) == (4, 1, "")
    assert done.json["outputs"]["y"].items() >= {"error_percent": 0, "cosine": 1}.items()


@pytest.mark.parametrize("command", ["run", "bench"])
def test_the_cosine_threshold(command):
    def with_least(cosine):
        flags = "--accuracyThreshold=99", f"--cosineDistanceThreshold={cosine}", "--loopCount=1"
        return like_the_official_tool(b"y 2 2 3\n0 2 4 6 10 8", *flags, command=command)

    assert "mean cosine is 0.9818182, under" in with_least(0.99).error  # 216 / 220
    assert with_least(0.98).code == with_least(-1.1).code == 0


@pytest.mark.parametrize("command", ["run", "bench"])
@pytest.mark.parametrize(
    ("flag", "code", "words"),
    [
        ("--timeProfiling=true", 0, "MulFusion"),
        ("--enableParallel=true", 0, "no effect: opulate runs one node at a time"),
        ("--device=GPU", 2, "opulate runs on the CPU"),
        ("--decryptKey=0123", 2, "--decryptKey is not supported"),
    ],
)
def test_other_flags_of_the_official_tool(command, flag, code, words):
    done = like_the_official_tool(DOUBLED, flag, "--loopCount=1", command=command)
    assert done.code == code and words in done.out + done.err
