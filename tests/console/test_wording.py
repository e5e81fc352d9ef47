"""The console's descriptions of requests and costs."""

from veilsum.accounting import PrivacyCost
from veilsum.analyses import registry
from veilsum.console import wording


def test_every_analysis_has_a_description():
    assert wording._ANALYSIS_DESCRIPTIONS.keys() == registry._REQUEST_TYPES.keys()


def test_disproportionate_share_of_delta_is_stated():
    budget = PrivacyCost.from_amounts(1, 1e-6)
    assert "100% of the budget's δ" in wording.describe_delta_share(
        PrivacyCost.from_amounts(0.01, 1e-6), budget
    )
    assert wording.describe_delta_share(PrivacyCost.from_amounts(0.5, 5e-7), budget) == ""
    assert wording.describe_delta_share(PrivacyCost.from_amounts(0.5), PrivacyCost.from_amounts(1)) == ""
