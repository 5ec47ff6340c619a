"""The kernel that copies runs of elements from, or to, the places that indices name."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opulate.base.dims import ceil_divide
from opulate.kernels.common.checks import require_indices
from opulate.kernels.common.views import broadcast_to, strided, workspace
from opulate.kernels.jit.access import Access, Arguments, Tail, tail_of, vectors
from opulate.kernels.jit.binding import Phases
from opulate.kernels.jit.ir import I8, I32, I64, Function, Type, Value
from opulate.kernels.jit.launches import window_of
from opulate.kernels.jit.mapping import as_words, merged_axes
from opulate.kernels.jit.target import current_target
from opulate.kernels.plan import HostCall, If, Launch
from opulate.registry import Buffers
from opulate.registry.site import Call
from opulate.schema.dtypes import Array


class Axis(NamedTuple):
    """An axis that is addressed by int32 `indices`, which broadcast against the runs."""

    indices: Array
    extent: int
    stride: int


@dataclass(frozen=True)
class IndexKernel:
    scatters: bool
    source: Access
    target: Access
    indices: tuple[Access, ...]
    tail: Tail

    def emit(self, f: Function) -> None:
        with f.loop(*f.bounds(0)) as row, f.loop(*f.bounds(1)) as pixel:
            source, target = self.source.at(f, row, pixel), self.target.at(f, row, pixel)
            for access in self.indices:
                offset = self._offset(f, access, row, pixel)
                source, target = (
                    (source, target + offset) if self.scatters else (source + offset, target)
                )
            for column, valid in vectors(f, *f.bounds(2), self.tail):
                self.target.store(target, column, self.source.load(source, column, valid), valid)

    def _offset(self, f: Function, access: Access, row: Value, pixel: Value) -> Value:
        """An index that is out of range is noted, and taken as 0."""
        given, extent = (
            access.at(f, row, pixel).load(I32).convert(I64),
            f.integer(f"{access.name}.extent"),
        )
        index = (given + extent).where(given < 0, given)
        is_outside = (index < 0) | (index >= extent)
        with f.when(is_outside):
            # As one word, since several threads may write it.
            f.pointer("fault").store(given << 32 | extent)
            (f.pointer("fault") + 8).store(f.constant(1, Type(I8)))
        return f.index(0).where(is_outside, index) * f.integer(f"{access.name}.stride")


def index_phases(
    source: Array, target: Array, axes: Sequence[Axis], *, scatters: bool = False
) -> Phases:
    """The launch, and a host call that raises the error if it has noted an index.

    `source` and `target` are (runs..., columns). The indexed one stays at the start of `axes`.
    """
    *runs, columns = target.shape
    starts = [as_words(source)[..., 0], as_words(target)[..., 0]]
    walked = merged_axes([*starts, *(broadcast_to(axis.indices, tuple(runs)) for axis in axes)])
    fault, lanes = workspace((2,), np.int64), current_target().lanes
    arguments: Arguments = {"fault": fault}
    ends = [
        Access.of(
            name, strided(view, (*view.shape, columns), (*view.strides, end.strides[-1])), arguments
        )
        for name, view, end in zip(("source", "target"), walked, (source, target), strict=False)
    ]
    indices = []
    for n, (axis, view) in enumerate(zip(axes, walked[2:], strict=True)):
        indices.append(Access.of(f"i{n}", view[..., None], arguments))
        arguments |= {f"i{n}.extent": axis.extent, f"i{n}.stride": axis.stride}
    kernel = IndexKernel(scatters, ends[0], ends[1], tuple(indices), tail_of(columns, lanes))
    rows, pixels = math.prod(walked[0].shape[:-1]), walked[0].shape[-1]
    # Where an index repeats, the last update has to win: so one thread makes them all.
    cycles = 0 if scatters else rows * pixels * (4 + 2 * ceil_divide(columns, lanes))

    yield [Launch(kernel, arguments, window_of((rows, pixels, columns), (1, 1, lanes)), cycles)]
    yield If(fault.view(np.bool_)[8], [HostCall(_reporting, Buffers([fault], [], fault))])


def _reporting(buffers: Buffers) -> Call:
    (fault,) = buffers.inputs
    return lambda: require_indices(np.array(fault[0] >> 32), int(fault[0]) & 0xFFFFFFFF)
