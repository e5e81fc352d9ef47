"""Assemble the manuscript and its figures, and write them without replacing a file that was edited."""

import hashlib
import importlib.util
import io
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

lazy from matplotlib import style

from veilsum.errors import InputError
from veilsum.report.builder import load_report_data
from veilsum.report.content import ReportData
from veilsum.report.descriptions import format_inline_phrase
from veilsum.report.manuscript.exhibits import Exhibit, ManuscriptFigure, ManuscriptTable, build_exhibit
from veilsum.report.manuscript.methods import (
    build_release_table,
    describe_privacy,
    describe_statistical_analysis,
)
from veilsum.results.base import SIMULATED_TITLE
from veilsum.results.charts import ForestChart
from veilsum.threats.preview import validate_path
lazy from veilsum.report.manuscript.word import WordDocument
lazy from veilsum.results import chart_plots, plots

DOCUMENT_NAME = "manuscript.docx"
# Lists the SHA-256 of each file that was written, so that a later run can tell whether someone edited it.
MANIFEST_NAME = ".veilsum-manuscript.json"
MAX_RELEASES = 200
IMAGE_DPI = 300

# SVG labels remain text, and a PDF embeds TrueType fonts, because many publishers reject Type 3.
_FIGURE_STYLE: list[Any] = ["default", {"svg.fonttype": "none", "pdf.fonttype": 42}]


def write_manuscript(
    study: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    releases: Sequence[str] | None = None,
    site: str | None = None,
    key: str | os.PathLike[str] | None = None,
) -> list[Path]:
    """Write manuscript.docx, and each figure as SVG and PDF. This reads no data and spends no budget.

    Args:
        study: The study file.
        out: The directory to write to, which is created if needed.
        releases: The names of the releases to show, in order. The default is all of them, declared ones first.
        site: The name of a site whose own ledger is read instead of the study's.
        key: An analyst's key file, for reading the ledger of a deployment's coordinator.

    Returns:
        The paths of the files, the document first.

    Raises:
        InputError: If python-docx is not installed, nothing has been released, an argument is invalid, or `out`
            holds a file of the same name that was edited or that veilsum did not write.
    """
    if importlib.util.find_spec("docx") is None:
        raise InputError(
            'A manuscript needs python-docx, which is not installed. Run: pip install "veilsum[docx]"'
        )
    directory = validate_path(out)
    data = load_report_data(study, site=site, key=key)
    entries = data.select_released_entries(releases)
    if not entries:
        raise InputError(
            "The study has released nothing, so there is no result to write up. Run veilsum run first."
        )
    if len(entries) > MAX_RELEASES:
        raise InputError(
            f"A manuscript shows up to {MAX_RELEASES} releases, not {len(entries):,}. Name those to show in releases."
        )
    files = _build_files(data, [exhibit for entry in entries if (exhibit := build_exhibit(data, entry))])
    try:
        _replace_files(directory, files)
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be written: {error.strerror}. Choose another path."
        ) from None
    return [directory / name for name in files]


def _build_files(data: ReportData, exhibits: Sequence[Exhibit]) -> dict[str, bytes]:
    """Return the content of each file by name, the document first."""
    ethics = data.config.ethics
    authors = ", ".join(ethics.investigators)
    document = WordDocument(ethics.title or data.config.name, authors)
    for line in filter(None, [authors, ethics.protocol_number and f"Protocol {ethics.protocol_number}"]):
        document.add_paragraph(line)
    document.add_heading("Methods")
    document.add_heading("Statistical analysis", 2)
    for paragraph in describe_statistical_analysis(data, [exhibit.entry for exhibit in exhibits]):
        document.add_paragraph(paragraph)
    document.add_heading("Privacy protection", 2)
    for paragraph in describe_privacy(data):
        document.add_paragraph(paragraph)

    tables: dict[str, ManuscriptTable] = {}
    figures: dict[str, ManuscriptFigure] = {}
    supplementary_figures: dict[str, ManuscriptFigure] = {}
    # A figure that repeats its table is supplementary, unless the paper would have no forest plot without it.
    has_forest = any(
        exhibit.figure
        and isinstance(exhibit.figure.charts[0], ForestChart)
        and not exhibit.figure.repeats_table
        for exhibit in exhibits
    )
    document.add_heading("Results")
    for exhibit in exhibits:
        references = [f"Table {len(tables) + 1}"]
        tables[references[0]] = exhibit.table
        if exhibit.figure and exhibit.figure.repeats_table and has_forest:
            references.append(f"Figure S{len(supplementary_figures) + 1}")
            supplementary_figures[references[-1]] = exhibit.figure
        elif exhibit.figure:
            references.append(f"Figure {len(figures) + 1}")
            figures[references[-1]] = exhibit.figure
            has_forest |= exhibit.figure.repeats_table
        document.add_paragraph(_cite_exhibit(exhibit, references))

    files = {DOCUMENT_NAME: b""}
    document.add_heading("Tables", starts_page=True)
    for number, table in tables.items():
        document.add_table(f"{number}.", *table)
    if figures:
        document.add_heading("Figures", starts_page=True)
        files |= _add_figures(document, figures)
    document.add_heading("Supplement", starts_page=True)
    document.add_table("Table S1.", *build_release_table(data))
    document.add_paragraph("")
    files |= _add_figures(document, supplementary_figures)
    return files | {DOCUMENT_NAME: document.to_bytes()}


def _cite_exhibit(exhibit: Exhibit, references: Sequence[str]) -> str:
    """Return the sentence of the Results section that refers to the table and figure of `exhibit`."""
    citation = "; ".join(references)
    if not exhibit.summary:
        return f"{' and '.join(references)}: {format_inline_phrase(exhibit.table.title).rstrip('.')}."
    if exhibit.summary.endswith(")"):
        return f"{exhibit.summary[:-1]}; {citation})."
    return f"{exhibit.summary} ({citation})."


def _add_figures(document: WordDocument, figures: Mapping[str, ManuscriptFigure]) -> dict[str, bytes]:
    """Add `figures` to `document` under their numbers, and return their vector files by name."""
    files: dict[str, bytes] = {}
    for number, content in figures.items():
        images = {}
        with style.context(_FIGURE_STYLE), plots.ignore_missing_glyphs():
            figure = chart_plots.build_chart_figure(
                content.charts, SIMULATED_TITLE if content.simulated else ""
            )
            for image_format in ("png", "svg", "pdf"):
                buffer = io.BytesIO()
                figure.savefig(buffer, format=image_format, dpi=IMAGE_DPI)
                figure.set_layout_engine("none")  # The first layout serves all formats.
                images[image_format] = buffer.getvalue()
        if characters := chart_plots.find_missing_glyphs(figure):
            raise InputError(
                f"No installed font can draw {characters[:10]!r} in {number}. Install one, such as Noto Sans CJK "
                "for Chinese, or change the label."
            )
        document.add_figure(
            f"{number}.", content.title, content.legend, images.pop("png"), figure.get_figwidth()
        )
        stem = number.lower().replace(" ", "-")
        files |= {f"{stem}.{image_format}": image for image_format, image in images.items()}
    return files


def _replace_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, and remove the unedited files of an earlier run that are not among them."""
    manifest_path = directory / MANIFEST_NAME
    try:
        earlier_digests = dict(json.loads(manifest_path.read_bytes()))
    except FileNotFoundError, NotADirectoryError, TypeError, ValueError:
        earlier_digests = {}
    candidates = [directory / DOCUMENT_NAME, *directory.glob("figure-*")]
    unedited_paths = [
        path
        for path in candidates
        if path.is_file() and _hash_bytes(path.read_bytes()) == earlier_digests.get(path.name)
    ]
    for path in (directory / name for name in files):
        if path.exists(follow_symlinks=False) and path not in unedited_paths:
            raise InputError(
                f"{path} was edited, or veilsum did not write it. Choose another directory, or move the file."
            )
    directory.mkdir(parents=True, exist_ok=True)
    for path in unedited_paths:
        path.unlink()
    manifest_path.write_text(
        json.dumps({name: _hash_bytes(content) for name, content in files.items()}), "utf-8"
    )
    for name, content in files.items():
        (directory / name).write_bytes(content)


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
