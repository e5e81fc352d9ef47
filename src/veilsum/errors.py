"""Exception types, and helpers for their messages. Each message names the value, the cause and the fix."""

import difflib
from collections.abc import Iterable

_PRIVATE_DELIMITER = "\0"
_MAX_LISTED_NAMES = 12


class Error(Exception):
    """The base class of every exception that veilsum raises."""


class InputError(Error, ValueError):
    """An argument is invalid. Nothing was charged."""


class StudyError(InputError):
    """The study's configuration is invalid."""


class QueryError(InputError):
    """The request is invalid for this study."""


class DataError(InputError):
    """The data cannot be loaded. The message may quote a cell, so only the data's owner may see it.

    Attributes:
        redacted_message: The message without the parts that `mark_private` marked, for logs and dry runs.
    """

    def __init__(self, message: str) -> None:
        parts = message.split(_PRIVATE_DELIMITER)
        super().__init__("".join(parts))
        self.redacted_message = "…".join(parts[::2])


class LedgerError(Error):
    """The ledger cannot be used, or the study contradicts what it records."""


class BudgetExceeded(Error):
    """The release costs more than the remaining budget."""


class PartyError(Error):
    """Another party failed, refused or could not be reached."""


class ProtocolError(PartyError):
    """Another party sent a message that the protocol forbids."""


class ReleaseInterrupted(PartyError):
    """A release stopped after its charge. Asking again resumes it, with no second charge.

    Attributes:
        sites: The names of the sites that failed or refused.
        is_transient: Whether parties were only absent or restarted, so that a retry needs no other action.
    """

    def __init__(self, message: str, sites: tuple[str, ...] = (), is_transient: bool = False) -> None:
        super().__init__(message)
        self.sites = sites
        self.is_transient = is_transient


class AttestationError(PartyError):
    """An enclave's evidence was rejected or unavailable. The message names the check that failed."""


def mark_private(text: str) -> str:
    """Mark `text`, a part of a `DataError` message, as derived from a cell."""
    return _PRIVATE_DELIMITER + text.replace(_PRIVATE_DELIMITER, "") + _PRIVATE_DELIMITER


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `name`, or else lists the first `known_names`."""
    names_by_lowercase = {known_name.lower(): known_name for known_name in known_names}
    if not names_by_lowercase:
        return ""
    if matches := difflib.get_close_matches(name.lower()[:100], names_by_lowercase, n=1):
        return f"Did you mean {names_by_lowercase[matches[0]]!r}?"
    choices = [repr(known_name) for known_name in names_by_lowercase.values()]
    if len(choices) > _MAX_LISTED_NAMES:
        choices[_MAX_LISTED_NAMES:] = ["…"]
    return f"Choose from {', '.join(choices)}."


def describe_missing_extra(feature: str, extra: str) -> str:
    """Return a message that `feature` requires the optional dependencies of `extra`."""
    return f'{feature} needs the extra {extra!r}. In a clone of veilsum, run: pip install ".[{extra}]"'
