"""Device rules for a model that is resized between runs.

The runtime lets go of a tensor's buffer when its last reader has run. Where that never happens, the
next run writes to the old address, whatever has become of it.
"""

from __future__ import annotations

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.device.buffers import LENDERS, RESHAPES, may_change_nothing
from opulate.converter.device.context import Context
from opulate.converter.device.rules import file_rule, note, silent
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import is_quantized
from opulate.graph import Model, Node, Tensor
from opulate.schema.dtypes import INT32


def _lends_an_input(context: Context, node: Node | None) -> bool:
    while node and not is_quantized(node) and may_change_nothing(node):
        if node.inputs[0] in context.model.inputs:
            return True
        node = context.producer(node.inputs[0], *LENDERS)
    return False


def _keeps_an_input(context: Context, node: Node) -> bool:
    """A borrowed buffer is let go of only by a sole reader."""
    y = node.outputs[0]
    is_kept = len(context.readers(y)) > 1 or (context.is_output(y) and node.op not in RESHAPES)
    can_resize = not all(is_static(x.shape) for x in context.model.inputs)
    return is_kept and can_resize and _lends_an_input(context, node)


@silent(
    LENDERS,
    "corrupts its memory here when a model that has run is resized",
    lambda n: n.inputs[0].shape or n.outputs[0].shape,
    given=_keeps_an_input,
    severity="risk",
)
def with_a_buffer_of_its_own(editor: Editor, node: Node) -> Replacement:
    """A Concat always copies, but takes no scalar."""
    if node.outputs[0].shape:
        return emit.add("Concat", *editor.redo(node), axis=0)
    return editor.redo(node, [emit.add("Concat", node.inputs[0], axis=0), *node.inputs[1:]])


def _unread_results(model: Model) -> list[tuple[Node, Tensor]]:
    """The unread results that may grow, as the final states of an LSTM do with its batch."""
    read = {x for node in model.nodes for x in node.inputs}
    read.update(model.outputs, *(graph.outputs for graph in model.subgraphs))
    results = ((node, y) for node in model.nodes if len(node.outputs) > 1 for y in node.outputs)
    return [(node, y) for node, y in results if y not in read and not is_static(y.shape)]


@file_rule(
    "overruns a result that no node reads, such as an LSTM's last state, if a resize makes it grow",
    _unread_results,
    severity="risk",
    is_silent=True,
)
def read_their_shapes(model: Model) -> None:
    for node, y in _unread_results(model):
        name = f"{node.name}/Shape_{node.outputs.index(y)}"
        reader = Node("Shape", [y], [Tensor("", (len(y.shape),), INT32)], name=name)
        nodes = next(graph.nodes for graph in model.subgraphs if node in graph.nodes)
        nodes.insert(nodes.index(node) + 1, reader)


note(
    "GRU",
    "crashes if a resize takes a GRU's batch from 1 to more; load the model again instead",
    lambda n: not is_static(n.inputs[0].shape[1:2]),
)
