"""Parse a user's SQL, and convert its row-wise expressions to typed expression trees.

Size and nesting are limited. A construct that has no entry in `_CONVERTERS` is rejected by name, and so is any argument
of a supported construct that its converter would ignore.
"""

import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import msgspec
import sqlglot
from sqlglot import TokenType, exp
from sqlglot.errors import ParseError, SqlglotError
from sqlglot.tokenizer_core import Token

from veilsum.errors import QueryError
from veilsum.sql import dates, expressions, functions
from veilsum.sql.expressions import Column, Expr, Operator

MAX_CHARACTERS = 100_000
MAX_NESTING = 24  # Of parentheses and CASE, in the text.
MAX_DEPTH = 60  # Of an expression tree, with derived columns expanded.
MAX_NODES = 5_000
MAX_LABEL_LENGTH = 80

Node = exp.Expr

# Prefixes that distinguish a constant from an identifier with the same text.
_CONSTANT_PREFIXES = {
    TokenType.STRING: "\0'",
    **dict.fromkeys((TokenType.NUMBER, TokenType.TRUE, TokenType.FALSE, TokenType.NULL), "\0"),
}
_NESTING_CHANGES = {TokenType.L_PAREN: 1, TokenType.CASE: 1, TokenType.R_PAREN: -1, TokenType.END: -1}
_COMPARISON_OPERATORS: dict[type[Node], Operator] = {
    exp.EQ: "=",
    exp.NEQ: "<>",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
}
_ARITHMETIC_OPERATORS: dict[type[Node], Operator] = {exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/"}
_SUPPORTED_SYNTAX_HINT = "docs/sql.md lists the operators and functions."
_INTEGER_TYPES = exp.DataType.INTEGER_TYPES - {exp.DType.BIT}
_NESTING_MESSAGE = (
    f"The SQL is nested more than {MAX_NESTING} deep. Simplify it, or name its parts as derived columns."
)
_SIZE_MESSAGE = f"An expression has over {MAX_NODES:,} parts or is over {MAX_DEPTH} deep. Simplify it."


# Converts a node whose meaning depends on the statement around it, or returns None to leave it to this module.
type NodeResolver = Callable[[Node], Column | None]

# The functions whose arguments are all expressions. An argument with a default is optional.
_FUNCTIONS: dict[str, Callable[..., Column]] = {
    "FLOOR": lambda value: functions.build_rounding("floor", value),
    **dict.fromkeys(("CEIL", "CEILING"), functions.build_ceiling),
    "ROUND": functools.partial(functions.build_rounding, "round"),
    "TRUNC": functools.partial(functions.build_rounding, "round_towards_zero"),
    "MOD": functions.build_modulo,
    "SIGN": functions.build_sign,
    "LN": functools.partial(functions.build_monotonic, "ln"),
    "EXP": functools.partial(functions.build_monotonic, "exp"),
    "SQRT": functools.partial(functions.build_monotonic, "sqrt"),
    "LOG": functions.build_logarithm,
    "LOG10": lambda value: functions.build_logarithm(value),
    "LOG2": functools.partial(functions.build_logarithm, expressions.build_constant(2)),
    **dict.fromkeys(("POWER", "POW"), functions.build_power),
    "SQUARE": lambda value: functions.build_power(value, expressions.build_constant(2)),
    "PI": lambda: expressions.build_constant(math.pi),
    "NULLIF": functions.build_null_if,
    "LOWER": lambda text: functions.build_letter_case(text, str.lower),
    "UPPER": lambda text: functions.build_letter_case(text, str.upper),
    **dict.fromkeys(("TRIM", "LTRIM", "RTRIM"), lambda text: expressions.coerce_type(text, "text")),
    **dict.fromkeys(("LENGTH", "LEN", "CHAR_LENGTH"), functions.build_length),
    **dict.fromkeys(("SUBSTRING", "SUBSTR"), functions.build_substring),
    "LEFT": lambda text, length: functions.build_substring(text, expressions.build_constant(1), length),
    "RIGHT": functions.build_right,
    "SPLIT_PART": functions.build_split_part,
    "REPLACE": functions.build_replace,
    **dict.fromkeys(("STRPOS", "INSTR", "STR_POSITION"), functions.build_position),
    "CONCAT": lambda first, *others: functions.build_concatenation([first, *others], skips_nulls=True),
    "STARTS_WITH": functools.partial(functions.build_search, prefix="", suffix="%"),
    "ENDS_WITH": functools.partial(functions.build_search, prefix="%", suffix=""),
    "CONTAINS": functools.partial(functions.build_search, prefix="%", suffix="%"),
    **dict.fromkeys(("STRFTIME", "TO_CHAR"), functions.build_date_text),
    "DATE": lambda date: expressions.coerce_type(date, "date"),
    **{
        field: functools.partial(dates.build_field, field)
        for field in ("YEAR", "QUARTER", "MONTH", "WEEK", "DAY", "DAYOFMONTH", "DAYOFWEEK", "DAYOFYEAR")
    },
}
_PERIOD_FUNCTIONS = ("DATE_DIFF", "DATEDIFF", "DATE_ADD", "DATEADD", "DATE_PART", "DATEPART")
# The nodes that sqlglot's own grammar builds for functions in `_FUNCTIONS`, with the keys of their arguments.
_FUNCTION_NODES: dict[type[Node], tuple[str, str]] = {
    exp.Floor: ("FLOOR", "this"),
    exp.Ceil: ("CEIL", "this"),
    exp.Trim: ("TRIM", "this"),
    exp.Substring: ("SUBSTRING", "this start length"),
    exp.StrPosition: ("STRPOS", "this substr"),
    exp.Mod: ("MOD", "this expression"),
}


class _VeilsumDialect(sqlglot.Dialect):
    NULL_ORDERING = "nulls_are_last"


class _Parser(sqlglot.Parser):
    """Leaves the arguments of these functions as they were written. sqlglot would reorder or wrap some."""

    FUNCTIONS = (
        {
            name: builder
            for name, builder in sqlglot.Parser.FUNCTIONS.items()
            if name not in (*_FUNCTIONS, *_PERIOD_FUNCTIONS, "AGE")
        }
        | dict.fromkeys(("QUANTILE_CONT", "QUANTILE_DISC"), exp.Quantile.from_arg_list)
        | dict.fromkeys(("STD", "STDEV"), exp.Stddev.from_arg_list)
        | {"MEAN": exp.Avg.from_arg_list, "VAR": exp.Variance.from_arg_list}
    )


def tokenize_sql(text: str) -> list[Token]:
    """Return the tokens of `text`, without trailing semicolons."""
    if len(text) > MAX_CHARACTERS:
        raise QueryError(
            f"The SQL is longer than {MAX_CHARACTERS:,} characters. Split it into several queries."
        )
    try:
        text.encode()  # Rejects lone surrogates, which a ledger could not store.
        tokens = sqlglot.tokenize(text)
    except SqlglotError, UnicodeError:
        raise QueryError("The SQL cannot be read. Look for an unclosed quote or comment.") from None
    while tokens and tokens[-1].token_type == TokenType.SEMICOLON:
        tokens.pop()
    return tokens


def normalize_sql_tokens(text: str, case_sensitive: bool = False) -> list[str]:
    """Return the tokens of `text` in a form that ignores spacing, comments, letter case and identifier quoting.

    If `case_sensitive` is true, text constants keep their letter case.
    """
    tokens = []
    for token in tokenize_sql(text):
        keeps_case = case_sensitive and token.token_type == TokenType.STRING
        key = token.text.strip() if keeps_case else expressions.normalize_name(token.text)
        tokens.append(_CONSTANT_PREFIXES.get(token.token_type, "") + key)
    return tokens


def parse_sql(text: str, *, statement: bool) -> Node:
    """Parse one SELECT statement if `statement` is true, or else one expression."""
    tokens = tokenize_sql(text)
    token_types = [token.token_type for token in tokens]
    if not tokens:
        raise QueryError("The SQL is empty.")
    if TokenType.SEMICOLON in token_types:
        raise QueryError("The SQL holds several statements. Submit one at a time.")
    if statement and token_types[0] not in (TokenType.SELECT, TokenType.WITH, TokenType.L_PAREN):
        raise QueryError(f"{tokens[0].text[:40]} is not supported. A query reads SELECT … FROM data.")
    nesting_levels = itertools.accumulate(_NESTING_CHANGES.get(token_type, 0) for token_type in token_types)
    if max(nesting_levels) > MAX_NESTING:
        raise QueryError(_NESTING_MESSAGE)
    for previous, token, following in zip(token_types, tokens[1:], token_types[2:], strict=False):
        # TOP is a keyword only in SELECT TOP n, so that it can still name a column.
        is_top = token.token_type == TokenType.VAR and token.text.upper() == "TOP"
        if is_top and previous in (TokenType.SELECT, TokenType.DISTINCT) and following == TokenType.NUMBER:
            token.token_type = TokenType.TOP
    tree = _parse_tokens(text, tokens, statement)
    for node in list(tree.find_all(exp.Any, exp.All, exp.Subquery)):
        _replace_synonym(node)
    return tree


def parse_condition(text: str, columns: Mapping[str, Column]) -> Expr:
    """Parse `text` as a Boolean expression over the unclipped `columns`."""
    return convert_condition(parse_sql(text, statement=False), columns)


def convert_condition(node: Node, columns: Mapping[str, Column]) -> Expr:
    """Convert `node` to a Boolean expression over the unclipped `columns`."""
    return expressions.coerce_type(convert_expression(node, columns), "bool").value


def convert_expression(
    node: Node,
    columns: Mapping[str, Column],
    *,
    clip: bool = False,
    resolve: NodeResolver | None = None,
    warnings: list[str] | None = None,
) -> Column:
    """Convert `node` to an expression.

    Args:
        node: The syntax tree.
        columns: The columns that `node` may name.
        clip: Whether columns are clipped to their bounds inside arithmetic. Conditions always see unclipped values.
        resolve: Converts nodes before this module does.
        warnings: As for `build_membership_test`.
    """
    is_bare_column = isinstance(node.unnest(), exp.Column)
    converter = _ExpressionConverter(columns, clip and not is_bare_column, resolve, warnings)
    return check_size(converter.convert_node(node))


def check_size(column: Column) -> Column:
    """Return `column`, or raise QueryError if its expression exceeds `MAX_NODES` or `MAX_DEPTH`."""
    excess_nodes = itertools.islice(column.value.walk(), MAX_NODES, None)
    if next(excess_nodes, None) is not None or _get_depth(column.value) > MAX_DEPTH:
        raise QueryError(_SIZE_MESSAGE)
    return column


def format_node(node: Node) -> str:
    """Return the SQL text of `node`, truncated for a message or a label."""
    try:
        text = node.sql(comments=False, unsupported_level=sqlglot.ErrorLevel.IGNORE)
    except Exception:  # noqa: BLE001 - a label must not fail on a tree that is about to be rejected
        text = node.key.upper()
    return text if len(text) <= MAX_LABEL_LENGTH else text[: MAX_LABEL_LENGTH - 1] + "…"


def reject_node(node: Node, hint: str) -> NoReturn:
    """Raise a QueryError that names the unsupported `node` and ends with `hint`."""
    raise QueryError(f"{format_node(node)} is not supported. {hint}")


def require_only_arguments(node: Node, allowed_keys: Iterable[str]) -> None:
    """Raise QueryError if `node` has an argument outside `allowed_keys`, which would otherwise be ignored."""
    for key in node.args.keys() - set(allowed_keys):
        if argument := node.args[key]:
            example = argument[0] if isinstance(argument, list) else argument
            keyword = key.strip("_").upper().replace("JOINS", "JOIN")
            location = (
                f" ({format_node(example)})" if isinstance(example, Node) else f" in {format_node(node)}"
            )
            raise QueryError(f"{keyword}{location} is not supported. Leave it out.")


def _parse_tokens(text: str, tokens: list[Token], statement: bool) -> Node:
    parser = _Parser(dialect=_VeilsumDialect())
    try:
        trees = parser.parse(tokens, text) if statement else parser.parse_into(exp.Condition, tokens, text)
    except RecursionError:
        raise QueryError(_NESTING_MESSAGE) from None
    except ParseError as error:
        details = error.errors[0] if error.errors else {}
        if re.search("nest|depth|recursion", details.get("description") or "", re.IGNORECASE):
            raise QueryError(_NESTING_MESSAGE) from None
        location = ""
        if details.get("highlight"):
            location = f" near {details['highlight'][:40]!r} (line {details['line']})"
        raise QueryError(
            f'The SQL cannot be read{location}. Put a name that is also a keyword in "quotes".'
        ) from None
    except Exception:  # noqa: BLE001 - sqlglot's function builders raise arbitrary types on invalid arguments
        raise QueryError("The SQL cannot be read. Check the arguments of its functions.") from None
    if trees[0] is None:
        raise QueryError("The SQL is empty.")
    return trees[0]


def _replace_synonym(node: Node) -> None:
    """Rewrite `= ANY`, `<> ALL` and a join in parentheses in place, as `IN`, `NOT IN` and plain `FROM` clauses."""
    parent = node.parent
    if isinstance(node, exp.Subquery):
        if not isinstance(node.this, exp.Table | exp.Subquery) or not node.this.args.get("joins"):
            return
        select = parent and parent.parent
        if node.alias:
            joins = node.this.args.pop("joins")
            node.set(
                "this", exp.Select(expressions=[exp.Star()], from_=exp.From(this=node.this), joins=joins)
            )
        elif isinstance(parent, exp.From) and isinstance(select, exp.Select):  # joins associate to the left
            select.set("joins", [*node.this.args.pop("joins"), *select.args.get("joins", ())])
            node.replace(node.this)
    elif (
        parent
        and (type(parent), type(node)) in ((exp.EQ, exp.Any), (exp.NEQ, exp.All))
        and node is parent.expression
        and isinstance(node.this, exp.Query)
    ):
        query = node.this if isinstance(node.this, exp.Subquery) else exp.Subquery(this=node.this)
        test = exp.In(this=parent.this, query=query)
        parent.replace(test if isinstance(node, exp.Any) else exp.Not(this=test))


def _get_depth(value: Expr) -> int:
    return 1 + max(map(_get_depth, value.args), default=0)


class _ExpressionConverter(msgspec.Struct, frozen=True):
    """Converts the sqlglot nodes at one `depth` of a tree, clipping columns to their bounds if `clip` is true."""

    columns: Mapping[str, Column]
    clip: bool
    resolve: NodeResolver | None
    warnings: list[str] | None
    depth: int = 0

    def convert_node(self, node: Node) -> Column:
        if self.depth > MAX_DEPTH:
            raise QueryError(_SIZE_MESSAGE)
        if self.resolve and (column := self.resolve(node)):
            return expressions.build_clipped(column) if self.clip else column
        if isinstance(node, exp.AggFunc | exp.Window):
            reject_node(node, "An aggregate goes in SELECT, HAVING or ORDER BY, and not inside another.")
        if isinstance(node, exp.Subquery | exp.Select | exp.Exists) or node.args.get("query"):
            raise QueryError("A subquery is not supported here. Use it in a query, or in a table with sql.")
        if type(node) not in _CONVERTERS:
            reject_node(node, _SUPPORTED_SYNTAX_HINT)
        convert, argument_keys = _CONVERTERS[type(node)]
        require_only_arguments(node, argument_keys.split())
        column = convert(msgspec.structs.replace(self, depth=self.depth + 1), node)
        return column if column.name else msgspec.structs.replace(column, name=format_node(node))

    def convert_unclipped(self, node: Node) -> Column:
        return msgspec.structs.replace(self, clip=False).convert_node(node)

    def convert_predicate(self, node: Node) -> Expr:
        return expressions.coerce_type(self.convert_unclipped(node), "bool").value

    def convert_column(self, node: exp.Column) -> Column:
        if not isinstance(node.this, exp.Identifier) or node.table.lower() not in ("", "data"):
            reject_node(node, "Name a declared column.")
        hint = " Text goes in 'single quotes'." if node.this.quoted else ""
        column = expressions.find_column(self.columns, node.name, hint)
        return expressions.build_clipped(column) if self.clip else column

    def convert_literal(self, node: exp.Literal) -> Column:
        if node.is_string:
            return expressions.build_constant(str(node.this))
        try:
            number = float(node.this)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            reject_node(node, "A number must be finite.")
        is_exact_integer = number.is_integer() and abs(number) < 2**53
        return expressions.build_constant(int(number) if is_exact_integer else number)

    def convert_cast(self, node: exp.Cast) -> Column:
        column = self.convert_node(node.this)
        if node.is_type("date", *exp.DataType.TEMPORAL_TYPES) and column.value.kind != "date":
            if not node.this.is_string:
                reject_node(node, 'Declare the column with type = "date" and its format.')
            return expressions.build_constant(expressions.parse_date(node.this.this))
        if node.is_type("date", "timestamp", "datetime"):
            return column
        if node.is_type(*exp.DataType.TEXT_TYPES) and not node.to.expressions:
            return functions.build_text_cast(self.convert_unclipped(node.this))
        if node.is_type("boolean"):
            return expressions.build_comparison(
                "<>", functions.build_number_cast(column), expressions.build_constant(0)
            )
        if not node.is_type(*_INTEGER_TYPES, *exp.DataType.REAL_TYPES):
            reject_node(node, "Cast to INTEGER, DOUBLE, DECIMAL, TEXT, BOOLEAN or DATE.")
        number = functions.build_number_cast(column)
        if node.is_type(*_INTEGER_TYPES) and column.value.kind != "bool":
            return functions.build_rounding("round", number)
        if len(node.to.expressions) == 2:  # DECIMAL(precision, scale)
            return functions.build_rounding("round", number, self.convert_node(node.to.expressions[1].this))
        return number

    def convert_not(self, node: exp.Not) -> Column:
        return expressions.build_predicate("not", self.convert_predicate(node.this))

    def convert_connective(self, node: exp.And | exp.Or) -> Column:
        # Flattening keeps a long chain of conditions within MAX_DEPTH.
        operands = map(self.convert_predicate, node.flatten())
        return expressions.build_predicate("and" if isinstance(node, exp.And) else "or", *operands)

    def convert_comparison(self, node: exp.Binary) -> Column:
        left = self.convert_unclipped(node.this)
        right = self.convert_unclipped(node.expression)
        return expressions.build_comparison(_COMPARISON_OPERATORS[type(node)], left, right)

    def convert_between(self, node: exp.Between) -> Column:
        operand = self.convert_unclipped(node.this)
        lower_test = expressions.build_comparison(">=", operand, self.convert_unclipped(node.args["low"]))
        upper_test = expressions.build_comparison("<=", operand, self.convert_unclipped(node.args["high"]))
        return expressions.build_predicate("and", lower_test.value, upper_test.value)

    def convert_in(self, node: exp.In) -> Column:
        if not node.expressions:
            reject_node(node, "IN takes a list of constants.")
        operand = self.convert_unclipped(node.this)
        options = [self.convert_unclipped(option) for option in node.expressions]
        return check_size(expressions.build_membership_test(operand, options, self.warnings))

    def convert_is(self, node: exp.Is) -> Column:
        if isinstance(node.expression, exp.Null):
            return expressions.build_predicate("is_null", self.convert_unclipped(node.this).value)
        if not isinstance(node.expression, exp.Boolean):
            reject_node(node, "IS takes NULL, TRUE or FALSE.")
        operand = expressions.coerce_type(self.convert_unclipped(node.this), "bool")
        equality = expressions.build_comparison("=", operand, self.convert_unclipped(node.expression))
        return expressions.build_predicate("coalesce", equality.value, expressions.build_literal(False))

    def convert_arithmetic(self, node: exp.Binary) -> Column:
        if isinstance(node, exp.Add) and isinstance(node.this, exp.Interval):
            return self._shift_date(self.convert_node(node.expression), node.this, sign=1)
        left = self.convert_node(node.this)
        sign = {exp.Add: 1, exp.Sub: -1}.get(type(node))
        if sign and isinstance(node.expression, exp.Interval):
            return self._shift_date(left, node.expression, sign)
        right = self.convert_node(node.expression)
        if sign == -1 and "date" in (left.value.kind, right.value.kind) and right.value.kind != "number":
            return dates.build_difference("day", right, left)
        if sign and left.value.kind == "date":
            return self._shift_date(left, node.expression, sign)
        return expressions.build_arithmetic(_ARITHMETIC_OPERATORS[type(node)], left, right)

    def convert_like(self, node: exp.Like | exp.ILike | exp.Escape) -> Column:
        test = node.this if isinstance(node, exp.Escape) else node
        escape = node.expression.name if isinstance(node, exp.Escape) else ""
        if not isinstance(test, exp.Like | exp.ILike) or len(escape) > 1:
            reject_node(node, "ESCAPE follows LIKE, and takes one character.")
        text = self.convert_unclipped(test.this)
        if isinstance(test, exp.ILike):
            text = functions.build_letter_case(text, str.lower)
        column = functions.build_like(text, self.convert_unclipped(test.expression), escape)
        return expressions.build_predicate("not", column.value) if test.args.get("negate") else column

    def convert_distinct_test(self, node: exp.NullSafeEQ | exp.NullSafeNEQ) -> Column:
        operands = map(self.convert_unclipped, (node.this, node.expression))
        column = check_size(functions.build_is_not_distinct(*operands))
        return (
            column if isinstance(node, exp.NullSafeEQ) else expressions.build_predicate("not", column.value)
        )

    def convert_concatenation(self, node: exp.DPipe) -> Column:
        operands = list(map(self.convert_unclipped, node.flatten()))
        return check_size(functions.build_concatenation(operands, skips_nulls=False))

    def convert_extract(self, node: exp.Extract) -> Column:
        return self._convert_field(node.this.name, node.expression)

    def convert_function_node(self, node: Node) -> Column:
        name, keys = _FUNCTION_NODES[type(node)]
        return self._call_function(node, name, [node.args[key] for key in keys.split() if node.args.get(key)])

    def convert_call(self, node: exp.Anonymous) -> Column:
        name = node.name.upper()
        if name == "BINS":
            return self._convert_bins(node)
        if name in _PERIOD_FUNCTIONS:
            return check_size(self._convert_period_call(node, name.replace("_", "")))
        if name not in _FUNCTIONS:
            reject_node(node, _SUPPORTED_SYNTAX_HINT)
        return self._call_function(node, name, node.expressions)

    def convert_negation(self, node: exp.Neg) -> Column:
        return expressions.build_arithmetic("-", expressions.build_constant(0), self.convert_node(node.this))

    def convert_abs(self, node: exp.Abs) -> Column:
        return expressions.build_absolute(self.convert_node(node.this))

    def convert_variadic_call(self, node: exp.Least | exp.Greatest | exp.Coalesce) -> Column:
        arguments = [self.convert_node(argument) for argument in (node.this, *node.expressions)]
        if len(arguments) < 2:
            reject_node(node, "It takes two or more values.")
        if isinstance(node, exp.Coalesce):
            return expressions.build_conditional(arguments)
        return expressions.build_extremum("least" if isinstance(node, exp.Least) else "greatest", arguments)

    def convert_date_trunc(self, node: exp.DateTrunc) -> Column:
        operand = expressions.coerce_type(self.convert_unclipped(node.this), "date")
        return expressions.build_date_truncation(node.text("unit").lower(), operand)

    def _convert_bins(self, node: exp.Anonymous) -> Column:
        """Convert BINS(x, edge, edge, …), which has the value of x and groups it by the edges."""
        if len(node.expressions) < 3:
            reject_node(node, "BINS takes a value and two or more edges.")
        operand, *edge_columns = (
            expressions.coerce_type(self.convert_unclipped(argument), "number")
            for argument in node.expressions
        )
        edges = tuple(edge.bounds[0] for edge in edge_columns if edge.bounds and edge.value.op == "literal")
        if len(edges) < len(edge_columns) or any(low >= high for low, high in itertools.pairwise(edges)):
            reject_node(node, "After its value, BINS takes numbers in increasing order.")
        return Column("", operand.value, operand.bounds, bins=edges)

    def convert_if(self, node: exp.If) -> Column:
        default = self._convert_default(node.args.get("false"))
        result = self.convert_node(node.args["true"])
        return expressions.build_conditional([result, default], [self.convert_predicate(node.this)])

    def convert_case(self, node: exp.Case) -> Column:
        branches = node.args["ifs"]
        conditions = []
        for branch in branches:
            if node.this:  # The simple form: CASE x WHEN value THEN …
                operand = self.convert_unclipped(node.this)
                conditions.append(
                    expressions.build_comparison("=", operand, self.convert_unclipped(branch.this)).value
                )
            else:
                conditions.append(self.convert_predicate(branch.this))
        results = [self.convert_node(branch.args["true"]) for branch in branches]
        return expressions.build_conditional(
            [*results, self._convert_default(node.args.get("default"))], conditions
        )

    def _call_function(self, node: Node, name: str, arguments: Sequence[Node]) -> Column:
        try:
            inspect.signature(_FUNCTIONS[name]).bind(*arguments)
        except TypeError:
            reject_node(node, f"{name} does not take {len(arguments)} argument(s).")
        # A function may repeat its arguments, so nested calls could grow exponentially.
        column = check_size(_FUNCTIONS[name](*map(self.convert_node, arguments)))
        return msgspec.structs.replace(column, name="")

    def _convert_period_call(self, node: exp.Anonymous, name: str) -> Column:
        """Convert a function of dates whose first of three arguments, if it has three, is a period."""
        match name, node.expressions:
            case "DATEPART", [field, date]:
                return self._convert_field(field.name, date)
            case "DATEDIFF", [end, start]:
                return dates.build_difference("day", self.convert_node(start), self.convert_node(end))
            case "DATEDIFF", [period, start, end]:
                return dates.build_difference(
                    dates.parse_period(period.name), self.convert_node(start), self.convert_node(end)
                )
            case "DATEADD", [date, offset]:
                return self._shift_date(self.convert_node(date), offset, sign=1)
            case "DATEADD", [period, count, date]:
                return self._shift_date(
                    self.convert_node(date), exp.Interval(this=count.copy(), unit=period.copy()), sign=1
                )
        reject_node(node, "Write DATE_DIFF('day', start, end), DATE_PART('year', x) or x + INTERVAL 1 MONTH.")

    def _convert_field(self, field: str, date: Node) -> Column:
        if date.name.upper() == "AGE" and len(date.expressions) == 2 and field.lower() == "year":
            end, start = map(self.convert_node, date.expressions)
            return check_size(dates.build_complete_years(start, end))
        return check_size(dates.build_field(field, self.convert_node(date)))

    def _shift_date(self, date: Column, offset: Node, sign: int) -> Column:
        """Return `date` plus `sign` times `offset`, which is an INTERVAL or a number of days."""
        is_interval = isinstance(offset, exp.Interval)
        period = dates.parse_period(offset.text("unit")) if is_interval else "day"
        count = functions.build_number_cast(self.convert_node(offset.this if is_interval else offset))
        signed_count = expressions.build_arithmetic("*", count, expressions.build_constant(sign))
        return check_size(dates.build_shifted_date(date, signed_count, period))

    def _convert_default(self, node: Node | None) -> Column:
        return self.convert_node(node) if node else expressions.NULL


# For each supported node type: its converter, and the keys of the sqlglot arguments that the converter handles.
_CONVERTERS: dict[type[Node], tuple[Callable[[_ExpressionConverter, Any], Column], str]] = {
    exp.Column: (_ExpressionConverter.convert_column, "this table"),
    exp.Literal: (_ExpressionConverter.convert_literal, "this is_string"),
    exp.Boolean: (lambda _, node: expressions.build_constant(bool(node.this)), "this"),
    exp.Null: (lambda _, __: expressions.NULL, ""),
    **dict.fromkeys(
        (exp.Cast, exp.TryCast), (_ExpressionConverter.convert_cast, "this to safe requires_string")
    ),
    exp.Paren: (lambda converter, node: converter.convert_node(node.this), "this"),
    exp.Not: (_ExpressionConverter.convert_not, "this"),
    exp.Between: (_ExpressionConverter.convert_between, "this low high"),
    exp.In: (_ExpressionConverter.convert_in, "this expressions query"),
    exp.Is: (_ExpressionConverter.convert_is, "this expression"),
    exp.Neg: (_ExpressionConverter.convert_negation, "this"),
    exp.Abs: (_ExpressionConverter.convert_abs, "this"),
    exp.DateTrunc: (_ExpressionConverter.convert_date_trunc, "this unit"),
    exp.Anonymous: (_ExpressionConverter.convert_call, "this expressions"),
    exp.Extract: (_ExpressionConverter.convert_extract, "this expression"),
    exp.DPipe: (_ExpressionConverter.convert_concatenation, "this expression safe"),
    **dict.fromkeys(
        (exp.Like, exp.ILike, exp.Escape), (_ExpressionConverter.convert_like, "this expression negate")
    ),
    **dict.fromkeys(
        (exp.NullSafeEQ, exp.NullSafeNEQ), (_ExpressionConverter.convert_distinct_test, "this expression")
    ),
    **{
        node_type: (_ExpressionConverter.convert_function_node, keys)
        for node_type, (_, keys) in _FUNCTION_NODES.items()
    },
    exp.If: (_ExpressionConverter.convert_if, "this true false"),
    exp.Case: (_ExpressionConverter.convert_case, "this ifs default"),
    **dict.fromkeys((exp.And, exp.Or), (_ExpressionConverter.convert_connective, "this expression")),
    **dict.fromkeys(_COMPARISON_OPERATORS, (_ExpressionConverter.convert_comparison, "this expression")),
    **dict.fromkeys(_ARITHMETIC_OPERATORS, (_ExpressionConverter.convert_arithmetic, "this expression")),
    **dict.fromkeys(
        (exp.Least, exp.Greatest, exp.Coalesce),
        (_ExpressionConverter.convert_variadic_call, "this expressions ignore_nulls"),
    ),
}
