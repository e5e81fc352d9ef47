"""The outcome of an audit, as data and as terminal text. The fields of the structs are keys in the JSON output."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from veilsum.results.render import escape_text, render_text
from veilsum.results.table import ResultTable
from veilsum.threats.text import wrap_text

CAVEAT = "An audit can find privacy violations, but cannot prove that there are none."
JOINT_PLAN_NAME = "(joint plan)"


class ReleaseAudit(msgspec.Struct, frozen=True, kw_only=True):
    """The audit of one release under one adversary's view. If it was not audited, it has a `reason` and no figures.

    Attributes:
        release: The name of the release, or `JOINT_PLAN_NAME` for the releases that share the budget, together.
        view: The release's trust model, or "enclave broken" for the fallback guarantee of `layered`.
        epsilon: The claimed ε.
        delta: The claimed δ.
        rho: The claimed ρ, if the claim is in zCDP. `epsilon` and `delta` are then the values that it implies.
        lower_bound: The lower bound on ε that the attacks established.
        noise_epsilon: The ε implied by the measured noise scale, if the noise has the planned distribution.
        trials: The number of trials with the canary. There are as many without it.
        canary: A description of the canary that changed the sums most.
        reached: That change, as a fraction of the planned sensitivity.
        guessed: The accuracy of membership inference on the canary.
        guessed_unprotected: The same accuracy without noise.
        faults: A description of each violation.
        reason: Why the release could not be audited.
    """

    release: str
    view: str
    epsilon: float | None = None
    delta: float | None = None
    rho: float | None = None
    lower_bound: float | None = None
    noise_epsilon: float | None = None
    trials: int | None = None
    canary: str | None = None
    reached: float | None = None
    guessed: float | None = None
    guessed_unprotected: float | None = None
    faults: tuple[str, ...] = ()
    reason: str | None = None

    @property
    def status(self) -> str:
        """One of "passed", "failed" and "not audited"."""
        if self.reason:
            return "not audited"
        return "failed" if self.faults else "passed"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and `status` as JSON-compatible data."""
        fields = msgspec.structs.asdict(self) | {"faults": list(self.faults)}
        return {"release": self.release, "view": self.view, "status": self.status} | fields


class Demonstration(msgspec.Struct, frozen=True):
    """The success rate of an attack without protection, with protection, and by chance, with an example of each."""

    attack: str
    goal: str
    unprotected: float
    protected: float
    chance: float
    example_unprotected: str | None = None
    example_protected: str | None = None


class AuditReport(msgspec.Struct, frozen=True):
    """The outcome of auditing a study.

    Attributes:
        study: The name of the study.
        confidence: The minimum probability that a correct implementation passes the whole audit.
        verdicts: One entry for each release and adversary's view.
        demonstrations: The outcomes of the example attacks.
        notes: The limits of this audit.
    """

    study: str
    confidence: float
    verdicts: tuple[ReleaseAudit, ...]
    demonstrations: tuple[Demonstration, ...]
    notes: tuple[str, ...]

    @property
    def faults(self) -> list[str]:
        """Every violation, prefixed by its release and view."""
        return [
            f"{verdict.release} ({verdict.view}): {violation}"
            for verdict in self.verdicts
            for violation in verdict.faults
        ]

    @property
    def audited(self) -> bool:
        """Whether at least one release was audited."""
        return any(verdict.reason is None for verdict in self.verdicts)

    @property
    def passed(self) -> bool:
        """Whether every release was audited and no violation was found."""
        return all(verdict.status == "passed" for verdict in self.verdicts)

    @property
    def summary(self) -> str:
        """The overall outcome, in a few sentences."""
        return f"{_describe_outcome(self.verdicts)} {CAVEAT}"

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One flat record for each verdict, as `--format csv` prints."""
        return [verdict.to_dict() | {"faults": " ".join(verdict.faults)} for verdict in self.verdicts]

    def to_dict(self) -> dict[str, Any]:
        """Return the data that `veilsum audit --format json` prints."""
        return {
            "study": self.study,
            "passed": self.passed,
            "confidence": self.confidence,
            "releases": [verdict.to_dict() for verdict in self.verdicts],
            "demonstrations": [
                msgspec.structs.asdict(demonstration) for demonstration in self.demonstrations
            ],
            "notes": list(self.notes),
            "summary": self.summary,
        }

    def __str__(self) -> str:
        return "\n\n".join(filter(None, _format_sections(self)))


def _describe_outcome(verdicts: Sequence[ReleaseAudit]) -> str:
    release_count = len({verdict.release for verdict in verdicts} - {JOINT_PLAN_NAME})
    failed_names = {verdict.release for verdict in verdicts if verdict.status == "failed"}
    skipped_count = len({verdict.release for verdict in verdicts if verdict.status == "not audited"})
    releases = "1 release" if release_count == 1 else f"{release_count} releases"
    if failed_names:
        failed_count = len(failed_names - {JOINT_PLAN_NAME})
        location = f"{failed_count} of {releases}" if failed_count else "the joint plan"
        return f"FAILED: violations in {location}. Do not release anything until they are fixed."
    if skipped_count:
        return f"Incomplete: {skipped_count} of {releases} could not be audited. No violation was found."
    return f"Passed: no violation was found in {releases}."


def _format_sections(report: AuditReport) -> Iterator[str]:
    yield wrap_text(
        f"Audit of {report.study} on synthetic data. No data was read and no budget was spent.", ""
    )
    yield from _format_demonstrations(report.demonstrations)
    header = ["release", "trust", "claimed ε", "attack ε", "noise ε", "trials", "result"]
    rows = [_format_verdict_row(verdict) for verdict in report.verdicts]
    yield render_text([ResultTable(header, rows, numeric_columns=(2, 3, 4, 5))])
    yield wrap_text(
        f"The attack ε is an empirical lower bound, at {100 * report.confidence:.13g}% confidence for the whole "
        "audit. The noise ε is the ε that the measured noise scale implies. Neither may exceed the claimed ε.",
        "",
    )
    for verdict in report.verdicts:
        if verdict.faults:
            title = escape_text(f"Violations in {verdict.release} ({verdict.view})")
            yield "\n".join([title, *(wrap_text(violation, "  ✗ ") for violation in verdict.faults)])
    skipped = [
        f"{verdict.release} was not audited. {verdict.reason}"
        for verdict in report.verdicts
        if verdict.reason
    ]
    yield "\n".join(wrap_text(note, "· ") for note in (*skipped, *report.notes))
    yield f"{wrap_text(_describe_outcome(report.verdicts), '')}\n{CAVEAT}"


def _format_demonstrations(demonstrations: Sequence[Demonstration]) -> Iterator[str]:
    rows = [
        [item.attack, item.goal, f"{item.unprotected:.0%}", f"{item.protected:.0%}", f"{item.chance:.0%}"]
        for item in demonstrations
    ]
    header = ["attack", "goal", "unprotected", "protected", "chance"]
    yield render_text(
        [ResultTable(header, rows, numeric_columns=(2, 3, 4), title="Success rates of example attacks")]
    )
    for demonstration in demonstrations:
        if demonstration.example_unprotected:
            yield (
                f"Example output of the {demonstration.attack} attack\n"
                f"  unprotected  {demonstration.example_unprotected}\n"
                f"  protected    {demonstration.example_protected}"
            )


def _format_verdict_row(verdict: ReleaseAudit) -> list[str]:
    figures = ["–"] * 4
    if verdict.lower_bound is not None and verdict.noise_epsilon is not None:
        lower_bound = math.floor(verdict.lower_bound * 1000) / 1000
        figures = [
            f"{verdict.epsilon:.6g}",
            f"≥ {lower_bound:.3f}",
            f"{verdict.noise_epsilon:#.3g}",
            f"{verdict.trials:,}",
        ]
    return [
        verdict.release,
        verdict.view,
        *figures,
        "FAILED" if verdict.status == "failed" else verdict.status,
    ]
