"""Lowercasing and NFC normalization in a remote engine's SQL, under Python's Unicode version, not the engine's.

Claim: for any text, the results are those of `normalize_text`, in every engine with Unicode 5.0 or later.
Assumption: Unicode's policies of case pair stability and normalization stability
(https://www.unicode.org/policies/stability_policy.html). An engine's own functions receive only characters
that every such version treats identically. All other text is converted with tables generated from `unicodedata`.
"""

import re
import string
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Protocol

from sqlglot import exp

from veilsum.sql import builder as sql
from veilsum.sql.builder import Node
from veilsum.sql.expressions import (
    FULL_WIDTH_CHARACTERS,
    HALF_WIDTH_CHARACTERS,
    MAX_NORMALIZED_LENGTH,
    WHITESPACE_CHARACTERS,
    is_baseline_character,
)

CODE_POINT_LIMIT = 0x30000  # higher planes have no case mapping, decomposition or combining class
# Hangul is composed by formula, not by table.
HANGUL_PAIR = "^[\u1100-\u1112\uac00-\ud7a3][\u1161-\u1175\u11a8-\u11c2]$"
# Delimiters in encoded tables. Lowercased text contains neither.
KEY_MARKER = "K"
VALUE_MARKER = "V"


class UnicodeDialect(Protocol):
    """The engine-specific SQL that this module needs. The first three methods are those of `CellDialect`."""

    def match_pattern(self, text: Node, pattern: str) -> Node: ...

    def extract_group(self, text: Node, pattern: str, group: int) -> Node: ...

    def trim_characters(self, text: Node, characters: str) -> Node: ...

    def lowercase_baseline(self, text: Node) -> Node:
        """Lowercase `text` with the engine's own Unicode tables."""
        ...

    def normalize_baseline(self, text: Node) -> Node:
        """Convert `text` to NFC with the engine's own Unicode tables."""
        ...

    def bind_variable(self, name: str, value: Node, body: Node) -> Node:
        """Evaluate `body` with the variable `name` set to `value`."""
        ...

    def reduce_characters(self, text: Node, step: Node) -> Node:
        """Evaluate `step` for each `codepoint` of `text`; `prefix` is the previous result, initially empty."""
        ...


@dataclass(frozen=True)
class UnicodeTables:
    """Python's case mappings and NFC data, as strings and regular expressions that a statement can embed."""

    uppercase: str
    lowercase: str  # of each character of `uppercase`
    uppercase_pattern: str
    non_ascii_uppercase_pattern: str
    unstable_case_pattern: str
    normalization_pattern: str  # the characters that NFC may change, move or compose with an earlier one
    non_baseline_pattern: str
    unstable_normalization_pattern: str  # the characters that NFC may treat differently in another version
    decompositions: str
    compositions: str
    combining_classes: tuple[str, ...]  # the marks of each class, in ascending order of class


def build_unicode_key(dialect: UnicodeDialect, text: Node, case_sensitive: bool = False) -> Node:
    """Return `normalize_text` in SQL. İ is replaced first, because Python lowercases it to two characters."""
    # The test lets most cells skip the slow TRANSLATE.
    has_full_width = dialect.match_pattern(text, f"[{FULL_WIDTH_CHARACTERS[0]}-{FULL_WIDTH_CHARACTERS[-1]}]")
    translated = sql.build_text_call("TRANSLATE", text, FULL_WIDTH_CHARACTERS, HALF_WIDTH_CHARACTERS)
    half_width = sql.build_case([(has_full_width, translated)], text)
    trimmed = dialect.trim_characters(half_width, WHITESPACE_CHARACTERS)
    if case_sensitive:
        return sql.build_text_call("REPLACE", _build_baseline_nfc(dialect, trimmed), "\xa0", " ")
    lowered = build_lowercase(dialect, sql.build_text_call("REPLACE", trimmed, "İ", "İ".lower()))
    return sql.build_text_call("TRANSLATE", build_nfc(dialect, lowered), "ς\xa0", "σ ")


def build_lowercase(dialect: UnicodeDialect, text: Node) -> Node:
    """Lowercase `text`, which must not contain İ. Σ may become σ or ς. The cheapest branch comes first."""
    tables = build_unicode_tables()
    value = exp.var("mixed_case")
    ascii_lowered = sql.build_text_call("TRANSLATE", value, string.ascii_uppercase, string.ascii_lowercase)
    has_unstable_case = dialect.match_pattern(value, tables.unstable_case_pattern)
    branches = [
        (sql.build_not(dialect.match_pattern(value, tables.uppercase_pattern)), value),
        (sql.build_not(has_unstable_case), dialect.lowercase_baseline(value)),
        (sql.build_not(dialect.match_pattern(value, tables.non_ascii_uppercase_pattern)), ascii_lowered),
    ]
    lowered = sql.build_text_call("TRANSLATE", value, tables.uppercase, tables.lowercase)
    return dialect.bind_variable(value.name, text, sql.build_case(branches, lowered))


def build_nfc(dialect: UnicodeDialect, text: Node) -> Node:
    """Convert the lowercased `text` to NFC, by the algorithm in section 3.11 of the Unicode Standard."""
    tables = build_unicode_tables()
    value = exp.var("lowered")
    prefix = exp.var("prefix")
    character = exp.var("codepoint")
    steps = [  # each with a pattern of the characters that it may affect
        (_build_decomposition_step(prefix, character), "[^ -~]"),
        (_build_ordering_step(dialect, prefix, character), tables.normalization_pattern),
        (_build_composition_step(dialect, prefix, character), tables.normalization_pattern),
    ]
    appended = sql.build_call("CONCAT", prefix, character)
    normalized: Node = value
    for step, pattern in steps:
        guarded = sql.build_case([(dialect.match_pattern(character, pattern), step)], appended)
        normalized = dialect.reduce_characters(normalized, guarded)
    has_non_baseline = dialect.match_pattern(value, tables.non_baseline_pattern)
    length = sql.build_call("LENGTH", value)
    branches = [
        (sql.build_not(dialect.match_pattern(value, tables.normalization_pattern)), value),
        (sql.build_not(has_non_baseline), dialect.normalize_baseline(value)),
        (sql.build_binary(exp.GT, length, sql.build_integer(MAX_NORMALIZED_LENGTH)), value),
        (dialect.match_pattern(value, tables.unstable_normalization_pattern), normalized),
    ]
    result = sql.build_case(branches, dialect.normalize_baseline(value))
    return dialect.bind_variable(value.name, text, result)


def _build_baseline_nfc(dialect: UnicodeDialect, text: Node) -> Node:
    """Convert `text`, in any letter case, to NFC if it has only baseline characters."""
    value = exp.var("trimmed")
    has_non_baseline = dialect.match_pattern(value, build_unicode_tables().non_baseline_pattern)
    result = sql.build_case([(has_non_baseline, value)], dialect.normalize_baseline(value))
    return dialect.bind_variable(value.name, text, result)


def _build_decomposition_step(prefix: Node, character: Node) -> Node:
    decomposition = _look_up_key(build_unicode_tables().decompositions, character)
    return sql.build_call("CONCAT", prefix, sql.build_call("COALESCE", decomposition, character))


def _build_ordering_step(dialect: UnicodeDialect, prefix: Node, character: Node) -> Node:
    """Insert `character` before the trailing marks of a higher combining class."""
    head = exp.var("head")
    inserted = sql.build_call("CONCAT", head, character, _remove_prefix(prefix, head))
    trimmed = _trim_marks(dialect, prefix, character, reversed(build_unicode_tables().combining_classes))
    return dialect.bind_variable(head.name, trimmed, inserted)


def _build_composition_step(dialect: UnicodeDialect, prefix: Node, character: Node) -> Node:
    """Compose `character` with the last starter, if only marks of a lower combining class are between them."""
    tables = build_unicode_tables()
    head = exp.var("head")
    composite = exp.var("composite")
    pair = sql.build_call("CONCAT", sql.build_call("RIGHT", head, sql.build_integer(1)), character)
    hangul = (dialect.match_pattern(pair, HANGUL_PAIR), dialect.normalize_baseline(pair))
    composition = sql.build_case([hangul], _look_up_key(tables.compositions, pair))
    starter_index = sql.build_binary(exp.Sub, sql.build_call("LENGTH", head), sql.build_integer(1))
    before_starter = sql.build_call("LEFT", head, starter_index)
    composed = sql.build_call("CONCAT", before_starter, composite, _remove_prefix(prefix, head))
    appended = sql.build_call("CONCAT", prefix, character)
    result = sql.build_case([(sql.build_is_null(composite), appended)], composed)
    trimmed = _trim_marks(dialect, prefix, character, tables.combining_classes)
    body = dialect.bind_variable(composite.name, composition, result)
    return dialect.bind_variable(head.name, trimmed, body)


def _trim_marks(dialect: UnicodeDialect, text: Node, mark: Node, combining_classes: Iterable[str]) -> Node:
    """Remove from the end of `text` the marks of the classes listed before that of `mark`; none for a starter."""
    all_marks = sql.build_string(KEY_MARKER.join(combining_classes) + VALUE_MARKER)
    preceding = sql.build_call("SPLIT_PART", all_marks, mark, sql.build_integer(1))
    complete_classes = f"^([^{VALUE_MARKER}]*{KEY_MARKER})[^{KEY_MARKER}{VALUE_MARKER}]*$"
    marks = sql.build_text_call("COALESCE", dialect.extract_group(preceding, complete_classes, 1), "")
    return exp.Trim(this=text, expression=marks, position="TRAILING")


def _remove_prefix(text: Node, prefix: Node) -> Node:
    start = sql.build_binary(exp.Add, sql.build_call("LENGTH", prefix), sql.build_integer(1))
    return sql.build_call("SUBSTR", text, start)


def _look_up_key(table: str, key: Node) -> Node:
    """Return the value of `key` in a table from `_encode_table`, or null."""
    delimiter = sql.build_call("CONCAT", sql.build_string(KEY_MARKER), key, sql.build_string(VALUE_MARKER))
    remainder = sql.build_call("SPLIT_PART", sql.build_string(table), delimiter, sql.build_integer(2))
    return sql.build_text_call(
        "NULLIF",
        sql.build_call("SPLIT_PART", remainder, sql.build_string(KEY_MARKER), sql.build_integer(1)),
        "",
    )


def _encode_table(mapping: Mapping[str, str]) -> str:
    return "".join(f"{KEY_MARKER}{key}{VALUE_MARKER}{value}" for key, value in mapping.items())


@cache
def build_unicode_tables() -> UnicodeTables:
    characters = list(filter(str.isprintable, map(chr, range(CODE_POINT_LIMIT))))
    characters += "\u2000\u2001"  # the only unprintable characters with a canonical decomposition
    baseline = list(filter(is_baseline_character, map(chr, range(0x10000))))
    uppercase = [char for char in characters if char.lower() != char and char != "İ"]
    decompositions = {
        char: decomposed
        for char in filter(unicodedata.decomposition, characters)
        if char.lower() == char and (decomposed := unicodedata.normalize("NFD", char)) != char
        if not "\uac00" <= char <= "\ud7a3"  # Hangul syllables would only be recomposed
    }
    excluded = [char for char in decompositions if not unicodedata.is_normalized("NFC", char)]
    compositions = {_get_canonical_pair(char): char for char in sorted(decompositions.keys() - excluded)}
    marks = sorted(filter(unicodedata.combining, characters), key=unicodedata.combining)
    jamo = map(chr, range(0x1161, 0x11C3))
    second_characters = [pair[1] for pair in compositions]
    composable = [char for char, parts in decompositions.items() if parts[0] in second_characters]
    # NFC leaves any other assigned character unchanged, as does an older engine in which it is unassigned.
    affected = {*marks, *uppercase, *decompositions, *"".join(compositions)}
    inert = (char for char in characters if char not in affected)
    return UnicodeTables(
        uppercase="".join(uppercase),
        lowercase="".join(map(str.lower, uppercase)),
        uppercase_pattern=f"[{_format_ranges(uppercase)}]",
        non_ascii_uppercase_pattern=f"[{_format_ranges(char for char in uppercase if not char.isascii())}]",
        unstable_case_pattern=f"[^{_format_ranges(filter(_has_stable_case, baseline))}]",
        normalization_pattern=f"[{_format_ranges([*marks, *excluded, *jamo, *second_characters, *composable])}]",
        non_baseline_pattern=f"[^{_format_ranges(baseline)}]",
        unstable_normalization_pattern=f"[^{_format_ranges([*baseline, *inert])}]",
        decompositions=_encode_table(decompositions),
        compositions=_encode_table(compositions),
        combining_classes=tuple("".join(group) for _, group in groupby(marks, unicodedata.combining)),
    )


def _get_canonical_pair(composite: str) -> str:
    return "".join(chr(int(code, 16)) for code in unicodedata.decomposition(composite).split())


def _has_stable_case(character: str) -> bool:
    """Return whether a baseline character is in a baseline case pair, or can never gain a lowercase form."""
    lowered = character.lower()
    if lowered != character:
        return len(lowered) == 1 and is_baseline_character(lowered) and lowered.upper() == character
    return character.isascii() or unicodedata.category(character).startswith(("Ll", "M", "Nd", "P", "Z"))


def _format_ranges(characters: Iterable[str]) -> str:
    """Return the body of a regular expression's character class that matches exactly `characters`."""
    ranges = []
    for _, group in groupby(enumerate(sorted(set(characters))), lambda item: ord(item[1]) - item[0]):
        run = [character for _, character in group]
        ranges.append(re.escape(run[0]) if len(run) == 1 else f"{re.escape(run[0])}-{re.escape(run[-1])}")
    return "".join(ranges)
