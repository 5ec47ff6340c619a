"""Expressions agree with the same arithmetic on plain integers."""

import itertools
import operator
import random

import numpy as np
import pytest

from opulate.base.cases import assume, explore, merged
from opulate.base.dims import (
    Condition,
    Dim,
    Undecided,
    bounds_of,
    broadcast,
    evaluate,
    is_same,
    maximum,
    minimum,
    name_of,
    symbol,
)
from opulate.base.errors import ModelError

N, M = symbol("n"), symbol("m")
SIZES = [{"n": n, "m": m} for n, m in itertools.product((0, 1, 2, 3, 7, 12, 101), repeat=2)]
OPERATIONS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (maximum, max),
    (minimum, min),
]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt]


def expression(rng, depth):
    """An extent, and its value at each of the sizes by Python's arithmetic."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice(["n", "n", "m", -3, -1, 1, 2, 2, 3, 4, 6])
        return {"n": N, "m": M}.get(leaf, leaf), [sizes.get(leaf, leaf) for sizes in SIZES]
    while True:
        (a, left), (b, right) = expression(rng, depth - 1), expression(rng, depth - 1)
        symbolic, plain = rng.choice(OPERATIONS)
        if plain not in (operator.floordiv, operator.mod) or all(right):
            return symbolic(a, b), list(map(plain, left, right))


def test_expressions_evaluate_to_the_plain_result_within_their_bounds():
    rng = random.Random(0)
    for _ in range(600):
        extent, wanted = expression(rng, 3)
        assert [evaluate(extent, sizes) for sizes in SIZES] == wanted, extent
        low, high = bounds_of(extent)
        assert low <= min(wanted) and max(wanted) <= high, extent


def test_a_comparison_is_decided_only_if_it_has_one_answer():
    rng, decided = random.Random(1), 0
    for _ in range(1500):
        (a, left), (b, right) = expression(rng, 2), expression(rng, 2)
        compare = rng.choice(COMPARISONS)
        answer, wanted = compare(a, b), list(map(compare, left, right))
        if isinstance(answer, Condition):
            assert [answer.holds(sizes) for sizes in SIZES] == wanted
        else:
            decided += isinstance(a - b, Dim)
            assert set(wanted) == {answer}, (a, compare, b)
    assert decided > 100


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((N + M) * 2 - M, M + N + N),
        (-(-N // 2), (N + 1) // 2),
        (((N + 1) // 2 + 1) // 2, (N + 3) // 4),
        ((4 * N + 2) // 4, N),
        ((2 * N + 1) // 4, N // 2),
        (N * (M + 1) * 6 // (N * M * 2 + N * 2), 3),
        (maximum(N, 2) - 2, maximum(0, N - 2)),
        (maximum(maximum(N - 2, 0) - 2, 0), maximum(N - 4, 0)),
        (minimum(N, N + 3, M), minimum(M, N)),
        (broadcast(N, 1, broadcast(M, N)), broadcast(M, N)),
        (broadcast(N, 5), 5),
    ],
)
def test_equal_extents_have_one_form(a, b):
    assert is_same([a], [b])


@pytest.mark.parametrize("use", [int, bool, hash, range, lambda n: n * 0.5, np.zeros])
def test_an_open_extent_never_passes_for_a_number(use):
    with pytest.raises((Undecided, TypeError)):
        use(N)


def test_an_expression_cannot_grow_without_bound():
    extent = N
    for _ in range(200):
        extent = maximum(extent * extent, M) // 3 + extent
    assert extent.size <= 256 and name_of(extent) is None


def rule(n, m):
    if n == 1:
        return m
    if n != m and m != 1:
        raise ModelError("they do not broadcast")
    return n


def test_failing_cases_become_guards_and_the_others_give_a_new_symbol():
    cases, guards = explore(lambda: rule(N, M))
    for sizes in SIZES:
        fits = sizes["n"] == sizes["m"] or 1 in sizes.values()
        assert all(guard.holds(sizes) for guard in guards) == fits
    assert name_of(merged(cases, [case.result for case in cases])) is None


def test_cases_that_agree_keep_their_expression():
    cases, guards = explore(lambda: 1 if N == 1 else 0 if N == 0 else N)
    assert len(cases) == 3 and not guards
    assert is_same([merged(cases, [case.result for case in cases])], [N])


def test_a_requirement_can_fix_an_extent():
    cases, _ = explore(lambda: assume(N == 3) and N + 1)
    assert merged(cases, [case.result for case in cases]) == 4


def test_a_rule_that_fails_at_every_size_raises():
    with pytest.raises(ModelError, match="do not broadcast"):
        explore(lambda: rule(N + 2, N + 3))
