"""`Batches`: files that hold a whole data set, cut up for a training graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from opulate.base.errors import InputError
from opulate.inputs.arrays import gather_inputs
from opulate.registry import TensorSpec
from opulate.schema.dtypes import Array

_USUAL_SIZE = 32


class Batches:
    """Each pass is an epoch of whole batches, which a `seed` shuffles anew.

    The first input's axis 0 is the batch. An input without that axis is the same in every step.
    """

    def __init__(
        self,
        specs: Mapping[str, TensorSpec],
        sources: Sequence[str],
        size: int | None,
        seed: int | None,
    ) -> None:
        fixed = next((spec.shape[0] for spec in specs.values() if spec.shape), 0)
        if not fixed:
            raise InputError("the model has no input with an axis of samples")
        if fixed > 0 and size not in (None, fixed):
            raise InputError(f"the model was exported for batches of {fixed}, not {size}")
        self._cut = {name: spec for name, spec in specs.items() if spec.shape[:1] == (fixed,)}
        whole = {name: spec.with_shape((-1, *spec.shape[1:])) for name, spec in self._cut.items()}
        self._arrays = gather_inputs({**specs, **whole}, sources)
        counts = {name: len(np.atleast_1d(self._arrays[name])) for name in self._cut}
        if len(set(counts.values())) > 1:
            listing = ", ".join(f"{count:,} for {name!r}" for name, count in counts.items())
            raise InputError(f"the inputs must have as many samples each, found {listing}")
        self._count = min(counts.values())
        self.size = fixed if fixed > 0 else size or max(1, min(_USUAL_SIZE, self._count))
        if self._count < self.size:
            raise InputError(f"a batch takes {self.size} samples, found only {self._count}")
        self.spare = self._count % self.size
        """How many samples an epoch leaves out."""
        self._random = None if seed is None else np.random.default_rng(seed)

    def __len__(self) -> int:
        return self._count // self.size

    def __iter__(self) -> Iterator[dict[str, Array]]:
        order = self._random.permutation(self._count) if self._random else np.arange(self._count)
        for samples in order[: self._count - self.spare].reshape(-1, self.size):
            cut = {name: np.atleast_1d(self._arrays[name])[samples] for name in self._cut}
            yield self._arrays | cut
