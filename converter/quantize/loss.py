"""What making a model smaller has saved, and what it has cost."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opulate.converter.verify import OutputError, output_errors, recoded
from opulate.graph import Model, load
from opulate.graph.display import format_bytes
from opulate.runtime import Session
from opulate.runtime.feeds import Feeds, bind_inputs
from opulate.schema.errors import InputError


@dataclass(frozen=True)
class Loss:
    bytes_before: int
    bytes_after: int
    outputs: Sequence[OutputError]
    """Each output at its worst sample."""

    @property
    def error(self) -> float:
        """The largest error of any output, as a share of that output's largest value."""
        return max(output.share for output in self.outputs)

    def __str__(self) -> str:
        sizes = f"{format_bytes(self.bytes_before)} to {format_bytes(self.bytes_after)}"
        return f"{sizes}, error up to {self.error:.2%}"


def measure_loss(original: Model, smaller: Model, samples: Iterable[Feeds]) -> Loss:
    """The sizes of both files, and how far their outputs differ on the inputs `samples`."""
    counts = [(len(model.inputs), len(model.outputs)) for model in (original, smaller)]
    if counts[0] != counts[1]:
        raise InputError(f"the models' numbers of inputs and outputs differ: {counts}")
    file = smaller.to_bytes()
    before, after = Session(original, "numpy"), Session(load(file), "numpy")
    by_sample = []
    for sample in samples:
        arrays = bind_inputs(before.inputs, sample)
        wanted = list(before.run(arrays).values())
        found = list(
            after.run(list(map(recoded, arrays, original.inputs, smaller.inputs))).values()
        )
        by_sample.append(output_errors(wanted, original.outputs, found, smaller.outputs))
    if not by_sample:
        raise InputError("measuring the error needs at least one sample of the model's inputs")
    worst = [max(errors, key=lambda error: error.share) for errors in zip(*by_sample, strict=True)]
    return Loss(len(original.to_bytes()), len(file), worst)
