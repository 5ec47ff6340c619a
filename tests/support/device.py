"""The official runtime as an oracle, where `OPULATE_OFFICIAL_PYTHON` names one."""

import atexit
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from opulate.converter.device.official import DeviceError as DeviceError
from opulate.converter.device.official import OfficialRuntime

PYTHON = os.environ.get("OPULATE_OFFICIAL_PYTHON")

needs_device = pytest.mark.skipif(not PYTHON, reason="OPULATE_OFFICIAL_PYTHON is not set")


@functools.cache
def _runtime():
    runtime = OfficialRuntime(PYTHON, seconds=10)
    atexit.register(runtime.close)
    return runtime


def run_on_device(model, inputs, threads=1):
    """The outputs of `model` for the arrays `inputs`, as a list."""
    return _runtime().run(model, list(map(np.asarray, inputs)), threads)


IN_TURN = """
import sys, numpy as np, mindspore_lite as lite
folder, count, threads, precision = sys.argv[1:]
context, model = lite.Context(), lite.Model()
context.target = ["cpu"]
context.cpu.thread_num, context.cpu.precision_mode = int(threads), precision
model.build_from_file(folder + "/model.ms", lite.ModelType.MINDIR_LITE, context)
for run in range(int(count)):
    given = list(np.load("%s/in%d.npz" % (folder, run)).values())
    if [list(x.shape) for x in given] != [list(x.shape) for x in model.get_inputs()]:
        model.resize(model.get_inputs(), [list(x.shape) for x in given])
    inputs = model.get_inputs()
    for tensor, value in zip(inputs, given):
        tensor.set_data_from_numpy(value)
    outputs = [y.get_data_to_numpy() for y in model.predict(inputs)]
    np.savez("%s/out%d.npz" % (folder, run), *outputs)
"""


def run_in_turn(model, runs, *, python=PYTHON, threads=1, float16=False):
    """The outputs for each list of inputs in `runs`, all from one load of `model`."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.ms"))
        for index, inputs in enumerate(runs):
            np.savez(Path(folder, f"in{index}.npz"), *inputs)
        settings = str(len(runs)), str(threads), "preferred_fp16" if float16 else "enforce_fp32"
        command = [python, "-c", IN_TURN, folder, *settings]
        try:
            code = subprocess.run(command, capture_output=True, timeout=20).returncode
        except subprocess.TimeoutExpired:
            raise DeviceError("hangs") from None
        if code:
            raise DeviceError("crashes" if code < 0 else "fails")
        return [_arrays(Path(folder, f"out{index}.npz")) for index in range(len(runs))]


def _arrays(path):
    with np.load(path) as arrays:
        return list(arrays.values())
