"""Wrap prose to the width of the terminal, for the output of `plan`, `advise` and `audit`."""

import math
import shutil
import textwrap
from collections.abc import Iterable

from veilsum.results.render import escape_text, render_text
from veilsum.results.table import ResultTable

MIN_WIDTH = 60
MAX_WIDTH = 100
INDENT = "  "

type Section = tuple[str, str]
"""A title and its formatted body."""


def wrap_text(text: str, prefix: str = INDENT) -> str:
    """Escape and wrap `text`. The first line starts with `prefix`, and later lines are indented to match."""
    terminal_width = shutil.get_terminal_size((MAX_WIDTH, 0)).columns
    width = min(max(terminal_width - 1, MIN_WIDTH), MAX_WIDTH)
    # NUL stands for a non-breaking space, which keeps "ε = 1" on one line. Escaped text contains no other NUL.
    unbreakable = escape_text(text).replace(" = ", "\0=\0")
    wrapped = textwrap.fill(
        unbreakable, width, initial_indent=prefix, subsequent_indent=" " * len(prefix), break_on_hyphens=False
    )
    return wrapped.replace("\0", " ")


def format_paragraphs(paragraphs: Iterable[str]) -> str:
    """Return `paragraphs` wrapped, indented and separated by blank lines."""
    return "\n\n".join(map(wrap_text, paragraphs))


def format_definitions(definitions: Iterable[tuple[str, str]], indent: str = INDENT) -> str:
    """Return each (label, text) in `definitions` as two aligned columns."""
    pairs = list(definitions)
    label_width = max((len(label) for label, _ in pairs), default=0) + 2
    return "\n".join(wrap_text(text, f"{indent}{label:<{label_width}}") for label, text in pairs)


def join_sections(sections: Iterable[Section]) -> str:
    """Return `sections` as plain text."""
    return "\n\n".join(f"{title}\n{body}" for title, body in sections)


def format_table(table: ResultTable) -> str:
    """Return `table` as indented text."""
    return textwrap.indent(render_text([table]), INDENT)


def format_magnitude(value: float) -> str:
    """Return at least three significant digits of `value`, with an exponent only if it is very small or large."""
    if not 1e-6 <= value < 1e12:
        return f"{value:.3g}"
    decimal_places = max(0, 2 - math.floor(math.log10(value)))
    return f"{value:,.{decimal_places}f}"
