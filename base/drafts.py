"""Replacing a file in one step, by way of a draft in its folder."""

from __future__ import annotations

import functools
import os
import re
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_DRAFT_NAME = re.compile(r"\.opulate-[0-9a-f]{16}\.tmp")
_ABANDONED_AFTER = 3600  # seconds without a write
_UNNAMED = getattr(os, "O_TMPFILE", 0) | os.O_WRONLY
_NAMED = getattr(os, "O_BINARY", 0) | os.O_WRONLY | os.O_CREAT | os.O_EXCL
_ACCESS_LIST = "system.posix_acl_access"


@contextmanager
def drafting(target: Path, like: Path | None, mode: int) -> Iterator[BinaryIO]:
    """A file that replaces `target` if the block succeeds.

    The file has the permissions of `like` before its first byte, or else `mode` less the umask.
    Where the system allows, it has no name until it is whole, so a killed process leaves nothing.
    """
    folder, draft = target.parent, _draft_in(target.parent)
    _sweep(folder)
    is_unnamed, mode = _takes_unnamed_files(folder), 0o600 if like else mode
    try:
        opened = os.open(folder, _UNNAMED, mode) if is_unnamed else os.open(draft, _NAMED, mode)
        with os.fdopen(opened, "wb") as file:
            if like and os.name == "posix":
                _copy_permissions(like, opened)
            yield file
            if is_unnamed:
                _name(opened, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _draft_in(folder: Path) -> Path:
    return folder / f".opulate-{secrets.token_hex(8)}.tmp"


def _name(descriptor: int, path: Path) -> None:
    # Only with a dir_fd does Python call linkat, which alone can follow the link in /proc.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)


@functools.lru_cache
def _takes_unnamed_files(folder: Path) -> bool:
    """Tried, since the file system, /proc and any sandbox must all allow it."""
    if not (hasattr(os, "O_TMPFILE") and hasattr(os, "link")):
        return False
    try:
        with os.fdopen(os.open(folder, _UNNAMED, 0o600), "wb") as file:
            _name(file.fileno(), probe := _draft_in(folder))
        probe.unlink()
    except OSError:
        return False
    return True


@functools.lru_cache  # once for each folder, which may be about to get thousands of files
def _sweep(folder: Path) -> None:
    """Delete the drafts that killed processes have left."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if _DRAFT_NAME.fullmatch(entry.name):
                with suppress(OSError):
                    if time.time() - entry.stat().st_mtime > _ABANDONED_AFTER:
                        Path(entry).unlink()


def _copy_permissions(like: Path, descriptor: int) -> None:
    """What cannot be copied leaves the draft less open, never more."""
    status = like.stat()
    mode = stat.S_IMODE(status.st_mode)
    for owner, group in (-1, status.st_gid), (status.st_uid, -1):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    if os.fstat(descriptor).st_gid != status.st_gid:
        mode &= ~stat.S_IRWXG | mode << 3  # another group gets no more than everyone does
    elif hasattr(os, "setxattr"):
        with suppress(OSError):
            os.removexattr(descriptor, _ACCESS_LIST)  # inherited from the folder
        with suppress(OSError):
            os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(like, _ACCESS_LIST))
    with suppress(OSError):  # FAT has no modes
        os.fchmod(descriptor, mode)
