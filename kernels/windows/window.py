"""`Window`: the positions that a kernel visits, to be divided among threads or into cache tiles.

Axes count as in numpy, outermost first. A window never changes; each method returns a new one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opulate.base.dims import ceil_divide, maximum, minimum
from opulate.base.errors import InputError
from opulate.schema.dtypes import Shape


@dataclass(frozen=True)
class Dimension:
    """The positions `range(start, end, step)` along one axis."""

    start: int = 0
    end: int = 1
    step: int = 1
    is_broadcast: bool = False
    """Whether its one position stands for all of another window's, and so never moves."""

    def __post_init__(self) -> None:
        if self.step < 1:
            raise InputError(f"a window's step must be positive, found {self.step}")

    @property
    def positions(self) -> range:
        return range(self.start, self.end, self.step)

    @property
    def count(self) -> int:
        """How many steps it takes."""
        return maximum(ceil_divide(self.end - self.start, self.step), 0)


@dataclass(frozen=True, init=False)
class Window:
    """A start, an end and a step for each axis.

    >>> rows = Window.over((10, 8), steps=(2, 8))
    >>> [(part[0].start, part[0].end) for part in rows.split(0, 2)]
    [(0, 6), (6, 10)]
    """

    dimensions: tuple[Dimension, ...]

    def __init__(self, *dimensions: Dimension) -> None:
        object.__setattr__(self, "dimensions", dimensions)

    @classmethod
    def over(cls, shape: Sequence[int], steps: Sequence[int] | None = None) -> Window:
        """The window that covers `shape`, with each end rounded up to a whole step."""
        steps = [1] * len(shape) if steps is None else steps
        if len(steps) != len(shape):
            raise InputError(f"expected a step for each axis of {list(shape)}, found {list(steps)}")
        return cls(
            *(_in_whole_steps(Dimension(0, n, s)) for n, s in zip(shape, steps, strict=True))
        )

    def __getitem__(self, axis: int) -> Dimension:
        return self.dimensions[self._axis(axis)]

    def __iter__(self) -> Iterator[Dimension]:
        return iter(self.dimensions)

    def __len__(self) -> int:
        return len(self.dimensions)

    @property
    def shape(self) -> Shape:
        """The number of steps along each axis."""
        return tuple(dimension.count for dimension in self)

    @property
    def count(self) -> int:
        """The number of steps in all."""
        return math.prod(self.shape)

    @property
    def index(self) -> tuple[slice, ...]:
        """Selects all that the window covers from an array."""
        return tuple(slice(dimension.start, dimension.end) for dimension in self)

    def tiles(self) -> Iterator[tuple[slice, ...]]:
        """For each step, in row-major order, the index of the block that it covers."""
        spans = ([slice(at, min(at + d.step, d.end)) for at in d.positions] for d in self)
        return itertools.product(*spans)

    def validate(self) -> None:
        """Raise `InputError` unless every axis runs forwards by a whole number of steps."""
        for axis, d in enumerate(self):
            if d.end < d.start or (d.end - d.start) % d.step:
                raise InputError(
                    f"axis {axis} of the window cannot go from {d.start} to {d.end} "
                    f"in steps of {d.step}"
                )

    def with_dimension(self, axis: int, dimension: Dimension) -> Window:
        dimensions = list(self)
        dimensions[self._axis(axis)] = dimension
        return Window(*dimensions)

    def adjust(self, axis: int, *, start: int = 0, end: int = 0) -> Window:
        """Move the start and the end of `axis`, each by its own amount."""
        d = self[axis]
        if d.is_broadcast:
            return self
        return self.with_dimension(axis, Dimension(d.start + start, d.end + end, d.step))

    def shift(self, axis: int, offset: int) -> Window:
        return self.adjust(axis, start=offset, end=offset)

    def shift_dimensions(self, count: int) -> Window:
        """Drop the `count` innermost axes and move the others inwards, keeping the rank."""
        if not 0 <= count <= len(self):
            raise InputError(f"cannot shift a window of {len(self)} axes by {count}")
        return Window(*[Dimension()] * count, *self.dimensions[: len(self) - count])

    def scale(self, axis: int, factor: float) -> Window:
        """Multiply start, end and step, rounding down; then round the end up to a whole step."""
        d = self[axis]
        if d.is_broadcast:
            return self
        start, end, step = (math.floor(value * factor) for value in (d.start, d.end, d.step))
        return self.with_dimension(axis, _in_whole_steps(Dimension(start, end, step)))

    def collapse(self, whole: Window, first: int = 0, last: int = -1) -> Window:
        """Merge the axes from `first` to `last` into one, if they cover one unbroken run.

        They do if each after the first spans all of `whole`, from 0 and one element at a time.
        Otherwise the window is returned as it is.
        """
        first, last = self._axis(first), self._axis(last)
        outer, inner = self[first], range(first + 1, last + 1)
        is_run = outer.step == 1 and not outer.is_broadcast
        if not (inner and is_run and all(self[i] == Dimension(0, whole[i].end) for i in inner)):
            return self
        size = math.prod(self[axis].end for axis in inner)
        merged = Dimension(outer.start * size, outer.end * size)
        return Window(*self.dimensions[:first], merged, *self.dimensions[last + 1 :])

    def broadcast(self, shape: Sequence[int]) -> Window:
        """The window onto an operand of `shape`: it stays put along the axes of extent 1."""
        if len(shape) > len(self):
            raise InputError(f"a window of {len(self)} axes cannot broadcast {list(shape)}")
        extents = [1] * (len(self) - len(shape)) + list(shape)
        fixed = Dimension(is_broadcast=True)
        return Window(*(fixed if n == 1 else d for d, n in zip(self, extents, strict=True)))

    def split(self, axis: int, parts: int) -> list[Window]:
        """`parts` windows that share the steps of `axis`. The first few take one step more."""
        if parts < 1:
            raise InputError(f"a window splits into at least one part, found {parts}")
        d = self[axis]
        if d.is_broadcast:
            return [self] * parts
        each, longer = d.count // parts, d.count % parts
        steps = (i * each + minimum(i, longer) for i in range(parts + 1))
        cuts = [minimum(d.start + count * d.step, d.end) for count in steps]
        return [self.with_dimension(axis, Dimension(*c, d.step)) for c in itertools.pairwise(cuts)]

    def first_slice(self, rank: int) -> Window:
        """All of the `rank` innermost axes, at the first position of the others."""
        outer = self._outer(rank)
        return Window(*(_at(d, d.start) for d in outer), *self.dimensions[len(outer) :])

    def slide(self, current: Window, rank: int) -> Window | None:
        """The slice after `current`, or None if that is the last."""
        for axis, d in reversed(list(enumerate(self._outer(rank)))):
            position = current[axis].start + d.step
            if position < d.end:
                return current.with_dimension(axis, _at(d, position))
            current = current.with_dimension(axis, _at(d, d.start))
        return None

    def slices(self, rank: int) -> Iterator[Window]:
        """The first slice, and each that sliding reaches."""
        current = self.first_slice(rank) if self.count else None
        while current is not None:
            yield current
            current = self.slide(current, rank)

    def _axis(self, axis: int) -> int:
        if not -len(self) <= axis < len(self):
            raise InputError(f"a window of {len(self)} axes has no axis {axis}")
        return axis % len(self)

    def _outer(self, rank: int) -> tuple[Dimension, ...]:
        if not 0 <= rank <= len(self):
            raise InputError(f"a window of {len(self)} axes has no slice of {rank}")
        return self.dimensions[: len(self) - rank]


def _in_whole_steps(d: Dimension) -> Dimension:
    return replace(d, end=d.start + d.count * d.step)


def _at(d: Dimension, position: int) -> Dimension:
    """The one step of `d` that starts at `position`."""
    return replace(d, start=position, end=min(position + d.step, d.end))
