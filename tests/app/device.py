"""What kits.js computes with: MindSpore Lite if there is one, or else opulate."""

import base64
import json
import os
import sys

import numpy as np

import opulate
from opulate.converter.device.official import OfficialRuntime

request = json.load(sys.stdin)
data = base64.b64decode(request["file"])
model = opulate.load(data)
if request["inputs"] is None:
    print(json.dumps([{"shape": x.shape, "width": x.dtype.itemsize} for x in model.inputs]))
    sys.exit()
feeds = [
    np.frombuffer(base64.b64decode(given["data"]), x.dtype).reshape(given["shape"])
    for x, given in zip(model.inputs, request["inputs"], strict=True)
]
if python := os.environ.get("OPULATE_OFFICIAL_PYTHON"):
    with OfficialRuntime(python) as runtime:
        float16 = request["precisionMode"] == "preferred_fp16"
        outputs = runtime.run(data, feeds, request["threadNum"], float16)
else:
    for x, value in zip(model.inputs, feeds, strict=True):
        x.shape = value.shape
    outputs = opulate.Session(model, "numpy").run(feeds).values()
encoded = ((y, base64.b64encode(y.tobytes()).decode()) for y in outputs)
print(json.dumps([{"shape": y.shape, "width": y.itemsize, "data": text} for y, text in encoded]))
