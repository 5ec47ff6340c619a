"""Finding the reference's counterpart of each tensor.

Names alone would mislead. Converters name a fused node after its first part, though it computes
the last; they add tensors, and change layouts without a word. So a name only says where in the
reference to look, and the values decide. The candidate is fed the reference's values meanwhile,
which keeps them recognisable past a faulty node.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from opulate.converter.checking.compare.feeds import pair_inputs
from opulate.converter.checking.compare.layouts import (
    describe_layout,
    is_usual,
    layouts,
    unlikeness,
)
from opulate.converter.checking.compare.shelf import Shelf
from opulate.converter.checking.compare.sides import ModelSide, Side
from opulate.converter.sources.base import OutlineNode
from opulate.graph.difference import INCOMPARABLE, Difference, int8_range, measure
from opulate.registry import Quantization
from opulate.schema.dtypes import Array, DType, Shape

MatchedBy: TypeAlias = Literal["name", "position", "value"]

_SAMPLE = 2048
_SHORTLIST = 4
_RECOGNISABLE = 0.12
"""The `unlikeness` up to which a tensor passes for a damaged copy of another."""
_LONGEST_SHAPE = 8
_COPIES = ("QuantDTypeCast", "Reshape", "Transpose")
"""Operators that may share their input's counterpart."""
_LAYERS = frozenset(
    {
        *("Conv2DFusion", "Conv2dTransposeFusion", "FullConnection", "MatMulFusion"),
        *("Conv", "ConvTranspose", "Gemm", "MatMul"),
        *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"),
    }
)
"""The operators with weights, in .ms, ONNX and TFLite."""


@dataclass(frozen=True)
class Match:
    """A tensor of the reference, and how to set it beside one of the candidate."""

    key: str
    shelf: Shelf
    order: tuple[int, ...]
    quant: Quantization | None
    own_quant: Quantization | None
    by: MatchedBy

    @property
    def stored(self) -> Array:
        return self.shelf[self.key]

    @property
    def shape(self) -> Shape:
        return self.shelf.shape(self.key)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def expected(self) -> Array:
        return _real(self.stored, self.quant).transpose(self.order)

    def difference(self, value: Array) -> Difference:
        if value.size != self.size:
            return INCOMPARABLE
        return measure(self.expected(), _real(value, self.own_quant), int8_range(self.quant))

    def unlikeness(self, value: Array) -> float:
        return unlikeness(self.expected(), _real(value, self.own_quant))

    def doubt(self, value: Array, places: Array | slice = slice(None)) -> float:
        """For ranking, even when nothing is alike.

        The spread of values then still tells a layer from its activation, and an unusual order
        of axes must not win by chance.
        """
        expected = _real(self.stored.transpose(self.order).flat[places], self.quant)
        found = _real(value.flat[places], self.own_quant)
        apart = unlikeness(expected, found) * (1 if is_usual(self.order) else 2)
        return apart + unlikeness(np.sort(expected), np.sort(found))

    def in_place_of(self, value: Array) -> Array:
        """The reference's values, as the candidate would hold them."""
        may_be_shape = value.dtype.kind in "iu" and value.ndim <= 1 and not self.own_quant
        if value.size != self.size or value.dtype == object:
            return value
        if may_be_shape and value.size <= _LONGEST_SHAPE:
            return value  # the next node may need it in the candidate's own layout
        expected = self.expected().reshape(value.shape)
        return self.own_quant.quantize(expected, value.dtype) if self.own_quant else expected

    def layout(self, value: Array) -> str:
        if value.size != self.size:
            return f"the reference's shape is {list(self.shape)}"
        return describe_layout(self.shape, self.order, value.shape)


def _real(value: Array, quant: Quantization | None) -> Array:
    return quant.dequantize(value) if quant else value


class Matcher:
    """Pairs the tensors of two recorded sides."""

    def __init__(
        self, reference: Side, candidate: ModelSide, tolerance: float, guesses: bool
    ) -> None:
        """Unless it `guesses`, a counterpart has the same name or the same values."""
        self._guesses = guesses
        self.reference, self.candidate, self.tolerance = reference, candidate, tolerance
        self.matches: dict[str, Match] = {}
        self.isolated: dict[str, Difference] = {}
        """Each match's difference when its node reads the reference's values."""
        self._namesakes = self._pair_names()
        self._named = set(self._namesakes.values()) - set(reference.outputs)
        """The reference's tensors that are reserved for namesakes yet to be computed."""
        self._origins = {key: [other] for key, other in pair_inputs(reference, candidate).items()}
        """For each tensor, the nearest ones of the reference that are known to come before it."""
        self._taken = set(reference.inputs)
        self._pair_outputs()
        self._seems_sound = bool(self.matches) and all(
            (match := self.matches.get(key) or self._closest(key, value, [key])) is None
            or self._agrees(match, value)
            for key, value in candidate.values.items()
        )
        """Whether the outputs agree, and so do all tensors that have the same name."""

    def run(self, feeds: Sequence[Array]) -> None:
        self.candidate.watch(feeds, self._visit)

    def _pair_names(self) -> dict[str, str]:
        reference = self.reference
        nodes = {step.name: step.outputs for step in reference.steps if step.name}
        pairs = {}
        for step in self.candidate.steps:
            theirs = dict(zip(step.outputs, nodes.get(step.name, ()), strict=False))
            for key in step.outputs:
                if key in reference.values:
                    pairs[key] = key
                elif theirs.get(key) in reference.values:
                    pairs[key] = theirs[key]
        return pairs

    def _pair_outputs(self) -> None:
        theirs, own = self.reference.outputs, self.candidate.outputs
        pairs = {key: key for key in own if key in theirs}
        left = [key for key in own if key not in self.reference.values]
        free = [key for key in theirs if key not in pairs]
        if len(left) == len(free):
            pairs.update(zip(left, free, strict=True))
        for key, other in pairs.items():
            value, stored = self.candidate.values[key], self.reference.values[other]
            by: MatchedBy = "name" if key == other else "position"
            plain = self._match(key, value, other, tuple(range(stored.ndim)), by)
            # Outputs of one shape are read alike, so there a transposition is a fault.
            moved = value.shape != stored.shape and self._closest(key, value, [other], by)
            self.matches[key] = moved or plain

    def _visit(self, step: OutlineNode, key: str, value: Array) -> Array:
        origins = list(dict.fromkeys(o for x in step.inputs for o in self._origins.get(x, ())))
        self._origins[key] = origins[-_SHORTLIST:]
        if self.candidate.runs[key] != 1:
            return value
        match = self.matches.get(key) or self._find(step, key, value, origins)
        self._named.discard(self._namesakes.get(key, ""))
        if match is None:
            return value
        self.matches[key], self.isolated[key] = match, match.difference(value)
        self._origins[key] = [match.key]
        self._taken.add(match.key)
        return match.in_place_of(value)

    def _find(self, step: OutlineNode, key: str, value: Array, origins: list[str]) -> Match | None:
        namesake, named = self._namesakes.get(key), None
        if namesake is not None:
            plain = self._closest(key, value, [namesake], "name")
            if plain and self._agrees(plain, value):
                return plain
            chain = self.reference.downstream([namesake], self._named)
            free = [namesake, *(other for other in chain[1:] if other not in self._named)]
            named = self._closest(key, value, free, "name")
            if named and self._agrees(named, value):
                return named
        nearby = self.reference.downstream(origins, self._named)
        alike = self._closest(key, value, nearby, "value")
        if alike and self._agrees(alike, value):
            return alike
        if not self._guesses:
            return named if named and named.key == key else None
        if named and not self._has_better_heir(key, named):
            is_sure = named.key == key or not self._seems_sound
            return named if is_sure or named.unlikeness(value) < _RECOGNISABLE else None
        if self._seems_sound:
            return None  # a guess could only raise a false alarm
        is_copy = step.op in _COPIES
        guess = self._closest(key, value, [k for k in nearby if is_copy or k not in self._taken])
        if guess and guess.unlikeness(value) >= _RECOGNISABLE:
            guess = self._next_layer(key, value, origins) if step.op in _LAYERS else None
        if guess:
            return None if self._has_better_heir(key, guess) else guess
        return None

    def _next_layer(self, key: str, value: Array, origins: list[str]) -> Match | None:
        """What a layer too damaged to be recognised stands for, going by its place alone."""
        following = [
            output
            for step in self.reference.steps
            if step.op in _LAYERS and not set(origins).isdisjoint(step.inputs)
            for output in step.outputs
            if output not in self._taken
        ]
        fused = [later for output in following for later in self.reference.fused_with(output)]
        return self._closest(key, value, fused)

    def _has_better_heir(self, key: str, match: Match) -> bool:
        """Whether the candidate takes further nodes to reach what the reference has in one."""
        values = self.candidate.values
        own = match.unlikeness(values[key]) if values[key].size == match.size else math.inf
        for later in self.candidate.downstream([key], self._namesakes)[1:]:
            heir = self._closest(later, values[later], [match.key]) if later in values else None
            if heir and heir.unlikeness(values[later]) < own / 2:
                return True
        return False

    def _agrees(self, match: Match, value: Array) -> bool:
        difference = match.difference(value)
        return max(difference.relative_error, difference.unequal) <= min(self.tolerance, 1e-3)

    def _closest(
        self, key: str, value: Array, others: Iterable[str], by: MatchedBy = "value"
    ) -> Match | None:
        """The tensor among `others`, in the layout, that is most like `value`. The first wins."""
        options = [
            self._match(key, value, other, order, by)
            for other in others
            if other in self.reference.values
            for order in layouts(self.reference.values.shape(other), value.shape)
        ]
        options = [option for option in options if _are_comparable(option, value)]
        if len(options) < 2 or value.dtype == object:
            return options[0] if options else None
        if value.size > _SAMPLE:
            places = np.random.default_rng(0).integers(0, value.size, _SAMPLE)
            doubts = [option.doubt(value, places) for option in options]
            best = np.argsort(doubts, kind="stable")[:_SHORTLIST]
            options = [options[i] for i in best if doubts[i] <= 1.5 * doubts[best[0]]]
        return min(options, key=lambda option: option.doubt(value)) if options[1:] else options[0]

    def _match(
        self, key: str, value: Array, other: str, order: tuple[int, ...], by: MatchedBy
    ) -> Match:
        dtype = self.reference.values.dtype(other)
        quant = self.reference.quant.get(other) if dtype.kind in "iu" else None
        own = self.candidate.quant.get(key) if value.dtype.kind in "iu" else None
        if own and not quant and dtype in (np.int8, np.uint8):
            # ONNX keeps scales in the nodes around a tensor. uint8 and int8 are 128 apart.
            shift = np.iinfo(dtype).min - np.iinfo(value.dtype).min
            quant = Quantization(own.scale, own.zero_point + shift)
        return Match(other, self.reference.values, order, quant, own, by)


def _are_comparable(match: Match, value: Array) -> bool:
    def kind(dtype: DType, quant: Quantization | None) -> str:
        return "f" if quant else "i" if dtype.kind in "biu" else dtype.kind

    return kind(match.shelf.dtype(match.key), match.quant) == kind(value.dtype, match.own_quant)
