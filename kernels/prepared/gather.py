"""Gathering from an encoded table, of which only the chosen rows are widened."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opulate.kernels.common.checks import integer, require_indices
from opulate.kernels.common.movement import move_integers
from opulate.kernels.operators.gather import GatherParameter
from opulate.registry import Buffers, Site, Step, reg_prepare
from opulate.registry.encoding import EncodedSpec
from opulate.registry.site import Call


@reg_prepare(GatherParameter)
def prepare_gather(params: GatherParameter, site: Site) -> Step | Callable[..., Any]:
    table, indices, along = site.inputs
    if not isinstance(table, EncodedSpec) or indices.dtype.kind not in "iu":
        return move_integers(params, site)
    axis = integer(along, "axis") % table.ndim

    def bind(buffers: Buffers) -> Call:
        (picks,), (y,) = buffers.inputs, buffers.outputs

        def call() -> None:
            require_indices(picks, table.shape[axis])
            if y.size:
                np.copyto(y, table.encoding.taken(picks.ravel(), axis).widened().reshape(y.shape))

        return call

    return Step(bind, [indices])
