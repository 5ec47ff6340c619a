"""A run's results, as a summary and as files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opulate.base.errors import InputError, in_file, printable
from opulate.base.files import write_atomically
from opulate.base.guard import claim_output
from opulate.cli.expected import encode_expected
from opulate.graph.io.arrays import encode_npy, encode_npz
from opulate.graph.names import file_stems
from opulate.inputs import images
from opulate.schema.dtypes import OBJECT, Array

_SHOWN_VALUES = 6


def summarise(array: Array) -> dict[str, Any]:
    """Type, shape, the first values, and statistics of those that are finite."""
    summary: dict[str, Any] = {"dtype": str(array.dtype), "shape": array.shape}
    summary["first"] = array.flat[:_SHOWN_VALUES]
    if array.dtype.kind in "biuf":
        finite = array[np.isfinite(array)]
        summary["not_finite"] = array.size - finite.size
        if finite.size:
            mean = finite.mean(dtype=np.float64)
            summary |= {"min": finite.min(), "max": finite.max(), "mean": mean}
    return summary


def format_value(value: Any) -> str:
    if isinstance(value, bytes):
        return repr(value.decode(errors="backslashreplace")[:40])
    return f"{value:.4g}" if isinstance(value, float | np.inexact) else str(value)


def names_a_folder(path: Path) -> bool:
    return path.is_dir() or not path.suffix


def claim_in_folder(folder: Path, names: Sequence[str]) -> list[Path]:
    """New files in `folder`. The user has not named them, so none may exist."""
    folder.mkdir(parents=True, exist_ok=True)
    return [claim_output(folder / name, is_made_up=True) for name in names]


def save_outputs(outputs: Mapping[str, Array], path: Path, layout: str | None = None) -> None:
    """Write the kind of file that the suffix says. With none, a folder of .npy files."""
    if names_a_folder(path):
        files = claim_in_folder(path, [f"{stem}.npy" for stem in file_stems(outputs)])
        for file, array in zip(files, outputs.values(), strict=True):
            write_atomically(file, encode_npy(array))
        return
    with in_file(path):
        data = _encode(outputs, path.suffix.lower(), layout)
    write_atomically(path, data)


def _encode(outputs: Mapping[str, Array], suffix: str, layout: str | None) -> bytes:
    if suffix == ".npz":
        return encode_npz({printable(name): array for name, array in outputs.items()})
    if suffix in (".txt", ".out"):
        return encode_expected(outputs)
    if suffix not in (".npy", ".bin", *images.SUFFIXES):
        raise InputError("expected .npz, .npy, .bin, .txt, an image type or a folder")
    if len(outputs) != 1:
        raise InputError(
            f"a {suffix} file holds one output, but there are {len(outputs)}; "
            "give a .npz file or a folder, or choose one with --tensor"
        )
    (array,) = outputs.values()
    if suffix == ".npy":
        return encode_npy(array)
    if suffix != ".bin":
        return images.encode_image(array, suffix, layout)
    if array.dtype == OBJECT:
        raise InputError("strings have no raw form; give a .npy file")
    return array.astype(array.dtype.newbyteorder("<")).tobytes()
