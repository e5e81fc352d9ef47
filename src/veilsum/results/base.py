"""The base classes of results. A result is built from its ledger entry alone, so a replay equals the first result."""

import contextlib
import datetime
import html
import importlib
import math
import re
from collections.abc import Iterator, Sequence
from types import NoneType
from typing import Any

import msgspec

from veilsum.accounting import PrivacyCost
from veilsum.config.requests import BoundsEstimate
from veilsum.errors import InputError
from veilsum.inference.intervals import CONFIDENCE
from veilsum.ledger.ledger import LedgerEntry, ReleaseOutcome
from veilsum.results.charts import Chart
from veilsum.results.labels import Labels
from veilsum.results.render import HTML_NOISE_MARK, escape_text, render_html, render_text
from veilsum.results.table import (
    CONFIDENCE_HEADING,
    INTERVAL_SUFFIXES,
    NOISE_HEADING,
    Block,
    ResultTable,
    add_noise_columns,
)
lazy from veilsum.results import chart_plots, plots

# The sources of error that an interval allows for, as stored in ledgers and shown in `Result.interval`.
NOISE_INTERVAL = "noise only"
TOTAL_INTERVAL = "noise and sampling"

SIMULATED_TITLE = "SIMULATED ENCLAVE"

_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


class ReleaseResult:
    """The result of any release. `len()` counts its rows, and iterating yields them.

    Attributes:
        rows: The released values, as a dict for each row.
        name: The name of the release, if it has one.
        date: When the release was made.
        replayed: Whether the result was read from the ledger, at no cost.
        epsilon: The ε of the release by itself. Releases that share a joint charge cost less than the sum of theirs.
        delta: The δ of the release.
        bounds: Descriptions of the clipping and contribution bounds that were applied.
        mechanism: A description of the noise.
        guarantee: Who the release protects people from.
        simulated: Whether the release relied on an enclave that no hardware protects.
        notes: Remarks that should be read with the values.
        labels: The display names of the study's columns and categories, which tables and figures use.
    """

    rows: list[dict[str, Any]]
    labels: Labels = Labels()

    def __init__(self, outcome: ReleaseOutcome, notes: tuple[str, ...]) -> None:
        charge = outcome.entry.charge
        self._entry = outcome.entry
        self.name: str | None = charge.name
        self.date: datetime.datetime = outcome.entry.date
        self.replayed: bool = outcome.replayed
        self.epsilon: float = float(charge.cost.epsilon)
        self.delta: float = float(charge.cost.delta)
        self.bounds: tuple[str, ...] = charge.bounds
        self.mechanism: str = charge.mechanism
        self.guarantee: str = charge.guarantee
        self.simulated: bool = charge.simulated
        self.notes: tuple[str, ...] = notes

    @property
    def columns(self) -> dict[str, list[Any]]:
        """The values of `rows`, by column."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return {name: [row.get(name) for row in self.rows] for name in names}

    def build_export_columns(self) -> dict[str, list[Any]]:
        """Return the columns of CSV output and data frames: `columns`, then any mostly-noise marks."""
        return add_noise_columns(self.columns, self._find_noise_dominated_rows())

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `--format json` prints."""
        return _charge_to_dict(self._entry) | {
            "replayed": self.replayed,
            "notes": list(self.notes),
            "rows": self.rows,
        }

    def to_pandas(self) -> Any:
        """Return the rows as a pandas DataFrame, with the caption in its `attrs`.

        Dates become datetime64. Integer and Boolean columns that have a null group get nullable types.
        """
        pandas = import_optional("pandas")
        columns = self._parse_date_columns()
        frame = pandas.DataFrame(
            {
                name: pandas.Series(values, dtype=_choose_pandas_dtype(values))
                for name, values in columns.items()
            }
        )
        frame = frame.astype(dict.fromkeys(self._list_null_estimate_columns(), float))
        frame.attrs |= {"caption": " ".join(self.caption()), "simulated": self.simulated}
        return frame

    def to_polars(self) -> Any:
        """Return the rows as a Polars DataFrame."""
        polars = import_optional("polars")
        dtypes = dict.fromkeys(self._list_null_estimate_columns(), polars.Float64)
        return polars.DataFrame(self._parse_date_columns(), schema_overrides=dtypes, strict=False)

    def build_blocks(self) -> list[Block]:
        """Return the tables and paragraphs that present this result. Subclasses override this."""
        return [ResultTable.from_records(self.rows, significant_digits=4)]

    def build_detail_blocks(self) -> list[Block]:
        """Return further tables that a report shows and a terminal omits."""
        return []

    def build_charts(self) -> list[Chart]:
        """Return the panels of this result's own figure, if it has one."""
        return []

    def plot(self, estimates: str | Sequence[str] | None = None, ax: Any = None) -> Any:
        """Draw the figure that a report or manuscript shows for this result.

        A model or treatment effect has a forest plot, a survival analysis has Kaplan–Meier curves, and a classifier's
        evaluation has ROC and calibration plots. A table of estimates has a panel of error bars for each estimate.

        Args:
            estimates: The name of one panel, such as "roc" or "calibration", or the names of the estimates to draw
                as error bars.
            ax: The Matplotlib Axes to draw on, or an array with one for each panel.

        Returns:
            The Axes, or an array with one for each panel.

        Raises:
            InputError: If the result has no such figure, or `ax` has the wrong number of Axes.
        """
        charts = [chart for chart in self.build_charts() if estimates in (None, chart.name)]
        if charts:
            return chart_plots.plot_charts(charts, ax, SIMULATED_TITLE if self.simulated else "")
        return self._plot_estimates(estimates, ax)

    def table(self) -> str:
        """Return the values as aligned text, without the caption."""
        return render_text(self.build_blocks())

    def caption(self) -> list[str]:
        """Return the sentences that should be read with the values: the notes, cost, bounds and guarantee."""
        charge = self._entry.charge
        cost = (
            charge.allocation.describe_share(charge.name)
            if charge.allocation and charge.name
            else charge.cost
        )
        summary = f"{cost}; {'; '.join(self.bounds)}."
        if self.replayed:
            summary += f" Made on {self.date:%Y-%m-%d}; replayed at no cost."
        return [*self.notes, summary, self.guarantee]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows)

    def __float__(self) -> float:
        names = self._list_value_columns()
        if len(self.rows) != 1 or len(names) != 1:
            raise InputError(
                f"float() needs a result with one value, but this has {len(self.rows)} row(s) of "
                f"{len(names)} value(s). Read the value from rows."
            )
        value = self.rows[0][names[0]]
        return math.nan if value is None else float(value)

    def __repr__(self) -> str:
        return "\n".join([self.table(), *map(escape_text, self.caption())])

    def _repr_html_(self) -> str:
        caption = escape_text(" ".join(self.caption())).replace("marked ~", f"marked {HTML_NOISE_MARK}")
        return (
            f"<div>\n{render_html(self.build_blocks())}\n<p><small>{html.escape(caption)}</small></p>\n</div>"
        )

    def _plot_estimates(self, estimates: str | Sequence[str] | None, ax: Any) -> Any:
        raise InputError("This result has no such figure. Print it, or plot from to_pandas().")

    def _find_noise_dominated_rows(self) -> dict[str, list[int]]:
        """Return the indices of the rows that are marked as mostly noise, by the name of the estimate."""
        return {}

    def _list_value_columns(self) -> list[str]:
        """Return the names of the columns that hold released values, as opposed to labels or intervals."""
        return [
            name for name, values in self.columns.items() if values and isinstance(values[0], int | float)
        ]

    def _list_null_estimate_columns(self) -> list[str]:
        """Return the names of the numeric columns that are null in every row, whose dtype cannot be inferred."""
        names = {name + suffix for name in self._list_value_columns() for suffix in INTERVAL_SUFFIXES}
        return [name for name, values in self.columns.items() if name in names and set(values) == {None}]

    def _parse_date_columns(self) -> dict[str, list[Any]]:
        """Return the exported columns, with date groups converted from the ISO text that a ledger stores."""
        columns = self.build_export_columns()
        declarations = self._entry.charge.request_record.columns.values()
        if not any(declaration.type == "date" for declaration in declarations):
            return columns
        for name, values in columns.items():
            if all(
                value is None or (isinstance(value, str) and _ISO_DATE.fullmatch(value)) for value in values
            ):
                with contextlib.suppress(ValueError):  # A text category such as "0000-00-00" stays text.
                    columns[name] = [value and datetime.date.fromisoformat(value) for value in values]
        return columns


class StoredTable(msgspec.Struct, frozen=True, tag="rows", tag_field="analysis"):
    """A table of estimates, as a ledger stores it.

    Attributes:
        columns: The values by column. An estimate `x` has its interval in `x_low` and `x_high`.
        mostly_noise: For each estimate, the indices of the rows in which noise dominates it.
        interval: The sources of error that the intervals allow for.
        notes: Remarks that should be read with the values.
    """

    columns: dict[str, list[Any]]
    mostly_noise: dict[str, list[int]]
    interval: str = NOISE_INTERVAL
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        required_names = {name + suffix for name in self.mostly_noise for suffix in INTERVAL_SUFFIXES}
        lengths = {len(values) for values in self.columns.values()}
        if len(lengths) != 1 or not required_names <= self.columns.keys():
            raise ValueError("its columns do not make a table")


class Result(ReleaseResult):
    """A table of estimates. In `rows`, each estimate `x` has its 95% interval in `x_low` and `x_high`.

    An estimate and its interval may be None. `float()` gives the estimate of a result that has only one, or NaN if
    it is None.

    Attributes:
        keys: The names of the grouping columns.
        estimates: The names of the estimates.
        interval: "noise only", or "noise and sampling" for confidence intervals that allow for sampling error.
        mostly_noise: For each estimate that noise dominates in some rows, the indices of those rows.
        confidence: The level of the intervals.
    """

    confidence: float = CONFIDENCE

    def __init__(self, outcome: ReleaseOutcome, answer: StoredTable) -> None:
        noise_dominated_rows = {name: indices for name, indices in answer.mostly_noise.items() if indices}
        notes = (*answer.notes, *_describe_clipped_tails(outcome.entry))
        if noise_dominated_rows:
            names = ", ".join(noise_dominated_rows)
            notes = (f"Estimates marked ~ are mostly noise ({names}): too few rows for this ε.", *notes)
        super().__init__(outcome, notes)
        self._answer = answer
        self.interval: str = answer.interval
        self.estimates: list[str] = list(answer.mostly_noise)
        estimate_columns = {name + suffix for name in self.estimates for suffix in INTERVAL_SUFFIXES}
        self.keys: list[str] = [name for name in answer.columns if name not in estimate_columns]
        self.mostly_noise: dict[str, list[int]] = noise_dominated_rows
        self.rows = [
            dict(zip(answer.columns, row, strict=True)) for row in zip(*answer.columns.values(), strict=True)
        ]

    @property
    def columns(self) -> dict[str, list[Any]]:
        return {name: list(values) for name, values in self._answer.columns.items()}

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict() | {"interval": self.interval, "confidence": self.confidence}
        if self.mostly_noise:
            fields["mostly_noise"] = self.mostly_noise
        return fields

    def build_blocks(self) -> list[Block]:
        return [
            ResultTable.from_estimates(
                self._answer.columns, self._answer.mostly_noise, self._get_interval_heading()
            )
        ]

    def caption(self) -> list[str]:
        return [f"Intervals are {CONFIDENCE:.0%}, {self.interval}.", *super().caption()]

    def _find_noise_dominated_rows(self) -> dict[str, list[int]]:
        return self.mostly_noise

    def _plot_estimates(self, estimates: str | Sequence[str] | None, ax: Any) -> Any:
        return plots.plot_estimates(self, estimates, ax)

    def _get_interval_heading(self) -> str:
        return CONFIDENCE_HEADING if self.interval == TOTAL_INTERVAL else NOISE_HEADING

    def _list_value_columns(self) -> list[str]:
        return self.estimates


class Finding(ReleaseResult):
    """Clamping bounds or a contribution bound. Pass it or its name as `using`, or copy `rows` into the study file."""

    def __init__(self, outcome: ReleaseOutcome, estimate: BoundsEstimate) -> None:
        super().__init__(outcome, estimate.notes)
        self.rows = [
            {"column": name, "min": low, "max": high} for name, (low, high) in estimate.ranges.items()
        ]
        self.rows += [{"column": name, "max_total": total} for name, total in estimate.max_totals.items()]
        if estimate.max_rows is not None:
            self.rows.append({"max_rows": estimate.max_rows})
        if estimate.max_groups is not None:
            self.rows.append({"max_groups": estimate.max_groups})

    def build_blocks(self) -> list[Block]:
        return [ResultTable.from_records(self.rows, significant_digits=15)]

    def caption(self) -> list[str]:
        return [f"Later releases apply this with using = {self.name!r}.", *super().caption()]


type Using = str | Finding | Sequence[str | Finding]


def summarize_budget(budget: PrivacyCost, spent: PrivacyCost) -> dict[str, PrivacyCost]:
    """Return the total, spent and remaining budget. If `budget` is in ρ, each also has the (ε, δ) that it implies."""
    total = budget.get_spendable().with_implied_epsilon(budget)
    spent = spent.with_implied_epsilon(budget)
    return {"total": total, "spent": spent, "remaining": total.subtract(spent)}


def cost_to_dict(cost: PrivacyCost, include_rho: bool = False) -> dict[str, float]:
    """Return `cost` for JSON output. A ρ of zero is omitted unless `include_rho` is true."""
    fields = {"epsilon": float(cost.epsilon), "delta": float(cost.delta)}
    if cost.rho or include_rho:
        fields["rho"] = float(cost.rho)
    return fields


def entry_to_dict(entry: LedgerEntry) -> dict[str, Any]:
    """Return a ledger entry, with its stored answer, for JSON output."""
    answer = None if entry.answer is None else msgspec.json.decode(entry.answer)
    return _charge_to_dict(entry) | {"answer": answer}


def _charge_to_dict(entry: LedgerEntry) -> dict[str, Any]:
    charge = entry.charge
    request = msgspec.json.decode(msgspec.json.encode(charge.request_record.request))
    request.pop("cost", None)
    fields: dict[str, Any] = {"number": entry.number, "name": charge.name, "date": entry.date.isoformat()}
    fields |= cost_to_dict(charge.cost)
    if charge.budget_charge.rho:
        fields["rho"] = float(charge.budget_charge.rho)
    fields |= {
        "question": request,
        "why": charge.why,
        "bounds": list(charge.bounds),
        "mechanism": charge.mechanism,
        "trust": charge.trust,
        "guarantee": charge.guarantee,
    }
    if charge.allocation and charge.name:
        share = charge.allocation.shares[charge.name]
        fields["joint"] = cost_to_dict(charge.allocation.cost) | {"share": share.fraction}
    if charge.fallback:
        fields["fallback"] = cost_to_dict(charge.fallback)
    if charge.simulated:
        fields["simulated"] = True
    if charge.analyst:
        fields["analyst"] = charge.analyst
    return fields


def _describe_clipped_tails(entry: LedgerEntry) -> Iterator[str]:
    """Yield a note for each found range that the release of `entry` uses, if it is narrower than the declared one."""
    for name in dict.fromkeys(name for found in entry.charge.found_bounds for name in found.clipped_tails):
        yield (
            f"Values of {name} are clipped to a found range. The intervals of its own sum and mean allow for a long "
            "tail beyond that range, but not for isolated extreme values, which the noise hides. Other intervals "
            "cover the clipped values only."
        )


def _choose_pandas_dtype(values: Sequence[object]) -> str | None:
    """Return the dtype for `values`, or None if pandas infers the right one."""
    types = set(map(type, values))
    has_nulls = NoneType in types
    types.discard(NoneType)
    if types == {datetime.date}:
        return "datetime64[s]"
    if has_nulls and types == {bool}:
        return "boolean"
    if has_nulls and types == {int} and all(abs(value) < 2**63 for value in values if isinstance(value, int)):
        return "Int64"
    return None


def import_optional(module_name: str) -> Any:
    """Import a library that veilsum does not depend on, or raise an InputError that says how to install it."""
    try:
        return importlib.import_module(module_name)
    except ImportError:
        raise InputError(
            f"This needs {module_name}, which is not installed. Run: pip install {module_name}"
        ) from None
