"""`ElementwiseParameter`, and the broadcasting of shapes and types."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import zip_longest

import numpy as np
import numpy.typing as npt

from opulate.base.cases import assume
from opulate.base.dims import broadcast
from opulate.base.errors import ModelError
from opulate.kernels.common.checks import require
from opulate.registry import OpParameter, Site, TensorSpec
from opulate.schema.dtypes import Array, DType, Shape


class ElementwiseParameter(OpParameter):
    """Each element of the result depends on one element of each input, after broadcasting."""

    def keeps_samples_apart(self, site: Site) -> bool:
        rank = site.outputs[0].ndim
        return all(
            spec.ndim == rank if spec.value is None else spec.ndim < rank or spec.shape[0] == 1
            for spec in site.inputs
        )

    def broadcast_inputs(self, count: int) -> int:
        return len(self.data_inputs(count))


def broadcast_shape(*shapes: Shape, what: str = "the shapes") -> Shape:
    columns = list(zip_longest(*map(reversed, shapes), fillvalue=1))[::-1]
    result = tuple([broadcast(*column) for column in columns])
    for column, extent in zip(columns, result, strict=True):
        if not all(n is extent or assume((n == 1) | (n == extent)) for n in column):
            listing = " and ".join(str(list(shape)) for shape in shapes[:8])
            raise ModelError(f"{what} {listing} do not broadcast")
    return result


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(extent in (1, wanted) for extent, wanted in pairs)


def common_type(operands: Iterable[TensorSpec | Array]) -> DType:
    """The type that operands are computed in. Unlike in numpy, no integer widens a float."""
    dtypes = {operand.dtype for operand in operands}
    if len(dtypes) == 1:
        return dtypes.pop()
    require(all(dtype.kind != "O" for dtype in dtypes), "strings cannot be mixed with numbers")
    return np.result_type(*([dtype for dtype in dtypes if dtype.kind in "fc"] or dtypes))


def buffer_for(out: Array | None, *operands: Array, dtype: npt.DTypeLike | None = None) -> Array:
    """`out`, or else a new array of the operands' joint shape and, by default, the first's type."""
    if out is not None:
        return out
    shape = broadcast_shape(*(operand.shape for operand in operands))
    return np.empty(shape, operands[0].dtype if dtype is None else dtype)
