"""The greedy loop of non-maximum suppression, which is all that numpy does slowly there."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from opulate.kernels.jit import provider, vecmath  # noqa: F401 (registers it)
from opulate.kernels.jit.access import Arguments
from opulate.kernels.jit.ir import BIT, FLOAT, I32, I64, Function, Type, Value, Variable
from opulate.kernels.jit.launches import call_now
from opulate.kernels.jit.llvm import JIT, CompileError
from opulate.kernels.jit.target import Target, current_target
from opulate.kernels.operators import detection
from opulate.registry import reg_kernel
from opulate.schema.dtypes import FLOAT32, INT32, Array


@dataclass(frozen=True)
class GreedyKernel:
    """Each class's chosen boxes form a list, through `latest` and `earlier`."""

    def emit(self, f: Function) -> None:
        count, threshold = f.integer("count"), f.pointer("threshold").load(FLOAT)
        total = Variable(f.index(0))
        with f.loop(0, count) as box, f.when(total.value < f.integer("most")):
            label = (f.pointer("classes") + box * 4).load(I32).convert(I64)
            latest, taken = f.pointer("latest") + label * 4, f.pointer("taken") + label * 4
            with f.when(taken.load(I32).convert(I64) < f.integer("most_of_a_class")):
                other, is_free = (
                    Variable(latest.load(I32).convert(I64)),
                    Variable(f.constant(1, Type(BIT))),
                )
                with f.when(other.value >= 0), f.repeat() as again:
                    is_free.value = self._overlaps(f, box, other.value, threshold) ^ 1
                    other.value = (f.pointer("earlier") + other.value * 4).load(I32).convert(I64)
                    again.value = is_free.value & (other.value >= 0)
                with f.when(is_free.value):
                    (f.pointer("earlier") + box * 4).store(latest.load(I32))
                    (f.pointer("chosen") + total.value * 4).store(box.convert(I32))
                    latest.store(box.convert(I32))
                    taken.store(taken.load(I32) + 1)
                    total.value += 1

    def _overlaps(self, f: Function, first: Value, second: Value, threshold: Value) -> Value:
        a, b = (
            [
                (f.pointer("boxes") + (f.integer("count") * row + box) * 4).load(FLOAT)
                for row in range(5)
            ]
            for box in (first, second)
        )
        height, width = (
            (vecmath.minimum(a[2 + i], b[2 + i]) - vecmath.maximum(a[i], b[i])).at_least(0.0)
            for i in (0, 1)
        )
        shared = height * width
        return (shared > 0.0) & (shared / (b[4] + a[4] - shared) > threshold)


def choose_greedily(
    boxes: Array, classes: Array, most_of_a_class: int, most: int, iou_threshold: float
) -> Array:
    if boxes.dtype != FLOAT32 or not len(classes):
        return detection.choose_greedily(boxes, classes, most_of_a_class, most, iou_threshold)
    chosen, class_count = np.full(most, -1, INT32), classes.max() + 1
    arguments: Arguments = {
        "boxes": np.ascontiguousarray(boxes),
        "classes": classes.astype(INT32),
        "count": len(classes),
        "most": most,
        "most_of_a_class": most_of_a_class,
        "threshold": np.array(iou_threshold, FLOAT32),
        "latest": np.full(class_count, -1, INT32),
        "taken": np.zeros(class_count, INT32),
        "earlier": np.empty(len(classes), INT32),
        "chosen": chosen,
    }
    call_now(GreedyKernel(), arguments)
    return chosen[: np.count_nonzero(chosen >= 0)]


@cache
def _why_uncompiled(target: Target) -> str | None:
    """Compiles it now, while another provider can still be asked."""
    try:
        choose_greedily(np.zeros((5, 1), FLOAT32), np.zeros(1, INT32), 1, 1, 0)
    except CompileError as error:
        return str(error)
    return None


def _declines(params: object, site: object) -> str | None:
    return _why_uncompiled(current_target())


@reg_kernel(detection.NonMaxSuppressionParameter, provider=JIT, declines=_declines)
def non_max_suppression(params: detection.NonMaxSuppressionParameter, *inputs: Array) -> Array:
    return detection.select_boxes(choose_greedily, params, *inputs)


@reg_kernel(detection.DetectionPostProcessParameter, provider=JIT, declines=_declines)
def detection_post_process(
    params: detection.DetectionPostProcessParameter, *inputs: Array
) -> list[Array]:
    return detection.detect(choose_greedily, params, *inputs)
