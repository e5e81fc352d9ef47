"""Every engine normalizes text under Python's Unicode version, whatever its own version."""

import pkgutil
import random
import re
import sys
import unicodedata

import pytest

from tests.aggregates.columns import make_column_reference, make_source_column
from veilsum.aggregates.grouped import CountBlock, GroupedSums
from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.privacy_units import PartitionSelection
from veilsum.data.duckdb import STABLE_CHARACTERS
from veilsum.sql.builder import build_text_call
from veilsum.sql.expressions import MAX_NORMALIZED_LENGTH, is_baseline_character, normalize_text

pytestmark = pytest.mark.xdist_group("engines")

DIALECT_CLASSES = {
    "postgres": "veilsum.data.engines.postgres:PostgresDialect",
    "spark": "veilsum.data.engines.spark:SparkDialect",
}
TEXT = make_column_reference("t", "text")
CHARACTERS = list(map(chr, range(sys.maxunicode + 1)))
MARKS = list(filter(unicodedata.combining, CHARACTERS))
COMPOSITES = [
    char for char in CHARACTERS if not unicodedata.is_normalized("NFD", char) and not "가" < char < "힣"
]


@pytest.fixture(params=["duckdb", "postgres", "spark"])
def any_engine(request, duckdb_engine, tmp_path):
    if request.param == "duckdb":
        return duckdb_engine
    return type(duckdb_engine)(request.param, request.getfixturevalue(request.param), tmp_path)


def assert_normalized_as_in_python(engine, texts, header="t"):
    cells = [f"{text}:{index}" for index, text in enumerate(texts)]
    table = engine.load_table({header: cells}, (make_source_column("t", "text", header),))
    keys, _ = table.count_units_by_key(
        PartitionSelection(TEXT, delta=0.0, max_keys=len(cells), max_contribution=1)
    )
    assert sorted(map(ascii, set(keys) ^ set(map(normalize_text, cells))))[:10] == []


def test_every_case_mapping_and_space(any_engine):
    changed = [char for char in CHARACTERS if char.lower() != char or char.isspace()]
    assert_normalized_as_in_python(any_engine, [f"{char}A{char}" for char in changed])


def test_every_decomposition_and_combining_class(any_engine):
    decomposed = [unicodedata.normalize("NFD", char) for char in COMPOSITES]
    texts = [*COMPOSITES, *decomposed, *(f"a\u0345{mark}\u0334" for mark in MARKS)]
    # U+1ACF is not a baseline character, so the text that contains it is normalized with Python's tables.
    both_forms = zip(COMPOSITES, decomposed, strict=True)
    texts += [f"{composite}{parts}\u1acf" for composite, parts in both_forms]
    assert_normalized_as_in_python(any_engine, texts)


def test_random_sequences(any_engine):
    alphabet = (
        "aAeΣİ= \n'\\é\u0301\u0323\u0302\u0344\u0338\u1acf\u0897\u1dca\u1100\u1161\u11a7\u11a8가각\u0f73"
    )
    alphabet += "\U00016d63\U00016d67\U00016d68\U0001611e\U00016121\U000113c2\U000113c5\U00010d50\U000e0fff😀"
    if any_engine.name != "postgres":  # whose text cannot contain NUL
        alphabet += "\0"
    generator = random.Random(0)
    texts = ["".join(generator.choices(alphabet, k=generator.randint(1, 7))) for _ in range(500)]
    texts += ["\u1acf" + "e\u0301" * (MAX_NORMALIZED_LENGTH // 2), "e\u0301" * MAX_NORMALIZED_LENGTH]
    assert_normalized_as_in_python(any_engine, texts)


def test_categories_recode_keys_and_missing_codes(any_engine):
    categories = ("\U00016ebb", "\U000105c9", "recoded")
    source_column = make_source_column(
        "t", "text", values=categories, recode=(("\ua7cf", "recoded"),), missing=("\ua7d3",)
    )
    cells = ["\U00016ea0", "\U000105d2\u0307", "\ua7ce", "\ua7d2", "other"]
    table = any_engine.load_table({"t": cells}, (source_column,))
    assert table.compute_sums(
        GroupedSums((CountBlock(1, TEXT),), (Grouping(TEXT, categories),))
    ).tolist() == [1, 1, 1, 1]


def test_missing_codes_of_a_number_column(any_engine):
    equivalents = [char for char in CHARACTERS[0x80:0x10000] if normalize_text(f"a{char}a").isascii()]
    cells = [f"\u3000A{char}a" for char in equivalents]
    ascii_codes = make_source_column("n", missing=tuple(map(normalize_text, cells)))
    other_codes = make_source_column("m", missing=("\ua7cf",))
    table = any_engine.load_table(
        {"n": [*cells, "１"], "m": ["\ua7ce"] * len(cells) + ["1"]}, (ascii_codes, other_codes)
    )
    assert table.compute_sums(
        GroupedSums((CountBlock(1, make_column_reference("n")), CountBlock(1, make_column_reference("m"))))
    ).tolist() == [1, 1]


def test_duckdb_lowercases_only_stable_characters(duckdb_engine):
    stable = re.findall(f"[{STABLE_CHARACTERS}]", "".join(CHARACTERS))
    assert all(is_baseline_character(char) and is_baseline_character(char.lower()) for char in stable)
    assert_normalized_as_in_python(duckdb_engine, [f" {char}É{char}" for char in stable])


@pytest.mark.parametrize("any_engine", DIALECT_CLASSES, indirect=True)
def test_engine_with_a_newer_unicode_version(any_engine, monkeypatch):
    """The engine's own functions are made to map U+E0FFF, which is unassigned in Python."""

    def add_mapping(method):
        return lambda self, text: build_text_call("REPLACE", method(self, text), "\U000e0fff", "x")

    dialect_class = pkgutil.resolve_name(DIALECT_CLASSES[any_engine.name])
    for name in ("lowercase_baseline", "normalize_baseline"):
        monkeypatch.setattr(dialect_class, name, add_mapping(getattr(dialect_class, name)))
    texts = ["\U000e0fff", "É\U000e0fff", "E\u0301\U000e0fff"]
    # A distinct header, because a column's SQL is cached by its declaration.
    assert_normalized_as_in_python(any_engine, texts, header="patched")
