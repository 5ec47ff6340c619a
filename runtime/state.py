"""`CarriedState`: a session's values for the inputs that a model's own outputs feed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from opulate.base.forking import Lock
from opulate.graph import Model
from opulate.graph.state import first_values, state_pairs
from opulate.registry import TensorSpec
from opulate.runtime.feeds import Feeds, bind_inputs
from opulate.schema.dtypes import Array


class CarriedState:
    def __init__(self, model: Model, inputs: Mapping[str, TensorSpec]) -> None:
        self._sources = {x.name: y.name for x, y in state_pairs(model).items()}
        self._specs = {name: inputs[name] for name in self._sources}
        self._others = {name: spec for name, spec in inputs.items() if name not in self._sources}
        self._lock = Lock()
        self._latest: dict[str, Array] | None = None

    def values(self) -> dict[str, Array]:
        return self._latest or first_values(self._specs)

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

    def completed(self, feeds: Feeds) -> Feeds:
        if not self.is_left_out(feeds):
            return feeds
        given = bind_inputs(self._others, feeds)
        return dict(zip(self._others, given, strict=True)) | self.values()

    def advance(
        self,
        run: Callable[..., dict[str, Array]],
        feeds: Feeds,
        outputs: Sequence[str] | None,
    ) -> dict[str, Array]:
        """One run from the present state, which moves on unless the run fails."""
        asked = [outputs] if isinstance(outputs, str) else outputs
        sources = self._sources.values()
        with self._lock:
            wanted = None if asked is None else [*asked, *sources]
            results = run(self.completed(feeds), outputs=wanted)
            self._latest = {name: results[source] for name, source in self._sources.items()}
        shown = [name for name in results if name not in sources] if asked is None else asked
        return {name: results[name].copy() if name in sources else results[name] for name in shown}
