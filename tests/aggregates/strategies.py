"""Tables of edge-case values, and Hypothesis strategies for expressions and aggregates over them."""

import datetime
import itertools
import math

import numpy as np
from hypothesis import strategies as st

from tests.aggregates import oracle
from tests.aggregates.columns import make_column_reference, make_source_column
from veilsum.aggregates.base import QUANTIZATION_LEVELS
from veilsum.aggregates.grouped import BernsteinBlock, CountBlock, GroupedSums, SumBlock
from veilsum.aggregates.grouping import Grid, Grouping
from veilsum.config.schema import UNIT_ID_COLUMN
from veilsum.sql import dates, functions
from veilsum.sql.compiler import DATE_PERIODS
from veilsum.sql.expressions import Column, Expr, build_constant, build_literal

DAY = datetime.date(2020, 1, 1)
VALUES = {
    "number": [0.0, -0.0, 1.0, -1.0, 0.1, 2.5, 5.5, 100.0, 1e308, -1e308, 5e-324, math.inf, -math.inf],
    "text": ["a", " A ", "b", "it's", 'a\\"; --', "乳腺", "İ", "ΟΔΟΣ", "οδος", "a\0b"],
    "bool": [True, False],
    "date": [DAY, datetime.date(1, 1, 1), datetime.date(9999, 12, 31)],
}
NULL_CELLS = {"number": [None, math.nan], "text": [None], "bool": [None], "date": [None]}
FILLERS = {  # enough values to need a lookup table
    "number": [float(number) for number in range(200, 240)],
    "text": [f"t{index}" for index in range(40)],
    "bool": [True] * 40,
    "date": [DAY + datetime.timedelta(days) for days in range(1, 41)],
}
COLUMN_TYPES = {"x": "number", "y": "number", "t": "text", "b": "bool", "d": "date"}
CELLS = {name: [*VALUES[value_type], *NULL_CELLS[value_type]] for name, value_type in COLUMN_TYPES.items()}
COLUMNS = tuple(make_source_column(name, value_type) for name, value_type in COLUMN_TYPES.items())
X_COLUMN, _, T_COLUMN, _, D_COLUMN = COLUMNS
X, Y, T, B, D = (make_column_reference(name, value_type) for name, value_type in COLUMN_TYPES.items())

UNIT_ID = make_column_reference(UNIT_ID_COLUMN, "text")
ID_COLUMN = make_source_column(UNIT_ID_COLUMN, "text", "id", is_unit_id=True)

# Every pair of the 15 cells of x and y.
ROWS = [
    {name: cells[(index // 15 if name == "y" else index) % len(cells)] for name, cells in CELLS.items()}
    for index in range(225)
]

_X_BELOW_Y = Expr("<", "bool", (X, Y))
BASIC_OPERATORS = [
    X,
    build_literal(0.1),
    *(Expr(op, "number", (X, Y)) for op in "+-*/"),
    *(Expr(op, "bool", (X, Y)) for op in ("=", "<>", "<", "<=", ">", ">=")),
    *(Expr(op, "number", (X, Y, build_literal(1.0))) for op in ("least", "greatest", "coalesce")),
    *(Expr(op, "bool", (B, _X_BELOW_Y, Expr("=", "bool", (T, build_literal("A"))))) for op in ("and", "or")),
    *(Expr("in", "bool", (X,), options=options) for options in [(), (0, 1), (0, *FILLERS["number"])]),
    Expr("declared", "number", (X,), options=(1, math.inf)),
    Expr("is_null", "bool", (Expr("*", "number", (X, Y)),)),
    Expr("not", "bool", (B,)),
    Expr("abs", "number", (X,)),
    *(Expr("=", "bool", (Expr("truncate", "date", (D,), period), D)) for period in DATE_PERIODS),
    Expr("number", "number", (B,)),
    Expr("case", "number", (B, X, _X_BELOW_Y, Y, Expr("literal", "number"))),
]


def _build_edge_case_column(values, default):
    """Return a column that has each of `values` for one pair of x and y, and `default` in the other rows."""
    keys = [0.0, 1.0, -1.0, 0.1, 2.5, math.inf]
    pairs = list(itertools.product(keys, keys))[: len(values)]
    branches = []
    for (x, y), value in zip(pairs, values, strict=True):
        equalities = (Expr("=", "bool", (X, build_literal(x))), Expr("=", "bool", (Y, build_literal(y))))
        branches += [Expr("and", "bool", equalities), build_literal(value)]
    return Column("", Expr("case", default.kind, (*branches, default)))


def _build_function_expressions():
    """Return calls of the functions of numbers, text and dates, on the cells and on the limits of their domains."""
    magnitudes = [0.5, math.nextafter(0.5, 0), 1.5, 700.0, 710.0, 2.0**52 - 0.5, 2.0**52 + 1, 2.0**63]
    number = _build_edge_case_column([sign * value for value in magnitudes for sign in (1, -1)], X)
    numeric_texts = [
        "-1.5",
        ".5",
        "-7.",
        "-",
        ".",
        "-.",
        "1-",
        "1.2.3",
        "1e999",
        "nan",
        "٣",
        "9" * 40,
        "9" * 400,
    ]
    text = _build_edge_case_column([*numeric_texts, "", "a b a", "a\nb", "a\u3000b", "5%_+", "😀a"], T)
    date = _build_edge_case_column([datetime.date(2021, 1, 3), datetime.date(2024, 1, 31)], D)
    x, y = Column("x", X), Column("y", Y)
    texts = [
        functions.build_substring(text, build_constant(2)),
        functions.build_substring(text, build_constant(1), build_constant(2)),
        functions.build_substring(text, build_constant(2**29), build_constant(2**30)),
        *(functions.build_right(text, build_constant(length)) for length in (2, 2**31 - 1)),
        *(
            functions.build_split_part(text, build_constant("a"), build_constant(n))
            for n in (1, 2, 2**31 - 1)
        ),
        functions.build_replace(text, build_constant("a"), build_constant("")),
        functions.build_replace(text, build_constant("\\"), build_constant("'")),
        functions.build_concatenation([text, Column("t", T)], skips_nulls=True),
    ]
    columns = [
        *(functions.build_rounding(op, number) for op in ("floor", "round", "round_towards_zero")),
        *(functions.build_monotonic(op, number) for op in ("ln", "exp", "sqrt")),
        *(functions.build_power(*operands) for operands in [(x, y), (number, y), (y, number)]),
        *(functions.build_like(text, build_constant(pattern)) for pattern in ("", "a_b", "_", "%\\%", "%+")),
        functions.build_like(text, build_constant("%!%!_%"), escape="!"),
        *(functions.build_position(text, build_constant(fragment)) for fragment in ("", "a", "'")),
        functions.build_length(text),
        functions.build_number_cast(text),
        # The brackets distinguish empty text from null when the expected values are loaded as a column.
        *(
            functions.build_concatenation(
                [build_constant("["), result, build_constant("]")], skips_nulls=False
            )
            for result in texts
        ),
        *(dates.build_field(field, date) for field in ("year", "quarter", "month", "week", "day", "doy")),
        dates.build_day_number(date),
        *(dates.build_shifted_date(date, x, period) for period in ("day", "month")),
    ]
    return [column.value for column in columns]


EVERY_OPERATOR = [*BASIC_OPERATORS, *_build_function_expressions()]
_OPERATORS_BY_TYPE = {
    "number": [*"+-*/", "abs", "least", "greatest", "number"],
    "bool": ["not", "and", "or", "<", "=", "in"],
}


def _generate_person_rows():
    """Return the shuffled rows of four people, whose ids take each path through the hash function."""
    row_counts = {"7": 1, "-3": 3, "Ann": 9, "9" * 19: 40}
    rng = np.random.default_rng(0)
    rows = []
    for unit_id in rng.permutation(np.repeat(list(row_counts), list(row_counts.values()))).tolist():
        row = {name: cells[rng.integers(len(cells))] for name, cells in CELLS.items()}
        row[UNIT_ID_COLUMN] = " Ann" if unit_id == "Ann" and row["b"] else unit_id
        rows.append(row)
    return rows


PERSON_ROWS = _generate_person_rows()
ROWS_BY_UNIT = oracle.group_rows_by_unit(UNIT_ID, None, PERSON_ROWS)


def to_frame(rows):
    """Return `rows` as lists by column name."""
    return {name: [row[name] for row in rows] for name in COLUMN_TYPES}


def to_person_frame(rows):
    return to_frame(rows) | {"id": [row[UNIT_ID_COLUMN] for row in rows]}


@st.composite
def generate_options(draw, value_type):
    """Draw a list of values that is either short enough to inline or long enough for a lookup table."""
    values = draw(st.lists(st.sampled_from(VALUES[value_type]), max_size=4))
    return (*values, *draw(st.sampled_from([[], FILLERS[value_type]])))


@st.composite
def generate_expressions(draw, value_type, depth=3):
    def draw_operands(*operand_types):
        return tuple(draw(generate_expressions(operand_type, depth - 1)) for operand_type in operand_types)

    operators = ["declared", "coalesce", "case", *_OPERATORS_BY_TYPE.get(value_type, [])] if depth else []
    op = draw(st.sampled_from(["column", *operators, "column", "literal"]))
    if op == "column":
        names = [name for name, column_type in COLUMN_TYPES.items() if column_type == value_type]
        return make_column_reference(draw(st.sampled_from(names)), value_type)
    if op == "literal":
        return Expr(op, value_type, value=draw(st.sampled_from([*VALUES[value_type], None])))
    compared_type = draw(st.sampled_from(["number", "date"] if op == "<" else list(VALUES)))
    if op in ("declared", "in"):
        member_type = value_type if op == "declared" else compared_type
        return Expr(op, value_type, draw_operands(member_type), options=draw(generate_options(member_type)))
    signatures = {
        "abs": [value_type],
        "not": [value_type],
        "number": ["bool"],
        "case": ["bool", value_type, value_type],
        "<": [compared_type, compared_type],
        "=": [compared_type, compared_type],
    }
    return Expr(op, value_type, draw_operands(*signatures.get(op, [value_type, value_type])))


@st.composite
def generate_groupings(draw):
    value_type = draw(st.sampled_from(list(VALUES)))
    value = draw(generate_expressions(value_type, 1))
    if value_type == "number" and draw(st.booleans()):
        edges = draw(st.sets(st.sampled_from(VALUES[value_type]), min_size=2))
        return Grouping(value, edges=tuple(sorted(edges)))
    return Grouping(value, value.options if value.op == "declared" else draw(generate_options(value_type)))


@st.composite
def generate_blocks(draw):
    low, high = draw(st.sampled_from([(0, 100), (-100, 0), (5, 6), (-0.3, 2.5), (-1e300, 1e300)]))
    value = draw(generate_expressions("number", 1))
    scale_factor = draw(st.sampled_from([QUANTIZATION_LEVELS, 7, 1])) / (high - low)
    count_blocks = [CountBlock(QUANTIZATION_LEVELS), CountBlock(3, draw(generate_expressions("text", 1)))]
    bernstein_blocks = [
        BernsteinBlock(value, low, high, scale_factor, counts_nulls, has_squares)
        for counts_nulls in (False, True)
        for has_squares in (False, True)
    ]
    return draw(st.sampled_from([SumBlock(value, low, high, scale_factor), *bernstein_blocks, *count_blocks]))


@st.composite
def generate_grids(draw):
    low, high, scale_factor = draw(
        st.sampled_from([(0, 100, 0.1), (-1, 2.5, 3), (5, 6, 0.5), (-1e300, 1e300, 1e-300)])
    )
    return Grid(draw(generate_expressions("number", 1)), low, high, scale_factor)


any_rows = st.lists(
    st.fixed_dictionaries({name: st.sampled_from(cells) for name, cells in CELLS.items()}), max_size=8
)
any_grouped_sums = st.builds(
    GroupedSums,
    st.lists(generate_blocks(), min_size=1, max_size=3).map(tuple),
    st.lists(generate_groupings() | generate_grids(), max_size=2).map(tuple),
    st.none() | generate_expressions("bool", 2),
)
any_where = st.none() | generate_expressions("bool", 1)
any_limit = st.sampled_from([1, 2, 5, 100])
