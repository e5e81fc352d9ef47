"""The public `Survey` class: one question, asked of devices that each hold one answer."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from veilsum.accounting import Amount
from veilsum.errors import InputError
from veilsum.survey import estimation
from veilsum.survey.config import build_survey_config, format_description, load_survey_config
from veilsum.survey.domains import AnswerValue, CategoricalDomain
from veilsum.survey.estimation import SurveyEstimate
from veilsum.survey.frequency_oracles import FrequencyOracle
from veilsum.survey.randomizer import FrequencyMethod
from veilsum.survey.reports import ReportInput, Reports, describe_left_out
from veilsum.survey.shuffler import Key, ReportSums, create_reports, shuffle_reports, sum_reports


class Survey:
    """The public description of a survey, which the devices, the shuffler and the analyser all hold.

    Declare the answer with exactly one of `values`, `bounds`, or `size` and `norm`. The survey is local unless
    `devices` is set.

    Args:
        values: The possible answers to a categorical question.
        epsilon: The ε of each report in a local survey, or the central ε of a shuffled batch.
        name: The name by which a `Device` distinguishes this survey from others.
        other: Whether to count answers outside `values` as None, instead of rejecting them.
        method: The frequency oracle: "response", "unary" or "hadamard". The default has the lowest squared error.
        bounds: The lower and upper bound of a number, or one such pair for each of several numbers.
        size: The dimension of a vector.
        norm: The L2 norm to which a vector is clipped.
        delta: The central δ of a shuffled batch.
        devices: The minimum number of honest devices in a shuffled batch.
        local_epsilon: The ε of each report in a shuffled survey. The default is the largest that achieves `epsilon`.
        batch: The number of reports that the shuffler waits for. The default is `devices`.
        crowd: The shuffler withholds reports whose randomized value occurs fewer than about this many times.
        shuffler: The shuffler's public key. A shuffled survey without keys is a dry run.
        analyser: The analyser's public key.

    Raises:
        InputError: An argument is invalid, or `local_epsilon` is too large for the central guarantee.
    """

    def __init__(
        self,
        values: Iterable[AnswerValue] | None = None,
        epsilon: Amount | None = None,
        *,
        name: str = "",
        other: bool = False,
        method: FrequencyMethod | None = None,
        bounds: Sequence[float] | Sequence[Sequence[float]] | None = None,
        size: int | None = None,
        norm: float | None = None,
        delta: Amount = 0,
        devices: int | None = None,
        local_epsilon: Amount | None = None,
        batch: int | None = None,
        crowd: int | None = None,
        shuffler: str | None = None,
        analyser: str | None = None,
    ) -> None:
        self.config = build_survey_config(
            {
                "name": name,
                "values": values,
                "other": other,
                "method": method,
                "bounds": bounds,
                "size": size,
                "norm": norm,
                "epsilon": epsilon,
                "delta": delta,
                "devices": devices,
                "local_epsilon": local_epsilon,
                "batch": batch,
                "crowd": crowd,
                "shuffler": shuffler,
                "analyser": analyser,
            }
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a survey file.

        Args:
            path: A TOML file whose keys are the arguments of `Survey`.

        Returns:
            The survey.

        Raises:
            InputError: The file cannot be read, or is not a valid survey.
        """
        survey = cls.__new__(cls)
        survey.config = load_survey_config(Path(path))
        return survey

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the survey with every default resolved, so that every version of veilsum interprets it identically.

        Args:
            path: The file to write.

        Raises:
            InputError: The file cannot be written.
        """
        try:
            Path(path).write_bytes(format_description(self.config.description).encode())
        except (OSError, UnicodeError) as error:
            raise InputError(f"The survey cannot be written to {path}: {error}.") from None

    @property
    def local_epsilon(self) -> float:
        """The ε of one report, against someone who knows its sender."""
        return float(self.config.local_cost.epsilon)

    @property
    def guarantee(self) -> str:
        """A statement of who each answer is protected from, and at what ε."""
        config = self.config
        if not config.is_shuffled:
            return (
                f"Each answer is protected at {config.local_cost} from everyone. Who took part is not hidden."
            )
        fallback = "otherwise, and from the shuffler," if config.description.crowd else "otherwise"
        protection = (
            f"{config.cost} from the analyser, if its batch holds {config.description.devices:,} honest devices and "
            f"the shuffler does not collude; {fallback} at {config.local_cost}. Who took part is not hidden."
        )
        if config.is_dry_run:
            return (
                f"This is a dry run, without keys. With keys, each answer would be protected at {protection}"
            )
        return f"Each answer is protected at {protection}"

    def randomize(self, answers: Any) -> Reports:
        """Run the devices' step. No ledger is charged, so each call spends ε again; `Device` enforces a budget.

        Args:
            answers: A list, array or data frame column, with one answer for each device.

        Returns:
            One report for each answer.

        Raises:
            DataError: An answer is missing or is outside the survey's domain.
        """
        return create_reports(self.config, answers)

    def shuffle(self, reports: ReportInput, key: Key | None = None) -> Reports:
        """Run the shuffler's step.

        Args:
            reports: The devices' reports: `Reports`, bytes, or a list of those.
            key: The shuffler's key. A dry run needs none.

        Returns:
            One batch in a uniformly random order, with nothing that links a report to its sender.

        Raises:
            InputError: The survey is local, `key` is wrong, or there are fewer than `batch` valid reports.
        """
        return shuffle_reports(self.config, reports, key)

    def estimate(
        self, reports: ReportInput, key: Key | None = None, *, consistent: bool = False
    ) -> SurveyEstimate:
        """Run the analyser's step. Invalid reports are ignored, and counted in the result's `left_out`.

        Args:
            reports: The devices' reports, or the shuffler's batches: `Reports`, bytes, or a list of those.
            key: The analyser's key, if the survey has one.
            consistent: Whether to project the unbiased estimates onto the possible ones, which reduces total error.

        Returns:
            The estimated counts or means, with their confidence intervals.

        Raises:
            InputError: `key` is wrong, or there is no valid report.
        """
        config = self.config
        report_sums = sum_reports(config, reports, key)
        report_count = report_sums.report_count
        notes = _build_notes(report_sums)
        if report_count == 0:
            sentences = ["There are no reports to estimate from.", *notes]
            if "not shuffled" in report_sums.left_out:
                sentences.append("Pass them through shuffle first.")
            raise InputError(" ".join(sentences))

        count_statistics = None
        noise_dominated_means: tuple[int, ...] = ()
        if isinstance(config.domain, CategoricalDomain):
            assert isinstance(config.randomizer, FrequencyOracle)
            count_statistics = estimation.estimate_counts(
                config.domain.labels, config.randomizer, report_sums, config.description.crowd
            )
            columns = estimation.build_count_columns(count_statistics, report_count, consistent)
        else:
            means, variances = config.randomizer.estimate_from_sums(report_sums.sums, report_count)
            columns = estimation.build_mean_columns(config.domain, means, variances, consistent)
            noise_dominated_means = estimation.find_noise_dominated_means(variances)
        return SurveyEstimate(
            columns=columns,
            reports=report_count,
            left_out=report_sums.left_out,
            cost=config.cost,
            mechanism=config.randomizer.name,
            guarantee=self.guarantee,
            notes=notes,
            count_statistics=count_statistics,
            noise_dominated_means=noise_dominated_means,
        )

    def __repr__(self) -> str:
        return f"<Survey {self.config.description.name!r} by {self.config.randomizer.name}. {self.guarantee}>"


def _build_notes(report_sums: ReportSums) -> tuple[str, ...]:
    notes = []
    if report_sums.left_out:
        notes.append(describe_left_out(report_sums.left_out))
    if report_sums.withheld_count:
        notes.append(
            f"The shuffler withheld {report_sums.withheld_count:,} reports of values below the crowd threshold, which "
            "widens those values' confidence intervals."
        )
    return tuple(notes)
