"""`SyntheticData`: the rows of a released model, and its quality report. Neither reads data or costs budget."""

import html
import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from veilsum.analyses.synthesis.stored import StoredColumn, StoredPair, StoredSynthesis
from veilsum.errors import InputError
from veilsum.ledger import ReleaseOutcome
from veilsum.results.base import ReleaseResult, import_optional
from veilsum.results.render import escape_text, render_html, write_csv
from veilsum.results.table import Block, Number, Paragraph, ResultTable
lazy from veilsum.analyses.synthesis import plots, rows

MAX_TABLE_CELLS = 2 * 10**8  # of one drawn table
MARK_COLUMN = "synthetic"
TABLE_SUFFIXES = (".csv", ".parquet")
SYNTHETIC_NOTE = (
    "SYNTHETIC DATA: no row is a real person. Tests and intervals computed on these rows are not valid inference, "
    "because they ignore the privacy noise and the model's error. Confirm a finding with a release of its own."
)
SCOPE_NOTE = (
    "Only single columns and pairs of columns were measured. Relations among three or more columns were not, and "
    "any that the rows show come from the model."
)

_SHOWN_RELATIONS = 10  # in a terminal or notebook
_REPORT_STYLE = (
    "body{font-family:sans-serif;max-width:62rem;margin:2rem auto;padding:0 1rem}img{max-width:100%}"
    "table{border-collapse:collapse;margin:1rem 0}caption{text-align:left;font-weight:bold}"
    "td,th{padding:.2rem .7rem;border-bottom:1px solid #ddd;text-align:left}.number{text-align:right}"
)


class SyntheticData(ReleaseResult):
    """A model of the table. `to_pandas`, `to_polars` and `save` draw synthetic rows from it, at no cost.

    Printing it shows the quality report, which uses the noisy marginals alone.

    Attributes:
        number: The number of its charge, by which `Study.result` returns it again.
        row_count: The noisy number of real rows, which is the default number of rows to draw.
        column_names: The columns of the synthetic table.
        rows: The quality of each modeled column: its `bins`, the fraction that is `missing`, the total-variation
            `distance` between the model and the last noisy histogram, and the `noise_distance` that noise alone gives.
        relations: For each measured pair of columns, strongest first: `first`, `second`, the number of `rounds` that
            measured it, and Cramér's V as `measured`, with its 95% credible interval, and as `synthetic`.
    """

    def __init__(self, outcome: ReleaseOutcome, answer: StoredSynthesis) -> None:
        notes = [SYNTHETIC_NOTE, SCOPE_NOTE, *answer.notes]
        self._answer = answer
        self._max_row_count = MAX_TABLE_CELLS // len(answer.declarations)
        self.number: int = outcome.entry.number
        self.row_count: int = answer.row_count
        self.column_names: list[str] = list(answer.output_names)
        self.rows = list(map(_describe_column, answer.columns))
        pairs = sorted(answer.pairs, key=lambda pair: (-pair.measured_low, -pair.measured))
        self.relations: list[dict[str, Any]] = list(map(self._describe_pair, pairs))
        if self._is_mostly_noise:
            notes.insert(1, "The model is mostly noise: too few rows for this ε and this many columns.")
        super().__init__(outcome, tuple(notes))

    def to_pandas(self, row_count: int | None = None, *, sample_index: int = 0) -> Any:
        """Return synthetic rows as a pandas DataFrame, which `attrs["synthetic"]` marks.

        Dates become datetime64. Integer and Boolean columns that have missing values get nullable types.

        Args:
            row_count: The number of rows. The default is the attribute `row_count`.
            sample_index: Selects one of the model's samples. The same arguments always give the same rows.
        """
        pandas = import_optional("pandas")
        series = {}
        for name, values in self._draw_table(row_count, sample_index).items():
            is_null = np.ma.getmaskarray(values)
            dtypes = {"M": "datetime64[s]", "O": "str"}
            if is_null.any():
                dtypes |= {"i": "Int64", "b": "boolean"}
            series[name] = pandas.Series(values.data, dtype=dtypes.get(values.dtype.kind)).mask(is_null)
        frame = pandas.DataFrame(series)
        frame.attrs |= self._build_attributes()
        return frame

    def to_polars(self, row_count: int | None = None, *, sample_index: int = 0) -> Any:
        """Return synthetic rows as a Polars DataFrame, which a column `synthetic` marks. See `to_pandas`."""
        polars = import_optional("polars")
        series = {}
        for name, values in self._draw_table(row_count, sample_index).items():
            column = polars.Series(values.data.tolist() if values.dtype.kind == "O" else values.data)
            series[name] = column.scatter(np.flatnonzero(np.ma.getmaskarray(values)), None)
        return polars.DataFrame(series).with_columns(
            polars.lit(True).alias(name) for name in self._list_mark_columns()
        )

    def save(
        self, path: str | os.PathLike[str], row_count: int | None = None, *, sample_index: int = 0
    ) -> None:
        """Write synthetic rows to a file. The other parameters are as for `to_pandas`.

        Args:
            path: A .csv file, which a last column `synthetic` marks, or a .parquet file, which its metadata marks.
        """
        output_path = check_output_path(path, TABLE_SUFFIXES)
        table = self._draw_table(row_count, sample_index)
        try:
            if output_path.suffix.lower() == ".parquet":
                rows.write_parquet(table, output_path, self._build_attributes())
                return
            columns = {name: values.tolist() for name, values in table.items()}
            columns |= dict.fromkeys(self._list_mark_columns(), [True] * len(table[self.column_names[0]]))
            with output_path.open("w", encoding="utf-8", newline="") as file:
                write_csv(ResultTable.from_columns(columns), file)
        except OSError as error:
            raise InputError(f"Cannot write {output_path}: {error.strerror or error}") from None

    def plot_columns(self, columns: str | Sequence[str] | None = None) -> Any:
        """Plot each modeled column's noisy histogram beside the model's, and return the Matplotlib Figure.

        Args:
            columns: The columns to plot. The default is all of them.
        """
        return plots.plot_columns(self._answer, [columns] if isinstance(columns, str) else columns)

    def plot_correlations(self) -> Any:
        """Plot the measured and the synthetic association of each pair, and return the Matplotlib Figure."""
        return plots.plot_associations(self._answer)

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write the quality report, with its plots, to `path` as one self-contained .html file."""
        output_path = check_output_path(path, (".html",))
        title = html.escape(escape_text(f"Quality of the synthetic data {self.name or ''}".strip()))
        parts = [
            f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<title>{title}</title>',
            f"<style>{_REPORT_STYLE}</style>\n<h1>{title}</h1>",
            render_html(
                [Paragraph(self.caption()), *self.build_blocks()], max_rows=len(self.rows) + _SHOWN_RELATIONS
            ),
            *plots.render_figures(self._answer),
            render_html(self.build_detail_blocks(), max_rows=len(self.relations)),
            "</html>\n",
        ]
        try:
            output_path.write_text("\n".join(parts), encoding="utf-8")
        except OSError as error:
            raise InputError(f"Cannot write {output_path}: {error.strerror}") from None

    def to_dict(self) -> dict[str, Any]:
        fields = {"synthetic": True, "row_count": self.row_count, "relations": self.relations}
        return super().to_dict() | fields

    def build_blocks(self) -> list[Block]:
        column_count = len(self.rows)
        pair_count = column_count * (column_count - 1) // 2
        remeasured_count = sum(relation["rounds"] > 1 for relation in self.relations)
        summary = Paragraph(
            [
                f"A model of about {self.row_count:,} rows and {len(self.column_names)} columns.",
                f"Of {pair_count:,} pairs of modeled columns, {len(self.relations):,} were screened coarsely, and "
                f"{remeasured_count:,} of those were measured again in detail.",
            ]
        )
        column_table = ResultTable(
            ["column", "bins", "missing", "distance from noisy histogram", "expected from noise"],
            [
                [
                    row["column"],
                    row["bins"],
                    Number(f"{row['missing']:.1%}"),
                    Number(f"{row['distance']:.3f}"),
                    Number(f"{row['noise_distance']:.3f}"),
                ]
                for row in self.rows
            ],
            numeric_columns=range(1, 5),
            title="Columns (total-variation distance)",
        )
        if not self.relations:
            return [summary, column_table]
        return [summary, column_table, self._build_relation_table("Strongest relations", _SHOWN_RELATIONS)]

    def build_detail_blocks(self) -> list[Block]:
        if len(self.relations) <= _SHOWN_RELATIONS:
            return []
        return [self._build_relation_table("All measured relations", len(self.relations))]

    def _plot_estimates(self, estimates: str | Sequence[str] | None, ax: Any) -> Any:
        if ax is not None:
            raise InputError(
                "The columns of synthetic data are drawn on a figure of their own. Leave out ax."
            )
        return np.array(self.plot_columns(estimates).axes)

    @property
    def _is_mostly_noise(self) -> bool:
        noise_distances = [row["noise_distance"] for row in self.rows]
        return self.row_count < 4 * self._answer.row_count_stddev or float(np.median(noise_distances)) > 0.25

    def _list_mark_columns(self) -> list[str]:
        """Return the names of the constant columns that replace the caption in a format with no metadata."""
        names = [MARK_COLUMN, "simulated"] if self.simulated else [MARK_COLUMN]
        while not set(names).isdisjoint(map(str.lower, self.column_names)):
            names = [f"{name}_" for name in names]
        return names

    def _build_attributes(self) -> dict[str, object]:
        return {"synthetic": True, "caption": " ".join(self.caption()), "simulated": self.simulated}

    def _draw_table(self, row_count: int | None, sample_index: int) -> dict[str, rows.ColumnArray]:
        if row_count is None:
            # A row count that is only noise can be huge at a small ε.
            is_noise = self.row_count < 4 * self._answer.row_count_stddev
            row_count = min(self.row_count, 1000 if is_noise else self._max_row_count)
        _check_integer("row_count", row_count, 1, self._max_row_count)
        _check_integer("sample_index", sample_index, 0, 2**32)
        return rows.draw_table(self._answer, int(row_count), int(sample_index))

    def _describe_pair(self, pair: StoredPair) -> dict[str, Any]:
        return {
            "first": self._answer.columns[pair.first].name,
            "second": self._answer.columns[pair.second].name,
            "rounds": pair.round_count,
            "measured": pair.measured,
            "measured_low": pair.measured_low,
            "measured_high": pair.measured_high,
            "synthetic": pair.synthetic,
        }

    def _build_relation_table(self, title: str, max_rows: int) -> ResultTable:
        return ResultTable(
            ["column", "with", "measured", "V", "95% noise interval", "synthetic V"],
            [
                [
                    relation["first"],
                    relation["second"],
                    "in detail" if relation["rounds"] > 1 else "coarsely",
                    Number(f"{relation['measured']:.2f}"),
                    f"{relation['measured_low']:.2f} to {relation['measured_high']:.2f}",
                    Number(f"{relation['synthetic']:.2f}"),
                ]
                for relation in self.relations[:max_rows]
            ],
            numeric_columns=(3, 5),
            title=f"{title} (Cramér's V)",
        )


def check_output_path(path: str | os.PathLike[str], suffixes: tuple[str, ...]) -> Path:
    """Return `path`, or raise InputError unless it names a file with one of `suffixes` in an existing directory."""
    output_path = Path(path)
    if output_path.suffix.lower() not in suffixes or output_path.is_dir() or not output_path.parent.is_dir():
        raise InputError(f"{output_path} must name a {' or '.join(suffixes)} file in an existing directory.")
    return output_path


def _check_integer(name: str, value: object, minimum: int, maximum: int) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not minimum <= int(value) <= maximum
    ):
        raise InputError(f"{name} must be an integer from {minimum} to {maximum:,}, not {value!r:.60}.")


def _describe_column(column: StoredColumn) -> dict[str, Any]:
    modeled_shares = np.bincount(column.measured_groups, column.probabilities)
    return {
        "column": column.name,
        "bins": column.bin_count,
        "missing": column.probabilities[-1],
        "distance": float(np.abs(modeled_shares - column.measured_shares).sum() / 2),
        # The mean absolute value of Gaussian noise is √(2/π) standard deviations.
        "noise_distance": len(modeled_shares) * column.noise_stddev * (2 / np.pi) ** 0.5 / 2,
    }
