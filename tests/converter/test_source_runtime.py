"""onnxruntime, as the yardstick of a conversion, is exact on every CPU and reports to nobody."""

import os
import subprocess
import sys

import numpy as np
import pytest

from opulate.converter.sources.onnx_unsigned import with_unsigned_weights
from opulate.converter.sources.running import run_source
from support.onnx_text import integers, model_of

onnx = pytest.importorskip("onnx")

BRANCH = "g () => (int32[3, 8] {0}) {{ {0} = MatMulInteger(x, w) }}"
CHOICE = f"y = If(c) <then_branch = {BRANCH.format('a')}, else_branch = {BRANCH.format('b')}>"


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize(
    ("text", "dtype", "zero", "rewritten"),
    [
        ("y = MatMulInteger(x, w)", np.uint8, 0, True),
        ('y = MatMulInteger(x, w, "", z)', np.uint8, -3, True),
        ("v = Identity(w) y = MatMulInteger(x, v)", np.uint8, 0, True),
        (CHOICE, np.uint8, 0, True),
        ("y = MatMulInteger(x, w)", np.int8, 0, False),
    ],
)
def test_integer_products_do_not_saturate(text, dtype, zero, rewritten, optimized):
    """Two such products pass 2¹⁵, which shows under `qemu-x86_64 -cpu Haswell`."""
    x, w = integers(200, 256, 3, 64, dtype=dtype), integers(100, 128, 64, 8, dtype=np.int8)
    model = model_of(text, x=x, w=w, z=np.int8(zero), c=np.array(True))
    source = model.SerializeToString()
    found = run_source(source, [x], optimized=optimized)["y"]
    np.testing.assert_array_equal(found, x.astype(int) @ (w.astype(int) - zero))
    assert (b"unsigned" in with_unsigned_weights(source)) == rewritten


def test_a_product_that_the_optimiser_fuses_does_not_saturate():
    x, w = integers(200, 256, 3, 64, dtype=np.uint8), integers(100, 128, 64, 8, dtype=np.int8)
    text = """a = DequantizeLinear(x, one, u) b = DequantizeLinear(w, one, z) p = MatMul(a, b)
        y = QuantizeLinear(p, s, u)"""
    model = model_of(text, x=x, w=w, one=1.0, s=8192.0, u=np.uint8(0), z=np.int8(0))
    found = run_source(model.SerializeToString(), [x], optimized=True)["y"]
    np.testing.assert_array_equal(found, np.rint(x.astype(int) @ w.astype(int) / 8192))


def test_telemetry_is_off_before_onnxruntime_is_imported(tmp_path):
    """A stand-in of that name says what it finds."""
    model = model_of("y = Neg(x)", x=[1.0])
    onnx.save(model, tmp_path / "net.onnx")
    (tmp_path / "onnxruntime.py").write_text(
        "import os\nprint(os.environ.get('ORT_DISABLE_TELEMETRY'))\nraise ImportError"
    )
    script = "import opulate; opulate.verify('net.onnx', opulate.convert('net.onnx'))"
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    child = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert child.stdout.split() == ["1"], child.stderr
