"""Convert an ONNX model that needs the plugin, run it, add to it, and export it again.

    pip install ./examples/plugin
    python examples/plugin/demo.py

Nothing here imports the plugin: opulate finds it by its entry point.
"""

import os

import numpy as np
import onnx.parser

import opulate

LOUDNESS = """
<ir_version: 8, opset_import: ["": 17, "com.example": 1]>
loudness (float[1, 12] signal) => (float[1, 5] peaks) {
    frames = com.example.Frame <length = 4, hop = 2> (signal)
    magnitudes = Abs (frames)
    peaks = ReduceMax <axes = [2], keepdims = 0> (magnitudes)
}
"""


def main() -> None:
    signal = np.array([[0, 1, 0, -1, 0, 5, 0, -2, 0, 1, 0, -1]], np.float32)
    source = onnx.parser.parse_model(LOUDNESS).SerializeToString()
    converted = opulate.convert(source, allow_custom=True)  # a device needs its own Frame kernel
    model = opulate.load(converted.to_bytes())
    print("operators:", *(node.op for node in model.nodes))

    peaks = opulate.Session(model).run([signal])["peaks"]
    print("peaks:", *peaks[0])
    np.testing.assert_array_equal(peaks, [[1, 5, 5, 2, 1]])

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # which onnxruntime reads on import
    import onnxruntime

    exported = onnxruntime.InferenceSession(opulate.to_onnx(model).SerializeToString())
    np.testing.assert_array_equal(exported.run(None, {"signal": signal})[0], peaks)
    print("onnxruntime agrees on the exported model")

    builder = opulate.Builder.from_model(model)
    longer = builder.finish(shaped=builder.add("Custom:Snake", model.outputs[0], alpha=2))
    shaped = opulate.Session(longer).run([signal])["shaped"]
    np.testing.assert_allclose(shaped, peaks + np.sin(2 * peaks) ** 2 / 2, rtol=1e-5)
    print("for a device:", *(node.op for node in opulate.fix(longer).nodes))


if __name__ == "__main__":
    main()
