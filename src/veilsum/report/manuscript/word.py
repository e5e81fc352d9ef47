"""Lay out a Word document as journals ask for it: plain styles, tables with three rules, and numbered pages.

Text enters the document only through `_add_text`, which escapes the characters that XML cannot hold.
"""

import datetime
import io
from collections.abc import Sequence
from typing import Any

import docx
from docx.enum.style import WD_STYLE_TYPE
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Mm, Pt, RGBColor

from veilsum.results.render import escape_text, format_value, get_display_width
from veilsum.results.table import Cell, ResultTable

_TEXT_WIDTH_MM = 170  # A4, less the margins.
_BODY_FONT = "Times New Roman"
_TABLE_FONT = "Arial"
_EAST_ASIAN_FONT = "SimSun"
_MAX_UNBROKEN_ROWS = 45  # A longer table does not fit on a page.
_MILLIMETRES_PER_CHARACTER = 1.55
_CELL_PADDING_MM = 4

# For each paragraph style: its font, size, weight, and the space before and after it.
_STYLES = {
    "Normal": (_BODY_FONT, 11, False, 0, 8),
    "Title": (_BODY_FONT, 17, True, 0, 10),
    "Heading 1": (_BODY_FONT, 13, True, 16, 6),
    "Heading 2": (_BODY_FONT, 11, True, 10, 4),
    "Caption": (_TABLE_FONT, 9, False, 18, 5),
    "Table Text": (_TABLE_FONT, 8.5, False, 1.5, 1.5),
    "Table Note": (_TABLE_FONT, 7.5, False, 4, 0),
    "Figure Legend": (_TABLE_FONT, 8.5, False, 6, 22),
}


class WordDocument:
    """A document that is built from the top down."""

    def __init__(self, title: str, authors: str) -> None:
        self._document: Any = docx.Document()
        properties = self._document.core_properties
        properties.title = escape_text(title)[:255]
        properties.author = properties.last_modified_by = escape_text(authors)[:255]
        properties.comments = ""
        properties.created = properties.modified = datetime.datetime.now(datetime.UTC)
        section = self._document.sections[0]
        section.page_width, section.page_height = Mm(210), Mm(297)
        section.left_margin = section.right_margin = Mm(20)
        section.top_margin = section.bottom_margin = Mm(22)
        self._style_ids = {name: self._define_style(name, *settings) for name, settings in _STYLES.items()}
        self._document.styles["Normal"].paragraph_format.line_spacing = 1.5
        footer = section.footer.paragraphs[0]
        footer.alignment = WD_ALIGN_PARAGRAPH.CENTER
        footer._p.append(_create_element("w:fldSimple", instr="PAGE"))
        self.add_paragraph(title, "Title")

    def add_paragraph(self, text: str, style: str = "Normal", *, bold_prefix: str = "") -> Any:
        """Add a paragraph of `text`, after `bold_prefix`."""
        paragraph = self._document.add_paragraph()
        paragraph._p.style = self._style_ids[style]
        if bold_prefix:
            _add_text(paragraph, f"{bold_prefix} ").bold = True
        _add_text(paragraph, text)
        return paragraph

    def add_heading(self, text: str, level: int = 1, *, starts_page: bool = False) -> None:
        """Add a heading of the first or second `level`."""
        self.add_paragraph(text, f"Heading {level}").paragraph_format.page_break_before = starts_page or None

    def add_table(self, number: str, title: str, tables: Sequence[ResultTable], notes: Sequence[str]) -> None:
        """Add a caption, then `tables`, then `notes`. They stay on one page if they are short enough."""
        self.add_paragraph(title, "Caption", bold_prefix=number).paragraph_format.keep_with_next = True
        for index, table in enumerate(tables):
            if index or table.title:
                self.add_paragraph(table.title, "Table Text").paragraph_format.keep_with_next = True
            self._add_grid(table)
        self.add_paragraph(" ".join(notes), "Table Note").paragraph_format.keep_together = True

    def add_figure(self, number: str, title: str, legend: str, image: bytes, width_inches: float) -> None:
        """Add a PNG `image` above its legend."""
        paragraph = self.add_paragraph("", "Table Text")
        paragraph.alignment = WD_ALIGN_PARAGRAPH.CENTER
        paragraph.paragraph_format.keep_with_next = True
        width = Mm(min(width_inches * 25.4, _TEXT_WIDTH_MM))
        picture = paragraph.add_run().add_picture(io.BytesIO(image), width=width)
        picture._inline.docPr.set("descr", escape_text(title))
        legend_paragraph = self.add_paragraph(legend, "Figure Legend", bold_prefix=f"{number} {title}.")
        legend_paragraph.paragraph_format.keep_together = True

    def to_bytes(self) -> bytes:
        """Return the content of the .docx file."""
        buffer = io.BytesIO()
        self._document.save(buffer)
        return buffer.getvalue()

    def _define_style(
        self, name: str, font: str, size: float, is_bold: bool, before: float, after: float
    ) -> str:
        """Create or restyle the paragraph style `name`, and return its id."""
        styles = self._document.styles
        style = styles[name] if name in styles else styles.add_style(name, WD_STYLE_TYPE.PARAGRAPH)
        # The template's theme fonts would override the named ones, and its title has a coloured rule.
        for element in style.element.xpath("w:rPr/w:rFonts | w:pPr/w:pBdr"):
            element.getparent().remove(element)
        style.font.name = font
        style.element.rPr.rFonts.set(qn("w:eastAsia"), _EAST_ASIAN_FONT)
        style.font.size = Pt(size)
        style.font.bold = is_bold
        style.font.color.rgb = RGBColor(0, 0, 0)
        style.paragraph_format.space_before = Pt(before)
        style.paragraph_format.space_after = Pt(after)
        style.paragraph_format.line_spacing = 1
        return str(style.style_id)

    def _add_grid(self, table: ResultTable) -> None:
        header = [format_value(cell) if not isinstance(cell, str) else cell for cell in table.header]
        texts = [header, *([_format_cell(cell) for cell in row] for row in table.rows)]
        widths = _compute_column_widths(texts)
        grid = self._document.add_table(0, len(header))
        grid.autofit = False
        for column, width in zip(grid.columns, widths, strict=True):
            column.width = Mm(width)
        for row_index, row_texts in enumerate(texts):
            row = grid.add_row()
            row_properties = row._tr.get_or_add_trPr()
            row_properties.append(_create_element("w:cantSplit"))
            if row_index == 0:
                row_properties.append(_create_element("w:tblHeader"))
            rules = ["top", "bottom"] if row_index == 0 else ["bottom"] if row_index == len(texts) - 1 else []
            for column_index, (cell, text) in enumerate(zip(row.cells, row_texts, strict=True)):
                _add_rules(cell, rules)
                paragraph = cell.paragraphs[0]
                paragraph._p.style = self._style_ids["Table Text"]
                if row_index == 0 or len(texts) <= _MAX_UNBROKEN_ROWS:
                    paragraph.paragraph_format.keep_with_next = True
                if column_index in table.numeric_columns:
                    paragraph.alignment = WD_ALIGN_PARAGRAPH.CENTER
                if column_index == 0 and row_index - 1 in table.indented_rows:
                    paragraph.paragraph_format.left_indent = Mm(4)
                if row_index:
                    _add_text(paragraph, text)
                else:
                    cell._tc.get_or_add_tcPr().append(_create_element("w:vAlign", val="bottom"))
                    paragraph.add_run("\n".join(map(escape_text, text.split("\n")))).bold = True


def _add_text(paragraph: Any, text: str) -> Any:
    return paragraph.add_run(escape_text(text))


def _format_cell(cell: Cell) -> str:
    return format_value(cell, "≈")


def _create_element(tag: str, **attributes: str) -> Any:
    return OxmlElement(tag, {qn(f"w:{name}"): value for name, value in attributes.items()})


def _add_rules(cell: Any, sides: Sequence[str]) -> None:
    if sides:
        borders = _create_element("w:tcBorders")
        borders.extend(_create_element(f"w:{side}", val="single", sz="6", color="000000") for side in sides)
        cell._tc.get_or_add_tcPr().append(borders)


def _compute_column_widths(rows: Sequence[Sequence[str]]) -> list[float]:
    """Return widths in millimetres that fill the line. If the text does not fit, the widest columns wrap first."""
    widths = [
        _CELL_PADDING_MM
        + _MILLIMETRES_PER_CHARACTER
        * max(get_display_width(line) for text in column for line in text.split("\n"))
        for column in zip(*rows, strict=True)
    ]
    available = float(_TEXT_WIDTH_MM)
    if sum(widths) <= available:
        return [width + (available - sum(widths)) / len(widths) for width in widths]
    for rank, index in enumerate(sorted(range(len(widths)), key=widths.__getitem__)):
        widths[index] = min(widths[index], available / (len(widths) - rank))
        available -= widths[index]
    return widths
