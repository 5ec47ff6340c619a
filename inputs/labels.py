"""The names of a classifier's classes."""

from __future__ import annotations

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from opulate.base.errors import FormatError, printable
from opulate.graph import Model
from opulate.inputs.text import read_text
from opulate.schema.dtypes import Array, Shape

_LABEL_KEYS = ("names", "labels", "classes", "class_names", "id2label")
_LABEL_FILE = re.compile(r".*label.*\.txt", re.IGNORECASE)
_NUMBERED = re.compile(r"(\d{1,9})(?:\s*(?:[:,;)：，、]|\.(?!\d))\s*|\s+)(\S.*)")


def read_labels(path: Path) -> list[str]:
    """One label a line, numbered from 0 or 1 or not at all; or JSON, as a list or by number."""
    return parse_labels(read_text(path), path)


def parse_labels(text: str, path: Path) -> list[str]:
    lines = [" ".join(line.split()) for line in text.split("\n") if line.strip()]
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


def labels_in(metadata: Mapping[str, str]) -> list[str]:
    """The labels in a source's metadata: a list, a dict by number, or a file that it carries."""
    for key, text in metadata.items():
        with suppress(FormatError, ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if key.lower() in _LABEL_KEYS:  # exporters write JSON, or what Python prints
                is_json = "'" not in text.partition('"')[0]
                return _from_json(
                    text if is_json else json.dumps(ast.literal_eval(text)), Path(key)
                )
            if _LABEL_FILE.fullmatch(key):
                return parse_labels(text, Path(key))
    return []


def class_labels(model: Model) -> list[str]:
    """The model's labels, if an output has a score for each. A detector's are for its boxes."""
    return [] if scores_output(model) is None else model.labels


def scores_output(model: Model) -> int | None:
    """The position of the first output that has one score for each of the model's labels."""
    fits = (_classes(y.shape) == len(model.labels) > 0 for y in model.outputs)
    return next((position for position, does_fit in enumerate(fits) if does_fit), None)


def _classes(shape: Shape) -> int | None:
    inner = [extent for extent in shape[len(shape) > 1 :] if extent != 1]
    return inner[0] if len(inner) == 1 else None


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
    if not (classes := _classes(scores.shape)) or not scores.size or scores.dtype.kind not in "iuf":
        return None
    return scores.reshape(-1, classes)


def top_classes(row: Array, count: int, labels: Sequence[str] | None) -> list[dict[str, Any]]:
    best = np.argsort(-row.astype(np.float64), kind="stable")[:count].tolist()
    return [{"index": i, "label": labels[i] if labels else None, "score": row[i]} for i in best]
