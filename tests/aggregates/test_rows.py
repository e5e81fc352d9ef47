"""Expressions evaluated by the engine and fetched as a matrix, against the Python oracle."""

import typing

import numpy as np
import pytest
from hypothesis import given, settings

from tests.aggregates import oracle
from tests.aggregates.strategies import (
    DAY,
    EVERY_OPERATOR,
    ROWS,
    T,
    X,
    generate_expressions,
    generate_groupings,
)
from veilsum.aggregates.grouping import Grouping
from veilsum.errors import QueryError
from veilsum.sql.expressions import Expr, Operator


def assert_matches_oracle(table, expr):
    expected = [oracle.evaluate_expression(expr, row) for row in ROWS]
    if expr.kind in (
        "text",
        "date",
    ):  # a matrix has only numbers, so compare indices into the expected values
        values = sorted(set(expected) - {None})
        indices = [len(values) if value is None else values.index(value) for value in expected]
        actual = table.fetch_matrix([Grouping(expr, tuple(values)), Expr("is_null", "bool", (expr,))])
        assert actual.tolist() == [[index, index == len(values)] for index in indices]
    else:
        np.testing.assert_array_equal(table.fetch_matrix([expr])[:, 0], np.array(expected, float))


def test_every_operator_matches_oracle_on_every_pair_of_edge_cases(table, scanned_table):
    tested_operators = {node.op for expr in EVERY_OPERATOR for node in expr.walk()}
    assert tested_operators == set(typing.get_args(Operator))
    for expr in EVERY_OPERATOR:
        assert_matches_oracle(table, expr)
        assert_matches_oracle(scanned_table, expr)


@settings(max_examples=100)
@given(generate_expressions("number") | generate_expressions("bool"))
def test_nested_expressions_match_oracle(table, expr):
    assert_matches_oracle(table, expr)


@settings(max_examples=40)
@given(generate_groupings(), generate_expressions("bool", 1))
def test_matrix_has_group_indices_in_row_order(table, grouping, where):
    expected = [[oracle.compute_group_index(grouping, row)] for row in oracle.filter_rows(where, ROWS)]
    assert table.fetch_matrix([grouping], where).tolist() == expected


def test_text_column_is_rejected_as_a_number(table):
    with pytest.raises(QueryError, match="not a number"):
        table.fetch_matrix([T])


@pytest.mark.parametrize(
    "column", [Expr("=", "bool", (T, X)), Expr("in", "bool", (T,), options=(1,)), Grouping(T, (DAY,))]
)
def test_text_is_not_cast_for_a_comparison(table, column):
    with pytest.raises(QueryError, match="Text cannot be mixed"):
        table.fetch_matrix([column])
