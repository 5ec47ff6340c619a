"""The shapes that tensors state while a model is rewritten: true ones, with -1 and `UNRANKED`."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from opulate.base.errors import ModelError
from opulate.graph import Model, Node
from opulate.graph.infer.calls import infer_model
from opulate.graph.infer.constants import Constants
from opulate.graph.infer.inference import Inference
from opulate.schema.dtypes import UNRANKED, Shape


def annotate(
    model: Model, earlier: Inference | None = None, *, skip: Collection[Node] = ()
) -> Inference:
    """Make the shape and type of each computed tensor as exact as can be proved.

    A file's hints may be stale. They are true once an `earlier` inference has written them.
    """
    inference = infer_model(model, earlier=earlier, skip=skip)
    inference.trusts_hints = True
    inference.faults.update({node: ModelError("it is known to be at fault") for node in skip})
    inputs = set(model.inputs)
    inference.annotate(tensor for tensor in model.tensors if tensor not in inputs)
    return inference


def from_hints(model: Model) -> Inference:
    """An inference that has yet to visit any node, and believes the model's hints."""
    return Inference(Constants(model.version, decodes_weights=False), trusts_hints=True)


def without_extents(shape: Shape) -> Shape:
    """The rank alone: declared extents go stale when the inputs' shapes are changed."""
    return shape if shape == UNRANKED else (-1,) * len(shape)


def forget_unknown_hints(model: Model) -> None:
    """Go back to the file's convention, in which an unknown shape is an empty one."""
    for tensor in model.tensors:
        if tensor.shape == UNRANKED:
            tensor.shape = ()


@contextmanager
def proven_hints(model: Model) -> Iterator[Inference]:
    """Within the block a file's hints are true: extents that no rule confirms count as open."""
    inference = infer_model(model)
    unproven = {t for node in model.nodes if node not in inference.sites for t in node.outputs}
    stated = {tensor: tensor.shape for tensor in unproven if tensor.stored is None}
    for tensor, shape in stated.items():
        tensor.shape = (-1,) * len(shape)
    yield annotate(model)
    forget_unknown_hints(model)
    for tensor, shape in stated.items():
        tensor.shape = shape
