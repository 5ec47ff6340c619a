"""`Stages`: finding the stage for the values at hand, and deciding when to plan for open shapes.

The first shapes to reach a node get a plan of their own, which is the fastest. Once others come,
the extents that have changed become symbols, and one plan serves for all.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np

from opulate.base.collector import collector_paused
from opulate.base.dims import Dim, Undecided, symbol
from opulate.base.errors import OpulateError, located
from opulate.base.forking import Lock
from opulate.base.limits import current_limits
from opulate.base.sizes import Example, Guards, Sizes
from opulate.graph import Tensor
from opulate.graph.infer.inference import declared_spec
from opulate.registry import TensorSpec
from opulate.registry.dispatch import labelled
from opulate.runtime.loop import Loop, NoLoop, Turn
from opulate.runtime.schedule import Scheduler
from opulate.runtime.stage import Outline, Stage
from opulate.runtime.trace import Flow, Place, Trace
from opulate.schema.dtypes import OBJECT, DType

_SHAPES_THAT_COUNT_AS_REPEATING = 2
_LEAST_SYMBOL = 2
"""An empty axis, or one that may broadcast, gets a plan of its own."""


class _Form(NamedTuple):
    """All that a plan goes by of one value, but for the numbers that may become symbols."""

    dtype: DType
    rank: int
    shape: tuple[int, ...] | None = None
    """Of a piece of a shape, whose numbers are its elements. Otherwise they are the extents."""
    constant: int | None = None
    """The id of a weight."""


class _Arrival(NamedTuple):
    form: _Form
    numbers: tuple[int, ...]
    weight: Any = None


_Arrivals: TypeAlias = dict[Tensor, _Arrival]


class _Start(NamedTuple):
    flow: Flow
    position: int
    purpose: Literal["run", "watch", "loop"]


@dataclass(eq=False)
class _Variant:
    """An outline, and the values that it is for."""

    outline: Outline | Turn
    forms: dict[Tensor, _Form]
    pattern: list[int | str]
    """Their numbers, with a name for each that is open."""
    guards: Guards
    is_exact: bool

    def match(self, arrivals: _Arrivals) -> Sizes | None:
        numbers: list[int] = []
        for tensor, form in self.forms.items():
            found = arrivals[tensor]
            if found.form != form:
                return None
            numbers += found.numbers
        sizes: dict[str, int] = {}
        for expected, number in zip(self.pattern, numbers, strict=True):
            if isinstance(expected, str):
                expected = sizes.setdefault(expected, max(number, _LEAST_SYMBOL))
            if number != expected:
                return None
        return sizes if self.guards.hold(sizes) else None


@dataclass
class _Entry:
    """What has come to one node of a subgraph, and the plans that start there."""

    recent: OrderedDict[Hashable, Stage | Loop] = field(default_factory=OrderedDict)
    variants: list[_Variant] = field(default_factory=list)
    """The last to be used is the last."""
    first: _Arrivals | None = None
    seen: dict[tuple[Tensor, _Form], tuple[int, ...]] = field(default_factory=dict)
    varied: set[tuple[Tensor, _Form, int]] = field(default_factory=set)
    can_open: bool = True

    def note(self, arrivals: _Arrivals, previous: Stage | None) -> None:
        live = previous.outline.live if previous else {}
        for tensor, (form, numbers, _) in arrivals.items():
            earlier = self.seen.setdefault((tensor, form), numbers)
            changed = [at for at, number in enumerate(numbers) if number != earlier[at]]
            if spec := live.get(tensor):  # what was open in the stage before will vary here too
                extents = spec.shape if spec.elements is None else spec.elements.flat
                changed += [at for at, extent in enumerate(extents) if isinstance(extent, Dim)]
            elif previous:  # and so, probably, will what has come out as large as one of those
                changed += [at for at, n in enumerate(numbers) if n in previous.sizes.values()]
            self.varied.update((tensor, form, at) for at in changed)


class Stages:
    """The stages of a model, planned on demand and kept for the most recent shapes."""

    def __init__(
        self, flows: Sequence[Flow], scheduler: Scheduler, lock: Lock, *, fuse: bool
    ) -> None:
        self.flows, self.scheduler, self.lock, self.fuse = flows, scheduler, lock, fuse
        self._entries: dict[_Start, _Entry] = defaultdict(_Entry)
        self._no_loops: set[Flow] = set() if fuse else set(flows)

    def find(
        self, flow: Flow, previous: Stage | None, values: Mapping[Tensor, Any], *, is_watched: bool
    ) -> Stage:
        """The stage for `values` at the start of `flow`, or after `previous`.

        One that `is_watched` is planned for just these shapes, which the watcher will ask about.
        """
        start = _Start(
            flow, previous.outline.end if previous else 0, "watch" if is_watched else "run"
        )
        return cast(Stage, self._find(start, previous, values))

    def find_loop(self, flow: Flow, arguments: Sequence[Any]) -> Loop | None:
        """For a subgraph that is called again, if it is a loop that one program can run."""
        if flow not in self._no_loops and len(arguments) == len(flow.graph.inputs):
            values = dict(zip(flow.graph.inputs, arguments, strict=True))
            try:
                return cast(Loop, self._find(_Start(flow, 0, "loop"), None, values))
            except (NoLoop, OpulateError):  # turn by turn, a fault will show where it arises
                self._no_loops.add(flow)
        return None

    def _find(
        self, start: _Start, previous: Stage | None, values: Mapping[Tensor, Any]
    ) -> Stage | Loop:
        carried = previous.carried if previous else {}
        shapes = [(getattr(v, "shape", None), getattr(v, "dtype", None)) for v in values.values()]
        key = *shapes, *carried.items()
        with self.lock:
            entry = self._entries[start]
            if stage := entry.recent.get(key):
                entry.recent.move_to_end(key)
                return stage
            arrivals = {t: _arrival(value, carried.get(t)) for t, value in values.items()}
            if not (found := _matching(entry, arrivals)):
                entry.can_open &= start.purpose != "watch" and self.scheduler.takes_open_shapes
                entry.note(arrivals, previous)
                with collector_paused():
                    found = self._add(entry, start, arrivals)
            stage = entry.recent[key] = found[0].outline.at(found[1], self.scheduler)
            if len(entry.recent) > current_limits().max_plans:
                entry.recent.popitem(last=False)
            return stage

    def _add(self, entry: _Entry, start: _Start, arrivals: _Arrivals) -> tuple[_Variant, Sizes]:
        while entry.variants and len(entry.variants) >= current_limits().max_plans:
            del entry.variants[0]
            entry.recent.clear()
        found = self._open(entry, start, arrivals)
        if found is None:
            # The caller chooses the first stage's shapes. Later ones may follow the data.
            is_first = start.flow.is_entry and not start.position
            repeats = is_first or len(entry.variants) < _SHAPES_THAT_COUNT_AS_REPEATING
            found = self._plan(start, arrivals, {}, shapes_repeat=repeats)
            entry.can_open &= not _sizes_of(entry, arrivals)
            entry.first = arrivals if is_first and not entry.variants else None
        elif (first := entry.first) and len(entry.variants) + 1 < current_limits().max_plans:
            # A decoder's first call is of another kind than the rest, and will come again.
            entry.first = None
            if found[0].match(first) is None and (other := self._open(entry, start, first)):
                entry.variants.append(other[0])
        entry.variants.append(found[0])
        return found

    def _open(
        self, entry: _Entry, start: _Start, arrivals: _Arrivals
    ) -> tuple[_Variant, Sizes] | None:
        """If it fails, a plan for exact shapes will either work or name the fault in numbers."""
        if not entry.can_open or not (places := _sizes_of(entry, arrivals)):
            return None
        try:
            return self._plan(start, arrivals, places, shapes_repeat=True)
        except (Undecided, OpulateError):
            return None

    def _plan(
        self,
        start: _Start,
        arrivals: _Arrivals,
        places: Mapping[tuple[Tensor, int], int],
        *,
        shapes_repeat: bool,
    ) -> tuple[_Variant, Sizes]:
        """`places` are the numbers to open. Those that are equal now are taken to stay so."""
        names = {number: f"n{i}" for i, number in enumerate(dict.fromkeys(places.values()))}
        symbols = {name: symbol(name, low=_LEAST_SYMBOL) for name in names.values()}
        patterns = {
            tensor: [names[n] if (tensor, at) in places else n for at, n in enumerate(numbers)]
            for tensor, (_, numbers, _) in arrivals.items()
        }
        example = Example({name: number for number, name in names.items()})
        with example.judging():
            given = {
                tensor: _spec(
                    tensor,
                    arrival,
                    [symbols[n] if isinstance(n, str) else n for n in patterns[tensor]],
                )
                for tensor, arrival in arrivals.items()
            }
            place = Place(start.flow, start.position, dict(given))
            trace = Trace(place, self.scheduler.constants, self.flows if self.fuse else None)
            outline: Outline | Turn
            if start.purpose == "loop":
                subgraph = self.flows.index(start.flow)
                outline, read = (
                    Turn(subgraph, given, trace.branch, self.scheduler, example),
                    list(given),
                )
            else:
                outline = Outline(
                    trace,
                    given,
                    self.scheduler,
                    example,
                    fuse=self.fuse,
                    shapes_repeat=shapes_repeat,
                )
                # What it only passes on may have any shape.
                read = [t for t, s in given.items() if s in trace.read or t in outline.foreseen]
        forms = {tensor: arrivals[tensor].form for tensor in read}
        pattern = list(itertools.chain(*(patterns[tensor] for tensor in read)))
        sizes = {name: example.sizes[name] for name in pattern if isinstance(name, str)}
        return _Variant(outline, forms, pattern, Guards(example), not sizes), sizes


def _matching(entry: _Entry, arrivals: _Arrivals) -> tuple[_Variant, Sizes] | None:
    """A plan for exactly these shapes if there is one, or else the last used that fits."""
    ordered = sorted(entry.variants, key=lambda variant: variant.is_exact)
    for variant in reversed(ordered):
        if (sizes := variant.match(arrivals)) is not None:
            entry.variants.remove(variant)
            entry.variants.append(variant)
            return variant, sizes
    return None


def _sizes_of(entry: _Entry, arrivals: _Arrivals) -> dict[tuple[Tensor, int], int]:
    """The numbers that have been seen to vary, by tensor and position."""
    return {
        (tensor, at): number
        for tensor, (form, numbers, _) in arrivals.items()
        for at, number in enumerate(numbers)
        if number >= _LEAST_SYMBOL and (tensor, form, at) in entry.varied
    }


def _arrival(value: Any, carried: Hashable) -> _Arrival:
    if not isinstance(value, np.ndarray):
        return _Arrival(_Form(OBJECT, 0), ())
    if isinstance(carried, tuple):
        return _Arrival(_Form(value.dtype, value.ndim, value.shape), carried)
    if isinstance(carried, int):
        return _Arrival(_Form(value.dtype, value.ndim, constant=carried), (), value)
    return _Arrival(_Form(value.dtype, value.ndim), value.shape)


def _spec(tensor: Tensor, arrival: _Arrival, numbers: Sequence[int]) -> TensorSpec:
    dtype, _, shape, _ = arrival.form
    if arrival.weight is not None:
        spec = TensorSpec.of(arrival.weight)
    elif shape is not None:
        spec = TensorSpec(shape, dtype).holding(np.array(numbers, OBJECT).reshape(shape))
    else:
        spec = TensorSpec(numbers, dtype)
    with located(tensor):
        current_limits().check_tensor(spec.shape, dtype.itemsize)
    return labelled(spec, declared_spec(tensor))
