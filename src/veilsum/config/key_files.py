"""Read and write private key files: a line with the format version, then PEM. Only the owner may have access."""

import os
import re
from pathlib import Path

from veilsum.errors import InputError

KEY_FORMAT_VERSION = 1
MAX_KEY_FILE_BYTES = 2**16


def read_key_file(path: Path) -> bytes:
    """Return the content of the key file at `path`, after checking its permissions and format version."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_KEY_FILE_BYTES)
            mode = os.fstat(file.fileno()).st_mode
    except OSError as error:
        raise InputError(f"The key {path} cannot be opened: {error.strerror}.") from None
    # Windows uses access control lists, and its mode bits report every file as readable by all.
    if os.name == "posix" and mode & 0o077:
        raise InputError(f"Other users can read the key {path}. Run: chmod 600 {path}")
    header = re.match(rb"veilsum key (\d{1,9})", content)
    if header and int(header[1]) != KEY_FORMAT_VERSION:
        raise InputError(
            f"The key {path} has format {int(header[1])}; expected format {KEY_FORMAT_VERSION}. Upgrade veilsum."
        )
    return content


def write_key_file(path: Path, pem: bytes) -> None:
    """Create the key file `path`, as `write_private_file` does."""
    write_private_file(path, b"veilsum key %d\n" % KEY_FORMAT_VERSION + pem)


def write_private_file(path: Path, content: bytes) -> None:
    """Create `path` with mode 600. An existing file is never overwritten."""
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
    except FileExistsError:
        raise InputError(f"{path} exists, and a key is never overwritten. Choose another name.") from None
    except OSError as error:
        raise InputError(f"The key {path} cannot be written: {error.strerror}.") from None
