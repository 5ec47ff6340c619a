"""Random inputs for checking a model, at sizes that it accepts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from opulate.base.errors import OpulateError, UnsupportedError
from opulate.base.limits import current_limits
from opulate.graph import Model, Tensor
from opulate.graph.infer.inference import declared_spec
from opulate.runtime import Session
from opulate.schema.dtypes import OBJECT, Array, Shape

_EXTENTS = (
    *((2, 32, 32), (1, 32, 32), (1, 224, 224), (3, 3, 3)),
    *((1, 1, 256), (1, 1, 1), (1, 1, 2048)),
)
"""The size of an open axis: the first, one in between, or the last. Raw sound needs the longest."""


def accepted_inputs(model: Model, seed: int = 0) -> list[Array]:
    """Random inputs on which `model` runs. If there are none, raises the first error."""
    session, errors = Session(model, "numpy"), []
    for feeds in sample_inputs(model.inputs, seed):
        try:
            session.run(feeds)
        except OpulateError as error:
            errors.append(error)
        else:
            return feeds
    errors[0].locate("on random inputs")
    raise errors[0]


def sample_inputs(
    inputs: Sequence[Tensor], seed: int = 0, *, typed_as: Sequence[Tensor] | None = None
) -> Iterator[list[Array]]:
    """Random inputs, the most telling first, for the caller to find some that the model accepts."""
    for is_timid in (False, True):
        for shapes in dict.fromkeys(_sample_shapes(inputs)):
            random = np.random.default_rng(seed)
            pairs = zip(typed_as or inputs, shapes, strict=True)
            yield [_values(tensor, shape, is_timid, random) for tensor, shape in pairs]


def _sample_shapes(inputs: Sequence[Tensor]) -> Iterator[tuple[Shape, ...]]:
    masks = [x for x in inputs if "mask" in x.name.lower()]
    for first, between, last in _EXTENTS:
        # A decoder's attention mask spans its cache and the new tokens.
        for mask in (None, *masks):
            yield tuple(
                _fixed(x.shape, first, between, last + between * (x is mask)) for x in inputs
            )


def _fixed(shape: Shape, first: int, between: int, last: int) -> Shape:
    sizes = (first, *[between] * (len(shape) - 2), last)
    return tuple(size if e < 0 else e for e, size in zip(shape, sizes, strict=False))


def _values(tensor: Tensor, shape: Shape, is_timid: bool, random: np.random.Generator) -> Array:
    """Timid values suit more models: no float is negative, and a lone integer is 0."""
    dtype = declared_spec(tensor).dtype
    if dtype == OBJECT:
        raise UnsupportedError(f"{tensor} takes strings, which cannot be made up")
    current_limits().check_tensor(shape, 8)
    values: Array
    if dtype.kind == "f":
        values = random.uniform(0 if is_timid else -1, 1, shape)
    elif dtype.itemsize == 1:
        values = random.integers(0, 256, shape)
    elif set(shape) <= {1}:  # it may be a count or a length, and at 0 nothing is computed
        values = np.full(shape, not is_timid)
    else:  # it may hold indices, and 0 or 1 is always a valid one
        values = random.integers(0, 2, shape)
    return np.asarray(values % 2 if dtype.kind == "b" else values).astype(dtype)
