"""SQL that bounds one privacy unit's contribution, by scaling it down or by sampling its keys or rows.

Claim: every window and GROUP BY here is partitioned by privacy unit, so a unit's contribution depends only on its own
rows and id. A unit keeps at most the stated number of keys or rows, and keeps the same ones in every engine. No bound
depends on the hash functions: their uniformity affects only bias.
"""

from collections.abc import Sequence
from typing import ClassVar

import msgspec
from sqlglot import exp

from veilsum.aggregates import base
from veilsum.errors import QueryError
from veilsum.sql import builder as sql
from veilsum.sql.builder import LOOKUP_KEY, LOOKUP_VALUE, Node, SelectBuilder
from veilsum.sql.compiler import Dialect
from veilsum.sql.expressions import Expr, ValueType

MAX_UNIT_CONTRIBUTION = 2**50

HASH_PRIME = 2**31 - 1
HASH_OFFSET = 663_608_943  # any large number for which (HASH_PRIME + HASH_OFFSET)² fits in 64 bits
MAX_KEY_CODES = base.MAX_TABLE_ROWS  # a table has no more distinct keys than rows
MAX_STREAMED_LAG = 1000  # the largest LAG offset that DuckDB evaluates without materializing all rows
MAX_ID_DIGITS = 18  # an integer of this many digits fits in 64 bits

# The names of intermediate columns that other modules provide or read.
UNIT_ID_NAME = "unit_id"
KEY_CODE_NAME = "code"
KEY_HASH_NAME = "key_hash"
POSITION_NAME = "position"

UNIT_ID = sql.build_column(UNIT_ID_NAME)
KEY_CODE = sql.build_column(KEY_CODE_NAME)
_PRIORITY_NAME = "key_priority"
_PRIORITY = sql.build_column(_PRIORITY_NAME)


class RowBound(msgspec.Struct, frozen=True):
    """A bound on a privacy unit's rows.

    In sums, the elements of a unit with more than `max_rows` rows are multiplied by max_rows / row count and rounded
    towards zero. All of its rows may be in one element, so this multiplies the L2 sensitivity by `max_rows` too, not
    by its square root. Models sample `max_rows` of the unit's rows instead.
    """

    tag: ClassVar[str] = "row_bound"

    privacy_unit_id: Expr
    max_rows: int


class SumBound(msgspec.Struct, frozen=True):
    """A bound on a privacy unit's L1 norm in a single `SumBlock`, in quantization steps.

    The elements of a unit whose norm exceeds `max_total` are scaled down to it and rounded towards zero.
    """

    tag: ClassVar[str] = "sum_bound"

    privacy_unit_id: Expr
    max_total: int


def check_unit_contribution(max_contribution: int) -> None:
    """Raise `QueryError` if `max_contribution` is too large for the scaling functions' claims to hold."""
    if not 0 <= max_contribution <= MAX_UNIT_CONTRIBUTION:
        raise QueryError(
            f"A person may add at most {MAX_UNIT_CONTRIBUTION} quantization steps to a sum, not "
            f"{max_contribution}. Lower max_rows or max_total."
        )


def build_has_id_condition(privacy_unit_id: Expr) -> Expr:
    """Return the condition that a row has an id. No bound could apply to the other rows, so they are excluded."""
    return Expr("not", "bool", (Expr("is_null", "bool", (privacy_unit_id,)),))


def build_bound_condition(contribution_bound: RowBound | SumBound | None) -> Expr | None:
    """Return the condition that `contribution_bound` requires of a row, if there is a bound."""
    if contribution_bound is None:
        return None
    return build_has_id_condition(contribution_bound.privacy_unit_id)


def build_unit_window(function: Node, order_by: Sequence[Node] = ()) -> Node:
    """Return `function` as a window function over each privacy unit's rows."""
    order = exp.Order(expressions=list(order_by)) if order_by else None
    return exp.Window(this=function, partition_by=[UNIT_ID], order=order, over="OVER")


def build_row_count() -> Node:
    """Return COUNT(*)."""
    return sql.build_call("COUNT", exp.Star())


def build_integer_sum(value: Node) -> Node:
    """Return the sum of the integer `value` as a BIGINT."""
    one = sql.build_integer(1)
    if value in (one, sql.build_cast(one, "BIGINT")):  # counting is faster than adding ones
        return build_row_count()
    return sql.build_cast(sql.build_call("SUM", value), "BIGINT")


def join_excess_totals(
    builder: SelectBuilder, unit_id: Node, where: Node | None, value: Node, limit: int
) -> Node:
    """Return, for each row, its privacy unit's sum of `value` if that exceeds `limit`, or else null."""
    totals = sql.build_grouped_select(
        builder, {LOOKUP_KEY: unit_id}, {LOOKUP_VALUE: build_integer_sum(value)}, where
    )
    exceeds_limit = sql.build_binary(exp.GT, sql.build_column(LOOKUP_VALUE), sql.build_integer(limit))
    return builder.join_on_key(unit_id, sql.build_select([exp.Star()], totals, exceeds_limit))[0]


def scale_to_bound(element: Node, limit: int, unit_total: Node) -> Node:
    """Return element × limit / unit_total, rounded towards zero, if `unit_total` exceeds `limit`; or else `element`.

    A null `unit_total` does not exceed the limit.

    Claim: if the exact results have an L1 norm of at most an integer B ≤ MAX_UNIT_CONTRIBUTION, so do these. The four
    floating-point roundings increase the norm by less than 5B / 2^53 < 1, and the norm is an integer.
    """
    product = sql.build_binary(exp.Mul, sql.build_cast(element, "DOUBLE"), sql.build_double(limit))
    ratio = sql.build_binary(exp.Div, product, sql.build_cast(unit_total, "DOUBLE"))
    is_negative = sql.build_binary(exp.LT, element, sql.build_integer(0))
    truncated = sql.build_case([(is_negative, sql.build_call("CEIL", ratio))], sql.build_call("FLOOR", ratio))
    exceeds_limit = sql.build_binary(exp.GT, unit_total, sql.build_integer(limit))
    return sql.build_case([(exceeds_limit, sql.build_cast(truncated, "BIGINT"))], element)


def scale_row_to_bound(element: Node, limit: int, divisor: Node, dialect: Dialect) -> Node:
    """Return one row's element × limit / divisor, rounded towards zero.

    The product is at most MAX_UNIT_CONTRIBUTION, so the integer arithmetic is exact.
    """
    product = sql.build_binary(exp.Mul, element, sql.build_integer(limit))
    return sql.build_cast(dialect.divide_integers(product, divisor), "BIGINT")


def sample_unit_keys(rows: exp.Select, max_keys: int, dialect: Dialect) -> exp.Select:
    """Select each privacy unit's first `max_keys` distinct key codes.

    `rows` has the columns UNIT_ID_NAME, KEY_CODE_NAME and KEY_HASH_NAME. A unit's keys are ordered by the product of
    its hash and the key's hash, modulo a prime, and then by code.
    """
    builder = SelectBuilder(rows)
    product = sql.build_binary(exp.Mul, _build_unit_hash(builder, dialect), sql.build_column(KEY_HASH_NAME))
    high_bits = sql.build_binary(
        exp.Mul, _build_modulo(product, HASH_PRIME), sql.build_integer(MAX_KEY_CODES)
    )
    priority = sql.build_binary(exp.Add, high_bits, KEY_CODE)
    priorities = builder.build_select([UNIT_ID, sql.build_alias(priority, _PRIORITY_NAME)])
    if max_keys == 1:  # MIN needs no sort, which would take twice as long
        sampled = sql.build_grouped_select(
            SelectBuilder(priorities),
            {UNIT_ID_NAME: UNIT_ID},
            {_PRIORITY_NAME: sql.build_call("MIN", _PRIORITY)},
        )
    elif dialect.preserves_row_order and max_keys <= MAX_STREAMED_LAG:
        sampled = _select_by_lag(priorities, max_keys)
    else:
        sampled = _select_by_rank(priorities, max_keys)
    return sql.build_select(
        [sql.build_alias(_build_modulo(_PRIORITY, MAX_KEY_CODES), KEY_CODE_NAME)], sampled
    )


def sample_unit_rows(rows: exp.Select, max_rows: int, dialect: Dialect) -> exp.Select:
    """Select min(m, max_rows) of each privacy unit's m rows by systematic sampling, and drop the id column.

    `rows` has the columns UNIT_ID_NAME and POSITION_NAME. For any offset s and m ≥ max_rows, exactly `max_rows` of
    the ranks r = 1, …, m satisfy (r × max_rows + s) mod m < max_rows: those at which the sequence passes a multiple
    of m.
    """
    builder = SelectBuilder(rows)
    row_number = build_unit_window(sql.build_call("ROW_NUMBER"), [sql.build_column(POSITION_NAME)])
    rank = builder.bind_value(sql.build_cast(row_number, "BIGINT"))
    row_count = builder.bind_value(build_unit_window(build_row_count()))
    limit = sql.build_integer(max_rows)
    sequence = sql.build_binary(
        exp.Add, sql.build_binary(exp.Mul, rank, limit), _build_unit_hash(builder, dialect)
    )
    is_sampled = sql.build_binary(exp.LT, sql.build_binary(exp.Mod, sequence, row_count), limit)
    columns = [sql.build_column(name) for name in rows.named_selects if name != UNIT_ID_NAME]
    return builder.build_select(columns, is_sampled)


def build_key_hash(builder: SelectBuilder, key: Node, value_type: ValueType, dialect: Dialect) -> Node:
    """Return a hash of `key`, from 1 to HASH_PRIME − 1."""
    text = _format_number_for_hash(builder, key) if value_type == "number" else sql.build_cast(key, "TEXT")
    remainder = _build_modulo(_build_md5_prefix(text, dialect), HASH_PRIME - 1)
    return sql.build_binary(exp.Add, remainder, sql.build_integer(1))


def _select_by_rank(priorities: exp.Select, max_keys: int) -> exp.Select:
    """Select each privacy unit's `max_keys` lowest distinct priorities with ranking functions."""
    builder = SelectBuilder(priorities)
    dense_rank, rank, row_number = (
        builder.bind_value(build_unit_window(sql.build_call(function), [_PRIORITY]))
        for function in ("DENSE_RANK", "RANK", "ROW_NUMBER")
    )
    is_within_limit = sql.build_binary(exp.LTE, dense_rank, sql.build_integer(max_keys))
    is_first_occurrence = sql.build_binary(exp.EQ, rank, row_number)
    return builder.build_select([_PRIORITY], sql.build_binary(exp.And, is_within_limit, is_first_occurrence))


def _select_by_lag(priorities: exp.Select, max_keys: int) -> exp.Select:
    """Select the same rows as `_select_by_rank`, in two thirds of the time.

    Sort, drop duplicates, and keep a row unless the row `max_keys` before it has the same privacy unit. DuckDB
    documents that filters and windows with an empty OVER preserve their input's order. The bound depends on that, so
    a row that is out of order stops the query.
    """
    ordered = SelectBuilder(priorities.order_by(UNIT_ID, _PRIORITY, copy=False))
    is_new_key = sql.build_binary(exp.LT, ordered.bind_value(_build_lag(_PRIORITY, 1)), _PRIORITY)
    is_distinct = _build_unit_change_test(ordered, 1, if_same_unit=is_new_key)
    distinct = SelectBuilder(ordered.build_select([UNIT_ID, _PRIORITY], is_distinct))
    is_within_limit = _build_unit_change_test(distinct, max_keys, if_same_unit=exp.false())
    return distinct.build_select([_PRIORITY], is_within_limit)


def _build_unit_change_test(builder: SelectBuilder, offset: int, if_same_unit: Node) -> Node:
    """Return `if_same_unit` if the row `offset` rows earlier has the same privacy unit, or else true."""
    earlier_id = builder.bind_value(_build_lag(UNIT_ID, offset))
    branches = [
        (sql.build_binary(exp.EQ, earlier_id, UNIT_ID), if_same_unit),
        (
            sql.build_binary(exp.GT, earlier_id, UNIT_ID),
            sql.build_call("error", sql.build_string("unsorted")),
        ),
    ]
    return sql.build_case(branches, exp.true())


def _build_lag(column: Node, offset: int) -> Node:
    return exp.Window(this=sql.build_call("LAG", column, sql.build_integer(offset)), over="OVER")


def _format_number_for_hash(builder: SelectBuilder, number: Node) -> Node:
    """Return `number` as the text of two integers, because engines format doubles differently.

    The text distinguishes magnitudes from 2^-62 to 2^62.
    """
    limit = 2.0**62
    clamped = builder.bind_value(base.build_clamp(sql.build_cast(number, "DOUBLE"), -limit, limit))
    integer_part = sql.build_call("FLOOR", clamped)
    fraction = sql.build_binary(exp.Sub, clamped, integer_part)
    fraction_bits = sql.build_call("FLOOR", sql.build_binary(exp.Mul, fraction, sql.build_double(limit)))
    integer_text, fraction_text = (
        sql.build_cast(sql.build_cast(part, "BIGINT"), "TEXT") for part in (integer_part, fraction_bits)
    )
    return sql.build_call("CONCAT", integer_text, sql.build_string(" "), fraction_text)


def _build_unit_hash(builder: SelectBuilder, dialect: Dialect) -> Node:
    """Return a hash of the privacy unit's id, from 1 to HASH_PRIME − 1. Integer ids skip MD5, which is slow.

    An id has the same hash as an integer and as text, because other units' ids determine the column's stored type.
    """
    is_integer = dialect.is_short_integer(UNIT_ID, MAX_ID_DIGITS)
    digest = _build_md5_prefix(sql.build_cast(UNIT_ID, "TEXT"), dialect)
    integer_id = sql.build_case([(is_integer, sql.build_cast(UNIT_ID, "BIGINT"))], digest)
    shifted = builder.bind_value(
        sql.build_binary(exp.Add, _build_modulo(integer_id, HASH_PRIME), sql.build_integer(HASH_OFFSET))
    )
    # Squaring scatters ids that are consecutive or multiples of one number. The modulus must be prime, or hashes would
    # be uneven modulo its factors. HASH_PRIME is 3 modulo 4, so no square is −1 and no hash is 0.
    square = sql.build_binary(exp.Mul, shifted, shifted)
    return _build_modulo(sql.build_binary(exp.Add, square, sql.build_integer(1)), HASH_PRIME)


def _build_md5_prefix(text: Node, dialect: Dialect) -> Node:
    """Return the first 32 bits of the MD5 digest of `text`, as a BIGINT."""
    digest = sql.build_call("MD5", text)
    return dialect.parse_hex_word(
        sql.build_call("SUBSTR", digest, sql.build_integer(1), sql.build_integer(8))
    )


def _build_modulo(value: Node, modulus: int) -> Node:
    return sql.build_binary(exp.Mod, value, sql.build_integer(modulus))
