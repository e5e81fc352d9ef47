"""Read, validate and write the TOML tables of study and survey files, with errors that name the key."""

import contextlib
import functools
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from veilsum.errors import InputError, StudyError, suggest_name

IS_WINDOWS = sys.platform == "win32"

# Applied in order, to translate msgspec's messages into the terms of a TOML file.
_MESSAGE_REPLACEMENTS = (
    (" | null", ""),
    ("`", ""),
    ("Object missing required field", "It needs the key"),
    ("object", "table"),
    ("Invalid enum value", "There is no choice"),
)


def read_toml(path: Path, file_kind: str, max_bytes: int) -> dict[str, Any]:
    """Parse the TOML file at `path`. `file_kind` is "study" or "survey", for error messages."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
        if len(content) <= max_bytes:
            return tomllib.loads(content.decode("utf-8-sig"))
        message = f"A {file_kind} file is at most {max_bytes >> 20} MiB. Is this the data instead?"
    except OSError as error:
        message = f"The {file_kind} file cannot be opened: {error.strerror}. Check its path."
    except UnicodeDecodeError:
        message = f"The {file_kind} file is not UTF-8 text. Save it as UTF-8."
    except (ValueError, RecursionError) as error:
        message = f"The {file_kind} file is not valid TOML: {error}."
    raise StudyError(message)


def convert_table[T: msgspec.Struct](table: object, struct_type: type[T]) -> T:
    """Convert `table` to `struct_type`. The error for an unknown key suggests the closest known key."""
    known_keys = struct_type.__struct_encode_fields__
    if not isinstance(table, dict):
        raise StudyError(f"It must be a table, with keys such as {', '.join(known_keys[:3])}.")
    for key in table:
        if key not in known_keys:
            raise StudyError(f"The key {key!r:.60} is unknown. {suggest_name(str(key), known_keys)}")
    try:
        return msgspec.convert(table, struct_type)
    except msgspec.ValidationError as error:
        message = re.sub(r" - at `\$\.(.*)`", r" for \1", str(error))
        for old, new in _MESSAGE_REPLACEMENTS:
            message = message.replace(old, new)
        raise StudyError(f"{message}.") from None


def get_encoded_fields(struct: msgspec.Struct, *, omit_defaults: bool = False) -> dict[str, Any]:
    """Return the field values of `struct` by their encoded names, which stay fixed when a field is renamed.

    `omit_defaults` drops the values that equal their default. msgspec's own option compares by identity.
    """
    values = dict(zip(struct.__struct_encode_fields__, msgspec.structs.astuple(struct), strict=True))
    if omit_defaults:
        for key, default in _get_defaults(type(struct)).items():
            if values[key] == default:
                del values[key]
    return values


@contextlib.contextmanager
def error_context(location: str) -> Iterator[None]:
    """Re-raise an InputError as a StudyError whose message begins with `location`."""
    try:
        yield
    except InputError as error:
        raise StudyError(f"{location}: {error}") from None


def check_name(name: str) -> None:
    """Raise StudyError unless `name`, of a study or a party, is safe in a file name and in a log."""
    if not re.fullmatch(r"\w([\w -]{0,58}\w)?", name) or len(name.encode()) > 100:
        raise StudyError(
            f"{name!r:.70} may name a ledger file, so use up to 60 letters, digits, spaces, - and _."
        )


def is_windows_device_name(stem: str) -> bool:
    """Return whether this system reserves `stem` for a device. On Windows, nul.ledger can be the null device."""
    return IS_WINDOWS and bool(re.fullmatch(r"(con|prn|aux|nul|(com|lpt)[0-9¹²³]) *", stem, re.IGNORECASE))


def format_toml_value(value: object) -> str:
    """Format `value` as TOML. Unprintable characters are escaped, so the text is safe in a terminal."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(format_toml_value, value))}]"
    if not isinstance(value, str):
        return str(value).lower().removesuffix(".0")
    escaped = value.replace("\\", "\\\\").replace('"', '\\"').replace("\t", "\\t").replace("\n", "\\n")
    printable = "".join(
        character if character.isprintable() else f"\\U{ord(character):08x}" for character in escaped
    )
    return f'"{printable}"'


def format_toml_key(name: str) -> str:
    """Format `name` as a bare TOML key if possible, and otherwise as a quoted key."""
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else format_toml_value(name)


@functools.cache
def _get_defaults(struct_type: type[msgspec.Struct]) -> dict[str, object]:
    defaults = {}
    for field in msgspec.structs.fields(struct_type):
        if field.default_factory is not msgspec.NODEFAULT:
            defaults[field.encode_name] = field.default_factory()
        elif field.default is not msgspec.NODEFAULT:
            defaults[field.encode_name] = field.default
    return defaults
