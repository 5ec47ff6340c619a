"""Object code on disk. A cache that is damaged or cannot be written only costs a compile."""

from __future__ import annotations

import hashlib
import os
import secrets
import sys
from contextlib import suppress
from pathlib import Path

CACHE_VARIABLE = "OPULATE_CACHE_DIR"

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home()) / "opulate" / "cache"
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "opulate"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opulate"


def fetch(key: str) -> bytes | None:
    try:
        with (cache_folder() / f"{key}.o").open("rb") as file:
            if not _is_ours(os.fstat(file.fileno())):
                return None
            data = file.read()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home
        return None
    digest, code = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    return code if digest == _digest(key, code) else None


def store(key: str, code: bytes) -> None:
    # Not synced: the digest catches a file that a crash has cut short.
    with suppress(OSError, RuntimeError):
        folder = cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = folder / f"{secrets.token_hex(8)}.tmp"
        try:
            draft.touch(mode=0o600, exist_ok=False)
            draft.write_bytes(_digest(key, code) + code)
            draft.replace(folder / f"{key}.o")
        finally:
            draft.unlink(missing_ok=True)


def _is_ours(status: os.stat_result) -> bool:
    """The code will run, so nobody else may have been able to write it."""
    return not hasattr(os, "getuid") or (
        status.st_uid == os.getuid() and not status.st_mode & 0o022
    )


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
