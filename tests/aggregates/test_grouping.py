"""The index of a row's group, for values, bins and dates."""

import datetime
import math
import sys

import numpy as np
import pytest

from tests.aggregates import oracle
from tests.aggregates.strategies import D_COLUMN, DAY, T_COLUMN, X_COLUMN, D, T, X
from veilsum.aggregates.grouping import Grouping
from veilsum.config.schema import DataSource
from veilsum.data.loader import load_dataset
from veilsum.sql.compiler import DATE_PERIODS
from veilsum.sql.expressions import Expr

FULL_WIDTH_OFFSET = 0xFEE0


def fetch_group_indices(grouping, column, cells):
    table = load_dataset(DataSource(None, (column,)), {column.name: cells})
    return table.fetch_matrix([grouping])[:, 0].tolist()


@pytest.mark.parametrize("period", DATE_PERIODS)
def test_dates_are_truncated_to_period_start(period):
    days = [DAY + datetime.timedelta(offset) for offset in range(-10, 400)]
    period_starts = sorted({oracle.truncate_date(day, period) for day in days})
    grouping = Grouping(Expr("truncate", "date", (D,), period), tuple(period_starts))
    cells = [*days, None]
    expected = [oracle.compute_group_index(grouping, {"d": cell}) for cell in cells]
    assert fetch_group_indices(grouping, D_COLUMN, cells) == expected


@pytest.mark.parametrize("bin_count", [256, 257, 512, 513, 5000])
def test_many_bins_match_oracle_at_every_edge(bin_count):
    edges = np.cumsum(np.random.default_rng(0).random(bin_count + 1))
    cells = [*edges, *np.nextafter(edges, -1), math.inf, None]
    grouping = Grouping(X, edges=tuple(edges.tolist()))
    expected = [oracle.compute_group_index(grouping, {"x": cell}) for cell in cells]
    assert fetch_group_indices(grouping, X_COLUMN, cells) == expected


def test_engine_normalizes_every_letter_and_space_as_python_does():
    characters = [
        char for char in map(chr, range(sys.maxunicode + 1)) if char.lower() != char or char.isspace()
    ]
    texts = [f"{char}{index}a{char}" for index, char in enumerate(characters)]
    assert fetch_group_indices(Grouping(T, tuple(texts)), T_COLUMN, texts) == list(range(len(texts)))


def test_full_width_characters_match_ascii():
    ascii_texts = [f"{chr(code)}{code}" for code in range(0x21, 0x7F)]
    full_width_texts = [chr(ord(text[0]) + FULL_WIDTH_OFFSET) + text[1:] for text in ascii_texts]
    cases = [(full_width_texts, ascii_texts), (ascii_texts, full_width_texts), (["ｅ\u0301"], ["É"])]
    for cells, declared_values in cases:
        indices = fetch_group_indices(Grouping(T, tuple(declared_values)), T_COLUMN, cells)
        assert indices == list(range(len(cells)))
