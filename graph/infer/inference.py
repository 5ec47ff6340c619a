"""`Inference`: the shapes, types and known values of tensors, worked out node by node."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from opulate.base.dims import (
    JUDGE,
    Condition,
    Dim,
    has_symbol_since,
    is_static,
    maximum,
    minimum,
    moment,
    symbol,
)
from opulate.base.errors import LimitError, ModelError, OpulateError, located
from opulate.base.sizes import Example
from opulate.graph import quantization
from opulate.graph.control.nodes import ControlNode, While
from opulate.graph.infer.constants import SMALL, Constants, constant_output, evaluated
from opulate.graph.infer.join import Join, is_alike
from opulate.graph.node import Node
from opulate.graph.structure import Subgraph
from opulate.graph.tensor import Tensor, has_scale
from opulate.registry import Site, TensorSpec
from opulate.registry.dispatch import find_kernel, infer, labelled
from opulate.registry.specs import DYNAMIC_INT8
from opulate.registry.symbolic import has_own_rule, infer_symbolically, site_key, with_elements
from opulate.schema.dtypes import INT8, OBJECT, UINT8, UNRANKED, Shape, computed_as


class Inference:
    """What is known of each tensor so far. An open extent is a `Dim`.

    The shapes that a file states for computed tensors may be stale, and are used only where no
    rule can tell. An importer's are true: with `trusts_hints`, they add to the rules.
    """

    def __init__(
        self,
        constants: Constants,
        specs: dict[Tensor, TensorSpec] | None = None,
        *,
        trusts_hints: bool = False,
    ) -> None:
        self.constants, self.trusts_hints = constants, trusts_hints
        self.specs = {} if specs is None else specs
        self.sites: dict[Node, Site] = {}
        """The site of each node that a shape rule has accepted."""
        self.faults: dict[Node, OpulateError] = {}
        """The error of each node that fails at every size."""
        self.guards: dict[Node, list[Condition]] = {}
        """What a node asks of the open extents. Its outputs are as inferred wherever these hold."""
        self.guessed: set[Tensor] = set()
        """Tensors that follow from a hint rather than from a rule. No node is faulted for them."""
        self._visited: dict[Node, tuple[Any, ...]] = {}
        self._answers: dict[Hashable, tuple[Sequence[TensorSpec] | None, Any]] = {}

    def site(self, node: Node) -> Site:
        """`node` with what is known of its inputs, and with its outputs as they are declared."""
        params, specs = node.params, self.specs
        computed = [specs[tensor] for tensor in node.inputs if tensor in specs]
        is_quantized = any(spec.is_quantized for spec in computed) or (
            node.quant_type in quantization.FULLY_QUANTIZED
            and any(has_scale(t) and t.dtype.itemsize == 1 for t in node.inputs)
        )
        as_stored = (
            is_quantized or params.reads_quantized or any(s.dtype == DYNAMIC_INT8 for s in computed)
        )
        with located(node):
            inputs = tuple(
                specs.get(tensor) or self.constants.operand(node, position, as_stored)
                for position, tensor in enumerate(node.inputs)
            )
            outputs = tuple(map(declared_spec, node.outputs))
        return Site(node.name, node.op, params, inputs, outputs, is_quantized)

    def advance(self, node: Node, *, fold: bool = True) -> tuple[Site, bool]:
        """Follow `node` at the sizes of one run: its site, and whether its outputs are known.

        Outputs that are constants have their values. Under an `Example`, extents may be open.
        """
        site = self.site(node)
        outputs = self.constants.folded.get(node)
        if outputs is None:
            outputs = infer(site)
            if outputs is not None and isinstance(example := JUDGE.get(), Example):
                outputs = _following_from(example, with_elements(replace(site, outputs=outputs)))
            if fold and (encoded := self.constants.keep_encoded(node, site, outputs)):
                outputs = encoded
            elif fold and _can_fold(site, outputs):
                outputs = self.constants.fold(node, site)
        if outputs is not None:
            site.outputs = outputs
            self.specs.update(zip(node.outputs, outputs, strict=True))
        return site, outputs is not None

    def visit(self, node: Node) -> None:
        """Follow `node` at every size. Its outputs get specs even if it is at fault."""
        if isinstance(node, While):
            return self._visit_loop(node)
        if isinstance(node, ControlNode):
            return self._visit_branch(node)
        if self._visited.get(node) == self._basis(node):
            return None
        earlier = [self.specs.get(tensor) for tensor in node.outputs]
        self._visit(node)
        for tensor, old in zip(node.outputs, earlier, strict=True):
            new = self.specs[tensor]
            if old and is_alike(old, new) and _labels(old) == _labels(new):
                self.specs[tensor] = old  # so that its readers need no visit
        if node in self.sites and self.guessed.isdisjoint(node.outputs):
            self._visited[node] = self._basis(node)
        return None

    def passed(self, tensor: Tensor) -> TensorSpec:
        """What is known of `tensor` where a call, a branch or a loop hands it on."""
        spec = self.spec(tensor)
        if tensor.is_constant and not tensor.quant and tensor.size <= SMALL:
            with suppress(OpulateError):
                spec = constant_output(tensor)
        return spec.with_value(None) if spec.dtype == OBJECT else spec

    def _visit_branch(self, node: ControlNode) -> None:
        """A region that is never entered may make no sense for these shapes, and is left out."""
        condition = self.passed(node.operands[0]).value
        is_open = condition is None or condition.size != 1
        regions = node.regions if is_open else [node.regions[0 if condition.item() else 1]]
        for y, *sources in zip(node.outputs, *map(self._visit_region, regions), strict=True):
            self._assign(y, Join()(*map(self.passed, sources)), sources)

    def _visit_loop(self, loop: While) -> None:
        """The body is visited again until what is assumed of the state holds after it too."""
        count = len(loop.state)
        firsts, joins = loop.operands[:count], [Join() for _ in loop.state]
        for x, first in zip(loop.state, firsts, strict=True):
            self._assign(x, self.passed(first), [first])
        assumed = None
        while assumed != (assumed := [self.specs[x] for x in loop.state]):
            self._visit_region(loop.condition)
            results = self._visit_region(loop.body)
            paths = list(zip(firsts, results, strict=False))
            joined = [
                join(*map(self.passed, pair)) for join, pair in zip(joins, paths, strict=True)
            ]
            for x, spec, pair in zip(loop.state, joined, paths, strict=True):
                self._assign(x, spec, pair)
        for y, x in zip(loop.outputs, loop.state, strict=False):
            self._assign(y, self.specs[x], [x])
        trips = trip_count(loop, self.passed)
        for y, least, item in zip(
            loop.outputs[count:], loop.operands[count:], results[count:], strict=True
        ):
            row, length = self.passed(item), known_number(self.passed(least))
            rows = symbol() if trips is None or length is None else maximum(trips, length)
            self._assign(
                y, row.like(UNRANKED if row.shape == UNRANKED else (rows, *row.shape)), [item]
            )

    def _visit_region(self, region: Subgraph) -> list[Tensor]:
        for node in region.nodes:
            self.visit(node)
        return region.outputs

    def _assign(self, tensor: Tensor, spec: TensorSpec, sources: Sequence[Tensor]) -> None:
        """Give `tensor` the spec of a value that reaches it. An equal one that it has stays."""
        with suppress(OpulateError):
            spec = labelled(spec, declared_spec(tensor, UNRANKED))
        old = self.specs.get(tensor)
        self.specs[tensor] = (
            old if old and is_alike(old, spec) and _labels(old) == _labels(spec) else spec
        )
        if not self.guessed.isdisjoint(sources):
            self.guessed.add(tensor)

    def keep_only(self, nodes: Collection[Node], tensors: Collection[Tensor]) -> None:
        """Let go of what a rewrite has removed, weights included."""
        for node in {*self.sites, *self.faults, *self.guards}.difference(nodes):
            self.forget(node)
        self.specs = {tensor: self.specs[tensor] for tensor in tensors if tensor in self.specs}
        self.constants = Constants(self.constants.version, decodes_weights=False)
        self.guessed.clear()

    def _basis(self, node: Node) -> tuple[Any, ...]:
        """All that a visit goes by. Until it changes, another would find the same."""
        specs, guessed = self.specs, self.guessed
        inputs = [(t.stored or specs.get(t), t.quant, t in guessed) for t in node.inputs]
        outputs = [(specs.get(t), t.quant, t.format) for t in node.outputs]
        return id(node.params), node.quant_type, inputs, outputs

    def _visit(self, node: Node) -> None:
        self.forget(node)
        is_guessed = not self.guessed.isdisjoint(node.inputs)
        try:
            for tensor in node.inputs:
                if tensor.stored is None:
                    self.spec(tensor)
            site = self.site(node)
            outputs = self._outputs(node, site)
        except OpulateError as error:
            if isinstance(error, LimitError) or not is_guessed:
                self.faults[node] = error
            self.skip(node)
            return
        if is_guessed or (
            outputs is None and not (self.trusts_hints and has_own_rule(site.params))
        ):
            self.guessed.update(node.outputs)
        if outputs is None:
            # A built-in rule that sees all its operands has found that the rank can vary.
            varies = has_own_rule(site.params) and all(s.dtype != OBJECT for s in site.inputs)
            for tensor in node.outputs:
                spec = self._hinted(tensor)
                is_stale = varies and not self.trusts_hints
                self.specs[tensor] = spec.with_shape(UNRANKED) if is_stale else spec
            return
        site.outputs = tuple(map(self._refined, node.outputs, outputs))
        self.specs.update(zip(node.outputs, site.outputs, strict=True))
        if all(spec.shape != UNRANKED for spec in site.inputs):
            self.sites[node] = site

    def forget(self, node: Node) -> None:
        for found in (self.sites, self.faults, self.guards, self._visited):
            found.pop(node, None)

    def skip(self, node: Node) -> None:
        """Carry on past a node that is at fault, with the shapes that it declares."""
        self.specs.update({t: self._hinted(t) for t in node.outputs})
        if node not in self.faults:
            self.guessed.update(node.outputs)

    def spec(self, tensor: Tensor) -> TensorSpec:
        """What is known of `tensor`, if only from how it is declared."""
        if tensor.is_constant:
            return TensorSpec(tensor.shape, computed_as(tensor.dtype))
        if tensor not in self.specs:
            self.specs[tensor] = self._hinted(tensor)
        return self.specs[tensor]

    def add_input(self, tensor: Tensor, name: str) -> None:
        """Each open extent of an input is a symbol of its own, such as `x_dim0`."""
        known = self.specs.get(tensor)
        is_known = known and hint_of(known.shape) == tensor.shape
        if known and is_known and _labels(known) == _labels(declared_spec(tensor)):
            return
        shape = [symbol(f"{name}_dim{axis}") if e < 0 else e for axis, e in enumerate(tensor.shape)]
        self.specs[tensor] = declared_spec(tensor, tuple(shape))

    def annotate(self, tensors: Iterable[Tensor]) -> None:
        """Write what is known into `tensors`, as hints. A float16 one stays so."""
        for tensor in tensors:
            if tensor.stored is None and (spec := self.spec(tensor)).dtype != OBJECT:
                tensor.shape = hint_of(spec.shape)
                if computed_as(tensor.dtype) != spec.dtype:
                    tensor.dtype = INT8 if spec.dtype == DYNAMIC_INT8 else spec.dtype

    def proven(self) -> list[Tensor]:
        """The computed tensors that a shape rule has given at least a rank."""
        outputs = (tensor for node in self.sites for tensor in node.outputs)
        return [tensor for tensor in outputs if self.specs[tensor].shape != UNRANKED]

    def _outputs(self, node: Node, site: Site) -> Sequence[TensorSpec] | None:
        """A model's layers repeat, so an answer is kept for the next node that asks the same."""
        question = site_key(site)
        if question not in self._answers:
            mark = moment()
            outputs = self._by_rule(node, site)
            extents = (extent for spec in outputs or () for extent in spec.shape)
            if question is None or any(has_symbol_since(extent, mark) for extent in extents):
                return outputs  # a new unknown is this node's alone
            self._answers[question] = outputs, self.guards.get(node)
        outputs, guards = self._answers[question]
        if guards is not None:
            self.guards[node] = guards
        return outputs and [copy.copy(spec) for spec in outputs]

    def _by_rule(self, node: Node, site: Site) -> Sequence[TensorSpec] | None:
        outputs = None
        if all(is_static(spec.shape) and spec.elements is None for spec in site.inputs):
            outputs = infer(site)
            is_small = outputs is None or all(spec.size <= SMALL for spec in outputs)
            if is_small and _can_fold(site, outputs):
                with np.errstate(all="ignore"):
                    outputs = evaluated(site)
        if outputs is None:
            outputs, self.guards[node] = infer_symbolically(site)
        return outputs and with_elements(replace(site, outputs=outputs))

    def _hinted(self, tensor: Tensor) -> TensorSpec:
        hint = tensor.shape
        if min(hint, default=0) < -1 or (not self.trusts_hints and hint in ((), (-1,))):
            hint = UNRANKED  # which is what files mean by those two
        try:
            return declared_spec(tensor, opened(hint))
        except ModelError:  # its writer is at fault for that
            return TensorSpec(opened(hint), computed_as(tensor.dtype))

    def _refined(self, tensor: Tensor, spec: TensorSpec) -> TensorSpec:
        if not self.trusts_hints or tensor.shape == UNRANKED or is_static(spec.shape):
            return spec
        return spec.with_shape(more_exact(spec.shape, opened(tensor.shape)))


def trip_count(loop: While, spec_of: Callable[[Tensor], TensorSpec]) -> int | None:
    """How many iterations `loop` makes, if that is a number or follows from open extents."""
    bounds = [[known_number(spec_of(x)) for x in bound] for bound in loop.bounds() or ()]
    spans = [stop - start for start, stop in bounds if start is not None and stop is not None]
    return maximum(minimum(*spans), 0) if spans and len(spans) == len(bounds) else None


def known_number(spec: TensorSpec) -> int | None:
    """The one integer in `spec`, which may be an open extent."""
    is_known = spec.value is not None or spec.elements is not None
    is_number = is_known and spec.dtype.kind == "i" and spec.size == 1
    return spec.require_elements().item() if is_number else None


def declared_spec(tensor: Tensor, shape: Shape | None = None) -> TensorSpec:
    """The spec of a tensor that is no constant, going by the file."""
    quant = quantization.quantization_of(tensor) if tensor.dtype in (INT8, UINT8) else None
    if quant and (len(quant.scale) > 1 or quant.scale[0] <= 0):
        raise ModelError(f"{tensor} is computed, so it needs one positive quantisation scale")
    shape = tensor.shape if shape is None else shape
    return TensorSpec(shape, computed_as(tensor.dtype), quant=quant, format=tensor.format)


def hint_of(shape: Shape) -> Shape:
    """`shape` as a file states it, with -1 for each open extent."""
    return tuple(-1 if isinstance(extent, Dim) else extent for extent in shape)


def opened(hint: Shape) -> Shape:
    """`hint` with a new symbol for each -1."""
    return tuple(extent if isinstance(extent, Dim) or extent != -1 else symbol() for extent in hint)


def more_exact(shape: Shape, other: Shape) -> Shape:
    """`shape`, with the numbers that `other`, which describes the same tensor, adds to it."""
    if shape == UNRANKED or other == UNRANKED or len(shape) != len(other):
        return other if shape == UNRANKED else shape
    pairs = zip(shape, other, strict=True)
    return tuple(b if isinstance(a, Dim) and not isinstance(b, Dim) else a for a, b in pairs)


def _following_from(
    example: Example, outputs: Sequence[TensorSpec]
) -> tuple[TensorSpec, ...] | None:
    """`outputs` without the elements that depend on data, or None if an extent does."""
    if not example.knows(extent for spec in outputs for extent in spec.shape):
        return None
    return tuple(
        spec
        if spec.elements is None or example.knows(spec.elements.flat)
        else spec.with_value(None)
        for spec in outputs
    )


def _labels(spec: TensorSpec) -> tuple[Any, ...]:
    return spec.dtype, spec.quant, spec.format


def _can_fold(site: Site, outputs: Sequence[TensorSpec] | None) -> bool:
    return (
        site.params.is_foldable
        and all(spec.is_constant for spec in site.inputs)
        and all(isinstance(spec.value, np.ndarray) for spec in site.inputs)
        and not (outputs and all(spec.value is not None for spec in outputs))
        and find_kernel(site.params) is not None
    )
