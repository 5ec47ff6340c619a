"""Object code on disk. A cache that is damaged or cannot be written only costs a compile."""

from __future__ import annotations

import hashlib
import itertools
import math
import os
import re
from contextlib import suppress
from pathlib import Path

import platformdirs

from opulate.base.errors import FileError
from opulate.base.files import write_atomically

CACHE_VARIABLE = "OPULATE_CACHE_DIR"
KEY_LENGTH = 40
MAX_BYTES = 32 << 20

_DIGEST_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096
_STORES_PER_TRIM = 64
_OUR_NAMES = re.compile(rf"[0-9a-f]{{{KEY_LENGTH}}}\.o")  # the folder may hold other files too

_stores = itertools.count()


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("opulate", False))


def fetch(key: str) -> bytes | None:
    try:
        path = cache_folder() / f"{key}.o"
        with path.open("rb") as file:
            if not _is_ours(os.fstat(file.fileno())):
                return None
            data = file.read()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home
        return None
    with suppress(OSError):
        os.utime(path)  # marks it as in use
    digest, code = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    return code if digest == _digest(key, code) else None


def store(key: str, code: bytes) -> None:
    # Not synced: the digest catches a file that a crash has cut short.
    with suppress(OSError, FileError, RuntimeError):
        folder = cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(folder / f"{key}.o", [_digest(key, code), code], is_cache=True)
        if next(_stores) % _STORES_PER_TRIM == 0:
            _trim(folder)


def _trim(folder: Path) -> None:
    """Delete the least recently used entries beyond `MAX_BYTES`. Other processes may be too."""
    entries = []
    for path in folder.iterdir():
        if _OUR_NAMES.fullmatch(path.name):
            with suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += math.ceil(size / _BLOCK_BYTES) * _BLOCK_BYTES
        if total > MAX_BYTES:
            with suppress(OSError):
                path.unlink()


def _is_ours(status: os.stat_result) -> bool:
    """The code will run, so nobody else may have been able to write it."""
    return not hasattr(os, "getuid") or (
        status.st_uid == os.getuid() and not status.st_mode & 0o022
    )


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
