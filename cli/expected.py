"""Expected outputs, in the text format and by the measure of MindSpore Lite's `benchmark`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from opulate.base.errors import FormatError, InputError, in_file, printable
from opulate.inputs.arrays import read_arrays
from opulate.inputs.text import read_lines
from opulate.schema.dtypes import Array, Shape

_SEPARATOR = re.compile(r"[\s;]+")
_MOST_AXES = 32


def read_expected(path: Path) -> dict[str, Array]:
    """Arrays from .npy or .npz; or from text, each as "NAME RANK EXTENTS..." and its values."""
    if path.suffix.lower() in (".npy", ".npz"):
        arrays = read_arrays(path)
        return arrays if isinstance(arrays, dict) else {"": arrays}
    lines = iter(read_lines(path))
    expected: dict[str, Array] = {}
    with in_file(path):
        for number, line in lines:
            name, shape = _header(number, line)
            if name in expected:
                raise FormatError(f"line {number}: {name!r} is given twice")
            expected[name] = _values(lines, name, shape)
    return expected


def _header(number: int, line: str) -> tuple[str, Shape]:
    words = _SEPARATOR.split(line.rstrip("; "))
    for at in range(max(1, len(words) - _MOST_AXES - 1), len(words)):  # a name may have spaces
        numbers = words[at:]
        if all(word.isdecimal() and len(word) < 19 for word in numbers):
            rank, *extents = map(int, numbers)
            if rank == len(extents):
                return " ".join(words[:at]), tuple(extents)
    raise FormatError(
        f"line {number}: expected a name, a rank and extents, such as 'output 2 1 10'; "
        f"found {line[:60]!r}"
    )


def _values(lines: Iterator[tuple[int, str]], name: str, shape: Shape) -> Array:
    count, values = math.prod(shape), list[float]()
    while len(values) < count and (numbered := next(lines, None)):
        try:
            values += map(float, filter(None, _SEPARATOR.split(numbered[1])))
        except ValueError as error:
            raise FormatError(f"line {numbered[0]}: in the values of {name!r}: {error}") from None
    try:
        return np.array(values).reshape(shape)
    except ValueError:
        fault = f"expected {count} values for the shape {list(shape)}, found {len(values)}"
        raise FormatError(f"{name!r}: {fault}") from None


def encode_expected(outputs: Mapping[str, Array]) -> bytes:
    lines = []
    for name, array in outputs.items():
        if array.dtype.kind not in "biuf":
            raise InputError(f"output {name!r} holds {array.dtype}, which this format cannot")
        values = array.astype(np.uint8) if array.dtype == bool else array
        lines.append(" ".join(map(str, [printable(name), array.ndim, *array.shape])))
        lines.append(" ".join(map(str, values.flat)))
    return "\n".join([*lines, ""]).encode()


def paired(outputs: Mapping[str, Array], expected: Mapping[str, Array]) -> dict[str, Array]:
    """`expected` under the names of its outputs, matched by name or else by position."""
    if not expected:
        raise InputError("it holds no outputs")
    pairs = {}
    for key, wanted in expected.items():
        name = _output_for(key, list(outputs))
        found = outputs[name]
        if found.squeeze().shape != wanted.squeeze().shape:
            raise InputError(
                f"it gives {name!r} the shape {list(wanted.shape)}, not {list(found.shape)}"
            )
        if found.dtype.kind not in "biuf" or wanted.dtype.kind not in "biuf":
            raise InputError(f"only real numbers can be compared, and {name!r} has others")
        pairs[name] = wanted
    return pairs


def _output_for(key: str, names: list[str]) -> str:
    def plain(name: str) -> str:
        return " ".join(_SEPARATOR.split(printable(name))).casefold()

    positions = {f"{stem}{at}": name for at, name in enumerate(names) for stem in ("out", "arr_")}
    for matches in (
        [name for name in names if name == key],
        [name for name in names if plain(name) == plain(key)],
        [positions[key]] if key in positions else names,  # old files give a node's name
    ):
        if len(matches) == 1:
            return matches[0]
    raise InputError(f"it names {key!r}, but the outputs are {', '.join(map(repr, names))}")


def mean_error(found: Array, wanted: Array) -> float:
    """The mean relative error in per cent, over only those values that differ beyond rounding.

    Against a wanted zero the absolute error counts. An unexpected NaN is an infinite error.
    """
    found, wanted = (array.astype(np.float64).ravel() for array in (found, wanted))
    differs = ~np.isclose(found, wanted, rtol=1e-5, atol=1e-8, equal_nan=True)
    found, wanted = found[differs], wanted[differs]
    if not np.isfinite([found, wanted]).all():
        return math.inf
    errors, is_zero = abs(found - wanted), abs(wanted) < np.finfo(np.float32).eps
    counted = (errors / np.where(is_zero, 1, abs(wanted)))[~is_zero | (errors > 1e-5)]
    return 100 * float(counted.mean()) if counted.size else 0.0
