"""`tiled_launch`: launches run in turn on a few rows at a time, so that those stay in cache.

Each launch is planned for all the rows. What they hand on lies in a `Tile`, which has room for only
a few: before each call, its address is moved back by as many rows as have gone before.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opulate.kernels.common.buffers import Buffer, Pointer
from opulate.kernels.common.views import View, pointer_to
from opulate.kernels.jit.ir import Function, Value
from opulate.kernels.jit.launches import window_of
from opulate.kernels.plan import Launch
from opulate.schema.dtypes import Array, DType

TILE_ROWS = 24
"""A multiple of the usual heights of a product's registers."""


class Tile:
    """Rows of `pitch` bytes, for `batches` matrices of `height` rows each."""

    def __init__(self, batches: int, height: int, pitch: int) -> None:
        self.batches, self.height, self.pitch = batches, height, pitch
        self.buffer = Buffer("temporary", 0, "tile")

    @property
    def nbytes(self) -> int:
        """The room that each thread needs."""
        return TILE_ROWS * self.pitch

    def view(self, start: int, columns: int, dtype: DType) -> Array:
        """(batches, height, columns), from that byte of each row on."""
        shape, strides = (self.batches, self.height, columns), (0, self.pitch, dtype.itemsize)
        return View(self.buffer, shape, dtype, strides, start)


class _Member(NamedTuple):
    kernel: Any
    arguments: tuple[str, ...]
    in_tile: tuple[str, ...]
    """The arguments that point into the tile."""
    is_batched: bool
    """Whether its window starts with batches and rows, and not with the rows of all batches."""
    rank: int


@dataclass(frozen=True)
class TiledKernel:
    members: tuple[_Member, ...]

    def emit(self, f: Function) -> None:
        (first, end), height = f.bounds(1), f.integer("height")
        with f.loop(*f.bounds(0)) as batch, f.loop(first, end, TILE_ROWS) as top:
            bottom = (top + TILE_ROWS).at_most(end)
            shift = (f.thread * TILE_ROWS - top) * f.integer("pitch")
            for at, member in enumerate(self.members):
                words = {name: f.integer(f"{at}.{name}") for name in member.arguments}
                words |= {name: words[name] + shift for name in member.in_tile}
                bounds: list[Value] = [batch * height + top, batch * height + bottom]
                if member.is_batched:
                    bounds = [batch, batch + 1, top, bottom]
                for dimension in range(len(bounds) // 2, member.rank):
                    bounds += [f.index(0), f.integer(f"{at}:end{dimension}")]
                f.call_kernel(member.kernel.emit, words, bounds)


def tiled_launch(launches: Sequence[tuple[Launch, bool]], tile: Tile, scratch: Array) -> Launch:
    """Each launch comes with whether it is batched. `scratch` has a tile for each thread."""
    arguments: dict[str, Any] = {"height": tile.height, "pitch": tile.pitch}
    members, (buffer, start) = [], pointer_to(scratch)
    for at, (launch, is_batched) in enumerate(launches):
        in_tile = {
            name: Pointer(buffer, start + x.offset)
            for name, x in launch.arguments.items()
            if isinstance(x, Pointer) and x.buffer is tile.buffer
        }
        arguments |= {f"{at}.{name}": x for name, x in (launch.arguments | in_tile).items()}
        arguments |= {f"{at}:end{axis}": each.end for axis, each in enumerate(launch.window)}
        names = tuple(launch.arguments), tuple(in_tile)
        members.append(_Member(launch.kernel, *names, is_batched, len(launch.window)))
    window = window_of((tile.batches, tile.height), (1, TILE_ROWS))
    cycles = sum(launch.cycles for launch, _ in launches)
    return Launch(TiledKernel(tuple(members)), arguments, window, cycles)
