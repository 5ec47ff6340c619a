"""Device rules for extents and bounds that depend on the data.

After the first run, the runtime infers a node's shape again only if that of an input has changed.
So a second run keeps the first one's number of detections, or the start of its slice. The way round
is to pass the number through a tensor list, whose items it infers on every run.
"""

from __future__ import annotations

from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.rules import BOTH, PHONE, RELOAD, loud, note, silent
from opulate.converter.emit.lists import Items
from opulate.converter.passes.editor import Editor, Replacement
from opulate.graph import Node, Tensor
from opulate.schema.dtypes import UNRANKED

# The inputs that each operator reads only as it infers its shape.
_SIZING = {
    "Range ConstantOfShape": slice(None),
    "Reshape BroadcastTo Fill TileFusion PadFusion TopKFusion OneHot Resize Transpose": slice(1, 2),
    "StridedSlice SliceFusion BatchToSpace SpaceToBatchND": slice(1, None),
    "ScatterNd": slice(2, 3),
    "CropAndResize": slice(3, 4),
}
SIZED_BY = {op: inputs for ops, inputs in _SIZING.items() for op in ops.split()}


def _anew(editor: Editor, x: Tensor) -> Tensor:
    """`x`, a short vector or a scalar, in a way that makes its readers infer on every run."""
    rows = emit.unsqueeze(x, [0] if x.ndim else [0, 1])  # a list cannot hold scalars
    with editor.block() as steps:
        items = Items.of_rows(rows).held(rows.shape[1:])
    editor.insert(steps[0], folds=False)
    return emit.squeeze(items.get(emit.const(0)), [] if x.ndim else [0])


def sizing_inputs(node: Node) -> list[Tensor]:
    if node.op == "Range" and len(node.inputs) < 3:
        return []  # its attributes give the range
    return [x for x in node.inputs[SIZED_BY[node.op]] if not x.is_constant]


def _is_up_to_date(context: Context, reader: Node) -> bool:
    """Whether `reader` infers on every run, or only measures for a list that makes others do so."""
    if reader.op in ("Shape", "Gather", "Unsqueeze") and emit.known_size(reader.outputs[0]):
        others = context.readers(reader.outputs[0])
        return bool(others) and all(_is_up_to_date(context, other) for other in others)
    return reader.op == "TensorListFromTensor" or context.reruns.is_inferred_anew(reader)


def _goes_stale(context: Context, node: Node) -> bool:
    reruns = context.reruns
    if node.op == "NonMaxSuppression":
        return not all(_is_up_to_date(context, r) for r in context.readers(node.outputs[0]))
    is_sized_by_data = any(map(reruns.depends_on_data, sizing_inputs(node)))
    return is_sized_by_data and not reruns.is_inferred_anew(node)


@silent(
    (*SIZED_BY, "NonMaxSuppression"),
    "keeps the extents and bounds of the first run, though these depend on the data",
    given=lambda context, n: not context.reruns.has_control_flow and _goes_stale(context, n),
    seen_on=BOTH,
    severity="risk",
)
def infer_on_every_run(editor: Editor, node: Node) -> Replacement:
    if node.op == "NonMaxSuppression":
        (rows,) = editor.redo(node)
        return emit.cut(rows, 0, 0, _anew(editor, emit.dim(rows, 0)))
    first = sizing_inputs(node)[0]
    return editor.redo(node, [_anew(editor, x) if x is first else x for x in node.inputs])


note(
    (*SIZED_BY, "NonMaxSuppression"),
    "may keep the extents and bounds of the first run, which here depend on the data in a model "
    "with branches or loops",
    given=lambda context, n: context.reruns.has_control_flow and _goes_stale(context, n),
    seen_on=BOTH,
    is_silent=True,
    advice=RELOAD,
)


def _is_planned_ahead(context: Context, node: Node) -> bool:
    """Where it knows every shape at load, it plans all memory then, and leaves out lists."""
    is_sized_late = any(n.op in SIZED_BY and sizing_inputs(n) for n in context.model.nodes)
    return context.loading.knows_every_shape and not is_sized_late


loud(
    "TensorListFromTensor TensorListReserve",
    "fails on a tensor list in a model whose shapes are all fixed",
    given=_is_planned_ahead,
    seen_on=PHONE,
    is_said_once=True,
)
loud(
    "TensorListSetItem",
    "fails if the items that a loop writes to a list differ in shape, as these may",
    lambda n: n.inputs[2].shape != UNRANKED,
    given=lambda context, n: context.may_change_shape(n, 2),
    seen_on=BOTH,
    severity="risk",
)
