"""Device rules for StridedSlice, SliceFusion and Crop. All become StridedSlice with axes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from opulate.base.dims import is_same, is_static
from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.helpers import (
    is_computed,
    rank,
    rank_above,
    rank_is_not,
)
from opulate.converter.device.rules import loud, silent
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import integers
from opulate.graph import Node, Tensor
from opulate.kernels.operators.slicing import CropParameter, SliceParameter, StridedSliceParameter
from opulate.schema.dtypes import UNRANKED


class _Cuts(NamedTuple):
    slices: dict[int, slice]
    shrunk: list[int]
    added: list[int]


def _cuts(node: Node[StridedSliceParameter]) -> _Cuts | None:
    """What a StridedSlice with constant bounds does to each axis."""
    lists, count = [integers(node, i) for i in range(1, len(node.inputs))], rank(node)
    known = [values for values in lists if values is not None]
    if len(known) < len(lists) or count is None:
        return None
    steps = known[-1] if len(known) > 2 else [1] * len(known[0])
    entries = list(map(slice, known[0], known[1], steps))
    if len(known) == 4:
        return _Cuts({a % count: s for a, s in zip(known[2], entries, strict=True)}, [], [])
    cuts, axis = _Cuts({}, [], []), 0
    for position, entry in enumerate(entries):
        masks = {name for name, mask in node.params if mask >> position & 1}
        if "ellipsis_mask" in masks:
            later = range(position + 1, len(entries))
            axis = count - sum(not node.params.new_axis_mask >> i & 1 for i in later)
        elif "new_axis_mask" in masks:
            cuts.added.append(axis - len(cuts.shrunk) + len(cuts.added))
        else:
            cuts.slices[axis] = _masked(entry, masks)
            cuts.shrunk.extend([axis] * ("shrink_axis_mask" in masks))
            axis += 1
    return cuts


def _masked(entry: slice, masks: set[str]) -> slice:
    start = None if "begin_mask" in masks else entry.start
    if "shrink_axis_mask" in masks:
        start = (0 if entry.step > 0 else -1) if start is None else start
        return slice(start, start + 1 or None, 1)
    return slice(start, None if "end_mask" in masks else entry.stop, entry.step)


def _is_in_range(entry: slice, extent: int) -> bool:
    bounds = [bound for bound in (entry.start, entry.stop) if bound is not None]
    if entry.step < 0:
        return (
            len(bounds) == 2
            and -extent <= entry.start < extent
            and -extent - 1 <= entry.stop < extent
        )
    if extent < 0:
        return entry.stop is None or entry.stop <= 1
    return all(-extent <= bound <= extent for bound in bounds)


def _may_be_misread(node: Node[StridedSliceParameter]) -> bool:
    """For bounds that are computed. Those of a masked slice are taken to be in range."""
    masks, steps = dict(node.params), integers(node, len(node.inputs) - 1)
    if len(node.inputs) < 4 or steps is None or min(steps, default=1) < 0:
        return True
    is_unmasked = len(node.inputs) == 4 and not any(masks.values())
    return is_unmasked or bool(masks["ellipsis_mask"] or masks["new_axis_mask"])


def _is_misread(node: Node[StridedSliceParameter]) -> bool:
    cuts, shape, masks = _cuts(node), node.inputs[0].shape, dict(node.params)
    if cuts is None:
        return _may_be_misread(node)
    if len(node.inputs) == 5:
        return any(masks.values()) or any(
            (s.step < 0 and not _is_in_range(s, shape[axis])) or 0 <= shape[axis] < -s.start
            for axis, s in cuts.slices.items()
        )
    if len(node.inputs) == 3 or masks["ellipsis_mask"] or cuts.added:
        return True
    if masks["shrink_axis_mask"] & masks["begin_mask"]:
        return True
    # The runtime looks at the end and the stride of a shrunk axis too.
    starts, ends, steps = (integers(node, position) or [] for position in (1, 2, 3))
    for axis in cuts.shrunk:
        least = shape[axis] if shape[axis] >= 0 else max(starts[axis] + 1, -starts[axis])
        if steps[axis] < 0 or least < abs(ends[axis]):
            return True
    return not all(_is_in_range(entry, shape[axis]) for axis, entry in cuts.slices.items())


def _is_plain(node: Node[StridedSliceParameter]) -> bool:
    """Whether its bounds are known, and meet known extents one by one."""
    skips_axes = node.params.ellipsis_mask or node.params.new_axis_mask
    is_known = is_static(node.inputs[0].shape) and not is_computed(node, 1, 2, 3)
    return is_known and len(node.inputs) < 5 and not skips_axes


@silent(
    "StridedSlice",
    "misreads bounds out of range, and open bounds with a negative stride",
    lambda n: _is_plain(n) and _is_misread(n),
)
@silent(
    "StridedSlice",
    "misreads bounds that turn out to be out of range, and some ellipses and new axes",
    lambda n: not _is_plain(n) and _is_misread(n),
    severity="risk",
)
def strided_slice(editor: Editor, node: Node[StridedSliceParameter]) -> Replacement:
    if (cuts := _cuts(node)) is None:
        return _with_listed_axes(editor, node)
    y = _sliced(node.inputs[0], cuts.slices)
    return emit.unsqueeze(emit.squeeze(y, cuts.shrunk), cuts.added)


def _with_listed_axes(editor: Editor, node: Node[StridedSliceParameter]) -> Replacement:
    steps = integers(node, 3) if len(node.inputs) == 4 else None
    if not steps or node.params.has_masks:
        return None
    return editor.redo(node, [*node.inputs[:3], list(range(len(steps))), steps])


def _sliced(x: Tensor, slices: Mapping[int, slice]) -> Tensor:
    """Backward slices become a reversal and a forward slice, whose ends the runtime clamps."""
    backward = sorted(axis for axis, entry in slices.items() if entry.step < 0)
    if backward:
        x = emit.add("ReverseV2", x, axis=backward)
    rows = [(*_forward(entry, x.shape[axis]), axis) for axis, entry in sorted(slices.items())]
    rows = [row for row in rows if row[:3] not in ((0, emit.END, 1), (0, x.shape[row[3]], 1))]
    if not rows:
        return x
    starts, stops, steps, axes = zip(*rows, strict=True)
    return emit.add("StridedSlice", x, starts, stops, axes, steps)


def _forward(entry: slice, extent: int) -> tuple[int, int, int]:
    if entry.step < 0:
        start, stop = (None if bound is None else ~bound for bound in (entry.start, entry.stop))
        entry = slice(start, stop, -entry.step)
    if extent >= 0:
        return entry.indices(extent)
    start = entry.start if entry.start and entry.start > -emit.END else 0
    return start, emit.END if entry.stop is None else entry.stop, entry.step


def _lists_other_axes(node: Node[SliceParameter]) -> bool:
    axes, count = list(node.params.axes), rank(node)
    return bool(axes) and axes != list(range(len(axes) if count is None else count))


@silent("SliceFusion", "is wrong unless `axes` lists every axis in order", _lists_other_axes)
@loud("SliceFusion", "refuses a rank above 6", lambda n: rank_above(n, 6))
def slice_by_strides(editor: Editor, node: Node[SliceParameter]) -> Replacement:
    x, starts, sizes = node.inputs[0], integers(node, 1), integers(node, 2)
    if starts is None or sizes is None or x.shape == UNRANKED:
        return None
    axes = [axis % len(x.shape) for axis in node.params.axes or range(len(starts))]
    entries = [slice(a, None if n < 0 else a + n, 1) for a, n in zip(starts, sizes, strict=True)]
    return _sliced(x, dict(zip(axes, entries, strict=True)))


@silent(
    "StridedSlice SliceFusion",
    "may keep the first start that it meets in a loop",
    lambda n: is_computed(n, 1),
    given=lambda context, n: context.loading.is_in_a_loop(n),
)
def slice_by_gathers(editor: Editor, node: Node) -> Replacement:
    (x, begin, end, *rest), masks = node.inputs, dict(node.params)
    is_strided, count = isinstance(node.params, StridedSliceParameter), begin.size
    steps = integers(node, len(node.inputs) - 1) if rest else [1] * count
    axes = integers(node, 3) if len(rest) == 2 else masks.get("axes") or range(count)
    is_plain = not (masks.get("ellipsis_mask") or masks.get("new_axis_mask") or x.quant)
    if not (is_plain and steps and axes and min(steps) > 0 and x.shape != UNRANKED):
        return None
    shrunk = []
    entries = zip(axes, emit.scalars(begin), emit.scalars(end), steps, strict=True)
    for position, (axis, start, stop, step) in enumerate(entries):
        flags = {name for name, mask in masks.items() if is_strided and mask >> position & 1}
        extent = emit.dim(x, axis)
        first, last = (emit.clip(emit.from_front(n, extent), 0, extent) for n in (start, stop))
        first = emit.const(0) if "begin_mask" in flags else first
        if "shrink_axis_mask" in flags:
            shrunk.append(axis)
            size = emit.const(1)
        elif is_strided:
            last = extent if "end_mask" in flags else last
            size = emit.ceil_div(emit.maximum(last - first, 0), step)
        else:
            size = emit.where(stop < 0, extent - first, stop)
        if first.is_constant and size.is_constant:
            x = emit.cut(x, axis, first, first + size * step, step)
        else:
            x = emit.gather(x, emit.arange(size) * step + first, axis)
    return emit.squeeze(x, shrunk)


def _crops_oddly(context: Context, node: Node[CropParameter]) -> bool:
    axis, offsets = node.params.axis, node.params.offsets
    is_short = len(offsets) != 4 - axis and any(offsets)
    kept = [context.shape(tensor)[:axis] for tensor in node.inputs]
    return rank_is_not(node, 4) or axis < 0 or is_short or not is_same(*kept)


@silent(
    "Crop",
    "needs rank 4, an axis from 0 up, an offset for each axis, and equal extents before them",
    given=_crops_oddly,
)
def crop(editor: Editor, node: Node[CropParameter]) -> Replacement:
    y, reference = node.inputs
    axes, offsets = range(node.params.axis % y.ndim, y.ndim), list(node.params.offsets or [0])
    starts = offsets * len(axes) if len(offsets) == 1 else offsets
    for axis, start in zip(axes, starts, strict=False):
        y = emit.cut(y, axis, start, emit.dim(reference, axis) + start)
    return y
