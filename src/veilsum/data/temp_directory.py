"""The owner-only temporary directory that receives DuckDB's spill files, which hold unencrypted rows.

Each process creates one directory and locks it. The operating system releases the lock however the process
ends, so an unlocked directory is stale, and the next process of the same user removes it.
"""

import atexit
import os
import re
import secrets
import shutil
import stat
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from veilsum.errors import Error

if sys.platform != "win32":
    import fcntl

NAME_PREFIX = "veilsum-spill-"
NAME_PATTERN = re.compile(NAME_PREFIX + "[0-9a-f]{32}")
LOCK_FILE_NAME = "lock"
DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")
# user::rwx, group::---, other::---, encoded as in <linux/posix_acl_xattr.h>: a version, then (tag, mode, id).
OWNER_ONLY_ACL = struct.pack("<I" + "HHi" * 3, 2, 0x01, 0o7, -1, 0x04, 0, -1, 0x20, 0, -1)


class TempDirectory:
    """A locked directory with mode 0700 that can be restored after deletion. Not thread-safe.

    Attributes:
        path: The current location of the directory.
        stable_path: An alias that stays valid after a restore, because DuckDB cannot change a `temp_directory`
            that it has used. On Linux it resolves through a file descriptor, so DuckDB can neither re-create a
            deleted directory nor write to another user's directory of the same name. Elsewhere it is `path`.
    """

    def __init__(self) -> None:
        self._owner_pid = os.getpid()
        self._parent_directory = Path(tempfile.gettempdir())
        remove_stale_directories(self._parent_directory)
        self._locks = ExitStack()
        self._alias_descriptor: int | None = None
        self._create_directory()
        self.stable_path = self.path
        if DESCRIPTOR_DIRECTORY.is_dir():
            # Never closed: DuckDB deletes its files through the alias after the exit handlers have run.
            self._alias_descriptor = os.open(self.path, os.O_RDONLY)
            self.stable_path = DESCRIPTOR_DIRECTORY / str(self._alias_descriptor)
        atexit.register(self._remove_directory)

    def restore_if_deleted(self) -> None:
        """Create a new directory if `path` is no longer the directory that this object created."""
        if _is_same_file(self.path, self._status):
            return
        if self._alias_descriptor is None:
            self._create_directory(self.path)
            return
        self._create_directory()
        with _open_descriptor(self.path, os.O_RDONLY) as descriptor:
            os.dup2(descriptor, self._alias_descriptor, inheritable=False)

    def _create_directory(self, required_path: Path | None = None) -> None:
        """Create and lock `required_path`, or else a random path. An existing path is never reused."""
        while True:
            path = required_path or self._parent_directory / (NAME_PREFIX + secrets.token_hex(16))
            try:
                path.mkdir(mode=0o700)
            except FileExistsError:
                raise Error(
                    f"The temporary directory {path} was replaced by another process. Restart this process."
                ) from None
            # Until it is locked, another process may remove the directory as stale. In that case, retry.
            with ExitStack() as locks, suppress(FileNotFoundError):
                status = locks.enter_context(_lock_new_directory(path))
                if _is_same_file(path, status):
                    # Release the previous locks last: they keep the old inode number from being reused.
                    previous_locks = self._locks
                    self._locks = locks.pop_all()
                    self._status = status
                    self.path = path
                    previous_locks.close()
                    return

    def _remove_directory(self) -> None:
        # A forked child inherits its parent's exit handlers.
        if os.getpid() == self._owner_pid and _is_same_file(self.path, self._status):
            self._locks.close()  # Windows cannot delete an open file
            shutil.rmtree(self.path, ignore_errors=True)


def remove_stale_directories(parent_directory: Path) -> None:
    """Remove this user's unlocked directories from `parent_directory`. Any error skips the directory."""
    for path in parent_directory.glob(NAME_PREFIX + "*"):
        with suppress(OSError):
            if NAME_PATTERN.fullmatch(path.name) and stat.S_ISDIR(path.lstat().st_mode):
                _remove_if_unlocked(path)


def _is_same_file(path: Path, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.lstat(), status)
    except FileNotFoundError:
        return False


@contextmanager
def _open_descriptor(path: Path | str, flags: int, dir_fd: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600, dir_fd=dir_fd)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


if sys.platform == "win32":
    # An open file cannot be deleted, so keeping the lock file open is the lock.

    @contextmanager
    def _lock_new_directory(path: Path) -> Iterator[os.stat_result]:
        with _open_descriptor(path / LOCK_FILE_NAME, os.O_RDWR | os.O_CREAT):
            yield path.lstat()

    def _remove_if_unlocked(path: Path) -> None:
        if not path.is_junction():
            (path / LOCK_FILE_NAME).unlink(missing_ok=True)
            shutil.rmtree(path)

else:

    @contextmanager
    def _open_lock_targets(path: Path) -> Iterator[tuple[int, int]]:
        """Open the directory and its lock file, if this user owns the directory.

        systemd-tmpfiles skips a locked directory, but only a lock on a file reaches other NFS clients.
        """
        with _open_descriptor(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW) as directory:
            if os.fstat(directory).st_uid != os.geteuid():
                raise PermissionError(f"{path} belongs to another user")
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            with _open_descriptor(LOCK_FILE_NAME, flags, dir_fd=directory) as lock_file:
                yield directory, lock_file

    @contextmanager
    def _lock_new_directory(path: Path) -> Iterator[os.stat_result]:
        with _open_lock_targets(path) as (directory, lock_file):
            for descriptor in (directory, lock_file):
                with suppress(OSError):  # without flock support, no process can find the directory stale
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            if sys.platform == "linux":
                # DuckDB creates files with mode 0666. A default ACL restricts that without changing the
                # process's umask. Without ACL support, the directory's mode still denies other users.
                with suppress(OSError):
                    os.setxattr(directory, "system.posix_acl_default", OWNER_ONLY_ACL)
            yield os.fstat(directory)

    def _remove_if_unlocked(path: Path) -> None:
        with _open_lock_targets(path) as descriptors:
            for descriptor in descriptors:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path)
