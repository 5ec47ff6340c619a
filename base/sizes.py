"""Open extents at given sizes: `Example`, which answers for them, and `Extents`, which sums them.

Code that was written for integers runs once on `Dim`s, with an example to decide its branches.
What it makes then serves all sizes at which the branches would have gone the same way.

>>> from opulate.base.dims import symbol
>>> n, example = symbol("n"), Example({"n": 20})
>>> with example.judging():
...     blocks = n // 8 if n >= 8 else 1
>>> guards = Guards(example.answers.values())
>>> guards.hold({"n": 100}), guards.hold({"n": 5}), Extents([blocks])({"n": 100})
(True, False, [12])
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from opulate.base.cases import assume
from opulate.base.dims import (
    JUDGE,
    Comparison,
    Condition,
    Dim,
    Undecided,
    broadcast,
    evaluate,
    key_of,
)

Sizes: TypeAlias = Mapping[str, int]
"""A number for each symbol, by its name."""


class Example:
    """A judge that answers as at one set of sizes, and keeps each answer as a guard."""

    has_sizes = True

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.answers: dict[Hashable, Comparison] = {}
        self._numbers: dict[Hashable, int] = {}

    @contextmanager
    def judging(self) -> Iterator[None]:
        token = JUDGE.set(self if self.sizes else None)
        try:
            yield
        finally:
            JUDGE.reset(token)

    def number(self, extent: int) -> int:
        """Raises `Undecided` if `extent` depends on data."""
        if not isinstance(extent, Dim):
            return extent
        if extent.terms not in self._numbers:
            self._numbers[extent.terms] = evaluate(extent, self.sizes)
        return self._numbers[extent.terms]

    def knows(self, extents: Iterable[int]) -> bool:
        try:
            for extent in extents:
                self.number(extent)
        except Undecided:
            return False
        return True

    def decide(self, comparison: Comparison) -> bool:
        holds = self._holds(comparison)
        extent, relation = answer = comparison if holds else comparison.negated()
        self.answers[key_of([extent]), relation] = answer
        return holds

    def truth(self, comparison: Comparison) -> bool | None:
        """Only a yes is guarded: whoever is told "perhaps" allows for both."""
        is_true = self.knows([comparison.extent]) and self._holds(comparison)
        return self.decide(comparison) if is_true else None

    def assume(self, condition: Condition) -> bool:
        alternatives = condition.alternatives
        return any(map(self.truth, alternatives)) or any(map(self.decide, alternatives))

    def _holds(self, comparison: Comparison) -> bool:
        return bool(Comparison(self.number(comparison.extent), comparison.relation).truth())


def typical(extent: int) -> int:
    """`extent` in the example, with no guard: for a choice that only speed depends on."""
    if not isinstance(extent, Dim):
        return extent
    if not isinstance(judge := JUDGE.get(), Example):
        raise Undecided(f"{extent} is not yet a number")
    return judge.number(extent)


def pinned(extent: int) -> int:
    """`extent` in the example, with the guard that it stays so."""
    number = typical(extent)
    assume(extent == number)
    return number


class Extents:
    """A list of extents as one generated function of the sizes. Equal ones share a place."""

    def __init__(self, extents: Iterable[int] = ()) -> None:
        self._places: dict[Hashable, int] = {}
        self._sums: list[str] = []
        self._names: dict[object, str] = {}
        self._assignments: list[str] = []
        self._function: Callable[[Sizes], list[int]] | None = None
        for extent in extents:
            self.place(extent)

    def place(self, extent: int) -> int:
        """Where `extent` is in the results."""
        if (key := key_of([extent])) not in self._places:
            self._sums.append(self._source(extent))
            self._places[key], self._function = len(self._places), None
        return self._places[key]

    def __call__(self, sizes: Sizes) -> list[int]:
        self._function = self._function or self._compiled()
        return self._function(sizes)

    def _compiled(self) -> Callable[[Sizes], list[int]]:
        lines = ["def function(sizes):", *self._assignments, f"return [{','.join(self._sums)}]"]
        scope: dict[str, Any] = {"broadcast": broadcast}
        exec("\n ".join(lines), scope)
        function: Callable[[Sizes], list[int]] = scope.pop("function")
        return function

    def _source(self, extent: int) -> str:
        if not isinstance(extent, Dim):
            return str(int(extent))
        products = (
            "*".join([*map(self._name, monomial), *[str(factor)] * (factor != 1 or not monomial)])
            for monomial, factor in extent.terms
        )
        return f"({'+'.join(products)})"

    def _name(self, variable: Any) -> str:
        if variable not in self._names:
            if not variable.name:
                raise Undecided("an extent depends on data")
            operands = list(map(self._source, variable.operands))
            if variable.name == "//":
                value = "//".join(operands)
            elif operands:
                value = f"{variable.name}({','.join(operands)})"
            else:
                value = f"sizes[{variable.name!r}]"
            self._names[variable] = name = f"v{len(self._names)}"
            self._assignments.append(f"{name} = {value}")
        return self._names[variable]


class Guards:
    """Comparisons, such as the answers that an example has given, as one test of the sizes."""

    def __init__(self, comparisons: Iterable[Comparison]) -> None:
        self._extents = Extents()
        self._places: dict[str, list[int]] = {">=": [], "==": [], "!=": []}
        for extent, relation in comparisons:
            self._places[relation].append(self._extents.place(extent))

    def hold(self, sizes: Sizes) -> bool:
        try:
            number = self._extents(sizes).__getitem__
        except ZeroDivisionError:
            return False
        nonnegative, zero, nonzero = (map(number, places) for places in self._places.values())
        return min(nonnegative, default=0) >= 0 and not any(zero) and all(nonzero)
