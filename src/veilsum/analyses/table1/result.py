"""The result of Table 1: its rows, its printed lines, and the standardised differences between its groups."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from veilsum.analyses.base import (
    Label,
)
from veilsum.analyses.clinical import (
    ClinicalResult,
    estimate_to_dict,
    format_point_estimate,
    make_unique_key,
)
from veilsum.analyses.table1.estimator import COUNT_STATISTICS, StoredTable1, Table1Row
from veilsum.errors import InputError
from veilsum.inference.intervals import Estimate
from veilsum.ledger.ledger import ReleaseOutcome
from veilsum.results.base import NOISE_INTERVAL, TOTAL_INTERVAL
from veilsum.results.render import format_value
from veilsum.results.table import INTERVAL_SUFFIXES, Block, Cell, Number, ResultTable, format_estimate_cells

MAX_PRINTED_DIFFERENCES = 2  # With more groups, the standardised differences are in a table of their own.
_MAX_DIFFERENCE = 10.0  # The standardised difference between proportions of 0 and 1 is infinite.


class Table1Line(NamedTuple):
    """A printed line of Table 1, which combines related statistics.

    Attributes:
        variable: The name of its variable.
        kind: The statistics: a level's count and percentage; the mean and SD; the median, Q1 and Q3; or the count
            of missing values.
        level: The level, if `kind` is "level".
        cells: The statistics overall, then in each group. A statistic is None if it is only noise.
        differences: The standardised difference of each later group from the first, or None if it is only noise.
    """

    variable: str
    kind: Literal["level", "mean", "median", "missing"]
    level: Label | None
    cells: list[tuple[Estimate | None, ...]]
    differences: list[Estimate | None]

    @property
    def decimal_places(self) -> int:
        """The decimal places that give three significant digits, or more if the intervals are narrow."""
        estimates = [cell[0] for cell in self.cells if cell[0]]
        if self.kind in ("level", "missing") or not estimates:
            return 0
        magnitude = max(abs(estimate.value) for estimate in estimates) or 1
        width = max(min(estimate.high - estimate.low for estimate in estimates), magnitude / 1e4)
        return min(max(2 - math.floor(math.log10(magnitude)), -math.floor(math.log10(width or 1)), 0), 30)

    def format_cells(self, percent_sign: str = "%") -> list[Cell]:
        """Return the text of `cells`. One whose first statistic is only noise is blank."""
        texts: list[Cell] = []
        for cell in self.cells:
            first, *others = (
                format_point_estimate(estimate, 1 if self.kind == "level" and index else self.decimal_places)
                if estimate
                else "–"
                for index, estimate in enumerate(cell)
            )
            if cell[0] is None:
                texts.append("")
            elif self.kind == "median":
                texts.append(t"{first} [{others[0]}, {others[1]}]")
            elif self.kind == "missing" or (self.kind == "level" and cell[1] is None):
                texts.append(first)
            else:
                texts.append(t"{first} ({others[0]}{percent_sign if self.kind == 'level' else ''})")
        return texts


class Table1(ClinicalResult):
    """A table of baseline characteristics.

    Each of `rows` has one `value`, with its `variable`, `level`, `statistic` and `group`. The first group is "Overall".
    The statistic "smd" is the standardised difference of a group from the first declared group. A value other than a
    count is None if it is only noise.

    Attributes:
        by: The name of the grouping column, if there is one.
        groups: Its levels.
    """

    def __init__(self, outcome: ReleaseOutcome, answer: StoredTable1) -> None:
        self._stored = answer
        self.by: str | None = answer.by.name if answer.by else None
        self.groups: tuple[Label, ...] = answer.by.labels if answer.by else ()
        self._group_labels = [make_unique_key("Overall", list(map(str, self.groups))), *self.groups]
        self._lines = list(_build_lines(answer.rows))
        records: list[tuple[tuple[Any, ...], Estimate, bool]] = [
            ((row.variable, row.level, row.statistic, group), row.estimates[index], index in row.blanks)
            for row in answer.rows
            for index, group in enumerate(self._group_labels)
        ]
        if answer.counts_are_consistent:  # A replay of an older answer keeps the rows that it had.
            records += [
                (
                    (line.variable, line.level, "smd", group),
                    difference or Estimate(0, 0, 0, True),
                    not difference,
                )
                for line in self._lines
                for group, difference in zip(self.groups[1:], line.differences, strict=False)
            ]
        keys = {
            name: [key[index] for key, _, _ in records]
            for index, name in enumerate(("variable", "level", "statistic", "group"))
        }
        interval = TOTAL_INTERVAL if answer.includes_sampling_error else NOISE_INTERVAL
        estimates = [estimate for _, estimate, _ in records]
        super().__init__(outcome, keys, {"value": estimates}, answer.notes, interval=interval)
        for row, (_, estimate, is_blank) in zip(self.rows, records, strict=True):
            if row["statistic"] in COUNT_STATISTICS:
                row |= estimate_to_dict("value", estimate, is_count=True)
            elif is_blank:
                row |= {f"value{suffix}": None for suffix in INTERVAL_SUFFIXES}

    def list_sizes(self) -> list[Estimate | None]:
        """Return the overall size, then that of each group. A size that is only noise is None."""
        return [self._stored.rows[0].get_estimate(index) for index in range(len(self._group_labels))]

    def list_lines(self) -> list[Table1Line]:
        """Return the printed lines that follow the sizes."""
        return list(self._lines)

    def build_blocks(self) -> list[Block]:
        header: list[Cell] = [self.labels.get_label(self.by) if self.by else "", *self._list_group_headings()]
        shows_differences = len(self.groups) - 1 <= MAX_PRINTED_DIFFERENCES
        if shows_differences:
            header += self._list_difference_headings()
        rows: list[list[Cell]] = [
            ["n", *(format_point_estimate(size, 0) if size else "" for size in self.list_sizes())]
        ]
        indented_rows: set[int] = set()
        for variable, lines in itertools.groupby(self._lines, lambda line: line.variable):
            rows.append([self.labels.format_heading(variable)])
            for line in lines:
                indented_rows.add(len(rows))
                differences = map(_format_difference, line.differences if shows_differences else ())
                rows.append([self._get_line_label(line), *line.format_cells(), *differences])
        rows = [[*row, *[""] * (len(header) - len(row))] for row in rows]
        return [ResultTable(header, rows, range(1, len(header)), indented_rows=indented_rows)]

    def build_detail_blocks(self) -> list[Block]:
        rows: list[list[Cell]] = []
        for row in self._stored.rows:
            parts = (row.variable and self.labels.get_label(row.variable), row.level, row.statistic)
            convert: Callable[[float], float] = round if row.statistic in COUNT_STATISTICS else float
            intervals = [
                format_estimate_cells(convert(value), convert(low), convert(high))[1]
                for value, low, high, _ in row.estimates
            ]
            rows.append([", ".join(format_value(part) for part in parts if part is not None), *intervals])
        header = ["", *self._list_group_headings()]
        title = f"The {self._get_interval_heading()} of each estimate"
        blocks: list[Block] = [ResultTable(header, rows, range(1, len(header)), title=title)]
        if len(self.groups) - 1 > MAX_PRINTED_DIFFERENCES:
            rows = [
                [
                    t"{self.labels.get_label(line.variable)}, {self._get_line_label(line)}",
                    *map(_format_difference, line.differences),
                ]
                for line in self._lines
                if line.differences
            ]
            header = ["", *self._list_difference_headings()]
            blocks.append(ResultTable(header, rows, range(1, len(header)), title="Standardised differences"))
        return blocks

    def caption(self) -> list[str]:
        _, *common_lines = super().caption()
        sentences = ["Percentages exclude missing values, which are shown only where they exceed the noise."]
        if self.by and not self._stored.counts_are_consistent:
            sentences.append(f"Overall includes rows with no {self.by}.")
        if len(self.groups) > 1:
            first_group = format_value(self._list_group_headings()[1])
            sentences.append(f"SMD is the standardised mean difference from the group {first_group}.")
        if any(None in cell for line in self._lines for cell in line.cells):
            sentences.append("A value that is only noise is left blank.")
        exception = ", except that counts have no sampling error"
        if not (self._stored.counts_are_consistent and self._stored.includes_sampling_error):
            exception = ""
        sentences.append(
            f"The {self._get_interval_heading()}s ({self.interval}{exception}) are in rows, JSON, CSV and reports."
        )
        return [" ".join(sentences), *common_lines]

    def _plot_estimates(self, estimates: str | Sequence[str] | None, ax: Any) -> Any:
        raise InputError("Table 1 mixes counts, percentages and means. Print it, or plot from to_pandas().")

    def _list_group_headings(self) -> list[Cell]:
        labels = (self.labels.find_value_label(self.by or "", group) or group for group in self.groups)
        return [self._group_labels[0], *labels]

    def _list_difference_headings(self) -> list[Cell]:
        headings = self._list_group_headings()[2:]
        return ["SMD (95% interval)"] if len(headings) == 1 else [t"SMD, {heading}" for heading in headings]

    def _get_line_label(self, line: Table1Line) -> Cell:
        if line.kind == "level":
            return self.labels.find_value_label(line.variable, line.level) or line.level
        return {"mean": "mean (SD)", "median": "median [Q1, Q3]", "missing": "missing"}[line.kind]


def _build_lines(rows: Iterable[Table1Row]) -> Iterator[Table1Line]:
    for (variable, level), level_rows in itertools.groupby(rows, lambda row: (row.variable, row.level)):
        if variable is not None:
            yield from _build_level_lines(variable, level, {row.statistic: row for row in level_rows})


def _build_level_lines(
    variable: str, level: Label | None, rows: Mapping[str, Table1Row]
) -> Iterator[Table1Line]:
    def list_cells(*statistics: str) -> list[tuple[Estimate | None, ...]]:
        indices = range(len(rows[statistics[0]].estimates))
        return [tuple(rows[statistic].get_estimate(index) for statistic in statistics) for index in indices]

    if rows.keys() >= {"mean", "sd"}:
        cells = list_cells("mean", "sd")
        # Noise in an SD only scales a difference, so only the marks of the means carry over.
        moments = [(mean, stddev and stddev._replace(mostly_noise=False)) for mean, stddev in cells]
        differences = [_propagate_intervals(_standardize_means, (*moments[1], *each)) for each in moments[2:]]
        yield Table1Line(variable, "mean", None, cells, differences)
    if rows.keys() >= {"median", "q1", "q3"}:
        yield Table1Line(variable, "median", None, list_cells("median", "q1", "q3"), [])
    if rows.keys() >= {"count", "percent"}:
        cells = list_cells("count", "percent")
        percents = [count and percent for count, percent in cells]
        differences = [
            _propagate_intervals(_standardize_percents, (percents[1], each)) for each in percents[2:]
        ]
        yield Table1Line(variable, "level", level, cells, differences)
    if "missing" in rows and any(cell[0] and cell[0].value for cell in list_cells("missing")):
        yield Table1Line(variable, "missing", None, list_cells("missing"), [])


def _standardize_means(first_mean: float, first_stddev: float, mean: float, stddev: float) -> float:
    """Return the difference of two means over the root mean square of their standard deviations."""
    difference = (mean - first_mean) / max(math.hypot(first_stddev, stddev) / math.sqrt(2), 1e-300)
    return min(max(difference, -_MAX_DIFFERENCE), _MAX_DIFFERENCE)


def _standardize_percents(first_percent: float, percent: float) -> float:
    first_stddev, stddev = (math.sqrt(max(value * (100 - value), 0)) for value in (first_percent, percent))
    return _standardize_means(first_percent, first_stddev, percent, stddev)


def _propagate_intervals(
    function: Callable[..., float], inputs: Sequence[Estimate | None]
) -> Estimate | None:
    """Apply `function` to independent `inputs`, or return None if any is None.

    Moving one input to either of its limits changes the result. The changes on each side add in quadrature.
    """
    estimates = [estimate for estimate in inputs if estimate]
    if len(estimates) < len(inputs):
        return None
    values = [estimate.value for estimate in estimates]
    value = function(*values)
    changes = [
        [
            function(*values[:index], limit, *values[index + 1 :]) - value
            for limit in (estimate.low, estimate.high)
        ]
        for index, estimate in enumerate(estimates)
    ]
    return Estimate(
        value,
        value - math.hypot(*(min(0, *pair) for pair in changes)),
        value + math.hypot(*(max(0, *pair) for pair in changes)),
        any(estimate.mostly_noise for estimate in estimates),
    )


def _format_difference(difference: Estimate | None) -> Cell:
    if difference is None:
        return ""
    value = Number(f"{difference.value:z.2f}", difference.mostly_noise)
    return t"{value} ({difference.low:z.2f} to {difference.high:z.2f})"
