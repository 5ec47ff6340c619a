"""`explore`: running a function that was written for integers on extents that are not yet known.

Where the function branches on a comparison with no one answer, it is run once for each answer.
The cases that end in an error become guards, and the others are merged.

>>> from opulate.base.dims import symbol
>>> def halved(n):
...     if n % 2:
...         raise ModelError("it is odd")
...     return n // 2
>>> n = symbol("n")
>>> cases, guards = explore(lambda: halved(n))
>>> [case.result for case in cases], guards
([n//2], [-2*(n//2) + n == 0])
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from opulate.base.dims import JUDGE, Comparison, Condition, Dim, Undecided, is_nonnegative, symbol
from opulate.base.errors import ModelError, OpulateError

_MOST_CASES = 64


@dataclass
class Case:
    """One run of the function, and what was taken to be true in it."""

    answers: list[bool]
    """To its branches, in order. Those past the end are answered True, and added."""
    branches: list[Comparison] = field(default_factory=list)
    facts: list[Comparison] = field(default_factory=list)
    guards: list[Condition] = field(default_factory=list)
    result: Any = None
    has_sizes: bool = False

    def decide(self, comparison: Comparison) -> bool:
        if (known := self.truth(comparison)) is not None:
            return known
        if len(self.branches) == _MOST_CASES:
            raise Undecided("it branches on its extents too often")
        if len(self.answers) == len(self.branches):
            self.answers.append(True)
        answer = self.answers[len(self.branches)]
        self.branches.append(comparison if answer else comparison.negated())
        self.facts.append(self.branches[-1])
        return answer

    def assume(self, condition: Condition) -> bool:
        """Make `condition` a guard without branching on it. False if it cannot hold."""
        truths = [self.truth(comparison) for comparison in condition.alternatives]
        possible = [c for c, t in zip(condition.alternatives, truths, strict=True) if t is None]
        if possible and not any(truths):
            self.guards.append(self.unless_taken(*possible))
            self.facts += possible * (len(possible) == 1)
        return bool(possible) or any(truths)

    def unless_taken(self, *comparisons: Comparison) -> Condition:
        """The condition that this case is not taken, or that one of `comparisons` holds."""
        return Condition((*(branch.negated() for branch in self.branches), *comparisons))

    def truth(self, comparison: Comparison) -> bool | None:
        extent, relation = comparison
        for fact, kind in self.facts:
            if kind == "!=" != relation != ">=" and _is_zero(extent - fact):
                return False
        return comparison.truth(self._is_nonnegative)

    def _is_nonnegative(self, extent: int) -> bool:
        floors = [0]
        for fact, relation in self.facts:
            if relation != "!=":
                floors += [fact, -fact] if relation == "==" else [fact]
            elif is_nonnegative(fact):
                floors.append(fact - 1)
        return any(is_nonnegative(extent - floor) for floor in floors)

    def simplest(self, extent: int) -> int:
        """`extent`, or the number that it has to be in this case."""
        zeros = (fact for fact, relation in self.facts if relation == "==")
        forms = (form for zero in zeros for form in (extent - zero, extent + zero))
        return next((form for form in forms if not isinstance(form, Dim)), extent)


def explore(function: Callable[[], Any]) -> tuple[list[Case], list[Condition]]:
    """The cases in which `function` returns, and the guards under which one of them applies.

    If it raises an `OpulateError` in every case, so does this.
    """
    pending: list[list[bool]] = [[]]
    cases, guards, error = [], [], None
    for _ in range(_MOST_CASES):
        case = Case(pending.pop())
        given, token = len(case.answers), JUDGE.set(case)
        try:
            case.result = function()
            cases.append(case)
        except OpulateError as raised:
            error = error or raised
            case.guards.append(case.unless_taken())
        finally:
            JUDGE.reset(token)
        guards += case.guards
        pending += [[*case.answers[:i], False] for i in range(given, len(case.answers))]
        if not pending:
            if not cases:
                raise error or ModelError("it fails at every size")
            return cases, guards
    raise Undecided("it has too many cases")


def merged(cases: Sequence[Case], extents: Sequence[int]) -> int:
    """One extent that equals each of `extents` in its case, or else a new symbol."""
    if not any(isinstance(extent, Dim) for extent in extents):
        return extents[0] if len(set(extents)) == 1 else symbol()
    for candidate in (cases[0].simplest(extents[0]), *extents):
        gaps = zip(cases, (candidate - extent for extent in extents), strict=True)
        if all(_is_zero(gap) or case.truth(Comparison(gap, "==")) for case, gap in gaps):
            return candidate
    return symbol()


def _is_zero(extent: int) -> bool:
    return not isinstance(extent, Dim) and extent == 0


def assume(condition: object) -> bool:
    """Whether a requirement can be met. One that depends on open extents becomes a guard."""
    if isinstance(condition, Dim):
        condition = condition != 0
    if isinstance(condition, Condition) and (judge := JUDGE.get()):
        return judge.assume(condition)
    return bool(condition)


def is_known(condition: object) -> bool:
    """Whether a comparison is certain to hold. It never branches."""
    if not isinstance(condition, Condition):
        return bool(condition)
    judge = JUDGE.get()
    return judge is not None and any(map(judge.truth, condition.alternatives))
