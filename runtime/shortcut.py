"""`Shortcut`: repeating a run that was one native call, in a few microseconds of Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opulate.base.errors import OpulateError
from opulate.runtime.program import Program
from opulate.schema.dtypes import Array, DType, Shape


@dataclass(frozen=True)
class Shortcut:
    program: Program
    kinds: Sequence[tuple[Shape, DType]]
    """Of the model's inputs."""
    inputs: Sequence[int]
    """Which of those the program takes."""
    outputs: Sequence[int]
    """For each of the model's outputs, which of the program's results it is."""

    @classmethod
    def after(
        cls,
        program: Program,
        given: Sequence[Array],
        taken: Sequence[Array],
        results: Sequence[Array],
        returned: Sequence[Any],
    ) -> Shortcut | None:
        """For a run in which `program` made `results` of `taken`, and nothing else was done."""
        inputs, outputs = _positions(taken, given), _positions(returned, results)
        if (
            any(y.dtype.fields for y in results)
            or -1 in outputs
            or len(set(outputs)) < len(outputs)
        ):
            return None
        return cls(program, [(x.shape, x.dtype) for x in given], inputs, outputs)

    def run(self, feeds: Any, names: Mapping[str, object]) -> list[Array] | None:
        """None if anything is otherwise than last time: the long way will then explain."""
        if type(feeds) is dict and len(feeds) == len(names):
            feeds = list(map(feeds.get, names))
        elif type(feeds) is not list:
            feeds = [feeds]
        if [type(x) is np.ndarray and (x.shape, x.dtype) for x in feeds] != self.kinds:
            return None
        try:
            results = self.program.run_again([feeds[at] for at in self.inputs])
        except (OpulateError, MemoryError):
            return None
        return results and [results[at] for at in self.outputs]


def _positions(arrays: Sequence[object], among: Sequence[object]) -> list[int]:
    places = {id(array): at for at, array in enumerate(among)}
    return [places.get(id(array), -1) for array in arrays]
