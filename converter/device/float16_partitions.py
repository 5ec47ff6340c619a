"""Device rules for the borders between a phone's float16 and float32 partitions."""

from __future__ import annotations

import copy
from typing import Any

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.helpers import runs_in_float16
from opulate.converter.device.rules import ANY, WITHOUT_FLOAT16, in_float16
from opulate.converter.device.stale_shapes import SIZED_BY, sizing_inputs
from opulate.converter.passes.constants import fold
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import is_float
from opulate.graph import Node, Tensor
from opulate.graph.edit.emit import Operand, make_node
from opulate.schema.dtypes import OBJECT, UNRANKED


def _shared_constants(context: Context, node: Node) -> list[Tensor]:
    """The float constants of a node in float32 that one in float16 reads too."""
    is_half = context.scheduling.is_among_float16
    constants = [] if is_half(node) else [x for x in node.inputs if x.is_constant and is_float(x)]
    return [x for x in constants if any(map(is_half, context.readers(x)))]


@in_float16(
    ANY,
    "aborts on a constant that is read both in float16 and in float32",
    given=_shared_constants,
    is_silent=False,
)
def with_its_own_constants(editor: Editor, node: Node) -> Replacement:
    own = [copy.copy(x) if x.is_constant and is_float(x) else x for x in node.inputs]
    return editor.redo(node, own)


def _reads_float32(context: Context, node: Node) -> bool:
    """Whether the kernel looks at its input's type before the partition has cast it."""
    x = node.inputs[0]
    is_inside = context.producer(x) in context.scheduling.partition(node) and context.is_private(x)
    return runs_in_float16(context, node) and not is_inside


@in_float16(
    "SpaceToDepth SpaceToBatch SpaceToBatchND SplitWithOverlap TopKFusion",
    "misreads an input unless a float16 node has computed it for this one alone",
    given=_reads_float32,
)
def after_a_copy(editor: Editor, node: Node) -> Replacement:
    return editor.redo(node, [emit.copy(node.inputs[0]), *node.inputs[1:]])


def _never_starts(context: Context, node: Node) -> bool:
    """A partition starts when its inputs arrive, so one of constants alone never does."""
    if not all(x.is_constant for x in node.inputs) or context.loading.follows_a_call(node):
        return False
    partition = context.scheduling.partition(node)
    inner = {y for each in partition for y in each.outputs}
    is_closed = all(x.is_constant or x in inner for each in partition for x in each.inputs)
    return is_closed and len(partition) < len(context.model.subgraphs[0].nodes)


@in_float16(
    ANY,
    "hangs where nodes that read only constants lie between those of the other precision",
    given=_never_starts,
    is_silent=False,
)
def fold_or_tie_to_an_input(editor: Editor, node: Node) -> Replacement:
    if not any(map(editor.is_output, node.outputs)) and (values := fold(editor, node)):
        return values
    first, *others = node.inputs
    if first.quant or len(node.outputs) > 1 or node.outputs[0].dtype == OBJECT:
        return None
    zero = _unfolded(editor, "Minimum", _unfolded(editor, "Size", editor.graph.inputs[0]), 0)
    tied = _unfolded(editor, "Gather", emit.unsqueeze(first, [0]), emit.scalar(zero), [0])
    return _unfolded(editor, node.op, tied, *others, **node.primitive.attrs)


def _unfolded(editor: Editor, op: str, *inputs: Operand, **attrs: Any) -> Tensor:
    node = make_node(op, inputs, [Tensor("", UNRANKED)], attrs, editor.fresh_name(op))
    return editor.insert(node, folds=False)[0]


def _widens_bytes(context: Context, node: Node) -> bool:
    x, y = node.inputs[0], node.outputs[0]
    is_widening = x.dtype.name in ("int8", "uint8") and is_float(y)
    has_kernel = runs_in_float16(context, node)  # as a Gather from a quantised table has
    return is_widening and not has_kernel and context.scheduling.is_among_float16(node)


def _widens_an_input(context: Context, node: Node) -> bool:
    is_cast = node.op in ("Cast", "QuantDTypeCast")
    return is_cast and node.inputs[0] in context.model.inputs and _widens_bytes(context, node)


@in_float16(
    "Cast QuantDTypeCast",
    "crashes where an input of 8-bit integers becomes floats after a float16 node",
    given=_widens_an_input,
    is_silent=False,
)
def widen_first(editor: Editor, node: Node) -> Replacement:
    (y,) = editor.redo(node)
    editor.compute_first(y)
    return y


in_float16(
    "Cast QuantDTypeCast MatMulFusion Gather",
    "can fail, or be wrong, where 8-bit integers become floats after a float16 node",
    given=lambda context, node: (
        _widens_bytes(context, node) and not _widens_an_input(context, node)
    ),
    is_said_once=True,
)


def _is_sized_in_the_run(context: Context, node: Node) -> bool:
    """The mark that a shape has changed is lost, or set too early, at a partition's border."""
    can_resize = not all(is_static(x.shape) for x in context.model.inputs)
    is_divided = len(context.scheduling.partition(node)) < len(context.model.nodes)
    is_exposed = can_resize and is_divided and not context.reruns.has_control_flow
    return is_exposed and bool(sizing_inputs(node))


in_float16(
    tuple(SIZED_BY),
    "keeps an old shape, fails or hangs if a model that has run is resized",
    given=_is_sized_in_the_run,
    is_said_once=True,
    advice=f"load the model again for each new shape, or {WITHOUT_FLOAT16}",
)
