"""opulate's emulation of float16 beside MindSpore Lite for ARM64 with float16 enabled."""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np

import opulate
from opulate.converter.device.official import DeviceError, OfficialRuntime
from opulate.converter.float16.forecast import TOLERANCE, errors_against_float32, forecast
from opulate.graph.difference import measure

_THREADS = 2
_SENTENCES = 10

# For SmolLM2. "The capital of France is Paris, and the capital of Italy is Rome. Water boils ..."
_PROMPT = [
    504, 3575, 282, 4649, 314, 7042, 28, 284, 260, 3575, 282, 7158, 314, 7268, 30, 4643, 36411,
    418, 582, 3822, 5027, 28, 284, 357, 43145, 418, 6708, 30, 330, 2605, 553, 4962, 2009, 28, 284,
    253, 713, 553, 11314, 2704, 30,
]  # fmt: skip
# "def add(a, b): return a + b. Once upon a time, there was a small dog who lived by the sea."
_SAMPLE = [
    1604, 803, 24, 81, 28, 278, 727, 472, 1003, 253, 1232, 278, 198, 198, 6403, 1980, 253, 655, 28,
    665, 436, 253, 1165, 2767, 617, 4161, 411, 260, 3426, 30,
]  # fmt: skip


def cases(folders):
    for folder in folders:
        for case in json.loads((folder / "manifest.json").read_text()):
            arrays = np.load(folder / f"{case['name']}.npz")
            model = opulate.convert(folder / case["file"])
            feeds = [arrays[f"in{i}"].astype(x.dtype) for i, x in enumerate(model.inputs)]
            yield case["name"], model, feeds


def agreement(runtime, args):
    """The worst output's error, foreseen and seen, and whether each is within the tolerance."""
    ratios, verdicts = [], []
    for name, model, feeds in cases(args.paths):
        for gain in args.gains:
            if gain != 1 and not any(x.dtype.kind == "f" for x in feeds):
                continue
            given = [x * np.float32(gain) if x.dtype.kind == "f" else x for x in feeds]
            found = forecast(model, given)
            try:
                outputs = runtime.run(model, given, _THREADS, float16=True)
                seen = max(error.share for error in errors_against_float32(model, given, outputs))
            except DeviceError as error:
                seen = np.inf
                print(f"{name}: {error}")
            foreseen = max(error.share for error in found.errors)
            print(f"{name} x{gain:g}: {foreseen:.2g} foreseen, {seen:.2g} seen", end=", ")
            print(f"{len(found.overflows)} overflows", flush=True)
            verdicts.append((foreseen > TOLERANCE, seen > TOLERANCE, bool(found.overflows)))
            ratios += [seen / foreseen] if foreseen and 0 < seen <= TOLERANCE else []
    for verdict in sorted(set(verdicts)):
        words = zip(("foreseen wrong", "seen wrong", "overflows"), verdict, strict=True)
        print(", ".join(f"{word}: {is_so}" for word, is_so in words), "->", verdicts.count(verdict))
    low, median, high = np.percentile(ratios, [0, 50, 100])
    print(f"seen over foreseen, in {len(ratios)}: median {median:.2f}, {low:.2f} to {high:.2f}")


def variants(runtime, path, samples, tests):
    """The first output for each test: in float32, and in each way of running float16."""
    model = opulate.convert(path)

    def run(model, precision):
        session = opulate.Session(model, precision=precision)
        return [next(iter(session.run(feeds).values())) for feeds in tests(model)]

    wanted = run(model, "float32")
    fixed = opulate.fix(model, samples=samples(model))
    for label, variant in ("converted", model), ("fixed with samples", fixed):
        print(f"{label}: {len(variant.nodes)} nodes", flush=True)
        yield "  emulated", wanted, run(variant, "float16")
        seen = [runtime.run(variant, feeds, _THREADS, float16=True)[0] for feeds in tests(model)]
        yield "  on the runtime", wanted, seen


def encoder(runtime, args):
    path, sentences = args.paths
    feeds = [
        [ids.astype(np.int32), np.ones(ids.shape, np.int32), np.zeros(ids.shape, np.int32)]
        for ids in np.load(sentences).values()
    ]
    samples, tests = feeds[-_SENTENCES:], feeds[:_SENTENCES]
    for label, wanted, found in variants(runtime, path, lambda _: samples, lambda _: tests):
        cosines = [measure(a.mean(1), b.mean(1)).cosine for a, b in zip(wanted, found, strict=True)]
        print(f"{label}: the least cosine of a mean embedding is {np.min(cosines):.6f}", flush=True)


def decoder(runtime, args):
    def feeds(model, tokens):
        """A device takes no empty cache, so it has one position, which the mask hides."""
        shapes = ([abs(extent) for extent in x.shape] for x in model.inputs[3:])
        rows = tokens, [0] + [1] * len(tokens), range(len(tokens))
        return [[*(np.int32([row]) for row in rows), *(np.zeros(s, np.float32) for s in shapes)]]

    for label, (wanted,), (found,) in variants(
        runtime, args.paths[0], lambda m: feeds(m, _SAMPLE), lambda m: feeds(m, _PROMPT)
    ):
        same = np.sum(wanted.argmax(-1) == found.argmax(-1))
        error = measure(wanted, found).relative_error
        print(f"{label}: {same} of {len(_PROMPT)} tokens, error {error:.2g}", flush=True)


def main():
    measures = {function.__name__: function for function in (agreement, encoder, decoder)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument(
        "paths",
        type=Path,
        nargs="+",
        help="folders of recorded cases; or an ONNX encoder and an .npz of its token numbers; "
        "or SmolLM2 as ONNX, with inputs as streams.py takes them",
    )
    parser.add_argument("--runtime", required=True, help="a Python that has mindspore_lite")
    parser.add_argument("--gains", type=float, nargs="+", default=[1], help="for float inputs")
    args = parser.parse_args()
    warnings.simplefilter("ignore", opulate.PortabilityWarning)
    with OfficialRuntime(args.runtime, seconds=1800) as runtime:
        measures[args.measure](runtime, args)


if __name__ == "__main__":
    main()
