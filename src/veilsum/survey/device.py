"""A device's ledger: a lifetime privacy budget, and one memoized report for each survey.

Independent noise on the same answer would average out, so a survey that is repeated gets the same bytes again (as in
RAPPOR: Erlingsson, Pihur and Korolova 2014). The ledger stores reports, never raw answers.
"""

import datetime
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import msgspec

from veilsum.accounting import Amount, PrivacyCost
from veilsum.errors import DataError, InputError
from veilsum.ledger import Ledger, LedgerPolicy, storage
from veilsum.survey.config import SurveyConfig, parse_recipient_key
from veilsum.survey.survey import Survey


class _SurveyCharge(msgspec.Struct, frozen=True):
    """The stored content of the ledger's `charge` column."""

    survey: str
    cost: PrivacyCost


class Device:
    """One person's device, which answers surveys within a lifetime budget.

    A report is charged at its local ε, which holds whatever other parties do. If it is encrypted to a trusted
    shuffler, it is charged at the survey's central ε and δ instead.

    Args:
        ledger: The path of the device's ledger. It is created if it does not exist.
        epsilon: The lifetime ε.
        delta: The lifetime δ.
        shufflers: The public keys of the shufflers that this device trusts.

    Raises:
        InputError: The budget or a public key is invalid.
    """

    def __init__(
        self,
        ledger: str | os.PathLike[str],
        epsilon: Amount,
        delta: Amount = 0,
        shufflers: Iterable[str] = (),
    ) -> None:
        # With a relative path, a change of directory would reset the budget, and SQLite would not store ":memory:".
        ledger_path = Path(ledger).expanduser().absolute()
        self._ledger = Ledger(
            ledger_path, LedgerPolicy(PrivacyCost.from_amounts(epsilon, delta), "device", 1)
        )
        self._trusted_shufflers = [shufflers] if isinstance(shufflers, str) else list(shufflers)
        for public_key in self._trusted_shufflers:
            parse_recipient_key(public_key)

    @property
    def spent(self) -> PrivacyCost:
        """The total charged so far."""
        return self._ledger.get_spent()

    @property
    def remaining(self) -> PrivacyCost:
        """The budget that is left."""
        return self._ledger.policy.budget.subtract(self.spent)

    def report(self, survey: Survey, answer: object, *, strict: bool = False) -> bytes:
        """Charge the ledger and return the report to send.

        If `survey` was answered before, the stored report is returned at no charge, even if `answer` has changed.

        The survey's author chooses the domain, and would learn from a missing report, at no charge, that the answer is
        outside it. Such an answer is therefore replaced by an uninformative one, with a warning.

        Args:
            survey: The survey. It must have a name, and keys if it is shuffled.
            answer: This person's answer.
            strict: Whether to reject an answer outside the domain instead, for a person who can correct it.

        Returns:
            The bytes of one report.

        Raises:
            BudgetExceeded: The remaining budget does not cover the survey.
            DataError: `strict` is true, and `answer` is outside the domain.
            InputError: The survey has no name, or is a dry run.
        """
        config = survey.config
        if not config.description.name:
            raise InputError("A device distinguishes surveys by name, and this survey has none. Set name.")
        if config.is_dry_run:
            raise InputError("This survey is a dry run. Set shuffler and analyser to their public keys.")

        fingerprint = config.fingerprint.hex()
        with storage.open_for_writing(self._ledger.path) as connection:
            spent = self._ledger.get_spent()  # also validates the ledger's policy
            stored_row = connection.execute(
                "SELECT answer FROM charges WHERE name = ? AND answer IS NOT NULL", (fingerprint,)
            ).fetchone()
            if stored_row:
                return msgspec.json.decode(stored_row[0], type=bytes)
            cost = self._choose_cost(config)
            self._ledger.check_budget(cost)
            report = _randomize_answer(survey, answer, strict)
            timestamp = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
            json_values = (
                _SurveyCharge(config.description.name, cost),
                self._ledger.policy,
                spent + cost,
                report,
            )
            connection.execute(
                "INSERT INTO charges (date, name, charge, terms, spent, answer) VALUES (?, ?, ?, ?, ?, ?)",
                (timestamp, fingerprint, *(msgspec.json.encode(value).decode() for value in json_values)),
            )
        return report

    def _choose_cost(self, config: SurveyConfig) -> PrivacyCost:
        """Return the central cost if the shuffler is trusted and it is lower, unless only the local cost fits."""
        central_cost = config.cost
        local_cost = config.local_cost
        is_trusted = config.description.shuffler in self._trusted_shufflers
        if not (is_trusted and central_cost.epsilon < local_cost.epsilon):
            return local_cost
        remaining = self.remaining
        if local_cost.fits_within(remaining) and not central_cost.fits_within(remaining):
            return local_cost
        return central_cost


def _randomize_answer(survey: Survey, answer: object, strict: bool) -> bytes:
    try:
        return survey.randomize([answer])[0]
    except DataError:
        if strict:
            raise
    warnings.warn(
        f"The answer is outside the domain of the survey {survey.config.description.name!r:.60}, so the report "
        "carries no information about it. To reject such answers, pass strict=True.",
        stacklevel=3,
    )
    return survey.randomize([survey.config.domain.create_placeholder()])[0]
