"""Robust training sums groups of sites separately, and combines the groups so that a poisoned one has little effect."""

from fractions import Fraction

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.robust import poison_site
from tests import studies
from tests.protocol.dry_runs import drop_party_after, get_site_epsilons, load_intercepted_study
from veilsum import PartyError, QueryError, Study, trust
from veilsum.noise import Laplace
from veilsum.plan import NoisyAggregate

COLUMNS = "x = { min = -4, max = 4 }\nz = { min = -4, max = 4 }\ny = { values = [0, 1] }"
TRAINING_OPTIONS = {"target": "y", "features": ["x", "z"], "epsilon": 1, "delta": 1e-7}


def generate_rows(row_count):
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, row_count))
    return {"x": x, "z": z, "y": (rng.logistic(size=row_count) < 2 * x - z).astype(int)}


def write_training_study(directory, row_count=600, **options):
    return studies.write_study(
        directory,
        rows=generate_rows(row_count),
        columns=COLUMNS,
        budget="epsilon = 9\ndelta = 1e-3",
        **options,
    )


def test_poisoned_site_degrades_only_non_robust_training(tmp_path):
    study = Study.load(write_training_study(tmp_path, 30_000, sites=15))
    test_rows = generate_rows(5000)

    def train_and_score(**options):
        return roc_auc_score(
            test_rows["y"],
            study.train("logistic", **TRAINING_OPTIONS, **options).predict_proba(test_rows)[:, 1],
        )

    optimal_auc = roc_auc_score(test_rows["y"], 2 * test_rows["x"] - test_rows["z"])
    with poison_site("s7"):
        assert train_and_score() < optimal_auc - 0.03
        assert train_and_score(robust=True) > optimal_auc - 0.01
        assert train_and_score(robust="median", groups=5) > optimal_auc - 0.01


def test_each_group_carries_full_noise(tmp_path, monkeypatch):
    """Seven sites make groups of 3, 2 and 2. With one colluder, that leaves 2, 1 and 1 to add the noise."""
    share_counts = []
    draw_samples = Laplace.draw_samples

    def record_share_count(noise, size, share_count):
        share_counts.append(share_count)
        return draw_samples(noise, size, share_count)

    monkeypatch.setattr(Laplace, "draw_samples", record_share_count)
    path = write_training_study(tmp_path, sites=7)
    model = Study.load(path).train("logistic", **TRAINING_OPTIONS | {"delta": 0}, robust="median")
    assert sorted(share_counts[:7]) == [1, 1, 1, 1, 2, 2, 2]
    assert get_site_epsilons(path) == [1] * 7
    assert "3 groups" in " ".join(model.notes)


@pytest.mark.parametrize(
    ("values", "median", "expected"),
    [([1, 9e18, 3], True, 3), ([1, 2, 4, -9e18], True, 1.5), ([1, 2, 6, 9e18, 8e18], False, 3)],
)
def test_robust_total_scales_central_group(values, median, expected):
    totals = [NoisyAggregate(np.array([value], float), Laplace(Fraction(1000))) for value in values]
    combined = trust.aggregate_robustly(totals, median)
    assert combined.values.tolist() == [expected * len(values)]
    assert combined.variance == pytest.approx((np.pi / 2 if median else 2) * len(values) * 2e6, rel=0.01)


@pytest.mark.parametrize(
    ("sites", "options", "message"),
    [
        (0, {"robust": True}, "one table has no sites"),
        (5, {"robust": True}, "needs 6 sites"),
        (6, {"groups": 3}, "groups is for robust training"),
        (6, {"robust": True, "groups": 2}, "groups"),
        (6, {"robust": "mean"}, "robust"),
    ],
)
def test_invalid_robust_options_cost_nothing(tmp_path, sites, options, message):
    study = Study.load(write_training_study(tmp_path, sites=sites))
    with pytest.raises(QueryError, match=message):
        study.train("logistic", **TRAINING_OPTIONS, **options)
    assert study.spent.epsilon == 0


def test_unresponsive_site_is_named_by_study_index(tmp_path):
    study = load_intercepted_study(write_training_study(tmp_path, sites=6), drop_party_after("s4", 3))
    with pytest.raises(PartyError, match="Site 's4' did not answer"):
        study.train("logistic", **TRAINING_OPTIONS, robust=True)
