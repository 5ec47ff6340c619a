"""`Dim`: an extent that is not yet known, as an expression over symbols.

A `Dim` is a polynomial with whole coefficients. Its variables are symbols, and the quotients,
minima, maxima and broadcasts of other extents. It is kept in a normal form, and arithmetic gives
a plain `int` wherever the symbols cancel:

>>> n = symbol("n")
>>> ((n + 1) // 2 + 1) // 2, (6 * n * n + 3 * n) // (3 * n), (n + 5) - n
((n + 3)//4, 2*n + 1, 5)

A comparison is a bool if it has one answer at every size, and otherwise a `Condition`:

>>> minimum(n, 12) <= n, n == -1, n > 3
(True, False, n - 4 >= 0)
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    NamedTuple,
    NoReturn,
    Protocol,
    TypeAlias,
    TypeVar,
    cast,
)

_LARGEST_EXPRESSION = 256
"""Symbols and operations. A larger one becomes a new symbol, so that no model is slow to infer."""
_PROOF_DEPTH = 4
_LONGEST_NAME = 80
_MOST_REMEMBERED = 4096

F = TypeVar("F", bound=Callable[..., Any])

# Shape rules are written for integers, and type-checked as that. At run time a Dim must be no
# int, or numpy would take it for a number.
if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


class Undecided(Exception):
    """The answer depends on an extent that is not yet known."""


_serials = itertools.count()


class _Variable:
    """A symbol, or a function of extents. There is one object for each, so identity is equality."""

    def __init__(self, name: str, operands: Sequence[int], low: float, high: float) -> None:
        self.name, self.operands, self.low, self.high = name, operands, low, high
        self.size: int = 1 + sum(e.size for e in operands if isinstance(e, Dim))
        self.serial = next(_serials)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Variable, (self.name, self.operands, self.low, self.high)

    def __str__(self) -> str:
        if self.name == "//" and self.operands:
            return "//".join(f"({e})" if not str(e).isalnum() else str(e) for e in self.operands)
        operands = ", ".join(map(str, self.operands))
        return f"{self.name}({operands})" if operands else self.name or "?"


_Monomial: TypeAlias = tuple[_Variable, ...]
"""A product of variables, the newest first."""
_Terms: TypeAlias = tuple[tuple[_Monomial, int], ...]


def _remembered(function: F) -> F:
    """Cache a function of two extents: a model's layers ask the same questions over and over."""
    by_terms = functools.lru_cache(_MOST_REMEMBERED)(lambda a, b: function(_of(a), _of(b)))
    return cast(F, lambda a, b: by_terms(_terms(a), _terms(b)))


class Dim(_Integer):
    """An extent that depends on symbols. See `symbol`."""

    terms: _Terms
    """Monomials and their coefficients, the highest degree first."""
    size: int
    bounds: tuple[float, float]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reordered, (self.terms,)

    def __add__(self, other: int) -> int:
        return _sum(self, other)

    def __sub__(self, other: int) -> int:
        return _difference(self, other)

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __neg__(self) -> int:
        return _difference(0, self)

    def __mul__(self, other: int) -> int:
        return _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: int) -> int:
        return _quotient(self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _quotient(other, self)

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    def __floor__(self) -> int:
        return self

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __ge__(self, other: int) -> Any:
        return _compared(self - other, ">=")

    def __gt__(self, other: int) -> Any:
        return _compared(self - other - 1, ">=")

    def __le__(self, other: int) -> Any:
        return _compared(other - self, ">=")

    def __lt__(self, other: int) -> Any:
        return _compared(other - self - 1, ">=")

    def __eq__(self, other: Any) -> Any:
        return _is_number(other) and _compared(self - other, "==")

    def __ne__(self, other: Any) -> Any:
        return not _is_number(other) or _compared(self - other, "!=")

    def __bool__(self) -> bool:
        return bool(self != 0)

    def _undecided(self) -> NoReturn:
        raise Undecided(f"{self} is not yet a number")

    # A set would take two extents for different ones, though they may turn out equal.
    __index__ = __hash__ = _undecided

    def __format__(self, spec: str) -> str:
        return self._text

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        inner, constant = _without_constant(self)
        for name in ("min", "max"):
            if operands := _operands_of(name, inner):
                return f"{name}({', '.join(str(e + constant) for e in operands)})"
        text = ""
        for monomial, coefficient in self.terms:
            is_alone = len(monomial) == 1 and (coefficient == 1 or (coefficient == -1 and text))
            factors = [
                f"({v})" if v.name == "//" and not is_alone else str(v) for v in monomial[::-1]
            ]
            number = [str(abs(coefficient))] * (abs(coefficient) != 1 or not factors)
            text += (" - " if coefficient < 0 else " + ") + "*".join(number + factors)
        return text.removeprefix(" + ") if text.startswith(" + ") else f"-{text[3:]}"


def symbol(name: str = "", *, low: float = 0, high: float = math.inf) -> int:
    """A new unknown, equal to no other. One with no name stands for what only a run can tell."""
    return _polynomial([((_Variable(name, (), low, high),), 1)])


def moment() -> int:
    """A mark in time, for `has_symbol_since`."""
    return next(_serials)


def has_symbol_since(extent: int, mark: int) -> bool:
    variables = (v for monomial, _ in _terms(extent) for v in monomial if v.serial > mark)
    return any(
        not v.operands or any(has_symbol_since(e, mark) for e in v.operands) for v in variables
    )


def key_of(extents: Iterable[int]) -> Hashable:
    """A dictionary key, which a `Dim` cannot be. Equal keys mean equal extents at every size."""
    return tuple([e.terms if type(e) is Dim else e for e in extents])


def maximum(*extents: int) -> int:
    return _extreme("max", extents)


def minimum(*extents: int) -> int:
    return _extreme("min", extents)


def broadcast(*extents: int) -> int:
    """The extent that these broadcast to, given that they do."""
    if numbers := [e for e in extents if not isinstance(e, Dim) and e != 1]:
        return numbers[0]
    if (judge := JUDGE.get()) and judge.has_sizes:  # any of the others will do: take the simplest
        others = (extent for extent in extents if isinstance(extent, Dim) and extent != 1)
        return min(others, key=lambda extent: extent.size, default=1)
    unknowns = (e for extent in extents for e in _operands_of("broadcast", extent) or [extent])
    distinct = list({e.terms: e for e in unknowns if isinstance(e, Dim)}.values())
    if len(distinct) < 2:
        return distinct[0] if distinct else 1
    lows, highs = zip(*map(bounds_of, distinct), strict=True)
    return _function("broadcast", sorted(distinct, key=_order), min(lows), max(highs))


def ceil_divide(extent: int, divisor: int) -> int:
    return (extent + divisor - 1) // divisor


def is_static(shape: Iterable[int]) -> bool:
    """Whether every extent is a number. In a file's shapes an open one is negative."""
    return not any(isinstance(extent, Dim) or extent < 0 for extent in shape)


def is_same(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two shapes are equal at every size."""
    return len(a) == len(b) and all(_terms(m) == _terms(n) for m, n in zip(a, b, strict=True))


def name_of(extent: int) -> str | None:
    """`extent` as text, unless it depends on data or is too long to read."""
    return text if all(symbols_in(extent)) and len(text := str(extent)) <= _LONGEST_NAME else None


def bounds_of(extent: int) -> tuple[float, float]:
    return extent.bounds if isinstance(extent, Dim) else (extent, extent)


def symbols_in(extent: int) -> Iterator[str]:
    """The name of each symbol that `extent` depends on."""
    for monomial, _ in _terms(extent):
        for variable in monomial:
            if not variable.operands:
                yield variable.name
            for operand in variable.operands:
                yield from symbols_in(operand)


def linear_in(extent: int, unknown: int) -> tuple[int, int]:
    """`base` and `stride`, for an extent that is `base + stride * unknown`."""
    [[[variable], _]] = _terms(unknown)
    terms = [
        (tuple(v for v in m if v is not variable), c) for m, c in _terms(extent) if variable in m
    ]
    stride = _polynomial(terms)
    return extent - stride * unknown, stride


_FUNCTIONS: dict[str, Callable[..., int]] = {
    "//": operator.floordiv,
    "min": min,
    "max": max,
    "broadcast": broadcast,
}


def evaluate(extent: int, sizes: Mapping[str, int]) -> int:
    """The number that `extent` is, given that of each symbol by its name."""

    def value_of(variable: _Variable) -> int:
        if variable.operands:
            return _FUNCTIONS[variable.name](*(evaluate(e, sizes) for e in variable.operands))
        if variable.name not in sizes:
            raise Undecided(f"{extent} depends on more than the given sizes")
        return sizes[variable.name]

    return sum(c * math.prod(map(value_of, monomial)) for monomial, c in _terms(extent))


def _is_number(value: object) -> bool:
    return isinstance(value, Dim | numbers.Number)


def _terms(extent: int) -> _Terms:
    if isinstance(extent, Dim):
        return extent.terms
    if not isinstance(extent, int | numbers.Integral):
        raise Undecided(f"an extent that is not yet known cannot be combined with {extent!r}")
    return (((), int(extent)),) if extent else ()


def _monomial(variables: Iterable[_Variable]) -> _Monomial:
    return tuple(sorted(variables, key=lambda variable: -variable.serial))


def _degree(term: tuple[_Monomial, int]) -> tuple[int, list[int]]:
    return len(term[0]), [variable.serial for variable in term[0]]


def _order(extent: int) -> tuple[bool, list[Any]]:
    return not isinstance(extent, Dim), [(_degree(term), term[1]) for term in _terms(extent)]


def _polynomial(terms: Iterable[tuple[_Monomial, int]]) -> int:
    sums: dict[_Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return _of(tuple(sorted((term for term in sums.items() if term[1]), key=_degree, reverse=True)))


def _reordered(terms: _Terms) -> int:
    """The extent with these terms, whose variables have been made in another order."""
    return _polynomial((_monomial(monomial), coefficient) for monomial, coefficient in terms)


@functools.lru_cache(_MOST_REMEMBERED)
def _of(terms: _Terms) -> int:
    """The extent with these terms, which are in normal form."""
    if not terms or not terms[0][0]:
        return terms[0][1] if terms else 0
    low = high = 0.0
    for monomial, coefficient in terms:
        ends: Sequence[float] = [coefficient]
        for v in monomial:
            ends = [a and b and a * b for a in (min(ends), max(ends)) for b in (v.low, v.high)]
        low, high = low + min(ends), high + max(ends)
    dim = Dim()
    dim.terms, dim.bounds = terms, (low, high)
    dim.size = sum(1 + sum(v.size for v in monomial) for monomial, _ in terms)
    return dim if dim.size <= _LARGEST_EXPRESSION else symbol(low=low, high=high)


@_remembered
def _sum(a: int, b: int) -> int:
    return _polynomial([*_terms(a), *_terms(b)])


@_remembered
def _difference(a: int, b: int) -> int:
    return _polynomial([*_terms(a), *((monomial, -c) for monomial, c in _terms(b))])


@_remembered
def _product(a: int, b: int) -> int:
    pairs = itertools.product(_terms(a), _terms(b))
    return _polynomial((_monomial(m + n), c * d) for (m, c), (n, d) in pairs)


_variables: weakref.WeakValueDictionary[object, _Variable] = weakref.WeakValueDictionary()


def _function(name: str, operands: Sequence[int], low: float, high: float) -> int:
    key = name, *map(_terms, operands)
    return _polynomial([((_variables.setdefault(key, _Variable(name, operands, low, high)),), 1)])


def _operands_of(name: str, extent: int) -> Sequence[int]:
    """a, b and so on, if `extent` is name(a, b, ...)."""
    match _terms(extent):
        case [[[variable], 1]] if variable.name == name:
            return variable.operands
    return ()


def _without_constant(extent: int) -> tuple[int, int]:
    constant = dict(_terms(extent)).get((), 0)
    return extent - constant, constant


def _extreme(name: str, extents: Sequence[int]) -> int:
    if not any(isinstance(extent, Dim) for extent in extents):
        return max(extents) if name == "max" else min(extents)
    return _symbolic_extreme(name, tuple(map(_terms, extents)))


@functools.lru_cache(_MOST_REMEMBERED)
def _symbolic_extreme(name: str, operands: tuple[_Terms, ...]) -> int:
    pick, sign = (max, 1) if name == "max" else (min, -1)
    kept: list[int] = []
    for extent in map(_of, operands):
        inner, constant = _without_constant(extent)
        for e in [operand + constant for operand in _operands_of(name, inner)] or [extent]:
            if not any(is_nonnegative(sign * (other - e)) for other in kept):
                kept = [other for other in kept if not is_nonnegative(sign * (e - other))] + [e]
    if len(kept) == 1:
        return kept[0]
    # The last operand has no constant, so that max(n, 2) - 2 is max(n - 2, 0).
    kept.sort(key=_order)
    shift = _without_constant(kept[-1])[1]
    kept = [e - shift for e in kept]
    lows, highs = zip(*map(bounds_of, kept), strict=True)
    return _function(name, kept, pick(lows), pick(highs)) + shift


@_remembered
def _quotient(a: int, b: int) -> int:
    (_, leading), *_ = _terms(b) or [((), 0)]
    if not leading:
        raise ZeroDivisionError("an extent is divided by zero")
    if leading < 0:
        return -a // -b
    if isinstance(b, Dim):
        return _quotient_by_unknown(a, b)
    if _terms(a)[0][1] < 0:  # so that -(-n // 2) is (n + 1) // 2
        return -((b - 1 - a) // b)
    whole = _polynomial((monomial, c // b) for monomial, c in _terms(a))
    inner, constant = _without_constant(a - whole * b)
    common = math.gcd(b, *(c for _, c in _terms(inner)))
    if common > 1:
        inner = _polynomial((monomial, c // common) for monomial, c in _terms(inner))
        constant, b = constant // common, b // common
    if (nested := _operands_of("//", inner)) and not isinstance(nested[1], Dim):
        return whole + (nested[0] + constant * nested[1]) // (nested[1] * b)
    low, high = (x if math.isinf(x) else x // b for x in bounds_of(inner + constant))
    return whole + (int(low) if low == high else _function("//", (inner + constant, b), low, high))


def _quotient_by_unknown(a: int, b: Dim) -> int:
    """Long division. What does not come out even stays a quotient."""
    (leading, coefficient), whole, rest = b.terms[0], 0, a
    for _ in range(_LARGEST_EXPRESSION):
        if not _terms(rest):
            return whole
        monomial, c = _terms(rest)[0]
        if c % coefficient or Counter(leading) - Counter(monomial):
            break
        others = (Counter(monomial) - Counter(leading)).elements()
        step = _polynomial([(_monomial(others), c // coefficient)])
        whole, rest = whole + step, rest - step * b
    is_positive = is_nonnegative(a) and is_nonnegative(b)
    return _function("//", (a, b), 0 if is_positive else -math.inf, math.inf)


def is_nonnegative(extent: int, depth: int = _PROOF_DEPTH) -> bool:
    """Whether `extent` is proved to be at least 0 at every size."""
    low, high = bounds_of(extent)
    return low >= 0 or (high >= 0 and depth > 0 and _is_nonnegative_by_cases(extent, depth))


@_remembered
def _is_nonnegative_by_cases(extent: int, depth: int) -> bool:
    for term in _terms(extent):
        if len(term[0]) != 1 or not (operands := term[0][0].operands):
            continue
        name, c, rest = term[0][0].name, term[1], extent - _polynomial([term])
        if name != "//":
            needs_one = name == ("max" if c > 0 else "min")
            cases = (is_nonnegative(rest + c * e, depth - 1) for e in operands)
            return any(cases) if needs_one else all(cases)
        a, b = operands
        if not isinstance(b, Dim):  # a - (b - 1) <= b * (a // b) <= a
            return is_nonnegative(b * rest + c * (a - (b - 1) * (c > 0)) + b - 1, depth - 1)
    return False


class Comparison(NamedTuple):
    """A comparison of an extent with 0."""

    extent: int
    relation: Literal[">=", "==", "!="]

    def negated(self) -> Comparison:
        if self.relation == ">=":
            return Comparison(-1 - self.extent, ">=")
        return Comparison(self.extent, "!=" if self.relation == "==" else "==")

    def truth(self, is_nonnegative: Callable[[int], bool] = is_nonnegative) -> bool | None:
        """The comparison's answer at all sizes, if that can be proved."""
        e = self.extent
        if self.relation == ">=":
            return True if is_nonnegative(e) else False if is_nonnegative(-1 - e) else None
        if is_nonnegative(e - 1) or is_nonnegative(-1 - e):
            return self.relation == "!="
        return self.relation == "==" if is_nonnegative(e) and is_nonnegative(-e) else None


class Judge(Protocol):
    has_sizes: bool
    """Whether it answers as at one set of sizes, rather than trying each answer."""

    def decide(self, comparison: Comparison) -> bool: ...
    def truth(self, comparison: Comparison) -> bool | None: ...
    def assume(self, condition: Condition) -> bool: ...


JUDGE: ContextVar[Judge | None] = ContextVar("judge", default=None)
"""Who answers the comparisons that have no one answer, such as a `Case` or an `Example`."""


@dataclass(frozen=True, eq=False)
class Condition:
    """Comparisons of which at least one holds at some sizes, and none at others. `|` joins them."""

    alternatives: tuple[Comparison, ...]

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return any(Comparison(evaluate(e, sizes), r).truth() for e, r in self.alternatives)

    def __or__(self, other: Condition | bool) -> Condition | bool:
        if isinstance(other, Condition):
            return Condition(self.alternatives + other.alternatives)
        return other or self

    __ror__ = __or__

    def __bool__(self) -> bool:
        if (judge := JUDGE.get()) is None:
            raise Undecided(f"whether {self} is not yet known")
        return any(map(judge.decide, self.alternatives))

    def __repr__(self) -> str:
        return " or ".join(f"{extent} {relation} 0" for extent, relation in self.alternatives)


def _compared(difference: int, relation: Literal[">=", "==", "!="]) -> Condition | bool:
    return _comparison(_terms(difference), relation)


@functools.lru_cache(_MOST_REMEMBERED)
def _comparison(terms: _Terms, relation: Literal[">=", "==", "!="]) -> Condition | bool:
    comparison = Comparison(_of(terms), relation)
    truth = comparison.truth()
    return Condition((comparison,)) if truth is None else truth
