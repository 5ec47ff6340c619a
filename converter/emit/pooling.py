"""Max and average pooling at any rank, with channels first: by a primitive, or axis by axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opulate.converter import emit
from opulate.converter.emit.windows import UNIT, Slide, on_image, pad_attributes, slides_over
from opulate.graph import Tensor


def max_pool(x: Tensor, slides: Sequence[Slide]) -> Tensor:
    return _primitive("MaxPoolFusion", x, slides) or _maxima(x, slides)


def average_pool(x: Tensor, slides: Sequence[Slide]) -> Tensor:
    """The padding does not count."""
    return _primitive("AvgPoolFusion", x, slides) or _means(x, slides)


def padded_average_pool(x: Tensor, stated: Sequence[Slide], slides: Sequence[Slide]) -> Tensor:
    """The `stated` padding counts, but not what `slides` add to it."""
    x = emit.pad(x, [(0, 0), (0, 0), *((s.before, s.after) for s in stated)])
    pairs = zip(stated, slides, strict=True)
    return average_pool(x, [replace(s.padded(), after=slide.after - s.after) for s, slide in pairs])


def global_pool(x: Tensor, is_max: bool) -> Tensor:
    if x.ndim != 4:
        return emit.reduce("Max" if is_max else "Mean", x, range(2, x.ndim), keep=True)
    return on_image("MaxPoolFusion" if is_max else "AvgPoolFusion", x, global_=True)


def adaptive_pool(x: Tensor, sizes: Sequence[int], is_max: bool) -> Tensor:
    """To those sizes, by windows that may differ in length and overlap. -1 keeps an extent."""
    if all(size == 1 for size in sizes):
        return global_pool(x, is_max)
    pairs = list(zip(x.shape[2:], sizes, strict=True))
    if all(size < 0 or (extent > 0 and extent % size == 0) for extent, size in pairs):
        kernel = [1 if size < 0 else extent // size for extent, size in pairs]
        slides = slides_over(emit.dims(x)[2:], kernel, kernel, pads=[0, 0] * len(kernel))
        return max_pool(x, slides) if is_max else average_pool(x, slides)
    for axis, size in enumerate(sizes, 2):
        if size > 0:
            extent, places = emit.dim(x, axis), emit.unsqueeze(emit.arange(size), [1])
            starts, ends = places * extent / size, emit.ceil_div((places + 1) * extent, size)
            taps = starts + emit.arange(emit.ceil_div(extent, size) + 1)
            windows = emit.gather(x, emit.minimum(taps, ends - 1), axis)
            if not is_max:
                shares = emit.real(taps < ends) / emit.real(ends - starts)
                windows = windows * emit.along(shares, axis, windows.ndim)
            x = emit.reduce("Max" if is_max else "Sum", windows, [axis + 1])
    return x


def _primitive(op: str, x: Tensor, slides: Sequence[Slide]) -> Tensor | None:
    if len(slides) > 2 and x.shape[2] == slides[0].kernel == 1 and emit.is_all(slides[0].count, 1):
        y = _primitive(op, emit.squeeze(x, [2]), slides[1:])  # an image that is passed as a volume
        return y and emit.unsqueeze(y, [2])
    if len(slides) > 2 or any(s.span != s.kernel for s in slides):
        return None
    if len(slides) == 1:
        y = _primitive(op, emit.unsqueeze(x, [2]), [UNIT, *slides])
        return y and emit.squeeze(y, [2])
    padding = pad_attributes(slides, "pad")
    if padding is None:
        return None
    y = on_image(
        op,
        emit.real(x),
        kernel_size=[slide.kernel for slide in slides],
        strides=[slide.stride for slide in slides],
        **padding,
    )
    return emit.cast(y, x.dtype)


def _is_inside(taps: Tensor, slide: Slide) -> Tensor:
    return (taps >= 0) & (taps < slide.extent)


def _real_taps(slide: Slide) -> Tensor:
    """The taps, with each one in the padding moved to one of its own window that is not."""
    taps = slide.taps()
    is_inside = _is_inside(taps, slide)
    spare = emit.reduce("Max", emit.where(is_inside, taps, 0), [1], keep=True)
    return emit.where(is_inside, taps, spare)


def _maxima(x: Tensor, slides: Sequence[Slide]) -> Tensor:
    for axis, slide in enumerate(slides, 2):
        emit.graph().spend(slide.kernel)
        taps = _real_taps(slide)
        y = emit.gather(x, emit.gather(taps, 0, 1), axis)
        for step in range(1, slide.kernel):
            y = emit.maximum(y, emit.gather(x, emit.gather(taps, step, 1), axis))
        x = y
    return x


def max_indices(x: Tensor, slides: Sequence[Slide], storage_order: int) -> Tensor:
    """The flat index of each maximum. Going from the last axis back, the first one wins a tie."""
    batch, channels, *extents = emit.dims(x)
    places = None
    for at, slide in reversed(list(enumerate(slides))):
        axis, taps = at + 2, _real_taps(slide)
        windows = emit.gather(x, taps, axis)
        best = emit.arg_extreme("ArgMaxFusion", windows, axis + 1, keep=False)
        rows = emit.along(emit.arange(slide.count) * slide.kernel, axis, x.ndim)
        chosen = emit.gather(emit.reshape(taps, [-1]), best + rows, 0)
        offsets = chosen * emit.product(extents[:at] if storage_order else extents[at + 1 :])
        places = offsets + emit.take_along(places, chosen, axis) if places else offsets
        x = emit.take_along(x, chosen, axis)
    planes = emit.reshape(emit.arange(batch * channels), [batch, channels])
    return emit.along(planes, 0, x.ndim) * emit.product(extents) + (places or 0)


def window_sums(x: Tensor, slides: Sequence[Slide]) -> Tensor:
    for axis, slide in enumerate(slides, 2):
        windows = emit.gather(
            emit.pad_axis(x, axis, slide.before, slide.after, 0), slide.padded().taps(), axis
        )
        x = emit.reduce("Sum", windows, [axis + 1])
    return x


def _means(x: Tensor, slides: Sequence[Slide]) -> Tensor:
    counts = emit.const(1, x.dtype)
    for axis, slide in enumerate(slides, 2):
        inside = emit.reduce("Sum", emit.cast(_is_inside(slide.taps(), slide), x.dtype), [1])
        counts = counts * emit.along(inside, axis, x.ndim)
    return window_sums(x, slides) / counts
