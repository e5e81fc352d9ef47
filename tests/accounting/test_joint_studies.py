"""Joint plans, run through a study and its ledgers."""

import numpy as np
import pytest

import veilsum
from tests import studies
from tests.protocol.test_dependencies import InMemoryDeployment, drop_last_site
from veilsum.accounting import PrivacyCost, gaussian_sigma
from veilsum.analyses import registry
from veilsum.ledger import Ledger

GROUP_COUNT = 1500
COLUMNS = (
    f"x = {{ min = 0, max = 10 }}\ny = {{ values = [0, 1] }}\ng = {{ values = {list(range(GROUP_COUNT))} }}"
)
ROWS = {"x": [1, 2, 3, 7, 8, 9] * 20, "y": [0, 0, 1, 0, 1, 1] * 20, "g": [0] * 120}
DEPENDENT_RELEASES = """
[releases.span]
find = "range"
column = "x"
[releases.mean]
sql = "SELECT AVG(x) AS v FROM data"
using = "span"
[releases.model]
model = "logistic"
target = "y"
features = ["x"]
weight = 2
[releases.score]
analysis = "evaluation"
model = "model"
"""


def declare_counts(*names, keys=""):
    return "".join(f'[releases.{name}]\nsql = "SELECT COUNT(*) FROM data"\n{keys}\n' for name in names)


def write_study(directory, **options):
    return studies.write_study(directory, rows=ROWS, columns=COLUMNS, **options)


def list_debits(path, site_name=None):
    entries = Ledger.from_config(registry.load_study_config(path), site_name).list_entries()
    return [float(entry.charge.budget_charge.epsilon) for entry in entries]


@pytest.mark.parametrize("trust", studies.TRUST_MODELS)
def test_dependent_releases_are_one_charge_under_every_trust_model(tmp_path, trust):
    options = studies.TRUST_MODELS[trust]
    options = options | {"trust": options.get("trust", "").replace("1e12", "4000")}
    budget = "epsilon = 1000\ndelta = 1e-6\nreserve = 0.2"
    path = write_study(tmp_path, budget=budget, extra=DEPENDENT_RELEASES, **options)
    study = veilsum.Study.load(path)
    assert study.run()["mean"].rows[0]["v"] == pytest.approx(5, abs=0.5)
    assert list_debits(path) == [800, 0, 0, 0]
    assert list_debits(path, None if trust == "central" else "s2") == [800, 0, 0, 0]
    assert all(result.replayed for result in veilsum.Study.load(path).run().values())
    study.count(epsilon=200)
    assert study.remaining.epsilon == 0


def test_released_noise_has_the_joint_scale(tmp_path):
    """With a 25th of the weight, a release has five times the σ of one that has the whole budget."""
    extra = '[releases.groups]\nsql = "SELECT g, SUM(x - 5) AS v FROM data GROUP BY g"\n'
    extra += declare_counts(*(f"n{index}" for index in range(24)))
    study = veilsum.Study.load(write_study(tmp_path, budget="epsilon = 1\ndelta = 1e-6", extra=extra))
    _, result = next(study.releases())
    assert study.spent == PrivacyCost.from_amounts(1, 1e-6)
    # The standard error of this estimate is 1.8%.
    assert np.std(result.columns["v"][1:]) == pytest.approx(5 * 5 * gaussian_sigma(1, 1e-6), rel=0.12)


@pytest.mark.parametrize("site_count", [0, 3])
def test_charged_shares_stand_when_the_study_file_is_edited(tmp_path, site_count):
    path = write_study(
        tmp_path, budget="epsilon = 1\nreserve = 0.4", extra=declare_counts(*"abc"), sites=site_count
    )
    next(veilsum.Study.load(path).releases())
    studies.replace_in_file(path, declare_counts("b"), declare_counts("b", keys="weight = 9"))
    studies.replace_in_file(path, declare_counts("c"), "")
    assert veilsum.Study.load(path).run()["b"].epsilon == pytest.approx(0.2)

    path.write_text(path.read_text(encoding="utf-8") + declare_counts("d"), encoding="utf-8")
    with pytest.raises(veilsum.BudgetExceeded, match="reserve"):
        veilsum.Study.load(path).run()
    studies.replace_in_file(path, "reserve = 0.4", "reserve = 0.1")
    veilsum.Study.load(path).run()
    assert list_debits(path) == [0.6, 0, 0.3]


def test_earlier_spending_beyond_the_reserve_stops_the_joint_charge(tmp_path):
    path = write_study(tmp_path, budget="epsilon = 1", extra=declare_counts("a", "b"))
    study = veilsum.Study.load(path)
    study.count(epsilon=0.25)
    with pytest.raises(veilsum.BudgetExceeded, match=r"reserve = 0\.25"):
        study.run()
    assert list_debits(path) == [0.25]


def test_late_site_pays_the_joint_charge_once_after_recovery(tmp_path):
    deployment = InMemoryDeployment(tmp_path, dropouts=1, extra=declare_counts("a", "b"))
    missed_entry = deployment.run_release("a", drop_last_site)
    deployment.run_release("b")
    late_ledger = deployment.ledgers[3]
    joint_cost = missed_entry.charge.allocation.cost
    assert late_ledger.get_spent() == joint_cost
    assert late_ledger.import_entries([missed_entry], "the coordinator") == 1
    assert late_ledger.get_spent() == joint_cost
