""".npy and .npz files, with nothing ever pickled or unpickled."""

from __future__ import annotations

import io
from collections.abc import Mapping

import numpy as np

from opulate.base.errors import FormatError
from opulate.base.limits import current_limits
from opulate.schema.dtypes import OBJECT, Array

NPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGIC = b"PK\x03\x04"


def decode_arrays(data: bytes) -> Array | dict[str, Array]:
    """The array in a .npy file, or those in a .npz file."""
    if not data.startswith((NPY_MAGIC, _ZIP_MAGIC)):
        raise FormatError(f"not a .npy or .npz file: it starts with {data[:6]!r}")
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        size = sum(member.file_size for member in loaded.zip.infolist())
        arrays = dict(loaded) if size <= current_limits().max_decompressed_bytes else {}
    except Exception as error:  # numpy lets through whatever zipfile, zlib and tokenize raise
        raise FormatError(f"cannot read its arrays: {error}") from error
    current_limits().check("max_decompressed_bytes", size, "the size in bytes of its arrays")
    return {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}


def encode_npy(array: Array) -> bytes:
    file = io.BytesIO()
    np.save(file, array.astype(bytes) if array.dtype == OBJECT else array, allow_pickle=False)
    return file.getvalue()


def encode_npz(arrays: Mapping[str, Array]) -> bytes:
    """Unlike `np.savez`, this takes "file" as a key, and gives equal arrays equal bytes."""
    import zipfile

    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), encode_npy(array))
    return file.getvalue()
