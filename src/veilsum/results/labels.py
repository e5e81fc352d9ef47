"""The display names of columns and categories. They come from the study file and affect no released value."""

import datetime
import re
from collections.abc import Mapping
from typing import Self

from veilsum.config.schema import ColumnDeclaration, StudyConfig
from veilsum.results.render import format_value
from veilsum.sql.expressions import normalize_name

_BIN_LABEL = re.compile(r"\[(?P<low>[^,]+), (?P<high>[^,]+)(?P<bracket>[)\]])")


class Labels:
    """Looks up the `label`, `units` and `value_labels` of columns. An undeclared column is shown by its name."""

    def __init__(self, declarations: Mapping[str, ColumnDeclaration] | None = None) -> None:
        self._declarations = {normalize_name(name): value for name, value in (declarations or {}).items()}

    @classmethod
    def from_config(cls, config: StudyConfig, table_name: str | None = None) -> Self:
        """Return the labels of all tables. Where names collide, `table_name` or else the main table comes first."""
        declarations: dict[str, ColumnDeclaration] = {}
        selected: Mapping[str, ColumnDeclaration] = {}
        for name, table in config.tables.items():
            declarations |= table.declarations
            if normalize_name(name) == normalize_name(table_name or ""):
                selected = table.declarations
        return cls({**declarations, **config.declarations, **selected})

    def get_label(self, column_name: str) -> str:
        """Return the label of a column, such as "Age"."""
        return self._get_declaration(column_name).label or column_name

    def get_units(self, column_name: str) -> str | None:
        """Return the units of measurement of a column, such as "years"."""
        return self._get_declaration(column_name).units

    def format_heading(self, column_name: str) -> str:
        """Return the label of a column with its units, such as "Age, years"."""
        return ", ".join(filter(None, [self.get_label(column_name), self.get_units(column_name)]))

    def find_value_label(self, column_name: str, level: object) -> str | None:
        """Return the entry of `value_labels` for `level`, if there is one."""
        declaration = self._get_declaration(column_name)
        key = _format_key(level)
        if key in declaration.value_labels or declaration.case_sensitive:
            return declaration.value_labels.get(key)
        matches = (
            label
            for text, label in declaration.value_labels.items()
            if normalize_name(text) == normalize_name(key)
        )
        return next(matches, None)

    def format_level(self, column_name: str, level: object) -> str:
        """Return a category as a paper prints it: its value label, "Yes" or "No", or a range such as "60 to <75"."""
        if (label := self.find_value_label(column_name, level)) is not None:
            return label
        if isinstance(level, bool):
            return "Yes" if level else "No"
        if self._get_declaration(column_name).bins and (match := _BIN_LABEL.fullmatch(str(level))):
            return f"{match['low']} to {'<' if match['bracket'] == ')' else ''}{match['high']}"
        return level if isinstance(level, str) else _format_key(level)

    def format_group(self, column_name: str, level: object) -> str:
        """Return a category as a heading that stands alone. A code with no value label follows its column's label."""
        text = self.format_level(column_name, level)
        is_descriptive = isinstance(level, str) and text == level and len(text) > 1 and text[0].isalpha()
        if is_descriptive and text.lower() not in ("yes", "no", "true", "false"):
            return text
        return self.find_value_label(column_name, level) or f"{self.get_label(column_name)}: {text}"

    def _get_declaration(self, column_name: str) -> ColumnDeclaration:
        return self._declarations.get(normalize_name(column_name), ColumnDeclaration())


def _format_key(level: object) -> str:
    """Return `level` as it is written as a key of `value_labels`."""
    if isinstance(level, str | datetime.date):
        return str(level)
    return format_value(level).removesuffix(".0")
