"""opulate beside MindSpore Lite, onnxruntime, OpenVINO, MNN and LiteRT, as ratios within one run.

With no files, it times the three networks of networks.py. A .onnx or .tflite file is converted by
opulate. A file's inputs are in0, in1, ... of the .npz beside it, or else random.
Set OPULATE_OFFICIAL_PYTHON to a Python that has mindspore-lite.
"""

import argparse
import importlib.util
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
from networks import NETWORKS
from race import OFFICIAL_PYTHON, Entrant, race

import opulate

_OURS = "jit", "numpy"
_OPTIONAL = [name.lower() for name in ("openvino", "MNN") if importlib.util.find_spec(name)]

_OFFICIAL_CONVERTER = """
import sys, mindspore_lite as lite
converter = lite.Converter()
converter.save_type = lite.ModelType.MINDIR_LITE
converter.convert(lite.FmkType.ONNX, sys.argv[1], sys.argv[2])
"""


def inputs_for(model, recorded=None):
    if recorded and recorded.exists():
        with np.load(recorded) as stored:
            return [stored[f"in{i}"] for i in range(len(model.inputs))]
    random = np.random.default_rng(0)
    return [random.random(np.abs(t.shape)).astype(t.dtype) for t in model.inputs]


def on_ms_file(path, inputs, tolerance=1e-3):
    engines = ["jit", "numpy"] + ["mindspore-lite"] * bool(OFFICIAL_PYTHON)
    return [Entrant(engine, engine, path, inputs, tolerance) for engine in engines]


def network_entrants(name, folder):
    """Every .ms engine runs the official converter's file, if that converter is there."""
    source, ours, theirs = (
        folder / f"{name}.onnx",
        folder / f"{name}_ours.ms",
        folder / f"{name}.ms",
    )
    onnx.save(NETWORKS[name](), source)
    model = opulate.convert(source, nhwc_inputs=True)
    model.save(ours)
    inputs = inputs_for(model)
    if OFFICIAL_PYTHON:
        command = [OFFICIAL_PYTHON, "-c", _OFFICIAL_CONVERTER, source, theirs.with_suffix("")]
        subprocess.run(command, check=True, capture_output=True)
        entrants = on_ms_file(theirs, inputs)
        entrants.append(Entrant("mindspore-lite, our file", "mindspore-lite", ours, inputs))
    else:
        entrants = on_ms_file(ours, inputs)
    nchw = [np.ascontiguousarray(x.transpose(0, 3, 1, 2)) if x.ndim == 4 else x for x in inputs]
    return [*entrants, *(Entrant(peer, peer, source, nchw) for peer in ("onnxruntime", *_OPTIONAL))]


def file_entrants(path, folder, tolerance):
    recorded = path.with_suffix(".npz")
    if path.suffix == ".ms":
        return on_ms_file(path, inputs_for(opulate.load(path), recorded), tolerance)
    model, converted = opulate.convert(path), folder / f"{path.stem}.ms"
    model.save(converted)
    inputs = inputs_for(model, recorded)
    peer = "onnxruntime" if path.suffix == ".onnx" else "litert"
    peers = [Entrant(name, name, path, inputs, tolerance) for name in (peer, *_OPTIONAL)]
    return [*on_ms_file(converted, inputs, tolerance), *peers]


def report(name, threads, results):
    """Print a line, and return each engine's time as a multiple of the jit's."""
    ratios = {k: r.milliseconds / results["jit"].milliseconds for k, r in results.items()}
    peers = [ratio for label, ratio in ratios.items() if label not in _OURS]
    cells = [f"{k} {r.milliseconds:.3f} ms ({ratios[k]:.2f})" for k, r in results.items()]
    print(f"{name}, {threads} thread{'s' * (threads > 1)}: {'; '.join(cells)}", flush=True)
    return ratios | ({"the fastest peer": min(peers)} if peers else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(NETWORKS), help="files or network names")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--without", action="append", default=[], metavar="ENGINE")
    parser.add_argument("--tolerance", type=float, default=1e-3, help="for files, of the peak")
    args = parser.parse_args()
    ratios = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            if name in NETWORKS:
                entrants = network_entrants(name, Path(scratch))
            else:
                entrants = file_entrants(Path(name), Path(scratch), args.tolerance)
            entrants = [entrant for entrant in entrants if entrant.label not in args.without]
            for threads in args.threads:
                results = race(entrants, threads, args.rounds)
                for label, ratio in report(Path(name).stem, threads, results).items():
                    ratios[label, threads].append(ratio)
    print("\nTime as a multiple of the jit's:")
    for (label, threads), values in sorted(ratios.items()):
        if label != "jit":
            mean = statistics.geometric_mean(values)
            print(f"{label}, {threads}: geometric mean {mean:.2f}, least {min(values):.2f}")


if __name__ == "__main__":
    main()
