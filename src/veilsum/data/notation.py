"""The notation of a column's numbers and dates, as its declaration gives it."""

import re
from dataclasses import dataclass
from functools import cached_property

from veilsum.config.schema import ReadOptions, SourceColumn

EXCEL_FORMAT = "excel"
EXCEL_1904_OFFSET = 1462  # the serial number of a day in the 1900 date system, less that in the 1904 system
SERIAL_OFFSETS = {EXCEL_FORMAT: 0, "excel1904": EXCEL_1904_OFFSET}  # by the name of a date format
SPACES = " \xa0\u2009\u202f"
APOSTROPHES = "'\u2019"
# The time of day and zone that end a date format, after its last date field.
TIME_FIELDS = re.compile(r"[ T:,]+%-?[HI](?:[^%]|%-?[MSfgnpzZ])*$")


@dataclass(frozen=True)
class NumberNotation:
    """How a number is written as text. `prefix`, `suffix` and `thousands` are optional in each cell."""

    decimal_mark: str = "."
    thousands: str = ""
    prefix: str = ""
    suffix: str = ""

    @property
    def is_plain(self) -> bool:
        return not (self.thousands or self.prefix or self.suffix)

    @property
    def separators(self) -> str:
        """The characters that `thousands` stands for, because programs write typographic variants."""
        return next(
            (variants for variants in (SPACES, APOSTROPHES) if self.thousands and self.thousands in variants),
            self.thousands,
        )

    @property
    def translation(self) -> tuple[str, str]:
        """The arguments of SQL's TRANSLATE that turn the groups of `pattern` into a plain number."""
        return f"{self.decimal_mark}−{self.separators}", ".-"

    @cached_property
    def pattern(self) -> str:
        """A regular expression for a cell. Group 1 is a sign before `prefix`, and group 2 is the number."""
        integer = "[0-9]*"
        if self.thousands:
            separator = f"[{re.escape(self.separators)}]"
            western = f"[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+"
            indian = f"[1-9][0-9]?(?:{separator}[0-9]{{2}})+{separator}[0-9]{{3}}"
            integer = f"(?:{western}|{indian}|{integer})"
        number = f"[−+-]?{integer}(?:[{self.decimal_mark}][0-9]*)?(?:[eE][+-]?[0-9]+)?"
        padding = f"[\t{SPACES}]*"
        prefix = f"(?:{re.escape(self.prefix)}{padding})?" if self.prefix else ""
        suffix = f"(?:{padding}{re.escape(self.suffix)})?" if self.suffix else ""
        return f"^{padding}([−+-]?){prefix}({number}){suffix}{padding}$"

    def parse_number(self, text: str) -> float | None:
        """Return the value of `text`, or None if it does not match `pattern`."""
        match = re.match(self.pattern, text)
        translation = str.maketrans(f"{self.decimal_mark}−", ".-", self.separators)
        try:
            return float("".join(match.groups()).translate(translation)) if match else None
        except ValueError:
            return None


def get_number_notation(column: SourceColumn, options: ReadOptions) -> NumberNotation:
    """Return the notation of `column`. Its own marks override those of `options` that conflict with them."""
    thousands = (column.thousands or options.thousands or "") if column.kind == "number" else ""
    decimal_mark: str = column.decimal or options.decimal_mark
    if thousands == decimal_mark:
        if column.decimal:
            thousands = ""
        else:
            decimal_mark = "," if thousands == "." else "."
    return NumberNotation(
        decimal_mark, thousands, (column.prefix or "").strip(), (column.suffix or "").strip()
    )


def has_two_digit_year(date_format: str) -> bool:
    return bool(re.search("%-?y", date_format))
