"""Runs .ms files on `mindspore_lite`, under that package's own Python, which may be as old as 3.7.

It answers with the package's version. Then each line of input has a number of threads, a precision,
and a folder with `model.ms` and `inputs.npz`. A forked process writes `outputs.npz` and `log`
there, and the answer is its status.
"""

from __future__ import annotations

import importlib
import os
import signal
import sys
from pathlib import Path
from typing import Any


def _run(lite: Any, folder: Path, threads: int, float16: bool) -> None:
    import numpy as np

    context, model = lite.Context(), lite.Model()
    is_early = hasattr(context, "append_device_info")  # the interface before 2.0
    if is_early:
        options = {"enable_fp16": True} if float16 else {}
        context.append_device_info(lite.CPUDeviceInfo(**options))
    else:
        context.target = ["cpu"]
        context.cpu.thread_num = threads
        if float16:
            context.cpu.precision_mode = "preferred_fp16"
    model.build_from_file(str(folder / "model.ms"), lite.ModelType.MINDIR_LITE, context)
    given = list(np.load(folder / "inputs.npz").values())
    shapes = [list(value.shape) for value in given]
    if shapes != [list(x.get_shape() if is_early else x.shape) for x in model.get_inputs()]:
        model.resize(model.get_inputs(), shapes)
    inputs = model.get_inputs()
    for position, tensor in enumerate(inputs):
        tensor.set_data_from_numpy(given[position])
    if is_early:
        outputs = model.get_outputs()
        model.predict(inputs, outputs)
    else:
        outputs = model.predict(inputs)
    np.savez(folder / "outputs.npz", *[y.get_data_to_numpy() for y in outputs])


def _serve(seconds: int) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the runtime prints stays out of the replies
    lite = importlib.import_module("mindspore_lite")
    print("reply:", getattr(lite, "__version__", "of unknown version"), file=replies, flush=True)
    for line in sys.stdin:
        threads, precision, folder = line.split()
        if os.fork() == 0:
            log = os.open(Path(folder, "log"), os.O_WRONLY | os.O_CREAT)
            os.dup2(log, 1)
            os.dup2(log, 2)
            signal.alarm(seconds)
            try:
                _run(lite, Path(folder), int(threads), precision == "float16")
            except Exception as error:
                print("ERROR]", error, flush=True)
                os._exit(1)
            os._exit(0)
        status = os.wait()[1]
        code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        print("reply:", code, file=replies, flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
