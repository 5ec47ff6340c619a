"""The names of a classifier's classes."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opulate.base.errors import FormatError, printable
from opulate.inputs.text import read_lines
from opulate.schema.dtypes import Array

_NUMBERED = re.compile(r"(\d{1,9})(?:\s*(?:[:,;)：，、]|\.(?!\d))\s*|\s+)(\S.*)")


def read_labels(path: Path) -> list[str]:
    """One label a line, numbered from 0 or 1 or not at all; or JSON, as a list or by number."""
    lines = [" ".join(line.split()) for _, line in read_lines(path)]
    if not lines:
        raise FormatError(f"{printable(str(path))}: it holds no labels")
    if path.suffix.lower() == ".json":
        return _from_json("\n".join(lines), path)
    numbered = {int(m[1]): m[2] for m in map(_NUMBERED.fullmatch, lines) if m}
    names = _in_order(numbered)
    # Only a complete numbering counts: "10 km/h" is a label as it stands.
    if len(names) != len(lines):
        return lines
    # In "1 star", "2 stars", "3 stars" the numbers are what tells the classes apart.
    is_unit = 0 not in numbered and _is_mostly_one(names)
    return lines if is_unit else names


def _in_order(numbered: Mapping[int, Any]) -> list[Any]:
    """The values, if their numbers run without a gap from 0 or from 1. Otherwise none."""
    first = 0 if 0 in numbered else 1
    numbers = range(first, first + len(numbered))
    return [numbered[n] for n in numbers] if numbered.keys() == set(numbers) else []


def _is_mostly_one(names: Sequence[str]) -> bool:
    return max(Counter(names).values()) > max(1, len(names) / 2)


def _from_json(text: str, path: Path) -> list[str]:
    try:
        labels = json.loads(text)
        labels = labels.get("id2label", labels) if isinstance(labels, dict) else labels
        if not isinstance(labels, list | dict):
            raise ValueError("found a single value")
        if isinstance(labels, dict):
            labels = _in_order({int(key): label for key, label in labels.items()})
            if not labels:
                raise ValueError("a number is missing")
    except (ValueError, RecursionError) as error:
        expected = "expected a JSON list of labels, or an object with keys that count from 0 or 1"
        raise FormatError(f"{printable(str(path))}: {expected} ({error})") from None
    return [" ".join(map(str, x)) if isinstance(x, list) else str(x) for x in labels]


def score_rows(scores: Array) -> Array | None:
    """`scores` as one row of classes for each sample, if it can be a classifier's output."""
    inner = [extent for extent in scores.shape[scores.ndim > 1 :] if extent != 1]
    if len(inner) != 1 or not scores.size or scores.dtype.kind not in "iuf":
        return None
    return scores.reshape(-1, inner[0])


def top_classes(row: Array, count: int, labels: Sequence[str] | None) -> list[dict[str, Any]]:
    best = np.argsort(-row.astype(np.float64), kind="stable")[:count].tolist()
    return [{"index": i, "label": labels[i] if labels else None, "score": row[i]} for i in best]
