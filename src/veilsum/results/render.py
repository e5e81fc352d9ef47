"""Render result tables as terminal text, CSV or HTML.

Every renderer escapes cell text, so that it cannot control a terminal, run as a spreadsheet formula or inject markup.
"""

import csv
import html
import unicodedata
from collections.abc import Iterable, Sequence
from string.templatelib import Interpolation, Template
from typing import TextIO

from veilsum.results.table import Block, Cell, Number, Paragraph, ResultTable

TEXT_NOISE_MARK = "~"
HTML_NOISE_MARK = "≈"  # In a proportional font, "~" is easily mistaken for a minus sign.
MAX_HTML_ROWS = 200

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def escape_text(text: str) -> str:
    """Replace the control and text-direction characters in `text` with escape sequences."""
    if text.isprintable():
        return text
    return "".join(
        character
        if character.isprintable() or unicodedata.category(character) == "Zs"
        else ascii(character)[1:-1]
        for character in text
    )


def format_value(cell: object, noise_mark: str = TEXT_NOISE_MARK) -> str:
    """Return the printable text of `cell`, with null and Boolean values spelled as in SQL."""
    match cell:
        case str():
            return escape_text(cell)
        case Number():
            return noise_mark + cell.text if cell.noise_dominated else cell.text
        case None:
            return "null"
        case bool():
            return "true" if cell else "false"
        case Template():
            return "".join(_format_template_part(part, noise_mark) for part in cell)
        case _:
            return escape_text(str(cell))


def get_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
        for character in text
        if not unicodedata.combining(character)
    )


def render_text(blocks: Iterable[Block]) -> str:
    """Return `blocks` as aligned text, separated by blank lines. No cell is truncated or wrapped."""
    return "\n\n".join(
        "\n".join(map(format_value, block.lines))
        if isinstance(block, Paragraph)
        else _render_text_table(block)
        for block in blocks
    )


def write_csv(table: ResultTable, file: TextIO) -> None:
    """Write `table` to `file` as CSV. Numbers keep their full precision, and null is an empty cell."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_format_csv_cell, table.header))
    # The csv module formats numeric columns itself, which is several times faster than a call for each cell.
    columns = (
        column if set(map(type, column)) <= {int, float} else map(_format_csv_cell, column)
        for column in zip(*table.rows, strict=True)
    )
    writer.writerows(zip(*columns, strict=True))


def render_html(blocks: Iterable[Block], max_rows: int = MAX_HTML_ROWS) -> str:
    """Return `blocks` as an HTML fragment that shows at most `max_rows` rows of each table."""
    elements = []
    for block in blocks:
        if isinstance(block, Paragraph):
            elements += [f"<p>{_format_html_cell(line)}</p>" for line in block.lines]
        else:
            elements.append(_render_html_table(block, max_rows))
    return "\n".join(elements)


def _format_template_part(part: str | Interpolation[object], noise_mark: str) -> str:
    if isinstance(part, str):
        return part
    if part.format_spec:
        return escape_text(format(part.value, part.format_spec))
    return format_value(part.value, noise_mark)


def _render_text_table(table: ResultTable) -> str:
    header = [format_value(cell) for cell in table.header]
    rows = [[format_value(cell) for cell in row] for row in table.rows]
    for row_index in table.indented_rows:
        rows[row_index][0] = "  " + rows[row_index][0]
    widths = [max(map(get_display_width, column)) for column in zip(header, *rows, strict=True)]

    def align_cells(cells: Sequence[str]) -> str:
        aligned = []
        for index, (cell, width) in enumerate(zip(cells, widths, strict=True)):
            padding = " " * (width - get_display_width(cell))
            aligned.append(padding + cell if index in table.numeric_columns else cell + padding)
        return "  ".join(aligned).rstrip()

    rule = ["─" * width for width in widths]
    lines = [escape_text(table.title)] if table.title else []
    lines += map(align_cells, [header, rule, *rows])
    return "\n".join(lines)


def _format_csv_cell(cell: Cell) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if cell is None or (isinstance(cell, int | float) and not isinstance(cell, bool)):
        return cell
    text = format_value(cell)
    has_operand = bool(text.strip("+- "))  # Signs alone, such as a receptor status, are not a formula.
    return f"'{text}" if has_operand and text.lstrip().startswith(_FORMULA_PREFIXES) else text


def _render_html_table(table: ResultTable, max_rows: int) -> str:
    def render_row(tag: str, cells: Sequence[Cell], is_indented: bool = False) -> str:
        elements = []
        for index, cell in enumerate(cells):
            attributes = ' scope="col"' if tag == "th" else ""
            if index in table.numeric_columns:
                attributes += ' class="number"'
            indentation = "&emsp;" if is_indented and index == 0 else ""
            elements.append(f"<{tag}{attributes}>{indentation}{_format_html_cell(cell)}</{tag}>")
        return f"<tr>{''.join(elements)}</tr>"

    lines = ["<table>"]
    if table.title:
        lines.append(f"<caption>{_format_html_cell(table.title)}</caption>")
    lines += [f"<thead>{render_row('th', table.header)}</thead>", "<tbody>"]
    for row_index, row in enumerate(table.rows[:max_rows]):
        lines.append(render_row("td", row, row_index in table.indented_rows))
    lines.append("</tbody></table>")
    if len(table.rows) > max_rows:
        lines.append(f"<p>{len(table.rows) - max_rows:,} more rows are not shown.</p>")
    return "\n".join(lines)


def _format_html_cell(cell: Cell) -> str:
    return html.escape(format_value(cell, HTML_NOISE_MARK))
