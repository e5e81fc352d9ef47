"""Partition selection across sites."""

import collections
import datetime
import re

import numpy as np
import pytest

import veilsum
from tests.data.helpers import ID_COLUMN, UNIT_ID
from veilsum.aggregates import prefix_selection
from veilsum.aggregates.prefix_selection import MAX_CANDIDATES, PrefixCounts
from veilsum.aggregates.privacy_units import PartitionSelection
from veilsum.config.schema import DataSource, SourceColumn
from veilsum.data.loader import load_dataset
from veilsum.plan import EvaluationContext
from veilsum.sql.expressions import Expr


@pytest.mark.parametrize(
    ("value_type", "keys"),
    [
        ("text", ["j45.0", "糖尿病", "x" * 30]),
        ("number", [-1.5, 7.0, 1e300]),
        ("date", [datetime.date(2020, 2, 29)]),
    ],
)
def test_keys_survive_their_encoding_as_parameters(value_type, keys):
    padding = prefix_selection.PLACEHOLDER_KEYS[value_type]
    assert prefix_selection.unpack_keys(prefix_selection.pack_keys(keys, len(keys) + 1), value_type) == (
        *keys,
        padding,
    )
    assert len(prefix_selection.unpack_keys(np.resize([np.nan, -1, np.inf, 1e300], 20), value_type)) == 4


@pytest.mark.parametrize("length", [-1, 0, 1, 1.5, 2, 99, np.nan])
def test_one_person_stays_within_the_sensitivity_for_any_candidates(length):
    keys = PartitionSelection(
        value=Expr("column", "text", value="code"),
        delta=0,
        max_keys=9,
        max_contribution=10,
        privacy_unit_id=UNIT_ID,
        max_groups=3,
    )
    aggregate = PrefixCounts(keys)
    source = DataSource(None, (ID_COLUMN, SourceColumn("code", "text", "code")))
    table = load_dataset(source, {"id": [1] * 5, "code": ["aa", "ab", "ac", "ad", "ae"]})
    hashes = [prefix_selection.hash_prefix(prefix) for prefix in (b"", b"a", b"aa", b"ab")]
    sums = aggregate.compute_sums(
        table, np.array([length, *np.resize(hashes, MAX_CANDIDATES)]), EvaluationContext()
    )
    assert sums.min() == 0
    assert sums.sum() <= aggregate.l1_sensitivity == 30
    assert sums @ sums <= aggregate.l2_sensitivity_squared == 900


def test_values_well_above_the_stated_threshold_are_found_and_rare_ones_are_not():
    counts = {"J45": 400, "J45.9": 400, "E11": 3000, "I10": 400} | {f"R{index}": 1 for index in range(300)}
    codes = list(collections.Counter(counts).elements())
    config = {
        "name": "codes",
        "unit": "row",
        "budget": {"epsilon": 1, "delta": 1e-6},
        "trust": {"sites_per_person": 1},
        "columns": {"code": {"type": "text"}},
        "sites": {"a": {}, "b": {}, "c": {}},
    }
    data = {name: {"code": codes[index::3]} for index, name in enumerate("abc")}
    result = veilsum.Study.from_dict(config, data=data, directory=None).count(
        by="code", epsilon=1, delta=1e-6
    )
    assert 50 < int(re.search(r"about (\d+) people", result.notes[-1])[1]) < 100
    found = {row["code"].upper(): row["count"] for row in result.rows if row["count"] > 100}
    assert found == pytest.approx({code: count for code, count in counts.items() if count > 1}, abs=60)
    assert len(result.rows) < 8
