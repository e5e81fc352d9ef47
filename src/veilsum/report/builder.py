"""Build a privacy report, and save it as HTML or JSON."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from veilsum.analyses import registry
from veilsum.errors import InputError
from veilsum.plan import MAX_UNITS
from veilsum.report.content import ReportData, collect_report_data
from veilsum.study.backends import create_backend, open_site_ledger
from veilsum.threats.preview import validate_count, validate_path
lazy from veilsum.report.html import render_page

OUTPUT_FORMATS = ("html", "json")

# Only a file that starts with one of these is overwritten, so a mistyped path cannot destroy a ledger, a key or data.
_REPORT_PREFIXES = (b"<!doctype html>\n<!-- veilsum report -->", b'{\n "format": "veilsum report"')


class PrivacyReport:
    """A study's purpose, threat model, budget, results and ledger. Create one with `build`."""

    def __init__(self, data: ReportData) -> None:
        self._data = data

    def to_dict(self) -> dict[str, Any]:
        """Return the data that `veilsum report --format json` prints. Unlike the HTML, it has all rows."""
        return self._data.to_dict()

    def html(self) -> str:
        """Return the report as a self-contained HTML page."""
        return render_page(self._data)

    def save(self, path: str | os.PathLike[str], output_format: str | None = None) -> None:
        """Write the report to a file.

        Args:
            path: The file to write. An existing file is overwritten only if it is empty or a report.
            output_format: "html" or "json". The default is "json" for a .json file, and otherwise "html".

        Raises:
            InputError: If `output_format` is unknown, or `path` is another file or cannot be written.
        """
        output_path = validate_path(path)
        if resolve_output_format(output_path, output_format) == "json":
            content = json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"
        else:
            content = self.html()
        try:
            _check_replaceable(output_path)
            output_path.write_bytes(content.encode(errors="backslashreplace"))
        except OSError as error:
            raise InputError(
                f"{output_path} cannot be written: {error.strerror}. Choose another path."
            ) from None


def build(
    study: str | os.PathLike[str],
    *,
    purpose: str = "",
    rows: int | None = None,
    assume: Mapping[str, float] | None = None,
    data: str | os.PathLike[str] | None = None,
    site: str | None = None,
    key: str | os.PathLike[str] | None = None,
) -> PrivacyReport:
    """Build a report from a study file and its ledger. This reads no data and spends no budget.

    Before anything is charged, the report is an application for ethics review.

    Args:
        study: The study file.
        purpose: A description of what the study is for. The default is that under [ethics].
        rows: A rough public row count, from which precision is predicted. The default is a released count.
        assume: Assumptions for that prediction, such as {"died": 0.1}, as for `veilsum.threats.plan`.
        data: A file of synthetic or public rows to predict from, instead of `assume`.
        site: The name of a site whose own ledger is read instead of the study's.
        key: An analyst's key file, for reading the ledger of a deployment's coordinator.

    Returns:
        The report.

    Raises:
        InputError: If the study file or an argument is invalid.
    """
    return PrivacyReport(
        load_report_data(study, purpose=purpose, rows=rows, assume=assume, data=data, site=site, key=key)
    )


def load_report_data(
    study: str | os.PathLike[str],
    *,
    purpose: str = "",
    rows: int | None = None,
    assume: Mapping[str, float] | None = None,
    data: str | os.PathLike[str] | None = None,
    site: str | None = None,
    key: str | os.PathLike[str] | None = None,
) -> ReportData:
    """Validate the arguments of `build`, and read the study file and its ledger."""
    config = registry.load_study_config(validate_path(study))
    row_count = None if rows is None else validate_count("rows", rows, 1, MAX_UNITS)
    key_path = None if key is None else validate_path(key)
    ledger = create_backend(config, key=key_path) if site is None else open_site_ledger(config, site)
    data_path = None if data is None else validate_path(data)
    return collect_report_data(
        config, ledger.list_entries(), str(purpose), row_count, site, assume, data_path
    )


def write(
    study: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    purpose: str = "",
    rows: int | None = None,
    assume: Mapping[str, float] | None = None,
    data: str | os.PathLike[str] | None = None,
    site: str | None = None,
    key: str | os.PathLike[str] | None = None,
) -> None:
    """Build a report and save it.

    Args:
        study: The study file.
        out: The file to write: JSON if its suffix is .json, and otherwise HTML.
        purpose: A description of what the study is for. The default is that under [ethics].
        rows: A rough public row count, from which precision is predicted. The default is a released count.
        assume: Assumptions for that prediction, such as {"died": 0.1}, as for `veilsum.threats.plan`.
        data: A file of synthetic or public rows to predict from, instead of `assume`.
        site: The name of a site whose own ledger is read instead of the study's.
        key: An analyst's key file, for reading the ledger of a deployment's coordinator.

    Raises:
        InputError: If the study file or an argument is invalid, or `out` is another file or cannot be written.
    """
    build(study, purpose=purpose, rows=rows, assume=assume, data=data, site=site, key=key).save(out)


def resolve_output_format(output_path: Path | None, output_format: str | None) -> str:
    """Return `output_format` in lower case, or if it is None, the format that the suffix of `output_path` implies."""
    if output_format is None:
        return "json" if output_path and output_path.suffix.lower() == ".json" else "html"
    if str(output_format).lower() not in OUTPUT_FORMATS:
        raise InputError(
            f"A report's format is html or json, not {output_format!r:.40}. For CSV, use veilsum run or veilsum budget."
        )
    return output_format.lower()


def _check_replaceable(path: Path) -> None:
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not file.read(100).startswith(_REPORT_PREFIXES):
                raise InputError(
                    f"{path} exists and is not a report. Choose another path, or delete the file."
                )
