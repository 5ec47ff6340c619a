"""Coverage-guided fuzzing with atheris. From tests/:

    python -m fuzz.guided TARGET CORPUS_FOLDER -max_total_time=300

TARGET is a key of `TARGETS`. Further options are libFuzzer's.
A file in place of the folder repeats one finding.
"""

import random
import sys
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["opulate"], enable_loader_override=False):
    import opulate.converter.importers.caffe
    import opulate.converter.importers.mindir
    import opulate.converter.importers.tensorflow
    import opulate.converter.importers.tflite
    import opulate.converter.pipeline
    from opulate.registry.deferred import import_deferred

    import_deferred()
    opulate.Session(opulate.load(Path(__file__).parents[2] / "examples/edges.ms"))  # imports jit

from fuzz.mutate import damage_within
from fuzz.targets import TARGETS, TIGHT


def main(name, corpus, *options):
    target, folder = TARGETS[name], Path(corpus)
    if not folder.exists():
        folder.mkdir(parents=True)
        for index, seed in enumerate(target.seeds()):
            (folder / f"seed-{index}").write_bytes(seed)

    def attempt(data):
        with suppress(opulate.OpulateError):
            target.attempt(data, TIGHT)

    def mutate(data, max_size, seed):
        rng = random.Random(seed)
        if (target.schema or target.damage) and rng.random() < (0.3 if name == "reader" else 0.8):
            return damage_within(target, data, rng)[:max_size]
        return atheris.Mutate(data, max_size)

    arguments = [sys.argv[0], corpus, "-timeout=60", "-rss_limit_mb=2048", *options]
    atheris.Setup(arguments, attempt, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
