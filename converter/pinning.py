"""Finding the extents of a model's inputs that a conversion has folded in, and pinning them.

Any importer, pass or device rule may use an extent that it knows. So the same conversion is made
again with the extents open, which gives a twin that is right at every size. Wherever the two
models differ, the extents that reach that part of the twin are pinned.
"""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

from opulate.base.dims import symbols_in
from opulate.converter.passes.editor import sparing
from opulate.graph import Model, Node, Tensor
from opulate.graph.edit.batch import only_counts_samples
from opulate.graph.edit.changes import forget_shapes
from opulate.graph.infer.calls import infer_model
from opulate.graph.infer.constants import SMALL
from opulate.graph.marks import has_folded_batch, is_pinned, mark_folded_batch, pin
from opulate.graph.names import unique_names
from opulate.graph.node import needed_for
from opulate.registry import TensorSpec
from opulate.schema.dtypes import OBJECT, UNRANKED, Shape

Axis: TypeAlias = tuple[int, int]
"""The position of an input, and one of its axes."""
Reconvert: TypeAlias = Callable[[Mapping[str, Shape]], Model]
"""Makes the model again, for these shapes of its inputs."""

_MOST_BYTES = 512 << 20
"""A model with more weights than this is pinned whole: its twin would double the memory used."""
_MADE_UP = re.compile(r"(.*:\d+)?")
"""The names that the importers give, which count nodes and so differ in a twin."""


def pin_folded_extents(model: Model, reconvert: Reconvert) -> None:
    """Pin each fixed extent of the inputs, unless `model` is seen to be right at any other."""
    if any(-1 in x.shape for x in model.inputs):
        for x in model.inputs:  # beside open extents, a vector of fixed length holds settings
            pin(x, [0] * (len(x.shape) == 1 and x.shape[0] >= 0))
    fixed = {
        (position, axis)
        for position, x in enumerate(model.inputs)
        for axis, extent in enumerate(x.shape)
        if extent >= 0 and not is_pinned(x, axis) and (axis or not has_folded_batch(x))
    }
    rows = [(at, x.shape[0]) for at, x in enumerate(model.inputs) if len(x.shape) > 1]
    batch = {(at, 0) for at, extent in rows if extent == rows[0][1]} & fixed
    free, samples = set[Axis](), set[Axis]()
    if fixed and sum(t.stored.raw.size for t in model.tensors if t.stored) <= _MOST_BYTES:
        # An earlier round has pinned the axes that the nodes require.
        is_later = any(is_pinned(x, axis) for x in model.inputs for axis in range(1, len(x.shape)))
        opened = fixed if is_later else fixed - _required(model, fixed, batch)
        twin = _twin(model, opened, reconvert)
        if twin is None and opened != batch:
            twin = _twin(model, opened := batch, reconvert)
        if twin is not None:
            free = opened - _folded(model, twin, opened)
            inputs = [twin.inputs[position] for position, _ in batch]
            if not batch <= free and only_counts_samples(twin, inputs, rows[0][1]):
                samples = batch
    for position, _ in samples:
        mark_folded_batch(model.inputs[position])
    for position, axis in fixed - free - samples:
        pin(model.inputs[position], [axis])


@contextmanager
def pinning(model: Model, rewrite: Callable[[Model], object]) -> Iterator[None]:
    """Pin the extents that the block folds into `model`. `rewrite` does the same to another."""
    original, nodes = model.copy(), list(model.nodes)
    yield
    kept = set(model.nodes)

    def again(shapes: Mapping[str, Shape]) -> Model:
        twin = _with_shapes(original, shapes)
        # More rules fire where less is known, but a node that stays as it was has folded nothing.
        with sparing(new for new, old in zip(twin.nodes, nodes, strict=True) if old in kept):
            rewrite(twin)
        return twin

    if not kept.issuperset(nodes):
        pin_folded_extents(model, again)


def _shapes(model: Model, opened: Collection[Axis]) -> dict[str, Shape]:
    inputs = enumerate(zip(unique_names(model.inputs, "input"), model.inputs, strict=True))
    return {
        name: tuple(-1 if (at, axis) in opened else n for axis, n in enumerate(x.shape))
        for at, (name, x) in inputs
    }


def _with_shapes(model: Model, shapes: Mapping[str, Shape]) -> Model:
    twin = model.copy()
    for x, shape in zip(twin.inputs, shapes.values(), strict=True):
        x.shape = shape
    forget_shapes(twin)
    return twin


def _twin(model: Model, opened: Collection[Axis], reconvert: Reconvert) -> Model | None:
    if not opened:
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            twin = reconvert(_shapes(model, opened))
    except Exception:  # whatever fails with open extents, a plugin included, has needed them
        return None
    return twin if len(twin.inputs) == len(model.inputs) else None


def _required(model: Model, fixed: Collection[Axis], batch: Collection[Axis]) -> set[Axis]:
    """The axes that the nodes hold to their extents, as weights do the channels."""
    if set(fixed) <= set(batch):
        return set()
    twin = _with_shapes(model, _shapes(model, set(fixed) - set(batch)))
    inference = infer_model(twin)
    axes = _axes_by_symbol(twin, inference.specs, fixed)
    doubled = {name: 2 * model.inputs[at].shape[axis] for name, (at, axis) in axes.items()}
    required = set[Axis]()
    for guard in (guard for guards in inference.guards.values() for guard in guards):
        names = {name for extent, _ in guard.alternatives for name in symbols_in(extent)}
        if names <= axes.keys() and not guard.holds(doubled):
            required.update(axes[name] for name in names)
    return required


def _axes_by_symbol(
    model: Model, specs: Mapping[Tensor, TensorSpec], among: Collection[Axis] | None = None
) -> dict[str, Axis]:
    return {
        name: (position, axis)
        for position, x in enumerate(model.inputs)
        for axis, extent in enumerate(specs[x].shape if x in specs else ())
        for name in symbols_in(extent)
        if among is None or (position, axis) in among
    }


def _folded(model: Model, twin: Model, opened: set[Axis]) -> set[Axis]:
    """The axes that stay fixed in `twin`, or that reach a node of it which `model` lacks."""
    inference, present = infer_model(twin), set(_signatures(model).values())
    axes = _axes_by_symbol(twin, inference.specs)
    folded = opened.difference(axes.values())
    signatures = _signatures(twin)
    for node in needed_for(twin.outputs, twin.nodes, lambda n: len(twin.subgraphs) > 1):
        if signatures[node] not in present:
            specs = map(inference.spec, node.inputs + node.outputs)
            names = {name for spec in specs for name in _symbols(spec)}
            if not names <= axes.keys():
                return opened  # an extent of unknown origin may follow from any
            folded.update(axes[name] for name in names)
    return folded


def _symbols(spec: TensorSpec) -> Iterator[str]:
    if spec.shape == UNRANKED or spec.dtype == OBJECT:
        yield ""
    for extent in (*spec.shape, *(() if spec.elements is None else spec.elements.flat)):
        yield from symbols_in(extent)


def _signatures(model: Model) -> dict[Node, Hashable]:
    """What each node computes, and from what. A tensor goes by its name, or else by its origin."""
    counts = Counter(tensor.name for tensor in model.tensors if not tensor.is_constant)
    keys: dict[Tensor, Hashable] = {
        x: (index, at) for index, g in enumerate(model.subgraphs) for at, x in enumerate(g.inputs)
    }

    def key(x: Tensor) -> Hashable:
        if x.stored and x.is_constant:  # no weight of the twin follows from an open extent
            return x.shape, x.dtype, x.stored.raw.tobytes() if x.size <= SMALL else None
        return keys.get(x)

    signatures: dict[Node, Hashable] = {}
    for node in model.nodes:
        work = hash((node.op, repr(sorted(node.primitive.attrs.items())), *map(key, node.inputs)))
        for at, y in enumerate(node.outputs):
            is_named = counts[y.name] == 1 and not _MADE_UP.fullmatch(y.name)
            keys[y] = y.name if is_named else (work, at)
        signatures[node] = work, *map(key, node.outputs)
    return signatures
