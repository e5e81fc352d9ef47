"""Spending that a ledger does not hold, but that its stated guarantee must mention."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from veilsum.accounting import PrivacyCost
from veilsum.accounting.budget import MAX_DIGITS, MAX_RHO


class SpendingHistory(msgspec.Struct, frozen=True):
    """The spending of previous studies, and the date of the last reset.

    Attributes:
        previous_costs: The (ε, δ) that each of `previous_studies` spent, or None if that is not recorded.
        has_other_unit: Whether one of them protects another privacy unit.
        reset_date: The day on which the ledger was last reset.
    """

    previous_costs: Annotated[dict[str, PrivacyCost | None], msgspec.Meta(max_length=1000)] = {}
    has_other_unit: bool = False
    reset_date: Annotated[str, msgspec.Meta(pattern=r"^\d{4}-\d\d-\d\d\Z")] | None = None

    def add_previous_costs(self, budget: PrivacyCost) -> PrivacyCost:
        """Return the (ε, δ) that holds for the previous studies together with all of `budget`."""
        own_cost = budget.get_spendable().with_implied_epsilon(budget)
        costs = [cost for cost in self.previous_costs.values() if cost]
        return sum(costs, PrivacyCost(own_cost.epsilon, own_cost.delta))

    def describe(self, budget: PrivacyCost) -> str:
        """Return the sentences to add to a guarantee, or an empty string."""
        sentences = []
        known = [f"{name!r:.70} ({cost})" for name, cost in self.previous_costs.items() if cost]
        if known:
            sentences.append(
                f"With the earlier spending on the same data under {', '.join(known)}, the lifetime guarantee is "
                f"{self.add_previous_costs(budget)}."
            )
        if self.has_other_unit:
            sentences.append(
                "The studies have different privacy units, so that sum holds only for the smallest."
            )
        unknown = [f"{name!r:.70}" for name, cost in self.previous_costs.items() if cost is None]
        if unknown:
            sentences.append(f"No spending is recorded for {', '.join(unknown)}, so none is included.")
        if self.reset_date:
            sentences.append(
                f"The ledger was reset on {self.reset_date}, and earlier spending is not included."
            )
        return " ".join(sentences)


def merge_histories(histories: Sequence[SpendingHistory]) -> SpendingHistory:
    """Return the worst case of several sites' histories. A study's cost is the largest that any site reports."""
    costs: dict[str, PrivacyCost | None] = {}
    for history in histories:
        for name, cost in history.previous_costs.items():
            known = costs.setdefault(name, None) or PrivacyCost()
            if cost and is_valid_cost(cost):
                costs[name] = PrivacyCost(max(cost.epsilon, known.epsilon), max(cost.delta, known.delta))
    reset_dates = [history.reset_date for history in histories if history.reset_date]
    has_other_unit = any(history.has_other_unit for history in histories)
    return SpendingHistory(dict(list(costs.items())[:1000]), has_other_unit, max(reset_dates, default=None))


def is_valid_cost(cost: PrivacyCost) -> bool:
    """Return whether a cost that another party reported is non-negative, and can be added exactly."""
    return all(
        amount.is_finite()
        and 0 <= amount <= MAX_RHO**2
        and -3 * MAX_DIGITS <= int(amount.as_tuple().exponent) <= 36
        for amount in (cost.epsilon, cost.delta, cost.rho)
    )
