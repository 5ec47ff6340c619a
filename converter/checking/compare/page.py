"""A comparison as one HTML file: no script, nothing fetched, every name escaped."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator
from pathlib import Path
from string import Template

from opulate.base.errors import printable
from opulate.converter.checking.compare.result import ComparisonResult, TensorComparison

_WIDTH, _HEIGHT = 960, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 940, 24, 264
_UNCHECKED_Y = _BOTTOM + 10


def render(comparison: ComparisonResult) -> str:
    template = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    missing = ", ".join(map(repr, comparison.unchecked_outputs))
    return template.substitute(
        reference=_escaped(comparison.reference),
        candidate=_escaped(comparison.candidate),
        outcome="ok" if comparison.passed else "diverges",
        verdict=_escaped(comparison.verdict()),
        missing=_escaped(missing and f"Outputs of the reference left unchecked: {missing}."),
        mode=(
            "Each node read the reference’s values, so its error is its own."
            if comparison.is_isolated
            else "Each node read the candidate’s own values, so errors add up along the way."
        ),
        ok=comparison.count("ok"),
        diverges=comparison.count("diverges"),
        unchecked=comparison.count("unchecked"),
        box=f"0 0 {_WIDTH} {_HEIGHT}",
        plot="\n".join(_Plot(comparison).marks()),
        rows="\n".join(_table_row(*numbered) for numbered in enumerate(comparison.tensors)),
    )


def _escaped(text: object) -> str:
    return html.escape(printable(str(text)))


def _table_row(index: int, row: TensorComparison) -> str:
    texts = [row.node, row.op, row.tensor, row.reference or "", row.note]
    shape = "" if row.shape is None else "×".join(map(str, row.shape)) or "scalar"
    numbers = [shape, *(row.difference.cells() if row.difference else [""] * 4)]
    cells = [f'<td class="number">{row.depth}</td>']
    cells += [f"<td>{_escaped(text)}</td>" for text in texts]
    cells += [f'<td class="number">{number}</td>' for number in numbers]
    cells.append(f'<td class="status">{row.status}</td>')
    return f'<tr id="t{index}" class="{row.status}">{"".join(cells)}</tr>'


class _Plot:
    """Error on a logarithmic axis, whose floor stands for none and ceiling for infinite."""

    def __init__(self, comparison: ComparisonResult) -> None:
        self.comparison = comparison
        errors = [row.difference.relative_error for row in comparison.tensors if row.difference]
        shown = [error for error in (*errors, comparison.tolerance) if 0 < error < math.inf] or [1]
        self.low = max(math.floor(math.log10(min(shown))), -12) - 1
        self.high = max(min(math.floor(math.log10(max(shown))), 6) + 1, self.low + 2)
        self.deepest = max(row.depth for row in comparison.tensors)

    def x(self, depth: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * depth / (self.deepest + 1), 1)

    def y(self, error: float) -> float:
        power = min(max(math.log10(error), self.low), self.high) if error else self.low
        return round(_BOTTOM - (_BOTTOM - _TOP) * (power - self.low) / (self.high - self.low), 1)

    def marks(self) -> Iterator[str]:
        yield from self._axes()
        worst: dict[int, float] = {}
        for row in self.comparison.tensors:
            if row.difference:
                worst[row.depth] = max(worst.get(row.depth, 0), row.difference.relative_error)
        points = " ".join(f"{self.x(depth)},{self.y(worst[depth])}" for depth in sorted(worst))
        yield f'<polyline points="{points}"/>'
        yield from (self._dot(*numbered) for numbered in enumerate(self.comparison.tensors))
        if (first := self.comparison.first_divergence) and first.difference:
            x, y = self.x(first.depth), self.y(first.difference.relative_error)
            anchor = "end" if x > _WIDTH / 2 else "start"
            name = first.node or first.tensor
            label = _escaped(name if len(name) <= 48 else f"…{name[-47:]}")
            yield f'<circle class="ring" cx="{x}" cy="{y}" r="8"/>'
            yield f'<text class="first" x="{x}" y="{y - 13}" text-anchor="{anchor}">{label}</text>'

    def _axes(self) -> Iterator[str]:
        for power in range(self.low, self.high + 1):
            y, label = self.y(10.0**power), "0" if power == self.low else f"1e{power}"
            yield f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>'
            yield f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{label}</text>'
        steps = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
        step = next(step for step in steps if self.deepest <= 16 * step)
        for depth in range(0, self.deepest + 1, step):
            x = self.x(depth)
            yield f'<text x="{x}" y="{_BOTTOM + 32}" text-anchor="middle">{depth}</text>'
        yield f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 4}" text-anchor="middle">depth in nodes</text>'
        y = self.y(self.comparison.tolerance)
        yield f'<path class="tolerance" d="M{_LEFT} {y}H{_RIGHT}"/>'
        yield f'<text x="{_RIGHT}" y="{y + 14}" text-anchor="end">tolerance</text>'

    def _dot(self, index: int, row: TensorComparison) -> str:
        y = self.y(row.difference.relative_error) if row.difference else _UNCHECKED_Y
        amount = f"{row.difference.relative_error:.3g}" if row.difference else row.note
        title = _escaped(f"{row.node} ({row.op}): {amount}")
        return (
            f'<a href="#t{index}"><circle class="{row.status}" cx="{self.x(row.depth)}" cy="{y}" '
            f'r="3.5"><title>{title}</title></circle></a>'
        )
