"""Finds, identifies and opens data files, and detects changes to them.

A member of a zip archive has a path such as `export.zip/visits.csv`, which only this module can open.
"""

import glob
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Literal, Self, TextIO

from veilsum.errors import DataError, mark_private

type FileFormat = Literal["parquet", "sheet", "statistical", "json", "delimited"]

MAX_LINE_LENGTH = 2_000_000  # characters
MAX_MEMBER_BYTES = 2**33  # the uncompressed size of a member of a zip archive
ZIP_MAGIC = b"PK"
PARQUET_MAGIC = b"PAR1"
GZIP_MAGIC = b"\x1f\x8b"
ENCODING_HINT = (
    'Set encoding under [read]: "utf-16" for Excel\'s Unicode text, "cp1252" for Western European Windows, '
    '"gb18030" for Chinese. Or save the file as UTF-8.'
)
_FORMATS_BY_SUFFIX: dict[str, FileFormat] = {
    ".parquet": "parquet",
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "sheet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".dta", ".sav", ".zsav", ".xpt", ".sas7bdat"), "statistical"),
}
# Hidden files, documentation and SAS catalogs.
_NON_DATA_MEMBER = re.compile(
    r"(^|/)(\.[^./]|__MACOSX/|(readme|licen[cs]e)[^/]*$)|\.(pdf|md|html?|docx?|rtf|sas7bcat)$", re.IGNORECASE
)


@dataclass(frozen=True)
class FileFingerprint:
    """The file system's metadata for `path`, which any write changes. It is None if `stat` fails."""

    path: Path
    metadata: tuple[int, ...] | None

    @classmethod
    def from_path(cls, path: Path) -> Self:
        try:
            stat = path.stat()
        except OSError:
            return cls(path, None)
        return cls(path, (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))

    def is_current(self) -> bool:
        return self == self.from_path(self.path)


def find_files(pattern: Path) -> list[Path]:
    """Return the data files that `pattern` names or matches, sorted by name. It may continue into a zip archive."""
    pattern = pattern.absolute()
    if archive_path := _find_archive(pattern):
        return _find_members(archive_path, pattern.relative_to(archive_path).as_posix())
    return [
        data_path
        for path in _match_files(pattern)
        for data_path in (_find_members(path, None) if path.suffix.lower() == ".zip" else [path])
    ]


def _match_files(pattern: Path) -> list[Path]:
    """Return the file named `pattern` if it exists, and otherwise the files that it matches."""
    if pattern.is_file():
        return [pattern]
    if pattern.is_dir():
        raise DataError(f"{pattern} is a directory. Name a file, or a pattern such as {pattern / '*.csv'}.")
    # The name of an existing directory is never interpreted as a pattern.
    root = next(directory for directory in pattern.parents if directory.is_dir())
    relative_pattern = str(pattern.relative_to(root))
    names = glob.glob(relative_pattern, root_dir=root, recursive=True)  # noqa: PTH207 (skips dot files)
    matches = (root / name for name in sorted(names))
    paths_by_target = {path.resolve(): path for path in matches if path.is_file()}
    if not paths_by_target:
        raise DataError(
            f"{pattern}: there is no such file. Check `data`, which is relative to the study file."
        )
    return list(paths_by_target.values())


def _find_archive(path: Path) -> Path | None:
    """Return the zip archive of which `path` is a member, if any."""
    return next(
        (parent for parent in path.parents if parent.suffix.lower() == ".zip" and parent.is_file()), None
    )


def _find_members(archive_path: Path, pattern: str | None) -> list[Path]:
    """Return the members of `archive_path` that match `pattern`, or its only data file if `pattern` is None."""
    all_names = list(_map_members(archive_path))
    names = sorted(name for name in all_names if not _NON_DATA_MEMBER.search(name))
    if pattern in all_names:
        matches = [str(pattern)]
    else:
        matches = [name for name in names if pattern is None or PurePosixPath(name).full_match(pattern)]
    if not matches or (pattern is None and len(matches) > 1):
        listing = mark_private(", ".join(map(repr, names[:10])) or "none")
        raise DataError(
            f"{archive_path} has {len(matches)} data files{f' matching {pattern!r}' if pattern else ''}. Set `data` "
            f'to "{archive_path.name}/MEMBER", where MEMBER is a file name or a pattern. Its data files: {listing}.'
        )
    paths = [archive_path / name for name in matches]
    for path in paths:
        if detect_format(path) == "parquet":
            raise DataError(
                f"{path}: Parquet cannot be scanned in an archive. Set `data` to the extracted file."
            )
    return paths


def _map_members(archive_path: Path) -> dict[str, zipfile.ZipInfo]:
    """Return the files in `archive_path` by their normalized relative paths."""
    with _translate_decompression_errors(archive_path), zipfile.ZipFile(archive_path) as archive:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    members = {PurePosixPath(entry.filename.lstrip("/")).as_posix(): entry for entry in entries}
    if len(members) < len(entries):
        raise DataError(f"{archive_path} has two members with the same name. Compress the files again.")
    return members


def is_file(path: Path) -> bool:
    """Return whether `path` is a file or a member of a zip archive."""
    if archive_path := _find_archive(path):
        return path.relative_to(archive_path).as_posix() in _map_members(archive_path)
    return path.is_file()


def is_compressed(path: Path) -> bool:
    return _find_archive(path) is not None or read_magic_bytes(path).startswith(GZIP_MAGIC)


def detect_format(path: Path) -> FileFormat:
    """Return the format that the suffix of `path` implies. Parquet is also recognized by its magic bytes."""
    if read_magic_bytes(path) == PARQUET_MAGIC:
        return "parquet"
    return _FORMATS_BY_SUFFIX.get(get_suffix(path), "delimited")


def get_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_magic_bytes(path: Path) -> bytes:
    with _open_stored_file(path) as file:
        return file.read(4)


def read_bytes(path: Path) -> bytes:
    """Return the decompressed content of `path`."""
    with _open_binary(path) as file:
        return file.read()


@contextmanager
def _open_binary(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Open `path`, and decompress it if it is gzipped."""
    is_gzipped = read_magic_bytes(path).startswith(GZIP_MAGIC)
    with _open_stored_file(path) as file, ExitStack() as stack:
        yield stack.enter_context(gzip.GzipFile(fileobj=file, mode="rb")) if is_gzipped else file


@contextmanager
def _open_stored_file(path: Path) -> Iterator[IO[bytes]]:
    """Open the file or archive member `path`. Nothing is extracted to disk."""
    archive_path = _find_archive(path)
    if archive_path is None:
        with _translate_decompression_errors(path), path.open("rb") as file:
            yield file
        return
    member = _map_members(archive_path)[path.relative_to(archive_path).as_posix()]
    if member.file_size > MAX_MEMBER_BYTES:  # `zipfile` never reads beyond `file_size`
        raise DataError(
            f"{path} is larger than {MAX_MEMBER_BYTES:,} bytes uncompressed. Set `data` to the extracted file."
        )
    with _translate_decompression_errors(archive_path), zipfile.ZipFile(archive_path) as archive:
        try:
            member_file = archive.open(member)
        except RuntimeError:  # includes NotImplementedError
            raise DataError(
                f"{path} is encrypted or uses an unsupported compression method. Set `data` to the extracted file."
            ) from None
        with member_file:
            yield member_file


@contextmanager
def _translate_decompression_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        kind = "zip" if path.suffix.lower() == ".zip" else "gzip"
        raise DataError(
            f"{path} is a damaged {kind} file ({mark_private(str(error))}). Copy or compress it again."
        ) from None


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open `path`, which may be compressed, with universal newlines. Decoding errors become `DataError`."""
    try:
        "".encode(encoding)
    except LookupError:
        raise DataError(f"{path}: {encoding!r} is not a text encoding. {ENCODING_HINT}") from None
    try:
        with _open_binary(path) as binary_file, io.TextIOWrapper(binary_file, encoding) as file:
            yield file
    except UnicodeError:
        raise DataError(f"{path} is not {encoding} text. {ENCODING_HINT}") from None


def read_lines(path: Path, file: TextIO) -> Iterator[str]:
    """Yield the lines of `file` without byte-order marks, and without reading ahead. `path` is for messages."""
    while line := file.readline(MAX_LINE_LENGTH):
        if "\0" in line:
            raise DataError(
                f"{path} contains NUL characters, so it is not {file.encoding} text. {ENCODING_HINT}"
            )
        if len(line) == MAX_LINE_LENGTH:
            raise DataError(
                f"{path} has a line of over {MAX_LINE_LENGTH:,} characters. Write one row on each line."
            )
        yield line.removeprefix("\ufeff")


def escape_glob(path: Path) -> str:
    """Return a glob pattern that matches only `path`, because DuckDB interprets every path as a pattern."""
    pattern = glob.escape(path.as_posix())
    if "\\" in pattern and pattern != path.as_posix():  # in a pattern, a backslash separates directories
        raise DataError(f"{path} has both a backslash and one of *?[ in its path. Rename it.")
    return pattern
