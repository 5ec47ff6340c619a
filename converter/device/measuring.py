"""Device rules for Shape, and for the arithmetic on its result."""

from __future__ import annotations

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.device.context import Context
from opulate.converter.device.rules import silent
from opulate.converter.passes.editor import Editor, Replacement
from opulate.graph import Node, Tensor
from opulate.schema.dtypes import INT32

_OF_FIRST_INPUT = ("Gather", "Squeeze", "Unsqueeze", "Cast", "Shape")
_OF_ALL_INPUTS = ("Concat", "AddFusion", "SubFusion", "MulFusion", "DivFusion")


@silent(
    "Shape",
    "keeps the first shape that it meets in a loop, and this tensor's may change",
    given=lambda context, n: context.readers(n.outputs[0]) and context.may_change_shape(n),
    severity="risk",
)
def shape_by_sizes(editor: Editor, node: Node) -> Replacement:
    """Size has no such fault. An open extent is the size of one line along its axis."""
    x = node.inputs[0]

    def extent(axis: int) -> Tensor:
        if x.shape[axis] >= 0:
            return emit.const(x.shape[axis])
        line = x
        for other in set(range(x.ndim)) - {axis}:
            line = emit.cut(line, other, 0, 1)
        return emit.scalar(emit.add("Size", line))

    return emit.vector([extent(axis) for axis in range(x.ndim)])


def _folds_too_early(context: Context, node: Node) -> bool:
    x = node.inputs[0]
    return context.loading.follows_a_call(node) and not context.is_computed(x)


def _fused_with(context: Context, node: Node) -> list[Node]:
    """The nodes after a static Shape, which MindSpore Lite fuses into float matrices."""
    results, fused = list(node.outputs), list[Node]()
    for tensor in results:
        for reader in context.readers(tensor):
            read = reader.inputs[: 1 if reader.op in _OF_FIRST_INPUT else None]
            is_linear = reader.op in _OF_FIRST_INPUT + _OF_ALL_INPUTS
            is_known = all(x in results or x.is_constant for x in reader.inputs)
            is_new = reader not in fused and tensor in read
            if is_linear and is_known and is_new and reader.outputs[0].dtype == INT32:
                fused.append(reader)
                results += reader.outputs
    return fused


def _fits_a_matrix(node: Node) -> bool:
    """A matrix has a row for each element. It neither broadcasts nor rounds a quotient."""
    y, computed = node.outputs[0], [x for x in node.inputs if not x.is_constant]
    if node.op in ("Shape", "DivFusion") or y.ndim > 1 or len(set(computed)) < len(computed):
        return False
    return node.op in (*_OF_FIRST_INPUT, "Concat") or all(x.shape == y.shape for x in computed)


def _is_fused_wrongly(context: Context, node: Node) -> bool:
    fused = _fused_with(context, node) if context.loading.knows_shape(node.inputs[0]) else []
    results: list[Tensor] = [each.outputs[0] for each in (node, *fused)]
    return bool(fused) and (
        any(map(context.is_output, results)) or not all(map(_fits_a_matrix, fused))
    )


@silent(
    "Shape",
    "gives zeros for an argument of a subgraph whose shape is fixed",
    lambda n: is_static(n.inputs[0].shape),
    given=_folds_too_early,
)
@silent(
    "Shape",
    "folds the arithmetic on a fixed shape as it loads, which can fail or be wrong if that "
    "divides, broadcasts or is an output",
    given=_is_fused_wrongly,
    severity="risk",
)
def fixed_shape(editor: Editor, node: Node) -> Replacement:
    shape = emit.shape_of(node.inputs[0])
    return emit.copy(shape) if editor.is_output(node.outputs[0]) else shape
