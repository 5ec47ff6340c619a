"""Device rules for the training session, which has further kernels and keeps weights in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from opulate.base.dims import is_static
from opulate.converter import emit
from opulate.converter.device import rules
from opulate.converter.device.container import rename_nodes
from opulate.converter.device.context import Context
from opulate.converter.device.helpers import real_operand
from opulate.converter.device.quantized import through_float
from opulate.converter.device.rules import ANY, PHONE_TRAINING, file_rule
from opulate.converter.gradients import layers
from opulate.converter.hints import from_hints
from opulate.converter.passes.editor import Editor, Replacement
from opulate.converter.passes.operands import is_quantized
from opulate.graph import Model, Node, Tensor
from opulate.graph.edit.emit import Emitter
from opulate.graph.node import following
from opulate.graph.variables import LOSS_NAMES, is_optimizer, writers
from opulate.kernels.operators.norm import FusedBatchNormParameter
from opulate.schema.dtypes import type_id_of

loud = partial(rules.loud, seen_on=PHONE_TRAINING)
silent = partial(rules.silent, seen_on=PHONE_TRAINING)

file_rule(
    f"finds the predictions by a loss with {LOSS_NAMES[0]!r} in its name, and there is none",
    lambda model: not any(word in node.name for node in model.nodes for word in LOSS_NAMES),
    seen_on=PHONE_TRAINING,
    severity="note",
)


file_rule(
    "finds the nodes that predict by their names, and so confuses namesakes",
    lambda model: len({node.name for node in model.nodes}) < len(model.nodes),
    mend=rename_nodes,
    seen_on=PHONE_TRAINING,
    is_silent=True,
)


@silent(
    "FusedBatchNorm",
    "never trains a batch norm",
    given=lambda context, n: not context.variables.isdisjoint(n.inputs),
)
def batch_norm(editor: Editor, node: Node[FusedBatchNormParameter]) -> Replacement:
    """OpenHarmony's build leaves out the file that tells this kernel the mode.

    Dropout shows it instead: only in evaluation does that give its input back.
    """
    x, scale, offset, *stored = node.inputs
    running = list(map(emit.copy, stored))
    *results, new_mean, new_variance = node.params.in_training(
        editor, [x, scale, offset, *running], None
    )
    for variable, value in zip(stored, (new_mean, new_variance), strict=True):
        emit.add("Assign", variable, value)
    probe = running[1] + 1
    dropped, _ = emit.add_multi("Dropout", probe, outputs=2, keep_prob=0.5)
    is_evaluated = emit.equal(dropped, probe)
    mean, variance = map(partial(emit.where, is_evaluated), running, results[3:])
    y = (x - mean) * (scale / emit.sqrt(variance + node.params.epsilon)) + offset
    return [y, *results[1:]]


def _short_decays(model: Model) -> list[Node]:
    return [node for node in model.nodes if node.op == "AdamWeightDecay" and not node.inputs[9:]]


@file_rule(
    "needs a tenth input of AdamWeightDecay, which it does not read",
    _short_decays,
    seen_on=PHONE_TRAINING,
)
def add_tenth_input(model: Model) -> None:
    for node in _short_decays(model):
        node.inputs.append(Tensor.constant([0.0]))


silent(
    ANY,
    "reads the learning rate as it loads, and so never sees one that is computed",
    lambda n: is_optimizer(n) and not n.inputs[n.params.learning_rate_input].is_constant,
    is_said_once=True,
    advice="set each step's learning rate itself",
)


@silent(
    "Conv2dTransposeFusion",
    "gives zeros for a depthwise transposed convolution",
    lambda n: 1 < n.params.group == n.inputs[1].shape[0] and not is_quantized(n),
)
def as_input_gradient(editor: Editor, node: Node) -> Replacement:
    if not is_static((y := node.outputs[0]).shape):
        return None
    x, w, *bias = (real_operand(editor, node, at) for at in range(len(node.inputs)))
    window = layers.window_behind(node.params, y, w)
    return _finished(
        node, emit.add("Conv2DBackpropInputFusion", x, w, layers.stated(y), **window), bias
    )


def _finished(node: Node, y: Tensor, bias: Sequence[Tensor]) -> Tensor:
    """`y` with the bias and the activation that `node` has fused."""
    y, kind = emit.add("BiasAdd", y, *bias) if bias else y, node.primitive.attrs["activation_type"]
    return y if kind == "NO_ACTIVATION" else emit.activation(kind, y)


def _casts_to_half(node: Node | None) -> bool:
    return bool(
        node and node.inputs[1:] and emit.is_all(node.inputs[1], type_id_of(np.dtype("float16")))
    )


loud(
    "MatMulFusion",
    "crashes on a product of computed float16 tensors, unless float16 is enabled",
    given=lambda context, n: any(_casts_to_half(context.producer(x, "Cast")) for x in n.inputs),
    severity="risk",
    is_said_once=True,
)


def _halves(node: Node) -> list[Tensor]:
    return [x for x in node.inputs if x.is_constant and x.dtype == np.float16]


@silent(ANY, "reads a float16 constant as float32", _halves)
def widen_constants(editor: Editor, node: Node) -> Replacement:
    wider = {x: Tensor.constant(np.asarray(x.data, np.float32), x.name) for x in _halves(node)}
    return editor.redo(node, [wider.get(x, x) for x in node.inputs]) if wider else None


silent("AddFusion", "adds int8 in place, and some elements twice", is_quantized)(through_float)
loud("AssignAdd", "has no kernel for this primitive")


@silent(
    "Conv2DFusion Conv2dTransposeFusion MatMulFusion FullConnection",
    "copies the bias once, and never sees it change",
    given=lambda context, n: any(x in context.variables or not x.is_constant for x in n.inputs[2:]),
)
def bias_apart(editor: Editor, node: Node) -> Replacement:
    fields: dict[str, Any] = {"has_bias": False} if node.op == "FullConnection" else {}
    (y,) = editor.redo(node, node.inputs[:2], activation_type="NO_ACTIVATION", **fields)
    return _finished(node, y, node.inputs[2:])


def _broadcasts_a_variable(context: Context, node: Node) -> bool:
    is_arithmetic = node.params.broadcast_inputs(len(node.inputs)) > 1 and node.op != "BiasAdd"
    sizes = {x.size for x in context.variables.intersection(node.inputs)} - {1}
    return bool(
        sizes - {node.outputs[0].size} if is_arithmetic else node.op == "ScaleFusion" and sizes
    )


@silent(ANY, "broadcasts a variable once, and never sees it change", given=_broadcasts_a_variable)
def read_afresh(editor: Editor, node: Node) -> Replacement:
    """Here the variables pass for inputs, and a true input takes no harm from a copy."""
    given = set(editor.model.inputs)
    return editor.redo(node, [emit.copy(x) if x in given else x for x in node.inputs])


def _early_updates(model: Model) -> Iterator[tuple[Node, int, int]]:
    """Each optimiser that may run before a reader of its weight.

    With it come the position of its deepest input, and by how many levels that is too early.
    """
    depths, last_read = defaultdict[Tensor, int](int), defaultdict[Tensor, int](int)
    optimizers = list(filter(is_optimizer, writers(model)))
    later = following((y for node in optimizers for y in node.outputs), model.nodes)
    for node in model.nodes:
        depth = 1 + max((depths[x] for x in node.inputs), default=0)
        depths.update(dict.fromkeys(node.outputs, depth))
        if later.isdisjoint(node.outputs) and not is_optimizer(node):
            last_read.update({x: max(depth, last_read[x]) for x in node.inputs})
    for node in optimizers:
        depth, at = max((depths[x], at) for at, x in enumerate(node.inputs))
        if (levels := last_read[node.inputs[0]] - depth) > 0:
            yield node, at, levels


@file_rule(
    "runs nodes breadth first, and so can update a weight before its last reader has run",
    lambda model: any(_early_updates(model)),
    seen_on=PHONE_TRAINING,
    is_silent=True,
)
def wait_for_readers(model: Model) -> None:
    """The optimiser's deepest input comes by way of a copy for each level."""
    nodes = model.subgraphs[0].nodes
    for node, at, levels in list(_early_updates(model)):
        with (graph := Emitter(from_hints(model))).active():
            graph.label = f"{node.name}/wait"
            for _ in range(levels):
                node.inputs[at] = emit.copy(node.inputs[at])
        nodes[nodes.index(node) : nodes.index(node)] = graph.steps
