"""What opulate costs besides the time of a run: start-up, memory, and growth with size.

Set OPULATE_OFFICIAL_PYTHON to measure MindSpore Lite's memory too. It needs Linux's /proc.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from networks import NETWORKS
from race import OFFICIAL_PYTHON, Entrant, race
from speed import inputs_for

import opulate

_FIRST_RESULT = """
import os, sys, numpy, opulate
model = opulate.load(sys.argv[1])
opulate.Session(model).run([numpy.zeros(model.inputs[0].shape, "float32")])
os._exit(0)  # the result is there; tidying up takes a while longer
"""


_ONNXRUNTIME_RESULT = """
import os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
session.run(None, {x.name: numpy.zeros(x.shape, "float32") for x in session.get_inputs()})
os._exit(0)
"""


def seconds_of(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def process_seconds(*arguments, caches):
    """The median of whole processes, one for each folder of compiled code in `caches`."""

    def run(cache):
        environment = os.environ | {"OPULATE_CACHE_DIR": str(cache)}
        subprocess.run(
            [sys.executable, *arguments], check=True, capture_output=True, env=environment
        )

    return statistics.median(seconds_of(run, cache) for cache in caches)


def converted(name, folder, batch=1):
    path = folder / f"{name}_{batch}.ms"
    if not path.exists():
        opulate.convert(NETWORKS[name](batch).SerializeToString(), nhwc_inputs=True).save(path)
    return path


def start_up(folder):
    caches, large = [folder / f"cache{n}" for n in range(7)], converted("resnet18", folder)
    seconds = process_seconds("-m", "opulate.cli", "inspect", large, caches=caches)
    print(f"inspect, {large.stat().st_size / 1e6:.0f} MB: {seconds:.2f} s")
    for state in ("empty", "warm"):
        seconds = process_seconds(
            "-c", _FIRST_RESULT, converted("mobilenet_v2", folder), caches=caches
        )
        print(f"first result of mobilenet_v2, {state} cache: {seconds:.2f} s")
    (source := folder / "mobilenet_v2.onnx").write_bytes(
        NETWORKS["mobilenet_v2"]().SerializeToString()
    )
    seconds = process_seconds("-c", _ONNXRUNTIME_RESULT, source, caches=caches)
    print(f"first result of mobilenet_v2 on onnxruntime: {seconds:.2f} s")


def peak_memory(folder):
    path = converted("resnet18", folder)
    engines = {"jit, empty cache": "jit", "jit, warm cache": "jit", "numpy": "numpy"}
    engines |= {"mindspore-lite": "mindspore-lite"} if OFFICIAL_PYTHON else {}
    inputs = inputs_for(opulate.load(path))
    entrants = [Entrant(label, engine, path, inputs) for label, engine in engines.items()]
    for label, result in race(entrants, threads=1, rounds=1).items():
        print(f"peak memory for resnet18, {label}: {result.peak_megabytes:.0f} MB")


def chain(length):
    builder = opulate.Builder()
    y = builder.input("x", (1, 8, 8, 16))
    for _ in range(length // 2):
        y = builder.add("Conv2DFusion", y, np.full((16, 1, 1, 16), 0.1))
        y = builder.add("Activation", y, activation_type="TANH")
    return builder.finish(y)


def growth():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    model = chain(20)
    session, inputs, sizes = opulate.Session(model), inputs_for(model), []
    for count in (100, 10_000):
        for _ in range(count):
            session.run(inputs)
        sizes.append(resident())
    print(f"growth over 10,000 runs: {sizes[1] - sizes[0]} bytes")


def scaling():
    for length in (1_000, 10_000):
        data = chain(length).to_bytes()
        loading, planning = (
            seconds_of(opulate.load, data),
            seconds_of(opulate.Session, opulate.load(data)),
        )
        print(f"{length} nodes: load {loading:.2f} s, plan {planning:.2f} s")


def batches(folder):
    for name in NETWORKS:
        sessions = {n: opulate.Session(opulate.load(converted(name, folder, n))) for n in (1, 16)}
        times = {batch: [] for batch in sessions}
        for _ in range(7):
            for batch, session in sessions.items():
                inputs = [np.ones(spec.shape, spec.dtype) for spec in session.inputs.values()]
                seconds = sum(seconds_of(session.run, inputs) for _ in range(16 // batch))
                times[batch].append(seconds)
        ratio = statistics.median(times[16]) / statistics.median(times[1])
        print(f"{name}: time per sample at batch 16 is {ratio:.2f} of that at batch 1")


def new_lengths(path):
    session, extra = opulate.Session(opulate.convert(path)), []
    for length in (128, 7, 16, 33, 50, 77, 100, 200, 256):
        inputs = [np.ones((1, length), np.int32)] * len(session.inputs)
        extra.append(seconds_of(session.run, inputs) - seconds_of(session.run, inputs))
    first, second, *later = extra
    print(f"planning lengths, empty cache: {first:.2f} s, {second:.2f} s, then {max(later):.3f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text-model", metavar="ONNX", help="one whose inputs are (batch, length)")
    args = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["OPULATE_CACHE_DIR"] = str(Path(scratch, "cache"))
        if args.text_model:
            new_lengths(args.text_model)
        start_up(Path(scratch))
        os.environ["OPULATE_CACHE_DIR"] = str(Path(scratch, "another cache"))
        peak_memory(Path(scratch))
        growth()
        scaling()
        batches(Path(scratch))


if __name__ == "__main__":
    main()
