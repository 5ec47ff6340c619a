"""Object code and plans on disk. A cache that is damaged or cannot be written only costs time."""

from __future__ import annotations

import hashlib
import importlib.util
import itertools
import math
import os
import re
import secrets
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from opulate.base.errors import FileError
from opulate.base.files import write_atomically

CACHE_VARIABLE = "OPULATE_CACHE_DIR"
MAX_BYTES = 128 << 20

_SOURCES = "base", "schema", "registry", "graph", "kernels", "runtime"
"""The packages whose code can shape a kernel or a plan."""
_NAME_LENGTH = 40
_DIGEST_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096
_STORES_PER_TRIM = 64
_OUR_NAMES = re.compile(rf"[0-9a-f]{{{_NAME_LENGTH}}}\.(o|plan)")
"""The folder may hold other files too."""

_stores = itertools.count()


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("opulate", False))


def name_of(key: bytes, suffix: str) -> str:
    """The name of the entry for `key`, which changes with opulate's own code too."""
    return f"{hashlib.sha256(_source_digest() + key).hexdigest()[:_NAME_LENGTH]}.{suffix}"


def last_use(name: str) -> float:
    """The time at which an entry was last used, or 0 if there is none."""
    try:
        return (cache_folder() / name).stat().st_mtime
    except (OSError, RuntimeError):
        return 0


def fetch(name: str) -> bytes | None:
    try:
        path = cache_folder() / name
        with path.open("rb") as file:
            if not _is_ours(os.fstat(file.fileno())):
                return None
            data = file.read()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home
        return None
    with suppress(OSError):
        os.utime(path)  # marks it as in use
    digest, code = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    return code if digest == _digest(name, code) else None


def store(name: str, code: bytes) -> None:
    # Not synced: the digest catches a file that a crash has cut short.
    with suppress(OSError, FileError, RuntimeError):
        folder = cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(folder / name, [_digest(name, code), code], is_cache=True)
        if next(_stores) % _STORES_PER_TRIM == 0 or len(code) > MAX_BYTES // _STORES_PER_TRIM:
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


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


@cache
def _source_digest() -> bytes:
    digest = hashlib.sha256(sys.version.encode())
    for package in _SOURCES:
        spec = importlib.util.find_spec(f"opulate.{package}")
        folders = spec.submodule_search_locations if spec else None
        sources = sorted(path for folder in folders or () for path in Path(folder).rglob("*.py"))
        if not sources:  # frozen or zipped, so there is no telling which release wrote an entry
            return secrets.token_bytes()
        for path in sources:
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()
