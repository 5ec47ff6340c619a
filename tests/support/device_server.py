"""Runs under the official package's Python 3.7: one forked run for each folder named on stdin."""

import os
import signal
import sys

import mindspore_lite as lite
import numpy as np

SECONDS = 10


def run(folder):
    context = lite.Context()
    context.target = ["cpu"]
    context.cpu.thread_num = 1
    model = lite.Model()
    model.build_from_file(folder + "/model.ms", lite.ModelType.MINDIR_LITE, context)
    given = list(np.load(folder + "/inputs.npz").values())
    shapes = [list(value.shape) for value in given]
    if shapes != [list(tensor.shape) for tensor in model.get_inputs()]:
        model.resize(model.get_inputs(), shapes)
    inputs = model.get_inputs()
    for position, tensor in enumerate(inputs):
        tensor.set_data_from_numpy(given[position])
    np.savez(folder + "/outputs.npz", *[t.get_data_to_numpy() for t in model.predict(inputs)])


for line in sys.stdin:
    if os.fork() == 0:
        log = os.open(line.strip() + "/log", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        signal.alarm(SECONDS)
        try:
            run(line.strip())
        except Exception as error:
            print("ERROR", error, flush=True)
            os._exit(1)
        os._exit(0)
    print(os.wait()[1], flush=True)
