"""Device rules for attention masks, whose -3.4e38 becomes -inf in float16, and then NaN.

Adding so large a number hides a score whatever it was. A smaller one would not, and would change
float32 results. So the mask becomes a cap instead: the softmax takes the lesser of each score and
a bound, which is infinite for a visible key, and for a hidden one near the lowest float16.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.helpers import Producers, made_by
from opulate.converter.device.rules import FLOAT16_MAX, in_float16
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import data_inputs, is_float, is_quantized
from opulate.graph import Node, Tensor
from opulate.schema.dtypes import Array

_ABSORBING = -1e9
"""A sum with this or less keeps next to nothing of a score, in float32."""
_STEP = -1024.0
"""What each mask that hides a key takes off its cap, so that two masks hide more than one."""
_BASE = -58 * 1024.0


def _filling(graph: Producers, x: Tensor) -> Array | None:
    """The values of a constant, or the one that a ConstantOfShape repeats."""
    node = made_by(graph, x, "ConstantOfShape")
    return np.asarray(node.params.value) if node else x.data if is_float(x) else None


def _is_hiding(values: Array) -> Array:
    return np.isfinite(values) & (values <= _ABSORBING)


def _mover(graph: Producers, x: Tensor) -> Node[Any] | None:
    node = graph.producer(x)
    if node is None or is_quantized(node) or len(node.outputs) > 1:
        return None
    is_embedding = node.op == "Gather" and node.inputs[0].is_constant and node.inputs[0].ndim > 1
    is_mover = node.params.only_moves or node.op in ("Triu", "Tril")
    return node if is_mover and not is_embedding else None


def _is_whole(graph: Producers, x: Tensor, depth: int = 12) -> bool:
    """Whether `x` holds whole numbers, as the zeros and ones of a mask that came as integers."""
    if (values := _filling(graph, x)) is not None:
        return bool((values == np.rint(values)).all())
    if cast := made_by(graph, x, "Cast"):
        return cast.inputs[0].dtype.name in ("bool", "int32")  # bytes may well be pixels
    node = _mover(graph, x) or made_by(graph, x, "AddFusion", "SubFusion", "MulFusion")
    parts = data_inputs(node) if node and depth else []
    return bool(parts) and all(_is_whole(graph, part, depth - 1) for part in parts)


def _parts(graph: Producers, x: Tensor) -> Sequence[Tensor]:
    """The operands through which a mask's value can reach `x` unchanged."""
    if product := made_by(graph, x, "MulFusion"):
        pairs = product.inputs, product.inputs[::-1]
        return [mask for mask, factor in pairs if _is_whole(graph, factor)]
    node = _mover(graph, x) or made_by(graph, x, "AddFusion", "Maximum", "Where")
    return node.inputs[1:] if node and node.op == "Where" else data_inputs(node) if node else []


def _is_masked(graph: Producers, x: Tensor) -> bool:
    reached, seen = [x], {x}
    for tensor in reached:
        if (values := _filling(graph, tensor)) is not None and _is_hiding(values).any():
            return True
        new = set(_parts(graph, tensor)) - seen
        reached += new
        seen |= new
    return False


class _Masked(NamedTuple):
    """A tensor as the sum of scores and a mask. None stands for zeros."""

    scores: Tensor | None
    mask: Tensor | None
    """0 where a key is visible, and `_STEP` for each mask that hides it."""


class _Splitter:
    """Takes tensors apart into scores and masks. Layers that share a mask share its cap."""

    def __init__(self) -> None:
        self._split: dict[Tensor, _Masked] = {}
        self._caps: dict[Tensor, Tensor] = {}

    def capped(self, editor: Editor, x: Tensor) -> Tensor:
        """A tensor with the same softmax as `x`."""
        if (node := _mover(editor, x)) and len(data_inputs(node)) == 1:
            return editor.redo(node, [self.capped(editor, node.inputs[0]), *node.inputs[1:]])[0]
        scores, mask = self.split(editor, x)
        if scores is None or mask is None:
            return scores or mask or x
        if mask not in self._caps:
            self._caps[mask] = emit.where(mask < 0, mask + _BASE, np.inf)
        return emit.minimum(scores, self._caps[mask])

    def split(self, editor: Editor, x: Tensor) -> _Masked:
        if x not in self._split:
            self._split[x] = self._split_anew(editor, x)
        return self._split[x]

    def _split_anew(self, editor: Editor, x: Tensor) -> _Masked:
        node, values = editor.producer(x), _filling(editor, x)
        if values is not None and not values.any():
            return _Masked(None, x)
        if not _is_masked(editor, x):
            return _Masked(x, None)
        if node is None:
            assert values is not None
            hidden = _is_hiding(values)
            rest = np.where(hidden, 0, values).astype(np.float32)
            mask = emit.const(hidden * _STEP, np.float32)
            return _Masked(emit.const(rest) if rest.any() else None, mask)
        if node.op == "ConstantOfShape":
            return _Masked(None, editor.redo(node, value=[_STEP])[0])
        parts = {part: self.split(editor, part) for part in _parts(editor, x)}
        return _combined(editor, node, parts) or _Masked(x, None)


def _combined(editor: Editor, node: Node[Any], parts: dict[Tensor, _Masked]) -> _Masked | None:
    """The node's result, from the scores and masks of its operands."""
    if node.op == "AddFusion":
        scores, masks = zip(*(parts[x] for x in node.inputs), strict=True)
        return _Masked(_total(scores), _total(masks))
    if node.op == "Maximum":
        x, floor = sorted((parts[x] for x in node.inputs), key=_hides_all)
        return _floored(x) if _hides_all(floor) else None
    if node.op == "Where":
        condition, (a, b) = node.inputs[0], (parts[x] for x in node.inputs[1:])
        mask = emit.where(condition, a.mask or 0.0, b.mask or 0.0)
        if _hides_all(a) or _hides_all(b) or not (a.scores or b.scores):
            return _Masked(a.scores or b.scores, mask)
        return _Masked(emit.where(condition, a.scores or 0.0, b.scores or 0.0), mask)
    masked = {x: part for x, part in parts.items() if node.op != "MulFusion" or part.mask}
    if any(part.scores or not part.mask for part in masked.values()):
        return None
    inputs = [(masked[x].mask if x in masked else None) or x for x in node.inputs]
    return _Masked(None, editor.redo(node, inputs)[0])


def _floored(x: _Masked) -> _Masked:
    """With a floor at the mask's own value, two masks hide no more than one, nor does -inf."""
    scores = emit.maximum(x.scores, -FLOAT16_MAX) if x.scores else None
    return _Masked(scores, emit.maximum(x.mask, _STEP) if x.mask else None)


def _total(terms: Sequence[Tensor | None]) -> Tensor | None:
    return emit.total(present) if (present := [term for term in terms if term]) else None


def _hides_all(part: _Masked) -> bool:
    return not part.scores and part.mask is not None and emit.is_all(part.mask, _STEP)


_SPLITTERS: WeakKeyDictionary[Editor, _Splitter] = WeakKeyDictionary()


@in_float16(
    "Softmax",
    "takes this softmax's mask for -inf, which gives NaN in a row that is hidden whole",
    given=lambda context, n: not is_quantized(n) and _is_masked(context, n.inputs[0]),
    goes_first=True,
)
def cap_scores(editor: Editor, node: Node) -> Replacement:
    x = node.inputs[0]
    capped = _SPLITTERS.setdefault(editor, _Splitter()).capped(editor, x)
    if _is_masked(editor, capped) or not emit.has_same_rank(x, capped):
        del _SPLITTERS[editor]  # its new nodes are about to be dropped
        return None
    return editor.redo(node, [capped])


def _is_guarded(context: Context, product: Node) -> bool:
    readers = context.readers(product.outputs[0])
    return bool(readers) and all(reader.op == "Where" for reader in readers)


def _factor_of_infinity(graph: Producers, node: Node) -> Tensor | None:
    """The operand that multiplies a constant beyond float16."""
    for x, factor in (node.inputs, node.inputs[::-1]):
        values = _filling(graph, x)
        peak = 0 if values is None else np.abs(values[np.isfinite(values)]).max(initial=0)
        if not factor.is_constant and (peak > FLOAT16_MAX or _is_masked(graph, x)):
            return factor
    return None


@in_float16(
    "MulFusion",
    "takes this constant for infinity, so that its product with 0 is NaN",
    lambda n: is_float(n.outputs[0]) and not is_quantized(n),
    given=lambda context, n: _factor_of_infinity(context, n) and not _is_guarded(context, n),
)
def spare_the_zeros(editor: Editor, node: Node) -> Replacement:
    factor = _factor_of_infinity(editor, node)
    return factor and emit.where(emit.equal(factor, 0), 0.0, editor.redo(node)[0])
