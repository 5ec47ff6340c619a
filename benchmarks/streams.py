"""Calls whose shapes never repeat, beside onnxruntime and OpenVINO, as ratios within one run.

The inputs of each .onnx file tell what it is: a decoder with a key/value cache, a sentence
encoder, or a Piper voice. Every engine gets the same calls in turn, and each result is checked.
"""

import argparse
import importlib.util
import itertools
import statistics
import time
from pathlib import Path

import numpy as np
from engine import import_onnxruntime, openvino_options
from race import largest_error

import opulate

_WARM_UP_CALLS = 3
_CALLS_PER_FIXED_SHAPE = 8


def tokens(model, random):
    """A prompt of 20, and then one token at a time. It is sent each call's outputs."""
    cache = [np.zeros(np.maximum(t.shape, 0), t.dtype) for t in model.inputs[3:]]
    start, count = 0, 20
    while True:
        places = np.arange(start, start + count)[None]
        ids, mask = random.integers(0, 20_000, places.shape), np.ones((1, start + count), np.int64)
        _, *cache = yield [ids, mask, places, *cache]
        start, count = start + count, 1


def sentences(model, random):
    for length in random.permutation(np.arange(8, 72)):
        ids = random.integers(1000, 20_000, (1, length))
        yield [ids, np.ones_like(ids), np.zeros_like(ids)]


def phonemes(model, random):
    """With no noise, so that the engines can be compared."""
    for length in random.permutation(np.arange(20, 84)):
        yield [random.integers(1, 100, (1, length)), np.array([length]), np.float32([0, 1, 0])]


def stream_for(model):
    names = [tensor.name for tensor in model.inputs]
    kind = tokens if "position_ids" in names else phonemes if "scales" in names else sentences
    return kind(model, np.random.default_rng(0))


def on_opulate(model, threads):
    session = opulate.Session(model, "jit", threads)
    return lambda inputs: list(session.run(inputs).values())


def peers_of(path, threads):
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Its idle threads would otherwise spin through the next engine's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    names = [spec.name for spec in session.get_inputs()]
    yield "onnxruntime", lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))
    if importlib.util.find_spec("openvino"):
        import openvino

        compiled = openvino.Core().compile_model(path, "CPU", openvino_options(threads))
        request = compiled.create_infer_request()
        yield "openvino", lambda inputs: request.infer(inputs, share_inputs=True).to_tuple()


def timed(run, inputs):
    start = time.perf_counter()
    outputs = run(inputs)
    return 1e3 * (time.perf_counter() - start), outputs


def measure(path, model, threads, calls, tolerance):
    """For each engine, pairs of its milliseconds and opulate's on the same call."""
    ours, peers = on_opulate(model, threads), dict(peers_of(path, threads))
    pairs = {name: [] for name in (*peers, "a fixed shape")}
    stream, inputs, outputs = stream_for(model), None, None
    for call in range(-_WARM_UP_CALLS, calls):
        earlier, inputs = inputs, stream.send(outputs)
        rivals = dict(peers)
        if call >= 0 and call % _CALLS_PER_FIXED_SHAPE == 0:
            rivals["a fixed shape"] = fixed = on_opulate(model, threads)
            fixed(inputs)
            for run in ours, *peers.values():  # planning has had the caches
                run(earlier)
        own, outputs = timed(ours, inputs)
        for name, run in rivals.items():
            milliseconds, expected = timed(run, inputs)
            if (error := largest_error(outputs, expected)) > tolerance:
                print(f"{name} differs by {error:.2g} on a call, which is left out")
            elif call >= 0:
                pairs[name].append((milliseconds, own))
    return pairs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--calls", type=int, default=48, help="at most 61")
    parser.add_argument("--tolerance", type=float, default=1e-3, help="of an output's peak")
    args = parser.parse_args()
    for path in args.models:
        model = opulate.convert(path)
        for threads in args.threads:
            pairs = measure(path, model, threads, args.calls, args.tolerance)
            own = statistics.median(own for _, own in itertools.chain(*pairs.values()))
            cells = [f"{path.stem}, {threads} thread{'s' * (threads > 1)}: jit {own:.1f} ms"]
            for name, times in pairs.items():
                if ratios := [theirs / own for theirs, own in times]:
                    cells.append(
                        f"{name} {statistics.median(ratios):.2f} (least {min(ratios):.2f})"
                    )
            print("; ".join(cells), flush=True)


if __name__ == "__main__":
    main()
