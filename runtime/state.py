"""`CarriedState`: a session's values for the inputs that a model's own outputs feed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np

from opulate.base.errors import InputError
from opulate.base.forking import Lock
from opulate.graph import Model
from opulate.graph.names import look_up, unique_names
from opulate.graph.state import cache_pairs, first_value, growing_axes, state_pairs
from opulate.registry import TensorSpec
from opulate.runtime.arena import StateArray
from opulate.runtime.feeds import Feeds, bind_inputs
from opulate.schema.dtypes import Array

Carry: TypeAlias = Literal["auto"] | Mapping[str, str] | None
"""The outputs that feed inputs, beyond those that the model's own names pair."""


class CarriedState:
    def __init__(self, model: Model, inputs: Mapping[str, TensorSpec], carry: Carry = None) -> None:
        given = dict(zip(inputs, model.inputs, strict=True))
        results = dict(zip(unique_names(model.outputs, "output"), model.outputs, strict=True))
        pairs = state_pairs(model)
        if isinstance(carry, Mapping):
            pairs |= {
                look_up(x, given, "input"): look_up(y, results, "output") for x, y in carry.items()
            }
        elif carry == "auto":
            pairs |= cache_pairs(model)
            if not pairs:
                raise InputError(
                    "carry='auto' finds no output that is an input with more appended to it; "
                    "name the pairs, as in carry={'past': 'present'}"
                )
        elif carry is not None:
            raise InputError(f"carry must be 'auto', or a dict of inputs to outputs, not {carry!r}")
        keys = {y: name for name, y in reversed(results.items())}
        self._sources = {name: keys[pairs[x]] for name, x in given.items() if x in pairs}
        self._specs = {name: inputs[name] for name in self._sources}
        axes = growing_axes(model) if pairs else {}
        self._axes = {
            name: axes.get((given[name], results[y])) for name, y in self._sources.items()
        }
        self._others = {name: spec for name, spec in inputs.items() if name not in self._sources}
        self._lock = Lock()
        self._latest: dict[str, Array] | None = None
        for name, spec in self._specs.items():
            if {axis for axis, n in enumerate(spec.shape) if n < 0} - {0, self._axes[name]}:
                raise InputError(
                    f"input {name!r} cannot be carried, since the first value of its {spec} is not "
                    "known; only the batch and the axis along which it grows may be open"
                )

    def values(self, batch: int = 1) -> dict[str, Array]:
        specs = self._specs.items()
        return self._latest or {name: first_value(x, self._axes[name], batch) for name, x in specs}

    def reset(self) -> None:
        with self._lock:
            self._latest = None

    def is_left_out(self, feeds: Feeds) -> bool:
        """Whether the model has state, and the caller leaves it to the session."""
        if not self._sources:
            return False
        if isinstance(feeds, Mapping):
            return self._sources.keys().isdisjoint(feeds)
        count = len(feeds) if isinstance(feeds, list | tuple) else 1
        return count != len(self._others) + len(self._sources)

    def completed(self, feeds: Feeds, *, in_place: bool = False) -> Feeds:
        """`feeds` with the state. Only a run that moves that on may extend it `in_place`."""
        if not self.is_left_out(feeds):
            return feeds
        given = bind_inputs(self._others, feeds)
        state = dict(self.values(next((len(x) for x in given if x.ndim), 1)))
        for name, value in state.items():
            if self._axes[name] is not None and not (in_place and type(value) is StateArray):
                state[name] = StateArray.of(value)
        return dict(zip(self._others, given, strict=True)) | state

    def advance(
        self,
        run: Callable[..., dict[str, Array]],
        feeds: Feeds,
        outputs: Sequence[str] | None,
    ) -> dict[str, Array]:
        """One run from the present state, which moves on unless the run fails."""
        asked = [outputs] if isinstance(outputs, str) else outputs
        sources = dict.fromkeys(self._sources.values())
        with self._lock:
            wanted = None if asked is None else [*asked, *sources]
            results = run(self.completed(feeds, in_place=True), outputs=wanted)
            self._latest = {name: results[source] for name, source in self._sources.items()}
        shown = [name for name in results if name not in sources] if asked is None else asked
        return {
            name: np.array(results[name]) if name in sources else results[name] for name in shown
        }
