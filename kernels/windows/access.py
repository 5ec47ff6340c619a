"""Access windows: which elements of a tensor a kernel touches as it steps through a `Window`."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opulate.base.dims import maximum
from opulate.base.errors import InputError
from opulate.kernels.windows.window import Dimension, Window
from opulate.registry import Border

_NO_BORDER = Border()


class _Reach(NamedTuple):
    """An access along one axis of the tensor."""

    axis: int
    driver: int
    """The axis of the window whose steps move it."""
    size: int
    offset: int
    scale: float

    def first(self, position: int) -> int:
        return math.floor(position * self.scale) + self.offset

    def span(self, steps: Dimension) -> tuple[int, int]:
        last = steps.start + (steps.count - 1) * steps.step
        return self.first(steps.start), self.first(last) + self.size

    def within(self, steps: Dimension, low: int, high: int) -> Dimension:
        """The `steps` that touch nothing outside `low:high`."""
        skipped = bisect.bisect_left(steps.positions, low, key=self.first)
        stop = bisect.bisect_right(steps.positions, high - self.size, skipped, key=self.first)
        start, end = (min(steps.start + n * steps.step, steps.end) for n in (skipped, stop))
        return Dimension(start, end, steps.step, steps.is_broadcast)


@dataclass(frozen=True, kw_only=True)
class AccessWindow:
    """At window position (row, column), a kernel touches a block of `height` by `width` elements.

    The block's corner is at (row * scale_y + y, column * scale_x + x).

    >>> blur = AccessWindow(width=3, height=3, x=-1, y=-1)
    >>> blur.needed_border(Window.over((4, 6)), (4, 6))
    Border(top=1, right=1, bottom=1, left=1)
    >>> blur.shrink(Window.over((4, 6)), (4, 6)).shape
    (2, 4)
    """

    width: int
    height: int
    x: int = 0
    y: int = 0
    scale_x: float = 1
    scale_y: float = 1
    axes: tuple[int, int] = (-2, -1)
    """Which axes of the window and of the tensor are y and x: (1, 2) for NHWC."""

    def __post_init__(self) -> None:
        for name in ("width", "height", "scale_x", "scale_y"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise InputError(f"an access window's {name} must be positive, found {value}")

    def needed_border(self, window: Window, shape: Sequence[int]) -> Border:
        """The padding that a tensor of `shape` needs, if it can still be given some."""
        if not window.count:
            return _NO_BORDER
        (top, bottom), (left, right) = (r.span(window[r.driver]) for r in self._reaches())
        height, width = (shape[axis] for axis in self.axes)
        return Border(*(maximum(0, n) for n in (-top, right - width, bottom - height, -left)))

    def shrink(self, window: Window, shape: Sequence[int], border: Border = _NO_BORDER) -> Window:
        """The steps of `window` that stay inside a tensor of `shape`, whose `border` is fixed."""
        for reach, (before, after) in zip(self._reaches(), _sides(border), strict=True):
            steps = reach.within(window[reach.driver], -before, shape[reach.axis] + after)
            window = window.with_dimension(reach.driver, steps)
        return window

    def valid_region(
        self, window: Window, source: Window, undefined: Border = _NO_BORDER
    ) -> Window:
        """What holds meaningful values in the tensor that this access writes.

        `source` is the valid region of the kernel's input. Results that near its edges are
        meaningless if the kernel reads that far, and what lies beyond the edges is `undefined`.
        """
        region = [
            _between(max(steps.start, known.start), min(steps.end, known.end))
            for steps, known in zip(window, source, strict=True)
        ]
        margins = dict(zip(self.axes, _sides(undefined), strict=True))
        for reach in self._reaches():
            steps, known = window[reach.driver], source[reach.driver]
            before, after = margins[reach.driver]
            start, end = reach.span(steps) if steps.count else (0, 0)
            low, high = reach.first(known.start + before), reach.first(known.end - after)
            region[reach.axis] = _between(max(start, low), min(end, high))
        return Window(*region)

    def _drivers(self) -> tuple[int, int]:
        return self.axes

    def _reaches(self) -> tuple[_Reach, _Reach]:
        (y_axis, x_axis), (y_driver, x_driver) = self.axes, self._drivers()
        return (
            _Reach(y_axis, y_driver, self.height, self.y, self.scale_y),
            _Reach(x_axis, x_driver, self.width, self.x, self.scale_x),
        )


class TransposedAccessWindow(AccessWindow):
    """As `AccessWindow`, with the corner at (column * scale_y + y, row * scale_x + x)."""

    def _drivers(self) -> tuple[int, int]:
        return self.axes[1], self.axes[0]


def _sides(border: Border) -> tuple[tuple[int, int], tuple[int, int]]:
    return (border.top, border.bottom), (border.left, border.right)


def _between(start: int, end: int) -> Dimension:
    return Dimension(start, max(start, end))
