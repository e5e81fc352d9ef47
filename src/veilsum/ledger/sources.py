"""The identity of data sources and files, by which the spending record recognizes the same data."""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import stat
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote_from_bytes, unquote_to_bytes

from veilsum.config.schema import DataSource

_HASHED_PREFIX_BYTES = 2**16

# From statx(2).
_AT_FDCWD = -100
_STATX_BTIME = 0x800
_STATX_BYTES = 256
_STATX_BTIME_OFFSET = 80

FILE_KEY_PREFIX = "file "


def list_stored_tables(sources: Iterable[DataSource]) -> tuple[DataSource, ...]:
    """Return the private tables of `sources` that have a path or a URL."""
    return tuple(
        table for source in sources for table in source.list_private_sources() if table.path or table.url
    )


def list_source_keys(source: DataSource) -> list[str]:
    """Return keys of which any one identifies the data of `source`. A data frame has none.

    A file is recognized by its path, by its inode after a move, and by its size, modification time and first bytes
    after a copy that keeps the time. A file that is merely written with equal content counts as other data.
    """
    if source.url is not None:
        return ["url " + re.sub(r"(?<=://)[^/@]*@", "", source.url)]
    if source.path is None:
        return []
    path = Path(os.path.realpath(source.path))
    keys = [f"path {encode_path(path)}"]
    with contextlib.suppress(OSError):
        status = path.stat()
        # Without a creation time, an inode number could be that of an unrelated, deleted file.
        if _get_creation_time(path, status):
            keys.append(f"{FILE_KEY_PREFIX}{get_file_id(path)}")
        if stat.S_ISREG(status.st_mode):
            with path.open("rb") as file:
                digest = hashlib.sha256(file.read(_HASHED_PREFIX_BYTES)).hexdigest()
            keys.append(f"copy {status.st_size} {status.st_mtime_ns} {digest}")
    return keys


def get_file_id(path: Path) -> str | None:
    """Return an id that survives edits and moves, but not deleting and creating the file. None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return f"{status.st_ino} {_get_creation_time(path, status)}"


def encode_path(path: Path) -> str:
    """Return `path` as text that SQLite can store, even if it is not valid UTF-8."""
    # `Path.as_uri` would import the HTTP and TLS modules, which takes longer than a small release.
    return quote_from_bytes(os.fsencode(path.absolute()))


def decode_path(text: str) -> Path:
    """Invert `encode_path`."""
    return Path(os.fsdecode(unquote_to_bytes(text)))


def _get_creation_time(path: Path, status: os.stat_result) -> int:
    """Return the time in nanoseconds at which the file was created, or 0 if the file system does not record it."""
    if sys.platform != "linux":
        return int(getattr(status, "st_birthtime", 0) * 10**9)
    # `os.statx` is missing from Python builds that target an old C library.
    statx = getattr(_load_c_library(), "statx", None)
    buffer = ctypes.create_string_buffer(_STATX_BYTES)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, buffer):
        return 0
    (mask,) = struct.unpack_from("I", buffer)
    seconds, nanoseconds = struct.unpack_from("qI", buffer, _STATX_BTIME_OFFSET)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else 0


@functools.cache
def _load_c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)
