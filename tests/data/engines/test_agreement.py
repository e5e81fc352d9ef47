"""PostgreSQL and Spark compute exactly the same integers as DuckDB and a Python oracle."""

import datetime
import functools
import itertools
import math
import typing
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings

from tests.aggregates import oracle
from tests.aggregates.columns import make_column_reference, make_source_column
from tests.aggregates.strategies import BASIC_OPERATORS, EVERY_OPERATOR, FILLERS, any_grouped_sums
from tests.data.helpers import ID_COLUMN, UNIT_ID
from veilsum.aggregates.base import QUANTIZATION_LEVELS
from veilsum.aggregates.contribution_bounds import RowBound, SumBound
from veilsum.aggregates.grouped import BernsteinBlock, CountBlock, GroupedSums, SumBlock
from veilsum.aggregates.grouping import Grid, Grouping
from veilsum.aggregates.privacy_units import ContributionHistogram, DistinctUnitCount, PartitionSelection
from veilsum.sql import compiler
from veilsum.sql.expressions import Expr, Operator, build_literal

pytestmark = pytest.mark.xdist_group("engines")

DAY = datetime.date(2020, 2, 29)
MAGNITUDES = [
    0.0,
    1.0,
    0.1,
    2.5,
    5e-324,
    2.0**-1022,
    1e-200,
    1e-160,
    1e154,
    1e200,
    2.0**1023,
    1.7976931348623157e308,
]
NUMBERS = [*(sign * magnitude for magnitude in [*MAGNITUDES, math.inf] for sign in (1, -1)), math.nan, None]
CATEGORIES = ("a", "it's", 'a\\"; --', "\\", "%s {x} ${env:HOME}", "乳腺", "İ", "οδος", "é")
TEXTS = [*CATEGORIES, " A ", "IT'S", "\u3000乳腺\n", "ΟΔΟΣ", "É", "ＩＴ＇ｓ", "＼", "other", "", "NA", None]
DATES = [DAY, datetime.date(1, 1, 1), datetime.date(9999, 12, 31), datetime.date(1582, 10, 10), None]
PAIRS = list(itertools.product(NUMBERS, NUMBERS))
IDS = [f"{name}{index}" for index in range(20) for name in ("p", " p", " Q", "张", "")][:79]


def repeat_cells(cells, count=None):
    return list(itertools.islice(itertools.cycle(cells), count or len(PAIRS)))


CELLS = {
    "x": [x for x, _ in PAIRS],
    "y": [y for _, y in PAIRS],
    "t": repeat_cells([*TEXTS, "a"]),
    "b": repeat_cells([True, False, None]),
    "d": repeat_cells(DATES),
}
VALUE_TYPES = {"x": "number", "y": "number", "t": "text", "b": "bool", "d": "date"}
HEADERS = {"x": "X \"1\" `2` '3'", "y": "y.z\\ {0} %s", "t": "分型", "b": "select", "d": " D "}
COLUMNS = tuple(make_source_column(name, kind, HEADERS[name]) for name, kind in VALUE_TYPES.items())
X, Y, T, B, D = (make_column_reference(*pair) for pair in VALUE_TYPES.items())
ROWS = [dict(zip(CELLS, cells, strict=True)) for cells in zip(*CELLS.values(), strict=True)]
ROWS = [row | {"t": None if row["t"] in ("", "NA") else row["t"]} for row in ROWS]
CELLS_BY_HEADER = {HEADERS[name]: cells for name, cells in CELLS.items()}
BLOCKS = (
    CountBlock(QUANTIZATION_LEVELS),
    CountBlock(3, T),
    SumBlock(X, -100, 0.3, QUANTIZATION_LEVELS / 100),
    SumBlock(Y, -1e300, 1e300, QUANTIZATION_LEVELS / 1e300),
    BernsteinBlock(X, -0.3, 2.5, QUANTIZATION_LEVELS / 2.8, counts_nulls=True, has_squares=True),
    BernsteinBlock(Y, 0, 1e-200, QUANTIZATION_LEVELS / 1e-200),
)


def load_in_both_engines(engine, duckdb_engine, extra_cells, source_columns):
    return [
        harness.load_table(CELLS_BY_HEADER | extra_cells, (*COLUMNS, *source_columns))
        for harness in (engine, duckdb_engine)
    ]


@pytest.fixture(scope="module")
def tables(engine, duckdb_engine):
    """Return the same rows loaded in the remote engine and in DuckDB."""
    return load_in_both_engines(engine, duckdb_engine, {"id": repeat_cells(IDS)}, [ID_COLUMN])


def count_mismatches(value, expected):
    """Return a count of the rows in which `value` and `expected` differ, where null equals null."""
    null_tests = (Expr("is_null", "bool", (operand,)) for operand in (value, expected))
    is_different = Expr(
        "coalesce", "bool", (Expr("<>", "bool", (value, expected)), Expr("<>", "bool", (*null_tests,)))
    )
    return CountBlock(
        1, Expr("case", "number", (is_different, build_literal(1.0), Expr("literal", "number")))
    )


def test_every_operator_matches_oracle_on_edge_case_pairs(engine):
    nested = Expr("/", "number", (Expr("*", "number", (Expr("-", "number", (X, Y)), X)), Y))
    long_sum = functools.reduce(lambda left, right: Expr("+", "number", (left, right)), [X, Y] * 20)
    expressions = [
        # Spark takes seconds to plan each expression, so test_relations.py covers its functions.
        *(BASIC_OPERATORS if engine.name == "spark" else EVERY_OPERATOR),
        nested,
        long_sum,
        *(Expr("truncate", "date", (D,), period) for period in compiler.DATE_PERIODS),
    ]
    # Spark converts a list this long to a hash set.
    expressions.append(Expr("in", "bool", (X,), options=(0.0, *FILLERS["number"][:15])))
    if engine.name != "spark":
        tested_operators = {node.op for expression in expressions for node in expression.walk()}
        assert tested_operators == set(typing.get_args(Operator))
    expected = {
        f"e{index}": [oracle.evaluate_expression(expression, row) for row in ROWS]
        for index, expression in enumerate(expressions)
    }
    source_columns = [
        make_source_column(name, expression.kind)
        for name, expression in zip(expected, expressions, strict=True)
    ]
    table = engine.load_table(CELLS_BY_HEADER | expected, (*COLUMNS, *source_columns))
    checks = [
        count_mismatches(expression, make_column_reference(column.name, column.kind))
        for expression, column in zip(expressions, source_columns, strict=True)
    ]
    *mismatch_counts, control_count = table.compute_sums(GroupedSums((*checks, count_mismatches(X, Y))))
    assert [expression for expression, count in zip(expressions, mismatch_counts, strict=True) if count] == []
    assert control_count == sum(oracle.normalize_cell(x) != oracle.normalize_cell(y) for x, y in PAIRS)


GROUPINGS = {
    "short lists": (
        Grouping(T, (*CATEGORIES, "a\0b")),
        Grouping(B, (False, True)),
        Grouping(D, (*DATES[:-1],)),
    ),
    "long lists": (
        Grouping(T, (*CATEGORIES, "a\0b", *FILLERS["text"])),
        Grouping(D, (DAY, *FILLERS["date"])),
    ),
    "numbers": (Grouping(X, (-0.0, 0.1, 5e-324, math.inf, *FILLERS["number"])), Grid(Y, -1, 2.5, 4)),
    "bins": (Grouping(X, edges=(-math.inf, -1, 0, 0.1, 1e200)), Grouping(Y, edges=tuple(range(-130, 130)))),
}


def assert_row_level_sums_match_oracle(tables, groupings):
    where = Expr("or", "bool", (Expr("<>", "bool", (X, Y)), B))
    aggregate = GroupedSums(BLOCKS, groupings, where)
    expected = oracle.compute_sums(aggregate, ROWS)
    assert [table.compute_sums(aggregate).tolist() for table in tables] == [expected, expected]


@pytest.mark.parametrize("name", ["long lists", "numbers"])
def test_row_level_sums_match_oracle(tables, name):
    assert_row_level_sums_match_oracle(tables, GROUPINGS[name])


@pytest.mark.parametrize("engine", ["postgres"], indirect=True)  # Spark is slow to plan these queries
@pytest.mark.parametrize("name", ["short lists", "bins"])
def test_row_level_sums_match_oracle_for_short_lists_and_bins(tables, name):
    assert_row_level_sums_match_oracle(tables, GROUPINGS[name])


@pytest.mark.parametrize("engine", ["postgres"], indirect=True)  # only its arithmetic is rewritten
@settings(max_examples=25)
@given(any_grouped_sums)
def test_random_aggregates_match_oracle(tables, aggregate):
    assert tables[0].compute_sums(aggregate).tolist() == oracle.compute_sums(aggregate, ROWS)


def test_reusing_a_value_at_each_level_does_not_grow_exponentially(tables):
    expression = functools.reduce(
        lambda inner, _: Expr("least", "number", (Expr("/", "number", (Y, inner)), X)), range(14), X
    )
    aggregate = GroupedSums((CountBlock(1),), where=Expr("<", "bool", (expression, Y)))
    assert tables[0].compute_sums(aggregate).tolist() == oracle.compute_sums(aggregate, ROWS)


BY_TEXT = (Grouping(T, CATEGORIES),)
NOT_FALSE = Expr("coalesce", "bool", (B, build_literal(True)))
UNIT_AGGREGATES = {
    "max_rows": GroupedSums(BLOCKS, BY_TEXT, NOT_FALSE, RowBound(UNIT_ID, 7)),
    "coarse": GroupedSums((CountBlock(5), SumBlock(X, -2, 3, 11)), contribution_bound=RowBound(UNIT_ID, 2)),
    "max_total": GroupedSums(
        (SumBlock(Y, -3, 3, 1000),), BY_TEXT, contribution_bound=SumBound(UNIT_ID, 9000)
    ),
    "distinct units": DistinctUnitCount(
        BY_TEXT, max_contribution=3, privacy_unit_id=UNIT_ID, max_groups=2, where=NOT_FALSE
    ),
    "rows per unit": ContributionHistogram(UNIT_ID, "rows", (9, 10, 19), max_contribution=1),
    "values per unit": ContributionHistogram(UNIT_ID, "values", (8, 9, 10, 15), 1, Y),
    "total per unit": ContributionHistogram(UNIT_ID, "total", (5, 10, 15, 20), 1, X, -2, 3, 2.0**-10),
}


@pytest.mark.parametrize("name", UNIT_AGGREGATES)
def test_unit_level_sums_match_duckdb(tables, name):
    actual, expected = (table.compute_sums(UNIT_AGGREGATES[name]).tolist() for table in tables)
    assert actual == expected
    assert sum(map(bool, expected)) > 1


@pytest.mark.parametrize(
    ("value", "unit_id"), [(T, UNIT_ID), (Y, UNIT_ID), (D, None)], ids=["text", "number", "date"]
)
def test_partition_counts_match_duckdb(tables, value, unit_id):
    aggregate = PartitionSelection(
        value, delta=0.0, max_keys=99, max_contribution=2, privacy_unit_id=unit_id, max_groups=2
    )
    actual, expected = (table.count_units_by_key(aggregate) for table in tables)
    assert list(map(repr, actual[0])) == list(map(repr, expected[0]))
    assert actual[1].tolist() == expected[1].tolist()
    assert len(actual[0]) > 3


def test_sum_bound_with_extreme_ids_and_canceling_values(engine, duckdb_engine):
    cells = {"id": [2**63 - 1, 2**63 - 1, -(2**63), 7, 7, 7], "x": [5.0, -5.0, 1.0, 5.0, 5.0, -1.0]}
    source_columns = (make_source_column("x"), ID_COLUMN)
    aggregate = GroupedSums((SumBlock(X, -5, 5, 1),), contribution_bound=SumBound(UNIT_ID, 6))
    assert [
        harness.load_table(cells, source_columns).compute_sums(aggregate).tolist()
        for harness in (engine, duckdb_engine)
    ] == [[7], [7]]


def make_utc_time(*fields):
    return datetime.datetime(*fields, tzinfo=datetime.UTC)


CONVERSION_CASES = [  # a column, its cells, and their values
    (
        make_source_column("n"),
        ["1.0", " .7\n", "−３", "-Inf", "1e999", "1e-999"],
        [1, 0.7, -3, -math.inf, math.inf, 0],
    ),
    (
        make_source_column("m", missing=(0, "?"), recode=(("<5", 2),)),
        ["0.0", " ? ", "<5", "nan", "TRUE"],
        [None, None, 2, None, 1],
    ),
    (
        make_source_column("f"),
        pa.array([0.1, -0.0, math.nan, -math.inf, 3e38], pa.float32()),
        [0.1, 0, None, -math.inf, 3e38],
    ),
    (make_source_column("i"), [2**63 - 1, -1], [2.0**63, -1]),
    (make_source_column("c"), pa.array([Decimal("0.10"), Decimal(-7)], pa.decimal128(12, 2)), [0.1, -7]),
    (
        make_source_column("k", "text", values=("1", "2.0")),
        pa.array([1, 2, 0], pa.decimal128(12, 2)),
        ["1", "2.0", "0"],
    ),
    (
        make_source_column("r", "text", recode=(("1", "M"), ("", "?"))),
        ["1.0", "F", None, "E\u0301"],
        ["m", "f", "?", "é"],
    ),
    (make_source_column("b", "bool"), ["TRUE", " no", "1.0", "NA"], [True, False, True, None]),
    (make_source_column("z", "bool"), [-0.0, 1.0, math.nan], [False, True, None]),
    (
        make_source_column("d", "date"),
        ["2020-02-29", " 2020/2/29", "2020-02-29T23:30:00-05:00", ""],
        [DAY, DAY, DAY, None],
    ),
    (make_source_column("e", "date", formats=("%d/%m/%Y",)), ["29/02/2020", " 29/2/2020 "], [DAY, DAY]),
    (
        make_source_column("s", "date"),
        [make_utc_time(2020, 2, 29, 23, 30), make_utc_time(1969, 12, 31, 23)],
        [DAY, datetime.date(1969, 12, 31)],
    ),
    (make_source_column("g", "date", missing=(DAY,)), [DAY, DATES[2]], [None, DATES[2]]),
]


def test_every_storage_type_converts_as_in_a_file(engine, duckdb_engine):
    cells, source_columns, checks = {}, [], []
    for column, raw_cells, values in CONVERSION_CASES:
        indices = repeat_cells(range(len(values)), 6)
        expected_column = make_source_column(f"{column.name}2", column.kind)
        values = [float(value) if type(value) is int else value for value in values]
        cells |= {
            column.name: pa.array(raw_cells).take(indices),
            expected_column.name: pa.array(values).take(indices),
        }
        source_columns += [column, expected_column]
        checks.append(
            count_mismatches(
                make_column_reference(column.name, column.kind),
                make_column_reference(expected_column.name, column.kind),
            )
        )
    for harness in (engine, duckdb_engine):
        actual = harness.load_table(cells, tuple(source_columns)).compute_sums(
            GroupedSums((*checks, CountBlock(1)))
        )
        assert actual.tolist() == [0] * len(CONVERSION_CASES) + [6]


def test_case_sensitive_text_keeps_its_case(engine, duckdb_engine):
    categories = ("BB", "Bb", "bb", "\xc9", "\xe9", "Σς", "K V", "\U00010400", "\U00010428")
    spellings = ["Ｂb ", "het", "HET", "E\u0301", "K\xa0V", "NA", None]
    column = make_source_column("g", "text", recode=(("het", "Bb"),), case_sensitive=True)
    value = Expr("column", "text", value="g", case_sensitive=True)
    many_categories = (*categories, *map(str, range(compiler.MAX_INLINE_VALUES)))
    for harness in (engine, duckdb_engine):
        table = harness.load_table({"g": [*categories, *spellings]}, (column,))
        for values in (categories, many_categories):
            counts = table.compute_sums(GroupedSums((CountBlock(1),), (Grouping(value, values),))).tolist()
            assert [*counts[: len(categories)], counts[-1]] == [1, 3, 1, 2, 1, 1, 2, 1, 1, 3]
        keys, _ = table.count_units_by_key(PartitionSelection(value, 1e-6, 100, max_contribution=1))
        assert keys == sorted([*categories, "HET"])


def test_many_lists_share_lookup_tables(engine):
    value = make_column_reference("x", "number")
    lists = [Expr("in", "bool", (value,), options=tuple(range(start, start + 40))) for start in range(70)]
    branches = [
        operand for index, condition in enumerate(lists) for operand in (condition, build_literal(index))
    ]
    first_list = Expr("case", "number", (*branches, build_literal(70)))
    table = engine.load_table({"x": [0.0, 101.0, 102.0, 108.0, 109.0, None]}, (make_source_column("x"),))
    aggregate = GroupedSums((CountBlock(1),), (Grouping(first_list, (0, 62, 63, 69, 70)),))
    assert table.compute_sums(aggregate).tolist() == [1, 1, 1, 1, 2, 0]
