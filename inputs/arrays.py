"""A model's inputs from files of arrays or images, or as seeded random values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opulate.base.errors import InputError, in_file, located, printable
from opulate.base.files import read_source
from opulate.base.limits import current_limits
from opulate.graph import Model
from opulate.graph.infer.inference import declared_spec
from opulate.graph.io.arrays import NPY_MAGIC, decode_arrays
from opulate.graph.names import unique_names
from opulate.graph.state import first_values
from opulate.inputs import images
from opulate.inputs.text import read_text
from opulate.registry import TensorSpec
from opulate.schema.dtypes import OBJECT, Array, Shape

SUFFIXES = frozenset({".npy", ".npz", ".bin", *images.SUFFIXES})

_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".json")  # which might have the size of raw data


def by_name(shapes: Mapping[str, Shape], names: Sequence[str]) -> dict[str, Shape]:
    """The result of `parse_shapes`, with positions replaced by the inputs' `names`."""
    known = {str(position): name for position, name in enumerate(names)} | {n: n for n in names}
    if unknown := [key for key in shapes if key not in known]:
        listing = ", ".join(map(repr, names))
        raise InputError(f"a shape is given for input {unknown[0]!r}; the inputs are {listing}")
    return {known[key]: shape for key, shape in shapes.items()}


def input_specs(model: Model, shapes: Mapping[str, Shape] | None = None) -> dict[str, TensorSpec]:
    """What the model takes, by the keys that `Session.run` uses, with `shapes` where given."""
    names = unique_names(model.inputs, "input")
    given = by_name(shapes or {}, names)
    return {
        name: declared_spec(tensor, given.get(name))
        for name, tensor in zip(names, model.inputs, strict=True)
    }


def gather_inputs(
    specs: Mapping[str, TensorSpec],
    sources: Sequence[str],
    *,
    seed: int = 0,
    image: images.ImageOptions | None = None,
) -> dict[str, Array]:
    """An array for every input from the "[NAME=]FILE" `sources`, or random ones if there are none.

    A file without a name goes to the first input that is still free.
    """
    if not sources:
        return random_inputs(specs, seed) | first_values(specs)
    arrays: dict[str, Array] = {}
    named = [split_source(source, specs) for source in sources]
    for name, path in sorted(named, key=lambda pair: pair[0] is None):
        free = {key: spec for key, spec in specs.items() if key not in arrays}
        with in_file(path):
            if not free or (name and name not in free):
                raise InputError(f"one file too many; the model takes {_listing(specs)}")
        arrays |= _read_inputs(path, {name: free[name]} if name else free, image)
    arrays = first_values(specs) | arrays
    if missing := {name: spec for name, spec in specs.items() if name not in arrays}:
        raise InputError(f"no file is given for {_listing(missing)}")
    return {name: arrays[name] for name in specs}


def split_source(source: str, specs: Mapping[str, TensorSpec]) -> tuple[str | None, Path]:
    """The input that "[NAME=]FILE" names, if any, and the file. Either may contain "="."""
    for name in sorted(specs, key=len, reverse=True):
        if source.startswith(f"{name}="):
            return name, Path(source.removeprefix(f"{name}="))
    if "=" in source and not Path(source).exists():
        name = source.partition("=")[0]
        raise InputError(f"there is no input {name!r}; the model takes {_listing(specs)}")
    return None, Path(source)


def files_in(folder: Path) -> list[Path]:
    """The inputs in `folder`, in the order of their names. Hidden files are left out."""
    found = [p for p in folder.iterdir() if p.suffix.lower() in SUFFIXES and p.name[0] != "."]
    if not found:
        raise InputError(f"{printable(str(folder))} has no .npy, .npz, .bin or image files")
    return sorted(found)


def _listing(specs: Mapping[str, TensorSpec]) -> str:
    return ", ".join(f"{name!r} {spec}" for name, spec in specs.items()) or "no inputs"


def _read_inputs(
    path: Path, free: Mapping[str, TensorSpec], image: images.ImageOptions | None
) -> dict[str, Array]:
    """What one file gives to the inputs that are `free`."""
    name, spec = next(iter(free.items()))
    if spec.dtype == OBJECT and path.suffix.lower() not in (".npy", ".npz"):
        return {name: np.array(read_text(path).encode().splitlines(), object)}
    data = read_source(path)[0]
    with in_file(path):
        if path.suffix.lower() in _TEXT_SUFFIXES:
            raise InputError("inputs are not read from text; save the array with numpy.save")
        if path.suffix.lower() in images.SUFFIXES:
            return {name: images.read_image(data, spec, image or images.ImageOptions())}
        if path.suffix.lower() not in (".npy", ".npz") and not data.startswith(NPY_MAGIC):
            return {name: _from_raw(data, name, spec)}
        arrays = decode_arrays(data)
        return _matched(arrays, free) if isinstance(arrays, dict) else {name: arrays}


def _matched(arrays: Mapping[str, Array], free: Mapping[str, TensorSpec]) -> dict[str, Array]:
    """By name; or else by position, if the arrays are numbered or there is only one."""
    if found := {name: arrays[name] for name in free if name in arrays}:
        return found
    for prefix in "arr_", "in":
        if f"{prefix}0" in arrays:
            keys = {name: f"{prefix}{position}" for position, name in enumerate(free)}
            return {name: arrays[key] for name, key in keys.items() if key in arrays}
    if len(arrays) == 1:
        return dict(zip(free, arrays.values(), strict=False))
    raise InputError(f"it holds {list(arrays)}, but the model takes {_listing(free)}")


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """The array in a .npy file, or those in a .npz file. Nothing is ever unpickled."""
    data = read_source(path)[0]
    with in_file(path):
        return decode_arrays(data)


def _from_raw(data: bytes, name: str, spec: TensorSpec) -> Array:
    """Little-endian values in row-major order. The file's size settles one dynamic extent."""
    if spec.shape.count(-1) > 1:
        raise InputError(f"raw bytes do not tell the shape of {name!r} {spec}: {_ask(name, spec)}")
    try:
        values = np.frombuffer(
            data, np.uint8 if spec.dtype == bool else spec.dtype.newbyteorder("<")
        )
        return values.reshape(spec.shape)
    except ValueError:
        amount = f"{'a multiple of ' * (-1 in spec.shape)}{abs(spec.nbytes):,}"
        raise InputError(
            f"as raw data for {name!r} {spec}, expected {amount} bytes, found {len(data):,}"
        ) from None


def _ask(name: str, spec: TensorSpec) -> str:
    extents = ",".join("N" if extent < 0 else str(extent) for extent in spec.shape)
    return f"give it with --shape {printable(name)}={extents}"


def random_inputs(specs: Mapping[str, TensorSpec], seed: int = 0) -> dict[str, Array]:
    """Floats from 0 to 1, bytes over their whole range, and 0 or 1 for what may be indices."""
    random = np.random.default_rng(seed)
    return {name: _random(name, spec, random) for name, spec in specs.items()}


def _random(name: str, spec: TensorSpec, random: np.random.Generator) -> Array:
    if spec.dtype == OBJECT:
        raise InputError(f"input {name!r} takes strings: give a text file, one string a line")
    if -1 in spec.shape[1:]:
        raise InputError(f"input {name!r} {spec} has a dynamic shape: {_ask(name, spec)}")
    shape = tuple(map(abs, spec.shape))  # a dynamic batch is one sample
    with located(f"input {name!r}"):
        current_limits().check_tensor(shape, spec.dtype.itemsize)
    if spec.dtype.kind in "fc":
        return np.asarray(random.random(shape, np.float32), spec.dtype)
    end = 256 if spec.dtype in (np.int8, np.uint8) else 2
    return np.asarray(random.integers(0, end, shape, np.uint8)).astype(spec.dtype)
