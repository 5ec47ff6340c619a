"""`opulate app` and `opulate kernel`. The code that they write is run where its tools are found."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opulate
from support.command import EXAMPLES, invoke

HERE = Path(__file__).parent
RAW = Path("entry/src/main/resources/rawfile/opulate")
LABELS = ['red */ "; process.exit(3); //', "green\u2028${x} 绿 ??/", "blue\\"]
PLUGIN = ["--plugin", EXAMPLES / "plugin/opulate_frame.py"]

needs_node = pytest.mark.skipif(not shutil.which("tsc"), reason="needs Node and TypeScript")
needs_device = pytest.mark.skipif("OPULATE_DEVICE_CC" not in os.environ, reason="needs a runtime")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def classifier(*options):
    """Scores each colour by its mean, from 0 to 1."""
    builder = opulate.Builder()
    x = builder.input("pixel values", (1, 3, 4, 6))
    model = builder.finish(**{"class": builder.add("ReduceFusion", x, [2, 3], mode="ReduceMean")})
    model.labels = LABELS
    model.save("net.ms")
    return invoke("app", "net.ms", "-o", "entry", "--scale", "1/255", "--json", *options).json


def summing(*options, skips=1):
    """The sum of all that it has been given, from a cache; and the number of runs, from state."""
    builder = opulate.Builder()
    x, past = builder.input("x", (1, -1)), builder.input("past", (1, -1))
    runs = builder.input("carried_in/runs", (1,)) + 1
    present = builder.add("Concat", past, x, axis=1)
    used = builder.add("SliceFusion", present, [0, skips], [-1, -1], axes=[0, 1])
    total = builder.add("ReduceFusion", used, [1], mode="ReduceSum")
    outputs = {"present": present, "total": total, "carried_out/runs": runs, "count": runs * 2}
    builder.finish(**outputs).save("net.ms")
    return invoke("app", "net.ms", "-o", "entry", "--json", *options).json


def under_node(script):
    for file in Path("entry/src/main/ets/opulate").glob("*.ets"):
        shutil.copy(file, f"entry/{file.stem}.ts")
    options = {"strict": True, "target": "es2021", "module": "commonjs", "skipLibCheck": True}
    if sdk := os.environ.get("OPULATE_OPENHARMONY_SDK"):
        places = [f"{sdk}/{folder}/*.d.ts" for folder in ("kits", "api")]
        options |= {"baseUrl": ".", "paths": {"*": places}}
    options["noImplicitAny"] = bool(sdk)  # without it, the kits have no types
    Path("entry/tsconfig.json").write_text(json.dumps({"compilerOptions": options}))
    checked = subprocess.run([shutil.which("tsc"), "-p", "entry"], capture_output=True, text=True)
    assert [line for line in checked.stdout.splitlines() if sdk or "TS2307" not in line] == []
    whole = f"""
        const kits = require({json.dumps(str(HERE / "kits.js"))});
        require("./NetModel").NetModel.load(kits.resources)
            .then(async (net) => {{ {script} }})
            .then((found) => console.log(JSON.stringify(found)));
    """
    environment = os.environ | {"PYTHON": sys.executable}
    return json.loads(subprocess.check_output(["node", "-e", whole], cwd="entry", env=environment))


def on_device(*sources, arguments=()):
    subprocess.run([os.environ["OPULATE_DEVICE_CC"], "program", *sources], check=True)
    return subprocess.run(["./program", *arguments], capture_output=True, text=True).stdout


def in_c(body):
    Path("main.c").write_text(f"""
        #include <stdio.h>
        #include "entry/src/main/cpp/opulate/net_model.h"
        static char file[1 << 16], test[1 << 16];
        static void say(const char *error) {{ puts(error ? error : "ok"); }}
        int main(void) {{
            size_t size = fread(file, 1, sizeof file, fopen("{RAW}/net.ms", "rb"));
            size_t test_size = fread(test, 1, sizeof test, fopen("{RAW}/net.test", "rb"));
            OpulateRunner *net = opulate_load(&net_spec, file, size);
            {body}
            opulate_free(net);
            puts("freed");
        }}
    """)
    *lines, last, _ = on_device("main.c", *Path("entry/src/main/cpp/opulate").glob("*.c")).split(
        "\n"
    )
    assert last == "freed"
    return lines


def test_the_raw_file_takes_rgba_bytes():
    assert len(classifier()["files"]) == 4
    pixels = np.random.default_rng(0).integers(0, 256, (1, 4, 6, 4), np.uint8)
    found = opulate.Session(RAW / "net.ms").run([pixels])["class"]
    np.testing.assert_allclose(found, pixels.mean((1, 2))[:, :3] / 255, rtol=1e-5)


def test_float16_is_enabled_only_where_real_inputs_show_it_safe():
    picture = ["-i", EXAMPLES / "shapes.png"]
    assert classifier(*picture)["float16"]
    assert not classifier()["float16"] and not classifier(*picture, "--no-float16")["float16"]
    assert not classifier(*picture, "--scale", "1000")["float16"]


def test_a_cache_whose_first_entry_counts_is_left_to_the_app():
    summing(skips=0)
    assert "past: opulate.Input" in Path("entry/src/main/ets/opulate/NetModel.ets").read_text()
    summing(skips=1)
    assert "past" not in Path("entry/src/main/ets/opulate/NetModel.ets").read_text()


@pytest.mark.slow
@needs_node
def test_arkts_classifies_a_picture():
    classifier()
    best, passed, spoilt = under_node("""
        const bgra = new Uint8Array(8 * 12 * 4).map((_, i) => [51, 255, 102, 255][i % 4]);
        const picture = await kits.createPixelMap(bgra.buffer, { size: { height: 8, width: 12 } });
        const found = [await net.classify(picture), await net.selfTest()];
        const read = kits.resources.getRawFileContent;
        kits.resources.getRawFileContent = async (name) => (await read(name)).fill(0, 0, 8);
        return [...found, await net.selfTest()];
    """)
    assert [each["label"] for each in best] == [LABELS[1], LABELS[0], LABELS[2]]
    assert [each["score"] for each in best] == pytest.approx([1, 0.4, 0.2])
    assert passed["passed"] and not spoilt["passed"] and "of class is" in spoilt["message"]


@pytest.mark.slow
@needs_node
def test_arkts_resizes_and_carries_state():
    summing()
    found = under_node("""
        const run = (values, shape = [1, values.length]) =>
            net.run({ x: { data: new Float32Array([9, ...values]).subarray(1), shape } })
                .then((y) => [y.total.data[0], y.count.data[0]], (error) => error.message);
        const calls = [run([1, 2]), run([1], [1, 2]), net.selfTest(), run([4])];
        return Promise.all([...calls, net.reset(), run([5])]);
    """)
    passed = {"passed": True, "message": "as recorded"}
    assert found == [[3, 2], "input x needs 8 bytes, found 4", passed, [7, 4], None, [5, 2]]


@pytest.mark.slow
@needs_device
def test_c_keeps_labels_as_text_and_tests_itself():
    classifier("--language", "c", "-i", EXAMPLES / "shapes.png")
    *lines, spoilt = in_c("""
        for (int i = 0; i < NET_LABELS; i++) puts(net_labels[i]);
        say(opulate_self_test(net, test, test_size));
        test[test_size - 1] ^= 1;
        say(opulate_self_test(net, test, test_size));
    """)
    assert lines == [*LABELS, "ok"] and spoilt.startswith("element 2 of class")


@pytest.mark.slow
@needs_device
def test_c_resizes_and_carries_state():
    summing("--language", "c")
    found = in_c("""
        float x[] = {1, 2};
        OpulateTensor out[NET_OUTPUTS];
        for (int run = 0; run < 4; run++) {
            if (run == 1) say(opulate_self_test(net, test, test_size));
            if (run == 1) say(opulate_run(net, &(OpulateTensor){x, 4, {2, {1, 2}}}, out));
            if (run == 3) opulate_reset(net);
            int count = 2 - run % 2;
            opulate_run(net, &(OpulateTensor){x, 4 * count, {2, {1, count}}}, out);
            printf("%g %g\\n", *(float *)out[NET_OUT_TOTAL].data, *(float *)out[1].data);
        }
    """)
    assert found == ["3 2", "ok", "input x needs 8 bytes", "4 4", "7 6", "1 2"]


def framing():
    with opulate.scoped_registrations():
        opulate.load_plugin(str(PLUGIN[1]))
        builder = opulate.Builder()
        frames = builder.add("Custom:Frame", builder.input("x", (2, 12)) * 2, length=4, hop=3)
        builder.finish(y=builder.add("Custom:Snake", frames)).save("net.ms")
    return invoke("kernel", "net.ms", "-o", "kernels", "--json", *PLUGIN).json


def test_a_skeleton_has_its_attributes_and_vectors_and_is_never_replaced():
    assert not any("snake" in file for file in framing()["files"])
    skeleton = Path("kernels/frame_kernel.cc")
    assert re.findall(r"int64_t (\w+)", skeleton.read_text()) == ["length", "hop"]
    x, y = np.split(np.fromfile("kernels/vectors/frame_0.ms.bin", np.float32), [24])
    assert y.tolist() == [x[12 * i + 3 * j + k] for i, j, k in np.ndindex(2, 3, 4)]
    skeleton.write_text("filled in")
    assert framing()["kept"] == [str(skeleton)] and skeleton.read_text() == "filled in"
    assert "opulate kernel" in invoke("app", "net.ms", "-o", "entry", *PLUGIN).err


@pytest.mark.slow
@needs_device
def test_the_filled_in_example_passes_its_vectors_and_the_skeleton_does_not():
    framing()
    sources, case = (
        ["kernels/kernel_test.cc", "kernels/frame_kernel.cc"],
        "kernels/vectors/frame_0.ms",
    )
    assert on_device(*sources, arguments=[case]) == f"{case}: it does not load\n"
    shutil.copy(EXAMPLES / "plugin/frame_kernel.cc", "kernels")
    assert on_device(*sources, arguments=[case]) == f"{case}: passed\n"
