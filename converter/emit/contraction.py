"""`einsum`, as transposes and batched matrix products."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from opulate.base.errors import ConversionError
from opulate.converter import emit
from opulate.graph import Tensor


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """Operands are contracted in order, each pair as one batched product."""
    terms, wanted = _parse(equation, operands)
    x, labels = _without_repeats(operands[0], terms[0])
    for position, operand in enumerate(operands[1:], 1):
        later = set(wanted).union(*terms[position + 1 :])
        x, labels = _contract(x, labels, *_without_repeats(operand, terms[position]), later)
    x, labels = _summed(x, labels, set(wanted))
    return _arranged(x, labels, wanted)


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[list[str]], list[str]]:
    """A label for each axis. Those that an ellipsis covers are numbered from the right."""
    left, arrow, right = equation.replace(" ", "").partition("->")

    def labels_of(term: str, covered: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(str(i) for i in range(covered if dots else 0, 0, -1)), *after]

    texts = left.split(",")
    if len(texts) != len(operands):
        raise ConversionError(f"{equation!r} does not describe {len(operands)} operands")
    covered = [
        x.ndim - len(t) + 3 if "..." in t else 0 for t, x in zip(texts, operands, strict=True)
    ]
    terms = list(map(labels_of, texts, covered))
    for term, operand in zip(terms, operands, strict=True):
        emit.with_rank(operand, len(term))
    if not arrow:
        counts = Counter(label for label in left if label.isalpha())
        right = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    return terms, labels_of(right, max(covered))


def _arranged(x: Tensor, labels: list[str], order: list[str]) -> Tensor:
    return emit.transpose(x, [labels.index(label) for label in order])


def _summed(x: Tensor, labels: list[str], needed: set[str]) -> tuple[Tensor, list[str]]:
    gone = [axis for axis, label in enumerate(labels) if label not in needed]
    return emit.reduce("Sum", x, gone), [label for label in labels if label in needed]


def _without_repeats(x: Tensor, labels: list[str]) -> tuple[Tensor, list[str]]:
    """A label that comes twice takes a diagonal."""
    x = emit.with_rank(x, len(labels))
    while len(set(labels)) < len(labels):
        label = max(labels, key=labels.count)
        pair = [axis for axis, other in enumerate(labels) if other == label][:2]
        rest = [axis for axis in range(len(labels)) if axis not in pair]
        side = emit.dim(x, pair[0])
        flat = emit.reshape(emit.transpose(x, rest + pair), [*[0] * len(rest), -1])
        x = emit.gather(flat, emit.arange(side) * (side + 1), -1)
        labels = [*(labels[axis] for axis in rest), label]
    return x, labels


def _contract(
    a: Tensor, left: list[str], b: Tensor, right: list[str], later: set[str]
) -> tuple[Tensor, list[str]]:
    a, left = _summed(a, left, later.union(right))
    b, right = _summed(b, right, later.union(left))
    batch = [label for label in left if label in right and label in later]
    inner = [label for label in left if label in right and label not in later]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]
    a, b = _arranged(a, left, batch + rows + inner), _arranged(b, right, batch + inner + columns)
    lead = len(batch)
    for offset in range(len(inner)):  # a unit axis broadcasts, even one that is summed over
        at_a, at_b = lead + len(rows) + offset, lead + offset
        if emit.known_shape(a)[at_a] == 1:
            b = emit.reduce("Sum", b, [at_b], keep=True)
        elif emit.known_shape(b)[at_b] == 1:
            a = emit.reduce("Sum", a, [at_a], keep=True)

    def as_matrices(x: Tensor, split: int) -> Tensor:
        extents = emit.dims(x)
        halves = extents[lead : lead + split], extents[lead + split :]
        return emit.reshape(x, [*extents[:lead], *map(emit.product, halves)])

    y = emit.matmul(as_matrices(a, len(rows)), as_matrices(b, len(inner)))
    outer = emit.dims(a)[lead : lead + len(rows)] + emit.dims(b)[lead + len(inner) :]
    return emit.reshape(y, emit.dims(y)[:lead] + outer), batch + rows + columns
