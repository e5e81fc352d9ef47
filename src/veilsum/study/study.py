"""The `Study` class: the Python interface to a study's budget and releases.

Each release method converts its arguments to the keys of a declared release, and passes them to the backend.
"""

import datetime
import numbers
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import msgspec
import numpy as np
from sqlglot import exp

from veilsum.accounting import Amount, PrivacyCost
from veilsum.analyses import registry
from veilsum.analyses.hypothesis_tests import ChiSquareTest, TwoSampleTest
from veilsum.analyses.mann_whitney import MannWhitneyTest
from veilsum.analyses.query.explanation import Explanation, remove_explain_keyword
from veilsum.analyses.query.parser import QueryRequest
from veilsum.analyses.query.table_selection import select_table
from veilsum.analyses.regression.evaluation import EvaluationResult, list_model_columns
from veilsum.analyses.regression.model import Model
from veilsum.analyses.survival.result import SurvivalCurves
from veilsum.analyses.synthesis.result import SyntheticData
from veilsum.analyses.table1 import Table1
from veilsum.analyses.treatment_effect.result import TreatmentEffect
from veilsum.config.overrides import apply_found_bounds, apply_trust_override
from veilsum.config.requests import BoundsEstimate, Release
from veilsum.config.schema import StudyConfig
from veilsum.errors import InputError, PartyError, QueryError, suggest_name
from veilsum.ledger.ledger import LedgerEntry, ReleaseOutcome
from veilsum.protocol.coordinator import Backend, ProgressCallback
from veilsum.results.base import Finding, ReleaseResult, Result, Using, entry_to_dict, summarize_budget
from veilsum.sql.expressions import find_column
from veilsum.sql.parser import parse_sql
from veilsum.study.backends import create_backend
lazy from veilsum.transport.client import AnalystClient

MAX_BINS = 2_000
DEFAULT_BIN_COUNT = 10
MAX_CHARGE_NUMBER = 2**62
REGRESSION_MODELS = ("logistic", "linear", "poisson", "ordinal", "cox")

type PathLike = str | os.PathLike[str]
type ColumnNames = str | Sequence[str]
type CategoryValue = bool | int | float | str | datetime.date
type IntervalKind = Literal["noise", "total"]


class Study:
    """A study's public configuration, its privacy budget and the releases made from it.

    Create one with `Study.load` or `Study.from_dict`. Every release is charged to the ledger before its result exists.
    Each method that makes a release takes the parameters below.

    Args:
        epsilon: The ε to spend.
        delta: The δ to spend. A positive value allows Gaussian noise and partition selection.
        rho: The ρ to spend instead of `epsilon`, if the budget is in ρ (zero-concentrated differential privacy).
        using: Results of `find`, or their names, whose bounds replace those in the study file.
        trust: A trust model for this release, instead of the study's.
        table: An entry of [tables] to analyse instead of the main table. In SQL, it is what `data` stands for.
        name: A name under which the release is made once. Asking again returns the stored result at no cost.
        why: The purpose of the release, which the ledger records.

    Raises:
        QueryError: The request is invalid. Nothing was charged.
        DataError: The data cannot be loaded. Nothing was charged.
        BudgetExceeded: The release costs more than the remaining budget. Nothing was charged.
        PartyError: Another party failed or refused. The message says whether a charge stands.
    """

    def __init__(
        self, config: StudyConfig, backend: Backend, progress: ProgressCallback | None = None
    ) -> None:
        self._config = config
        self._backend = backend
        self._progress = progress

    @classmethod
    def load(
        cls,
        path: PathLike,
        data: object | None = None,
        *,
        key: PathLike | None = None,
        progress: ProgressCallback | None = None,
    ) -> Self:
        """Open a study file.

        Args:
            path: The study file. Its ledger is in the same directory.
            data: A data frame or path that replaces the study's table. Across sites, a dict of them by site name.
            key: The analyst's key file, for a deployment. The default is the file that VEILSUM_KEY names.
            progress: A function to call with a release, its number of completed steps and its number of planned steps.

        Raises:
            StudyError: The study file is invalid.
            LedgerError: The ledger cannot be used, or the study contradicts it.
        """
        if not isinstance(path, str | os.PathLike):
            raise InputError(
                f"Study.load takes the path of a study file, not a {type(path).__name__}. "
                "For a dict of its keys, use Study.from_dict."
            )
        config = registry.load_study_config(Path(path))
        return cls(config, create_backend(config, data, None if key is None else Path(key)), progress)

    @classmethod
    def from_dict(
        cls,
        config: Mapping[str, Any],
        data: object | None = None,
        *,
        directory: PathLike | None = ".",
        key: PathLike | None = None,
        progress: ProgressCallback | None = None,
    ) -> Self:
        """Create a study without a study file.

        Args:
            config: The keys and tables of a study file.
            data: As for `load`.
            directory: The directory of the ledger, to which paths in `config` are relative. With `None` the ledger is
                kept in memory, so the spending is forgotten with the study; use that only for test data.
            key: As for `load`.
            progress: As for `load`.

        Raises:
            StudyError: `config` is invalid.
            LedgerError: The ledger cannot be used, or `config` contradicts it.
        """
        if not isinstance(config, Mapping):
            raise InputError(
                f"Study.from_dict takes a dict of a study file's keys, not a {type(config).__name__}. "
                "For a path, use Study.load."
            )
        study_config = registry.build_study_config(
            _to_builtin(config), None if directory is None else Path(directory).resolve()
        )
        return cls(
            study_config, create_backend(study_config, data, None if key is None else Path(key)), progress
        )

    @property
    def name(self) -> str:
        """The name of the study."""
        return self._config.name

    @property
    def total(self) -> PrivacyCost:
        """The whole budget, with exact decimals in `epsilon` and `delta`."""
        return summarize_budget(self._config.budget, PrivacyCost())["total"]

    @property
    def spent(self) -> PrivacyCost:
        """The part of the budget that is spent."""
        return summarize_budget(self._config.budget, self._backend.get_spent())["spent"]

    @property
    def remaining(self) -> PrivacyCost:
        """The part of the budget that is left."""
        return summarize_budget(self._config.budget, self._backend.get_spent())["remaining"]

    @property
    def charges(self) -> list[dict[str, Any]]:
        """Every charge, oldest first, with its request, bounds, mechanism, purpose and stored answer."""
        return [entry_to_dict(entry) for entry in self._backend.list_entries()]

    def result(self, number: int | str) -> ReleaseResult:
        """Return a stored result, at no cost.

        Args:
            number: The number of a charge or the name of a release. A string of digits is a number unless a release
                has it as its name.
        """
        entry = (
            self._get_entry_by_name(number) if isinstance(number, str) else self._get_entry_by_number(number)
        )
        return registry.build_result(ReleaseOutcome(entry, replayed=True), self._config)

    def run(self) -> dict[str, ReleaseResult]:
        """Make every declared release that is not yet made, and return all results by name.

        Nothing is charged unless every release is valid and all of them fit the budget.
        """
        return dict(self.releases())

    def releases(self) -> Iterator[tuple[str, ReleaseResult]]:
        """Do the same as `run`, but yield each name and result as soon as the release is made."""
        if self._config.deployment and isinstance(self._backend, AnalystClient):
            for name, outcome in self._backend.make_declared_releases(self._progress):
                yield name, registry.build_result(outcome, self._config)
            return
        self._backend.check_declared_releases()
        for name, release in self._config.releases.items():
            yield name, self._make_release(release)

    def query(
        self,
        sql: str,
        epsilon: Amount | None = None,
        delta: Amount = 0,
        *,
        interval: IntervalKind = "noise",
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> Result:
        """Release the result of a SQL query.

        Args:
            sql: A SELECT statement that aggregates people. With EXPLAIN before it, nothing is released or charged,
                and the result is an `Explanation`; its default `epsilon` is 1.
            interval: "noise" for intervals that cover the table's exact value; "total" for confidence intervals that
                also allow for sampling error.
        """
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        if (statement := remove_explain_keyword(sql)) is None:
            return self._submit(Result, {"sql": sql, "interval": interval}, options)
        cost = {"epsilon": 1 if epsilon is None and rho is None else epsilon, "delta": delta, "rho": rho}
        keys = {"sql": statement, "interval": interval, "trust": trust, "table": table}
        request = registry.build_release(None, keys | cost).request
        assert isinstance(request, QueryRequest)
        return Explanation(apply_trust_override(self._resolve_config(using, None), request), request)

    def count(
        self,
        *,
        by: ColumnNames = (),
        where: str | None = None,
        interval: IntervalKind = "noise",
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> Result:
        """Release the number of rows, in the column `count`.

        Args:
            by: The columns to group by.
            where: A SQL condition that selects rows.
            interval: As for `query`.
        """
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        sql = self._build_sql({"count": exp.Count(this=exp.Star())}, by, where, table)
        return self._submit(Result, {"sql": sql, "interval": interval}, options)

    def sum(
        self,
        column: str,
        *,
        by: ColumnNames = (),
        where: str | None = None,
        interval: IntervalKind = "noise",
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> Result:
        """Release the sum of `column`, in the column `sum`. The other parameters are as for `count`."""
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        sql = self._build_sql({"sum": exp.Sum(this=self._build_column_node(column, table))}, by, where, table)
        return self._submit(Result, {"sql": sql, "interval": interval}, options)

    def mean(
        self,
        column: str,
        *,
        by: ColumnNames = (),
        where: str | None = None,
        interval: IntervalKind = "noise",
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> Result:
        """Release the mean of `column`, in the column `mean`. The other parameters are as for `count`."""
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        sql = self._build_sql(
            {"mean": exp.Avg(this=self._build_column_node(column, table))}, by, where, table
        )
        return self._submit(Result, {"sql": sql, "interval": interval}, options)

    def quantile(
        self,
        column: str,
        q: float | Sequence[float] = 0.5,
        *,
        by: ColumnNames = (),
        where: str | None = None,
        interval: IntervalKind = "noise",
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> Result:
        """Release quantiles of `column`. The other parameters are as for `count`.

        Args:
            q: One level, released in the column `quantile`, or several, released in `q25`, `q50` and so on.
        """
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        if isinstance(q, numbers.Real):
            levels: dict[str, object] = {"quantile": q}
        else:
            levels = {f"q{100 * level:g}": level for level in _parse_numbers("q", q)}
        aggregates = {
            alias: exp.Quantile(
                this=self._build_column_node(column, table), quantile=exp.Literal.number(level)
            )
            for alias, level in levels.items()
        }
        sql = self._build_sql(aggregates, by, where, table)
        return self._submit(Result, {"sql": sql, "interval": interval}, options)

    def synthesize(
        self,
        *,
        columns: ColumnNames | None = None,
        target: str | None = None,
        where: str | None = None,
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> SyntheticData:
        """Release a model of the table, from which any number of synthetic rows can be drawn at no further cost.

        Args:
            columns: The columns to synthesize. The default is every column that has a range or values.
            target: A column whose relations with the others are measured more accurately.
            where: A SQL condition that selects rows.
        """
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        keys = {
            "analysis": "synthesis",
            "columns": [columns] if isinstance(columns, str) else columns,
            "target": target,
            "where": where,
        }
        return self._submit(SyntheticData, keys, options)

    def histogram(
        self,
        column: str,
        bins: int | Sequence[float] | None = None,
        *,
        by: ColumnNames = (),
        where: str | None = None,
        interval: IntervalKind = "noise",
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> Result:
        """Release the `count` in each category or bin of `column`. The other parameters are as for `count`.

        Args:
            bins: For a numeric column, the bin edges or the number of equal bins. The default is the declared bins,
                or else 10.
        """
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        declared = find_column(self._resolve_config(using, table).columns, str(column))
        key = self._build_column_node(column, table)
        if bins is not None or (declared.bounds and not declared.values and not declared.bins):
            edges = _compute_bin_edges(DEFAULT_BIN_COUNT if bins is None else bins, declared.bounds)
            key = exp.Anonymous(this="BINS", expressions=[key, *map(exp.Literal.number, edges)])
        sql = self._build_sql({"count": exp.Count(this=exp.Star())}, by, where, table, {declared.name: key})
        return self._submit(Result, {"sql": sql, "interval": interval}, options)

    def find(
        self,
        what: str,
        column: str | None = None,
        *,
        where: str | None = None,
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> Finding:
        """Release clamping bounds or a contribution bound, for later releases to apply with `using`.

        The release always has a name. The default is of the form "range of age".

        Args:
            what: "range", for a column's bounds; or "max_rows", "max_groups" or "max_total", for a contribution bound
                that few people exceed.
            column: The column, for all but "max_rows".
            where: A SQL condition that selects rows.
        """
        name = name or (f"{what} of {column}" if column else what)
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        return self._submit(Finding, {"find": what, "column": column, "where": where}, options)

    def table1(
        self,
        columns: ColumnNames,
        by: str | None = None,
        *,
        quartiles: bool | Sequence[str] = True,
        interval: IntervalKind = "total",
        where: str | None = None,
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> Table1:
        """Release a table of baseline characteristics, by group and overall.

        Args:
            columns: The variables. Categories get counts and percentages; numbers get means, SDs and quartiles.
            by: The categorical column that defines the groups.
            quartiles: Whether to release quartiles, or the columns to release them for. They take much of ε.
            interval: As for `query`.
            where: A SQL condition that selects rows.
        """
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        keys = {
            "analysis": "table1",
            "columns": [columns] if isinstance(columns, str) else columns,
            "by": by,
            "quartiles": [quartiles] if isinstance(quartiles, str) else quartiles,
            "interval": interval,
            "where": where,
        }
        return self._submit(Table1, keys, options)

    def chi_square(
        self,
        first: str,
        second: str,
        *,
        where: str | None = None,
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> ChiSquareTest:
        """Release Pearson's chi-square test of independence, with its contingency table.

        Args:
            first: The categorical column for the table's rows.
            second: The categorical column for the table's columns.
            where: A SQL condition that selects rows.
        """
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        keys = {"analysis": "chi_square", "first": first, "second": second, "where": where}
        return self._submit(ChiSquareTest, keys, options)

    def t_test(
        self,
        column: str,
        by: str,
        *,
        groups: Sequence[CategoryValue] | None = None,
        where: str | None = None,
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> TwoSampleTest:
        """Release Welch's t test of the first group's mean minus the second's.

        Args:
            column: The numeric column to compare.
            by: The categorical column that defines the groups.
            groups: The two values of `by` to compare, in order. Needed if it has more than two.
            where: A SQL condition that selects rows.
        """
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        keys = {
            "analysis": "t_test",
            "column": column,
            "by": by,
            "groups": _to_stored_value(groups),
            "where": where,
        }
        return self._submit(TwoSampleTest, keys, options)

    def proportion_test(
        self,
        column: str,
        by: str,
        *,
        value: CategoryValue | None = None,
        groups: Sequence[CategoryValue] | None = None,
        where: str | None = None,
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> TwoSampleTest:
        """Release a score test of the difference between two proportions. The other parameters are as for `t_test`.

        Args:
            column: The categorical column to compare.
            value: The value of `column` whose proportion is compared. The default is true, or 1.
        """
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        keys = {
            "analysis": "proportion_test",
            "column": column,
            "by": by,
            "value": _to_stored_value(value),
            "groups": _to_stored_value(groups),
            "where": where,
        }
        return self._submit(TwoSampleTest, keys, options)

    def mann_whitney(
        self,
        column: str,
        by: str,
        *,
        groups: Sequence[CategoryValue] | None = None,
        confidence: float = 0.95,
        where: str | None = None,
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> MannWhitneyTest:
        """Release a Mann–Whitney (Wilcoxon rank-sum) test. The other parameters are as for `t_test`.

        Args:
            column: A numeric column, or a categorical one. Text values are ranked in their declared order.
            confidence: The level of the confidence interval.
        """
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        keys = {
            "analysis": "mann_whitney",
            "column": column,
            "by": by,
            "groups": _to_stored_value(groups),
            "confidence": confidence,
            "where": where,
        }
        return self._submit(MannWhitneyTest, keys, options)

    def treatment_effect(
        self,
        outcome: str,
        treatment: str,
        *,
        strata: str | None = None,
        subgroups: ColumnNames = (),
        treated: CategoryValue | None = None,
        reference: CategoryValue | None = None,
        value: CategoryValue | None = None,
        stratify_subgroups: bool = True,
        confidence: float = 0.95,
        where: str | None = None,
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> TreatmentEffect:
        """Release each arm's risk, with the risk difference, risk ratio, odds ratio and number needed to treat.

        Args:
            outcome: The column that is true, or 1, if the event occurred.
            treatment: The categorical column of arms.
            strata: A categorical column, such as "site", over which contrasts are pooled by Mantel–Haenszel.
            subgroups: Categorical columns. The effect is estimated at each level, with a test of interaction.
            treated: The arm that is compared with `reference`. Needed if there are more than two.
            reference: The reference arm. The default is the first declared one.
            value: The value of `outcome` that is an event, if it is not true or 1.
            stratify_subgroups: Whether `strata` also applies within subgroups. False has much less noise, and is
                valid if the arms have the same allocation ratio in every stratum.
            confidence: The level of the confidence intervals.
            where: A SQL condition that selects rows.
        """
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        keys = {
            "analysis": "treatment_effect",
            "outcome": outcome,
            "treatment": treatment,
            "strata": strata,
            "subgroups": [subgroups] if isinstance(subgroups, str) else subgroups or (),
            "treated": _to_stored_value(treated),
            "reference": _to_stored_value(reference),
            "value": _to_stored_value(value),
            "stratify_subgroups": stratify_subgroups,
            "confidence": confidence,
            "where": where,
        }
        return self._submit(TreatmentEffect, keys, options)

    def survival(
        self,
        time: str,
        event: str,
        by: str | None = None,
        *,
        step: float | None = None,
        until: float | None = None,
        reference: CategoryValue | None = None,
        horizon: float | None = None,
        confidence: float = 0.95,
        where: str | None = None,
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> SurvivalCurves:
        """Release Kaplan–Meier curves, with medians, restricted means, hazard ratios and their tests.

        Args:
            time: The column of follow-up times.
            event: The column that is true, or 1, if the event occurred.
            by: The categorical column that defines the groups.
            step: The spacing of the time grid. The default gives at most 20 steps.
            until: The end of the time grid. The default is the upper bound of `time`.
            reference: The reference group of the hazard ratios. The default is the first.
            horizon: The grid time up to which restricted mean survival is taken. The default is the last.
            confidence: The level of the confidence intervals.
            where: A SQL condition that selects rows.
        """
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        keys = {
            "analysis": "survival",
            "time": time,
            "event": event,
            "by": by,
            "step": _to_stored_value(step),
            "until": _to_stored_value(until),
            "reference": _to_stored_value(reference),
            "horizon": _to_stored_value(horizon),
            "confidence": confidence,
            "where": where,
        }
        return self._submit(SurvivalCurves, keys, options)

    def train(
        self,
        model: str,
        *,
        target: str | None = None,
        features: Sequence[str],
        time: str | None = None,
        event: str | None = None,
        strata: str | None = None,
        exposure: str | None = None,
        treatment: str | None = None,
        missing: str = "impute",
        reference: Mapping[str, object] | None = None,
        confidence: float = 0.95,
        where: str | None = None,
        robust: bool | str = False,
        groups: int | None = None,
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> Model:
        """Release a regression model.

        Args:
            model: "logistic", "linear", "poisson", "ordinal" (proportional odds) or "cox".
            target: The column to predict, in any model but Cox. Rows in which it is null are skipped.
            features: The predictor columns, and interactions of two, such as "arm:sex".
            time: A Cox model's follow-up time.
            event: Whether a Cox model's follow-up ended in the event: true or false, or 0 or 1.
            strata: A column for each of whose categories a Cox model has its own baseline hazard.
            exposure: The column, such as years at risk, to which a Poisson model's count is proportional.
            treatment: The entry of `features` whose coefficients get more of the budget.
            missing: "impute" predicts a null feature from the row's other features. "drop" skips the row.
            reference: The reference category of each feature for which it is not the first, as in {"arm": "placebo"}.
            confidence: The level of the confidence intervals.
            where: A SQL condition that selects rows.
            robust: Across sites, how to combine the gradients of groups of sites so that one bad site cannot poison
                the model: true or "trimmed" for a trimmed mean, or "median".
            groups: The number of groups of sites in robust training. The default is 3.
        """
        if model not in REGRESSION_MODELS:
            raise QueryError(
                f"There is no model {model!r:.40}. {suggest_name(str(model), REGRESSION_MODELS)}"
            )
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        keys = {
            "model": model,
            "features": features,
            "treatment": treatment,
            "missing": missing,
            "reference": reference or None,
            "confidence": confidence,
            "where": where,
            "robust": robust,
            "groups": groups,
        }
        columns = {"target": target, "time": time, "event": event, "strata": strata, "exposure": exposure}
        keys |= {key: column for key, column in columns.items() if column is not None}
        return self._submit(Model, keys, options)

    def evaluate(
        self,
        model: Model | str,
        *,
        where: str | None = None,
        horizon: float | None = None,
        confidence: float = 0.95,
        epsilon: Amount | None = None,
        delta: Amount = 0,
        rho: Amount | None = None,
        using: Using = (),
        trust: str | None = None,
        table: str | None = None,
        name: str | None = None,
        why: str = "",
    ) -> EvaluationResult:
        """Release a model's performance metrics, with its ROC and calibration curves.

        Args:
            model: A trained model, or the name of a declared release that trains one.
            where: A SQL condition that selects the held-out rows.
            horizon: For a Cox model, the time by which risks are evaluated. The default is about the median follow-up.
            confidence: The level of the confidence intervals.
        """
        options = _ReleaseOptions(epsilon, delta, rho, using, trust, table, name, why)
        keys: dict[str, object] = {"analysis": "evaluation", "model": model, "where": where}
        keys |= {"horizon": horizon, "confidence": confidence}
        if isinstance(model, Model):
            fitted = msgspec.structs.replace(model.fitted, effects=(), notes=())
            keys["model"] = msgspec.to_builtins(fitted)
            keys["columns"] = list_model_columns(fitted)
        elif not isinstance(model, str):
            raise QueryError(
                f"evaluate takes a Model or a declared model's name, not a {type(model).__name__}."
            )
        return self._submit(EvaluationResult, keys, options)

    def __repr__(self) -> str:
        return f"<Study {self.name!r}: {self.remaining} left of {self.total}>"

    def _submit[R: ReleaseResult](
        self, result_type: type[R], keys: Mapping[str, object], options: _ReleaseOptions
    ) -> R:
        return submit_release(self, result_type, {**keys, **options._asdict()})

    def _make_release(self, release: Release) -> ReleaseResult:
        return registry.build_result(self._backend.make_release(release, self._progress), self._config)

    def _build_column_node(self, name: str, table: str | None) -> exp.Expr:
        config, _ = select_table(self._config, table)
        return exp.column(find_column(config.columns, str(name)).name, quoted=True)

    def _build_sql(
        self,
        aggregates: Mapping[str, exp.Expr],
        by: ColumnNames,
        where: str | None,
        table: str | None,
        extra_keys: Mapping[str, exp.Expr] | None = None,
    ) -> str:
        """Return a query for `aggregates`, by alias, grouped by the columns `by` and then by `extra_keys`."""
        names = [by] if isinstance(by, str) else by or ()
        keys = {node.name: node for node in (self._build_column_node(name, table) for name in names)}
        keys.update(extra_keys or {})
        projections = [exp.alias_(node, alias, quoted=True) for alias, node in {**keys, **aggregates}.items()]
        select = exp.select(*projections).from_("data")
        if where is not None:
            select = select.where(parse_sql(str(where), statement=False))
        if keys:
            select = select.group_by(*map(exp.Literal.number, range(1, len(keys) + 1)))
        return select.sql()

    def _resolve_config(self, using: Using, table: str | None) -> StudyConfig:
        """Return the configuration of `table` with the bounds in `using`. Planning reports any invalid name."""
        config = self._config if table is None else select_table(self._config, table)[0]
        names = _to_builtin([using] if isinstance(using, str | Finding) else using)
        if not names:
            return config
        entries = self._list_named_entries()
        answers = [registry.decode_answer(entries[name].answer or b"") for name in names if name in entries]
        return apply_found_bounds(
            config, [answer for answer in answers if isinstance(answer, BoundsEstimate)]
        )

    def _get_entry_by_number(self, number: int) -> LedgerEntry:
        if isinstance(number, numbers.Integral) and 0 < number < MAX_CHARGE_NUMBER:
            entries = self._backend.list_entries(after=int(number) - 1, limit=1)
            if entries and entries[0].answer is not None:
                return entries[0]
        raise InputError(f"The ledger has no answer numbered {number!r}. `veilsum budget` lists the charges.")

    def _get_entry_by_name(self, name: str) -> LedgerEntry:
        entries = self._list_named_entries()
        if name in entries:
            return self._get_entry_by_number(entries[name].number)  # this also downloads large weights
        if re.fullmatch("[0-9]{1,18}", name):
            return self._get_entry_by_number(int(name))
        if name in self._config.releases:
            hint = "Make it with veilsum run."
        else:
            hint = suggest_name(name, entries) or "Give its number if it has no name."
        raise InputError(f"No release named {name!r:.60} has been made. {hint}")

    def _list_named_entries(self) -> dict[str, LedgerEntry]:
        """Return the ledger entries of the completed named releases."""
        entries = self._backend.list_entries()
        return {entry.charge.name: entry for entry in entries if entry.answer and entry.charge.name}


class _ReleaseOptions(NamedTuple):
    """The parameters that every kind of release takes."""

    epsilon: Amount | None
    delta: Amount
    rho: Amount | None
    using: Using
    trust: str | None
    table: str | None
    name: str | None
    why: str


# The next three functions serve `veilsum.torch` and the benchmarks.
# They are not methods, so that `Study` shows only its public interface.


def get_config(study: Study) -> StudyConfig:
    """Return the configuration of `study`."""
    return study._config


def replace_data(study: Study, data: object) -> Study:
    """Return a study with the configuration and ledgers of `study`, over `data`."""
    return Study(study._config, create_backend(study._config, data), study._progress)


def replace_progress(study: Study, progress: ProgressCallback) -> Study:
    """Return a study with the data and ledgers of `study`, which reports to `progress`."""
    return Study(study._config, study._backend, progress)


def submit_release[R: ReleaseResult](study: Study, result_type: type[R], keys: Mapping[str, object]) -> R:
    """Make the release that `keys` would declare in a study file. The key `name`, if present, names it."""
    arguments = {key: _to_builtin(value) for key, value in keys.items()}
    name = arguments.pop("name", None)
    result = study._make_release(registry.build_release(name, arguments))
    if not isinstance(result, result_type):
        raise PartyError(
            f"The coordinator returned a {type(result).__name__}; expected a {result_type.__name__}."
        )
    return result


def _to_builtin(value: Any) -> Any:
    """Convert an argument to the types that a study file holds: any collection to a list, a `Finding` to its name."""
    if isinstance(value, Finding):
        return value.name
    if isinstance(value, str):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {key: _to_builtin(item) for key, item in value.items()}
    is_scalar_array = getattr(value, "ndim", None) == 0
    if isinstance(value, Iterable) and not isinstance(value, bytes) and not is_scalar_array:
        return [_to_builtin(item) for item in value]
    return value


def _to_stored_value(value: object) -> object:
    """Convert a category value, or a sequence of them, to its form in JSON."""
    if isinstance(value, list | tuple | np.ndarray):
        return [_to_stored_value(item) for item in np.atleast_1d(np.asarray(value, object))]
    if isinstance(value, datetime.date):
        return value.isoformat()
    return value


def _compute_bin_edges(bins: int | Sequence[float], bounds: tuple[float, float] | None) -> list[float]:
    if not isinstance(bins, numbers.Integral):
        return _parse_numbers("bins", bins)
    if bounds is None or not 1 <= int(bins) <= MAX_BINS:
        raise QueryError(
            f"A number of bins, from 1 to {MAX_BINS:,}, needs a column with min and max. Or list the edges."
        )
    inner_edges = np.linspace(*bounds, int(bins) + 1)[1:-1]
    return [bounds[0], *(float(f"{edge:.12g}") for edge in inner_edges), bounds[1]]


def _parse_numbers(parameter_name: str, values: Any) -> list[float]:
    try:
        return [float(value) for value in values]
    except TypeError, ValueError:
        raise QueryError(
            f"{parameter_name} must be a number or a list of numbers, not {values!r:.60}."
        ) from None
