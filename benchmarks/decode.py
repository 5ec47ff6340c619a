"""One token of a decoder with a key/value cache, in each form that its weights can take."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from race import Entrant, race

import opulate

_CACHED_TOKENS = 40
_TOLERANCE = 0.2
"""A share of an output's peak. accuracy.py measures what each form costs."""

_FORMS = {
    "float32": lambda model: model,
    "float16": opulate.to_float16,
    "weights": opulate.quantize_weights,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an ONNX decoder, with inputs as streams.py takes them")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    model = opulate.convert(args.model)
    shapes = ([_CACHED_TOKENS if n < 0 else n for n in t.shape] for t in model.inputs[3:])
    cache = [np.zeros(shape, np.float32) for shape in shapes]
    inputs = [
        np.int32([[464]]),
        np.ones((1, _CACHED_TOKENS + 1), np.int32),
        np.int32([[0]]),
        *cache,
    ]
    with tempfile.TemporaryDirectory() as scratch:
        entrants = [Entrant(n, "jit", Path(scratch, f"{n}.ms"), inputs, _TOLERANCE) for n in _FORMS]
        for entrant in entrants:
            _FORMS[entrant.label](model).save(entrant.model)
        for threads in args.threads:
            results = race(entrants, threads, args.rounds)
            for label, result in results.items():
                ratio = results["float32"].milliseconds / result.milliseconds
                cost = f"{result.milliseconds:.1f} ms ({ratio:.2f}), {result.peak_megabytes:.0f} MB"
                print(f"{label}, {threads} thread{'s' * (threads > 1)}: {cost}")


if __name__ == "__main__":
    main()
