"""`PlanCache`: finding the partition for the values at hand, and when to plan for open shapes.

The first shapes to reach a node get a plan of their own, which is the fastest. Once others come,
the extents that have changed become symbols, and one plan serves for all.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opulate.base.collector import collector_paused
from opulate.base.dims import Dim, Undecided, symbol
from opulate.base.errors import OpulateError, located
from opulate.base.forking import Lock
from opulate.base.limits import current_limits
from opulate.base.origins import noting_origins
from opulate.base.sizes import Example, Guards, Sizes
from opulate.graph import Tensor
from opulate.graph.infer.inference import declared_spec
from opulate.registry import TensorSpec
from opulate.registry.dispatch import labelled
from opulate.runtime.arena import StateArray
from opulate.runtime.compile import Compiler, Options
from opulate.runtime.partition import Flow, Partition, SizedPartition
from opulate.runtime.saved import SavedPlans
from opulate.schema.dtypes import OBJECT, DType

_SHAPES_THAT_COUNT_AS_REPEATING = 2
_LEAST_SYMBOL = 2
"""An empty axis, or one that may broadcast, gets a plan of its own."""


class Start(NamedTuple):
    """The place where a partition starts. A watched one is planned for exact shapes."""

    flow: Flow
    position: int
    is_watched: bool


class _Key(NamedTuple):
    """The plan cache's key for one input: dtype and rank. Extents are matched separately."""

    dtype: DType
    rank: int
    shape: tuple[int, ...] | None = None
    """Set for a shape tensor, whose elements are matched in place of its extents."""
    weight_id: int | None = None
    is_state: bool = False


class _Input(NamedTuple):
    key: _Key
    numbers: tuple[int, ...]
    """The extents, or a shape tensor's elements."""
    weight: Any = None


_Signature: TypeAlias = dict[Tensor, _Input]
_Patterns: TypeAlias = dict[Tensor, list[int | str]]


class _Scope(NamedTuple):
    """The input signatures that a partition serves."""

    keys: dict[Tensor, _Key]
    pattern: list[int | str]
    """The numbers of all its inputs, with a symbol's name for each that is open."""
    guards: Guards
    is_exact: bool

    def match(self, signature: _Signature) -> Sizes | None:
        numbers: list[int] = []
        for tensor, key in self.keys.items():
            found = signature[tensor]
            if found.key != key:
                return None
            numbers += found.numbers
        sizes: dict[str, int] = {}
        for expected, number in zip(self.pattern, numbers, strict=True):
            if isinstance(expected, str):
                expected = sizes.setdefault(expected, max(number, _LEAST_SYMBOL))
            if number != expected:
                return None
        return sizes if self.guards.hold(sizes) else None


@dataclass(eq=False)
class _Variant:
    scope: _Scope
    partition: Partition


@dataclass
class _Entry:
    """The signatures that have come to one start, and the partitions that were planned for them."""

    recent: OrderedDict[Hashable, SizedPartition] = field(default_factory=OrderedDict)
    variants: list[_Variant] = field(default_factory=list)
    """The partitions, from the least recently used to the most."""
    first: _Signature | None = None
    seen: dict[tuple[Tensor, _Key], tuple[int, ...]] = field(default_factory=dict)
    varied: set[tuple[Tensor, _Key, int]] = field(default_factory=set)
    can_open: bool = True

    def note(self, signature: _Signature, previous: SizedPartition | None) -> None:
        """Remember which numbers of `signature` vary, or probably will."""
        specs = previous.partition.specs if previous else {}
        is_decoder = any(given.key.is_state for given in signature.values())
        for tensor, (key, numbers, _) in signature.items():
            earlier = self.seen.setdefault((tensor, key), numbers)
            changed = [at for at, number in enumerate(numbers) if number != earlier[at]]
            if is_decoder and len(tensor.shape) == len(numbers):  # no two calls will be alike
                changed += [at for at, extent in enumerate(tensor.shape) if extent < 0]
            if spec := specs.get(tensor):  # what was open before will vary here too
                extents = spec.shape if spec.elements is None else spec.elements.flat
                changed += [at for at, extent in enumerate(extents) if isinstance(extent, Dim)]
            elif previous:  # and so, probably, will what has come out as large as one of those
                changed += [at for at, n in enumerate(numbers) if n in previous.sizes.values()]
            self.varied.update((tensor, key, at) for at in changed)

    def to_open(self, signature: _Signature) -> dict[tuple[Tensor, int], int]:
        """The numbers that have been seen to vary, by tensor and position."""
        return {
            (tensor, at): number
            for tensor, (key, numbers, _) in signature.items()
            for at, number in enumerate(numbers)
            if number >= _LEAST_SYMBOL and (tensor, key, at) in self.varied
        }

    def matching(self, signature: _Signature) -> tuple[_Variant, Sizes] | None:
        """A plan for exactly these shapes if there is one, or else the last used that fits."""
        ordered = sorted(self.variants, key=lambda variant: variant.scope.is_exact)
        for variant in reversed(ordered):
            if (sizes := variant.scope.match(signature)) is not None:
                self.variants.remove(variant)
                self.variants.append(variant)
                return variant, sizes
        return None


class PlanCache:
    """The partitions of a model, planned on demand and kept for the most recent shapes."""

    def __init__(self, compiler: Compiler, lock: Lock, saved: SavedPlans, *, fuse: bool) -> None:
        self.compiler, self.lock, self.saved, self.fuse = compiler, lock, saved, fuse
        self._entries: dict[Start, _Entry] = defaultdict(_Entry)
        self._latest: dict[Start, tuple[list[Any], SizedPartition]] = {}
        """The last partition of each start, which can be read without the lock."""

    def find(
        self,
        start: Start,
        tensors: Collection[Tensor],
        values: Collection[Any],
        previous: SizedPartition | None,
    ) -> SizedPartition:
        """The partition for these values. The `previous` one may have known some in advance."""
        key: Any = [
            (v.shape, v.dtype, type(v)) if isinstance(v, np.ndarray) else None for v in values
        ]
        if known := previous.known if previous else {}:
            key += map(known.get, tensors)
        if (latest := self._latest.get(start)) and latest[0] == key:
            return latest[1]
        with self.lock:
            entry, latest_key, key = self._entries[start], key, tuple(key)
            if key not in entry.recent:
                pairs = zip(tensors, values, strict=True)
                signature = {tensor: _input(value, known.get(tensor)) for tensor, value in pairs}
                if not (found := entry.matching(signature)):
                    entry.can_open &= not start.is_watched and self.compiler.is_native
                    entry.note(signature, previous)
                    with collector_paused(), np.errstate(all="ignore"):
                        found = self._add(entry, start, signature)
                entry.recent[key] = SizedPartition(found[0].partition, found[1], self.compiler)
            entry.recent.move_to_end(key)
            sized = entry.recent[key]
            if len(entry.recent) > current_limits().max_plans:
                entry.recent.popitem(last=False)
            self._latest[start] = latest_key, sized
            return sized

    def _add(self, entry: _Entry, start: Start, signature: _Signature) -> tuple[_Variant, Sizes]:
        while entry.variants and len(entry.variants) >= current_limits().max_plans:
            del entry.variants[0]
            entry.recent.clear()
        found = self._open(entry, start, signature)
        if found is None:
            # The caller chooses the first partition's shapes. Later ones may follow the data.
            is_first = start.flow.is_entry and not start.position
            repeats = is_first or len(entry.variants) < _SHAPES_THAT_COUNT_AS_REPEATING
            found = self._plan(start, signature, {}, shapes_repeat=repeats)
            entry.can_open &= not entry.to_open(signature)
            entry.first = signature if is_first and not entry.variants else None
        elif (first := entry.first) and len(entry.variants) + 1 < current_limits().max_plans:
            # A decoder's first call is of another kind than the rest, and will come again.
            entry.first = None
            if found[0].scope.match(first) is None and (other := self._open(entry, start, first)):
                entry.variants.append(other[0])
        entry.variants.append(found[0])
        return found

    def _open(
        self, entry: _Entry, start: Start, signature: _Signature
    ) -> tuple[_Variant, Sizes] | None:
        """A plan for open shapes. If it fails, an exact one will work or name the fault."""
        if not entry.can_open or not (places := entry.to_open(signature)):
            return None
        try:
            return self._plan(start, signature, places, shapes_repeat=True)
        except (Undecided, OpulateError):
            return None

    def _plan(
        self,
        start: Start,
        signature: _Signature,
        places: Mapping[tuple[Tensor, int], int],
        *,
        shapes_repeat: bool,
    ) -> tuple[_Variant, Sizes]:
        """`places` are the numbers to open. Those that are equal now are taken to stay so."""
        names = {number: f"n{i}" for i, number in enumerate(dict.fromkeys(places.values()))}
        patterns: _Patterns = {
            tensor: [names[n] if (tensor, at) in places else n for at, n in enumerate(numbers)]
            for tensor, (_, numbers, _) in signature.items()
        }
        example = Example({name: number for number, name in names.items()})
        plan = partial(self._planned, start, signature, patterns, example, shapes_repeat)
        if key := self._disk_key(start, signature, patterns, shapes_repeat):
            found = self.saved.load(key, lambda scope: scope.match(signature) is not None)
            if found is None:
                with noting_origins() as origins:
                    found = plan()
                self.saved.save(key, *found, origins)
        else:
            found = plan()
        variant = _Variant(*found)
        return variant, {n: example.sizes[n] for n in variant.scope.pattern if isinstance(n, str)}

    def _disk_key(
        self, start: Start, signature: _Signature, patterns: _Patterns, shapes_repeat: bool
    ) -> bytes | None:
        keys = [given.key for given in signature.values()]
        if start.is_watched or not self.fuse or any(key.weight_id for key in keys):
            return None
        return self.saved.key(start.flow.graph, start.position, keys, patterns, shapes_repeat)

    def _planned(
        self,
        start: Start,
        signature: _Signature,
        patterns: _Patterns,
        example: Example,
        shapes_repeat: bool,
    ) -> tuple[_Scope, Partition]:
        symbols = {name: symbol(name, low=_LEAST_SYMBOL) for name in example.sizes}
        with example.judging():
            given = {
                t: _spec(
                    t, signature[t], [symbols[n] if isinstance(n, str) else n for n in numbers]
                )
                for t, numbers in patterns.items()
            }
            state = [given[tensor] for tensor, x in signature.items() if x.key.is_state]
            options = Options(example, self.fuse, shapes_repeat, state)
            partition = Partition(start.flow, start.position, given, self.compiler, options)
        keys = {tensor: signature[tensor].key for tensor in partition.read}
        pattern = list(itertools.chain(*(patterns[tensor] for tensor in partition.read)))
        is_exact = not any(isinstance(number, str) for number in pattern)
        return _Scope(keys, pattern, Guards(example.answers.values()), is_exact), partition


def _input(value: Any, known: Hashable) -> _Input:
    if not isinstance(value, np.ndarray):
        return _Input(_Key(OBJECT, 0), ())
    if isinstance(known, tuple):
        return _Input(_Key(value.dtype, value.ndim, value.shape), known)
    if isinstance(known, int):
        return _Input(_Key(value.dtype, value.ndim, weight_id=known), (), value)
    return _Input(_Key(value.dtype, value.ndim, is_state=type(value) is StateArray), value.shape)


def _spec(tensor: Tensor, given: _Input, numbers: Sequence[int]) -> TensorSpec:
    dtype, _, shape, *_ = given.key
    if given.weight is not None:
        spec = TensorSpec.of(given.weight)
    elif shape is not None:
        spec = TensorSpec(shape, dtype).holding(np.array(numbers, OBJECT).reshape(shape))
    else:
        spec = TensorSpec(numbers, dtype)
    with located(tensor):
        current_limits().check_tensor(spec.shape, dtype.itemsize)
    return labelled(spec, declared_spec(tensor))
