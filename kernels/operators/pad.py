"""PadFusion: padding with a constant or a mirror image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from opulate.base.dims import minimum
from opulate.kernels.common.checks import integers, require, require_kind
from opulate.kernels.windows.border import fill_inner_border, holds
from opulate.registry import (
    Border,
    OpParameter,
    Site,
    TensorSpec,
    reg_kernel,
    reg_populate,
    reg_shape,
)
from opulate.schema.dtypes import Array


@reg_populate("PadFusion")
class PadParameter(OpParameter):
    """The widths are input 1, never the `paddings` attribute. Input 2 overrides the constant."""

    padding_mode: Literal["CONSTANT", "REFLECT", "SYMMETRIC"] = "CONSTANT"
    constant_value: float = 0.0

    def widths(self, x: TensorSpec, paddings: TensorSpec) -> list[tuple[int, int]]:
        """Before and after, for each axis."""
        require(
            paddings.size == 2 * x.ndim,
            f"paddings must have two numbers for each axis of {list(x.shape)}, "
            f"found shape {list(paddings.shape)}",
        )
        flat = integers(paddings, "paddings")
        require(minimum(0, *flat) >= 0, f"paddings must not be negative, found {flat}")
        return list(zip(flat[::2], flat[1::2], strict=True))

    def flops(self, site: Site) -> int:
        return 0

    def keeps_samples_apart(self, site: Site) -> bool:
        are_constants = all(spec.value is not None for spec in site.inputs[1:])
        return are_constants and self.widths(*site.inputs[:2])[0] == (0, 0)

    def data_inputs(self, count: int) -> Sequence[int]:
        return range(0, count, 2)


@reg_shape(PadParameter)
def pad_shape(
    params: PadParameter, x: TensorSpec, paddings: TensorSpec, value: TensorSpec | None = None
) -> TensorSpec:
    require_kind(x, "biufc")
    added = [before + after for before, after in params.widths(x, paddings)]
    if params.padding_mode != "CONSTANT":
        require(
            all(extent or not more for extent, more in zip(x.shape, added, strict=True)),
            f"{params.padding_mode} padding cannot mirror an empty axis of {list(x.shape)}",
        )
    elif value is None:
        constant = params.constant_value
        require(holds(x.dtype, constant), f"constant_value: {x.dtype} cannot hold {constant}")
    else:
        require_kind(value, "biufc", "the value")
        require(value.size == 1, f"the value must be one number, found shape {list(value.shape)}")
    return x.like([extent + more for extent, more in zip(x.shape, added, strict=True)])


@reg_kernel(PadParameter)
def pad(
    params: PadParameter,
    x: Array,
    paddings: Array,
    value: Array | None = None,
    *,
    site: Site,
    out: Array | None,
) -> Array:
    widths = params.widths(TensorSpec.of(x), TensorSpec.of(paddings))
    if not any(map(any, widths)):
        return x
    if params.padding_mode == "REFLECT":
        return np.pad(x, widths, "reflect")
    if params.padding_mode == "SYMMETRIC":
        return np.pad(x, widths, "symmetric")
    constant = params.constant_value if value is None else value.item()
    y = np.empty(site.outputs[0].shape, x.dtype) if out is None else out
    y[tuple(slice(before, before + n) for (before, _), n in zip(widths, x.shape, strict=True))] = x
    planes = y[..., None]  # gives the last axis, too, a next one to make planes with
    for axis, (before, after) in enumerate(widths):
        if before or after:
            border = Border(top=before, bottom=after)
            fill_inner_border(planes, border, constant, axes=(axis, axis + 1))
    return y
