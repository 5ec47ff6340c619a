"""Rewrites that make a model faster and leave its results as they are."""

from __future__ import annotations

from collections.abc import Iterator

from opulate.converter.hints import annotate
from opulate.converter.passes import (
    activations,
    affine,
    branches,
    constants,
    layer_norm,
    redundant,
    sharing,
    shuffles,
    transposes,
    windows,
)
from opulate.converter.passes.editor import Editor, Rule, editors, sparing
from opulate.converter.passes.registered import registered_passes
from opulate.graph import Model
from opulate.graph.infer.inference import Inference
from opulate.graph.variables import judging

__all__ = ["optimize"]

_ROUNDS = 3  # one rewrite can expose another; a fixed number keeps the time linear


def optimize(model: Model, inference: Inference) -> None:
    """Run every pass on every subgraph, in place. `inference` has written the model's hints."""
    with sparing(judging(model)):
        for editor in editors(model, annotate(model, inference)):
            _optimize(editor)


def _optimize(editor: Editor) -> None:
    editor.drop_unread(everywhere=True)
    while editor.sweep(branches.inline_settled, of_control=True):
        pass
    for _ in range(_ROUNDS):
        changes = [editor.sweep(rule) for rule in _passes(editor)]
        if not any(changes):
            break
    shuffles.absorb_shuffles(editor)
    editor.sweep(transposes.absorb_into_matmul)
    editor.sweep(sharing.share_weights(editor))
    editor.sweep(transposes.as_reshape)
    editor.sweep(redundant.merge_reshapes)


def _passes(editor: Editor) -> Iterator[Rule]:
    """Lazily, since some rules start by looking at the graph as the one before left it."""
    yield constants.fold
    yield from registered_passes()
    yield constants.drop_repeats
    yield constants.reshape_by_constant
    yield constants.measure_before_transpose
    yield redundant.drop_identity
    yield redundant.drop_round_trip
    yield constants.merge_duplicates()
    yield activations.recognize_square
    yield activations.recognize_log_softmax
    yield layer_norm.recognize
    yield transposes.sink(editor)
    yield redundant.sink_squeeze
    yield redundant.merge_reshapes
    yield activations.recognize_clamp
    yield activations.recognize_gate
    yield windows.fold_space_to_batch
    yield windows.fold_pad
    yield windows.transposed_as_plain
    yield redundant.scatter_as_concat
    yield affine.scale_earlier
    yield affine.fold
    yield affine.merge_pointwise
    yield affine.batch_norm_as_scale
    yield activations.fuse
