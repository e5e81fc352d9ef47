"""Shorthand constructors for source columns and references to them."""

from veilsum.config.schema import SourceColumn
from veilsum.sql.expressions import Expr


def make_source_column(name, kind="number", source=None, **options):
    return SourceColumn(name, kind, source or name, **options)


def make_column_reference(name, kind="number"):
    return Expr("column", kind, value=name)
