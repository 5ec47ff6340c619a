"""A model as text and as HTML, in which its names are only ever text."""

from __future__ import annotations

import html
import reprlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from opulate.base.errors import OpulateError, printable
from opulate.graph.node import Node
from opulate.graph.structure import Structure
from opulate.graph.tensor import Tensor
from opulate.registry import CustomParameter

_SHOWN_TENSORS = 4
_SHOWN_NODES = 500


def format_bytes(count: int) -> str:
    return f"{count} B" if count < 1000 else format_count(count, "B")


def format_count(count: float, unit: str = "") -> str:
    """Three digits and an SI prefix, such as "1.81 GFLOP"."""
    for prefix in "", "k", "M", "G", "T":  # noqa: B007
        if count < 999.5:
            break
        count /= 1000
    return f"{count:.3g} {prefix}{unit}".rstrip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def declared_type(tensor: Tensor, model: Structure) -> str:
    """Such as "float32[1, -1]". A computed tensor for which the file has no shape gets "[?]"."""
    is_unknown = min(tensor.shape, default=-2) < -1 and not tensor.is_constant
    shape = "[?]" if is_unknown and tensor not in model.inputs else list(tensor.shape)
    return f"{tensor.dtype}{shape}"


def stored_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.stored.raw.size for tensor in tensors if tensor.stored and tensor.is_constant)


def describe_params(node: Node) -> str:
    """The parameters that differ from their defaults, as keywords."""
    try:
        params = node.params
    except OpulateError:
        return "(not valid)"
    fields: dict[str, Any] = {
        name: value
        for name, value in params
        if name != "op" and value != type(params).model_fields[name].default
    }
    fields = params.attrs if isinstance(params, CustomParameter) else fields
    return " ".join(f"{name}={_brief(value)}" for name, value in fields.items())


def _brief(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(_brief, value[:8]))}{',...' * (len(value) > 8)}]"
    return value if isinstance(value, str) and len(value) < 40 else reprlib.repr(value)


def model_repr(model: Structure) -> str:
    def listing(tensors: Sequence[Tensor]) -> str:
        shown = [f"{t.name!r} {declared_type(t, model)}" for t in tensors[:_SHOWN_TENSORS]]
        hidden = len(tensors) - len(shown)
        return ", ".join(shown) + (f" and {hidden} more" if hidden else "")

    return f"<Model {listing(model.inputs)} -> {listing(model.outputs)}; {_size(model)}>"


def _size(model: Structure) -> str:
    graphs = f" in {len(model.subgraphs)} subgraphs" * (len(model.subgraphs) > 1)
    weights = format_bytes(stored_bytes(model.tensors))
    return f"{counted(len(model.nodes), 'node')}{graphs}, {weights} of weights"


def model_html(model: Structure) -> str:
    def types(tensors: Sequence[Tensor]) -> str:
        return ", ".join(declared_type(tensor, model) for tensor in tensors)

    ends = [("input", t.name, types([t])) for t in model.inputs]
    ends += [("output", t.name, types([t])) for t in model.outputs]
    nodes = [
        (n.name, n.op, types(n.outputs), describe_params(n)) for n in model.nodes[:_SHOWN_NODES]
    ]
    if hidden := len(model.nodes) - len(nodes):
        nodes.append((f"and {hidden:,} more", "", "", ""))
    counts = Counter(node.op for node in model.nodes).most_common()
    operators = ", ".join(f"{count} {op}" for op, count in counts)
    return (
        f"<div><b>{_text(model.name or model.source or 'Model')}</b>: {_size(model)}"
        f"{_table(('', 'Name', 'Type'), ends)}"
        f"<details><summary>{_text(operators)}</summary>"
        f"{_table(('Node', 'Operator', 'Outputs', 'Parameters'), nodes)}</details></div>"
    )


class Summary(ABC):
    """A report that shows as one line, and in a notebook with a table."""

    @abstractmethod
    def _headline(self) -> str: ...

    @abstractmethod
    def _rows(self) -> list[dict[str, str]]: ...

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {printable(self._headline())}>"

    def _repr_html_(self) -> str:
        rows = self._rows()[:_SHOWN_NODES]
        table = _table(list(rows[0]), (list(row.values()) for row in rows)) if rows else ""
        return f"<div><b>{type(self).__name__}</b> {_text(self._headline())}{table}</div>"


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        inside = "".join(f'<{tag} style="text-align:left">{_text(c)}</{tag}>' for c in cells)
        return f"<tr>{inside}</tr>"

    return f"<table>{row('th', headers)}{''.join(row('td', cells) for cells in rows)}</table>"


def _text(text: str) -> str:
    # Notebooks typeset what stands between two dollar signs, unless an element parts them.
    return html.escape(printable(text)).replace("$", "<span>$</span>")
