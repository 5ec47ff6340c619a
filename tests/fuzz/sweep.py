"""Many damaged files under a memory cap, with crashes and hangs counted too. From tests/:

python -m fuzz.sweep run --count 5000 [--fields | --extremes] [FILE...]
"""

import argparse
import itertools
import multiprocessing
import random
import resource
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

from fuzz.mutate import damage, damage_bytes, extremes
from fuzz.targets import TARGETS, TIGHT

from opulate import KernelError, Limits, OpulateError

MEMORY_CAP = 6 << 30


def outcome(target, data, limits, is_strict):
    try:
        target.attempt(data, limits)
    except Exception as error:
        # A kernel that trips over what its shape rule let through leaves the user guessing.
        is_vague = isinstance(error, KernelError) or isinstance(error.__cause__, MemoryError)
        if isinstance(error, OpulateError) and not (is_strict and is_vague):
            return "refused", ""
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
        last = next((f for f in frames[::-1] if "site-packages" not in f.filename), frames[-1])
        return f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}", str(error)
    return "result", ""


def serve(pipe, options):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    limits = TIGHT if options.fields or options.extremes else Limits()
    while True:
        data = pipe.recv_bytes()
        signal.setitimer(signal.ITIMER_PROF, options.seconds)  # ends the process, even in C
        pipe.send(outcome(TARGETS[options.target], data, limits, options.strict))


def outcomes(files, options):
    """Try each file in a worker, which is replaced when it dies."""
    worker = None
    for data in files:
        if worker is None:
            pipe, its_end = multiprocessing.Pipe()
            worker = multiprocessing.Process(target=serve, args=(its_end, options), daemon=True)
            worker.start()
            its_end.close()
        pipe.send_bytes(data)
        try:
            yield data, *pipe.recv()
        except EOFError:
            worker.join()
            kind = "hang" if worker.exitcode == -signal.SIGPROF else "crash"
            yield data, kind, f"exit code {worker.exitcode}"
            worker = None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("files", nargs="*", type=Path, help="seeds, in place of the recorded ones")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60, help="processor time for one file")
    parser.add_argument("--fields", action="store_true", help="change fields, under tight limits")
    parser.add_argument("--extremes", action="store_true", help="huge attributes, likewise")
    parser.add_argument("--strict", action="store_true", help="count a KernelError as a fault")
    parser.add_argument("--keep", type=Path, default=Path("findings"), help="folder for faults")
    options = parser.parse_intermixed_args()

    target, rng = TARGETS[options.target], random.Random(options.seed)
    seeds = [path.read_bytes() for path in options.files] or target.seeds()
    chosen = (rng.choice(seeds) for _ in range(options.count))
    files = (damage(target, s, rng) if options.fields else damage_bytes(s, rng) for s in chosen)
    if options.extremes:
        each = (extremes(target.schema(), seed) for seed in rng.sample(seeds, len(seeds)))
        files = itertools.islice(itertools.chain.from_iterable(each), options.count)
    counts = Counter()
    for index, (data, kind, message) in enumerate(outcomes(files, options)):
        counts[kind] += 1
        if kind in ("hang", "crash") or (counts[kind] == 1 and kind not in ("result", "refused")):
            options.keep.mkdir(parents=True, exist_ok=True)
            path = options.keep / f"{options.target}-{options.seed}-{index}"
            path.write_bytes(data)
            print(f"{path}: {kind}: {message[:300]!r}", flush=True)
    print(dict(counts))
    return counts["result"] + counts["refused"] < counts.total()


if __name__ == "__main__":
    sys.exit(main())
