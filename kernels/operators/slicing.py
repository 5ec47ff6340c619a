"""SliceFusion, StridedSlice, Crop, ReverseV2 and ReverseSequence."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import TypeAlias

import numpy as np

from opulate.base.cases import assume, is_known
from opulate.base.dims import Dim, maximum, minimum
from opulate.base.limits import current_limits
from opulate.kernels.common.checks import (
    NonNegative,
    checked_axis,
    distinct_axes,
    integers,
    require,
    require_kind,
    unknown_shape,
)
from opulate.kernels.common.movement import MovementParameter, shares_one_scale
from opulate.registry import (
    Buffers,
    Decline,
    OpParameter,
    Site,
    Step,
    TensorSpec,
    reg_kernel,
    reg_populate,
    reg_prepare,
    reg_shape,
)
from opulate.registry.site import Call
from opulate.registry.specs import unknown_extent
from opulate.schema.dtypes import OBJECT, Array, Shape

Index: TypeAlias = tuple[int | slice | EllipsisType | None, ...]

_WHOLE = slice(None)
_END = 2**31 - 1  # no extent is larger


class SlicingParameter(MovementParameter):
    """The result is `x[params.index(x.shape, *other_inputs)]`."""

    def index(self, shape: Shape, *operands: TensorSpec) -> Index:
        """An index that covers every axis, and ends in an ellipsis so that it gives an array."""
        raise NotImplementedError

    def keeps_samples_apart(self, site: Site) -> bool:
        x, *operands = site.inputs
        if any(spec.value is None for spec in operands):
            return False
        # Bounds that take the whole batch must also fit a batch of one.
        wholes = _WHOLE, slice(0, None, 1), slice(None, None, 1), slice(0, _END, 1)
        return self.index(x.shape, *operands)[0] in wholes


@reg_shape(SlicingParameter)
def slicing_shape(params: SlicingParameter, x: TensorSpec, *operands: TensorSpec) -> TensorSpec:
    if len(operands) == 4 and operands[2].value is None:  # StridedSlice's axes
        return x.like(unknown_shape(x.ndim))
    shape, extents = [], iter(x.shape)
    for entry in params.index(x.shape, *operands)[:-1]:
        extent = 1 if entry is None else next(extents)
        if entry is None or isinstance(entry, slice):
            shape.append(_length(entry or _WHOLE, extent))
    return x.like(shape)


def _length(entry: slice, extent: int) -> int:
    """`len(range(extent)[entry])`, where any of the numbers may be open."""
    start, stop, step = entry.start, entry.stop, 1 if entry.step is None else entry.step
    if not any(isinstance(n, Dim) for n in (extent, start, stop, step)):
        return len(range(extent)[entry])
    if isinstance(step, Dim):
        return unknown_extent()
    if step < 0:  # the same elements as this takes from the mirror image
        start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
    firsts, lasts = [0], [extent]
    for bound, limits in (start, firsts), (stop, lasts):
        if bound is None or (limits is lasts and is_known(bound >= _END)):
            continue
        if not is_known(bound >= 0) and not is_known(bound < 0):
            return unknown_extent()
        if limits is lasts and is_known(bound >= 0) and is_known(bound <= extent):
            limits.clear()
        limits.append(bound if is_known(bound >= 0) else extent + bound)
    span = minimum(*(last - first for last in lasts for first in firsts))
    return (maximum(span, 0) + abs(step) - 1) // abs(step)


@reg_prepare(SlicingParameter)
def copy_view(params: SlicingParameter, site: Site) -> Step:
    x, *operands = site.inputs
    is_rescaled = site.is_quantized and not shares_one_scale(site)
    is_fixed = isinstance(params, CropParameter) or all(s.value is not None for s in operands)
    if is_rescaled or not is_fixed or x.dtype == OBJECT:
        raise Decline("it is no fixed view of an array of numbers")
    index = params.index(x.shape, *operands)

    def bind(buffers: Buffers) -> Call:
        view, y = buffers.inputs[0][index], buffers.outputs[0]
        return lambda: np.copyto(y, view)

    return Step(bind, inputs=[x])


def _sliced(params: SlicingParameter, x: Array, *operands: Array | None) -> Array:
    return x[params.index(x.shape, *(TensorSpec.of(a) for a in operands if a is not None))]


def _lists(names: str, operands: Sequence[TensorSpec]) -> list[list[int]]:
    """The values of operands that must all be as long as each other."""
    labelled = dict(zip(names.split(), operands, strict=True))
    lengths = {name: spec.size for name, spec in labelled.items()}
    require(len(set(lengths.values())) == 1, f"expected equal lengths, found {lengths}")
    current_limits().check("max_rank", operands[0].size, "the length of begin")
    return [integers(spec, name) for name, spec in labelled.items()]


def _along(axes: Sequence[int], slices: Sequence[slice], rank: int) -> Index:
    by_axis = dict(zip(axes, slices, strict=True))
    return (*(by_axis.get(axis, _WHOLE) for axis in range(rank)), ...)


@reg_populate("SliceFusion")
class SliceParameter(SlicingParameter):
    axes: tuple[int, ...] = ()
    """The axis that each entry of begin and size is for. With none, 0, 1, 2 and so on."""

    def index(self, shape: Shape, *operands: TensorSpec) -> Index:
        begins, sizes = _lists("begin size", operands)
        axes = distinct_axes(self.axes or range(len(begins)), len(shape), "axes")
        require(len(axes) == len(begins), f"axes {list(self.axes)} do not match begin {begins}")
        slices = []
        for axis, begin, size in zip(axes, begins, sizes, strict=True):
            fault = (
                f"begin {begin} and size {size} are out of range for axis {axis} of {list(shape)}"
            )
            for condition in begin >= 0, size >= -1, begin + maximum(size, 0) <= shape[axis]:
                require(condition, fault)
            is_rest = is_known(size == -1)
            size = size if is_rest or is_known(size >= 0) else unknown_extent()
            slices.append(slice(begin, None if is_rest else begin + size, 1))
        return _along(axes, slices, len(shape))


@reg_kernel(SliceParameter)
def slice_(params: SliceParameter, x: Array, begin: Array, size: Array) -> Array:
    return _sliced(params, x, begin, size)


class SliceMasks(OpParameter):
    """What StridedSlice shares with its gradient. Bit i is about entry i of the bounds."""

    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0


@reg_populate("StridedSlice")
class StridedSliceParameter(SlicingParameter, SliceMasks):
    """As in TensorFlow; or, with axes before the strides, as ONNX's Slice, which has no masks."""

    @property
    def has_masks(self) -> bool:
        return any(mask for _, mask in self)

    def index(self, shape: Shape, *operands: TensorSpec) -> Index:
        if len(operands) == 4:
            begins, ends, axes, strides = _lists("begin end axes strides", operands)
        elif len(operands) == 3:
            begins, ends, strides = _lists("begin end strides", operands)
        else:
            begins, ends = _lists("begin end", operands)
            strides = [1] * len(begins)
        require(all(map(assume, strides)), f"strides must not be 0, found {strides}")
        slices = list(map(slice, begins, ends, strides))
        if len(operands) == 4:
            return _along(distinct_axes(axes, len(shape), "axes"), slices, len(shape))
        return self._masked(shape, slices)

    def _masked(self, shape: Shape, slices: Sequence[slice]) -> Index:
        index = [self._entry(1 << position, entry) for position, entry in enumerate(slices)]
        require(index.count(...) <= 1, f"ellipsis_mask {self.ellipsis_mask} has more than one bit")
        spare = len(shape) - (len(index) - index.count(...) - index.count(None))
        require(spare >= 0, f"begin has {len(index)} entries, too many for shape {list(shape)}")
        gap = index.index(...) if ... in index else len(index)
        index[gap : gap + 1] = [_WHOLE] * spare
        for axis, entry in enumerate(entry for entry in index if entry is not None):
            require(
                isinstance(entry, slice | EllipsisType) or -shape[axis] <= entry < shape[axis],
                f"begin {entry} is out of range for the shrunk axis {axis} of {list(shape)}",
            )
        return (*index, ...)

    def _entry(self, bit: int, given: slice) -> int | slice | EllipsisType | None:
        if self.ellipsis_mask & bit:
            return ...
        if self.new_axis_mask & bit:
            return None
        if self.shrink_axis_mask & bit:
            masked = 0 if given.step > 0 else -1
            return masked if self.begin_mask & bit else given.start
        begin = None if self.begin_mask & bit else given.start
        return slice(begin, None if self.end_mask & bit else given.stop, given.step)


@reg_kernel(StridedSliceParameter)
def strided_slice(
    params: StridedSliceParameter,
    x: Array,
    begin: Array,
    end: Array,
    axes_or_strides: Array | None = None,
    strides: Array | None = None,
) -> Array:
    return _sliced(params, x, begin, end, axes_or_strides, strides)


@reg_populate("Crop")
class CropParameter(SlicingParameter):
    """The axes from `axis` on take the extents of the reference."""

    axis: int = 0
    offsets: tuple[NonNegative, ...] = ()
    """One for each cropped axis, or one for all."""

    def index(self, shape: Shape, *operands: TensorSpec) -> Index:
        reference = operands[0].shape
        axes = range(checked_axis(self.axis, len(shape)), len(shape))
        offsets = self.offsets if len(self.offsets) > 1 else (self.offsets or (0,)) * len(axes)
        require(
            len(offsets) == len(axes),
            f"offsets: expected 1 or {len(axes)} values, found {len(offsets)}",
        )
        require(
            len(reference) == len(shape)
            and all(o + reference[i] <= shape[i] for i, o in zip(axes, offsets, strict=True)),
            f"shape {list(reference)} at offsets {list(offsets)} does not fit in {list(shape)}",
        )
        slices = [slice(o, o + reference[i]) for i, o in zip(axes, offsets, strict=True)]
        return _along(axes, slices, len(shape))

    def keeps_samples_apart(self, site: Site) -> bool:
        return site.inputs[0].value is None and self.axis % site.inputs[0].ndim != 0


@reg_kernel(CropParameter)
def crop(params: CropParameter, x: Array, reference: Array) -> Array:
    return _sliced(params, x, reference)


@reg_populate("ReverseV2")
class ReverseParameter(SlicingParameter):
    axis: tuple[int, ...] = ()
    """With none here, the axes are input 1."""

    def index(self, shape: Shape, *operands: TensorSpec) -> Index:
        given = integers(operands[0], "axes") if operands and not self.axis else self.axis
        axes = distinct_axes(given, len(shape))
        return _along(axes, [slice(None, None, -1)] * len(axes), len(shape))


@reg_kernel(ReverseParameter)
def reverse(params: ReverseParameter, x: Array, axes: Array | None = None) -> Array:
    return _sliced(params, x, axes)


@reg_populate("ReverseSequence")
class ReverseSequenceParameter(MovementParameter):
    seq_dim: int = 0
    batch_dim: int = 0


@reg_shape(ReverseSequenceParameter)
def reverse_sequence_shape(
    params: ReverseSequenceParameter, x: TensorSpec, lengths: TensorSpec
) -> TensorSpec:
    batch, _ = distinct_axes((params.batch_dim, params.seq_dim), x.ndim, "batch_dim and seq_dim")
    require_kind(lengths, "iu", "lengths")
    require(
        lengths.shape == (x.shape[batch],),
        f"lengths must have shape [{x.shape[batch]}], found {list(lengths.shape)}",
    )
    return x.like()


@reg_kernel(ReverseSequenceParameter)
def reverse_sequence(params: ReverseSequenceParameter, x: Array, lengths: Array) -> Array:
    axes = params.batch_dim, params.seq_dim
    x = np.moveaxis(x, axes, (0, 1))
    batch, steps = x.shape[:2]
    require(((lengths >= 0) & (lengths <= steps)).all(), f"lengths must be in range 0 to {steps}")
    ends, step = lengths.astype(np.intp)[:, None], np.arange(steps)
    source = np.where(step < ends, ends - 1 - step, step)
    return np.moveaxis(x[np.arange(batch)[:, None], source], (0, 1), axes)
