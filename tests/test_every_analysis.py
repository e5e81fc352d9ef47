"""Under each trust model, each analysis matches the central result or is rejected before any charge."""

import functools
import hashlib
from typing import get_args

import numpy as np
import pytest

import veilsum
from tests import studies
from tests.conftest import require_torch
from veilsum.analyses import registry

COLUMNS = """
x = { min = 0, max = 10 }
months = { min = 0, max = 60 }
y = { values = [0, 1] }
arm = { values = ["a", "b"] }
city = { type = "text" }
"""
FACTORY_SOURCE = b"from torch import nn\n\n\ndef build():\n    return nn.Linear(1, 2)\n"
NETWORK = (
    f'[networks.net]\nfactory = "net.py:build"\nsha256 = "{hashlib.sha256(FACTORY_SOURCE).hexdigest()}"\n'
)
TRAINING_KEYS = 'target = "y"\nfeatures = ["x"]'
# For each release: its TOML keys, and a function that extracts one value from its result.
RELEASES = {
    "moments": (
        'sql = "SELECT arm, AVG(x) AS v, STDDEV(x) FROM data GROUP BY arm"',
        lambda result: result.rows[0]["v"],
    ),
    "median": ('sql = "SELECT MEDIAN(x) AS v FROM data"', lambda result: result.rows[0]["v"]),
    "selection": (
        'sql = "SELECT city, COUNT(*) AS v FROM data GROUP BY city"',
        lambda result: result.rows[0]["v"],
    ),
    "synthesis": ('analysis = "synthesis"\ncolumns = ["x", "y"]', lambda result: result.to_pandas().x.mean()),
    "range": ('find = "range"\ncolumn = "x"', lambda result: result.rows[0]["max"]),
    "table1": (
        'analysis = "table1"\ncolumns = ["x", "y"]\nby = "arm"',
        lambda result: result.rows[0]["value"],
    ),
    "chi_square": ('analysis = "chi_square"\nfirst = "y"\nsecond = "arm"', lambda result: result.p_value),
    "t_test": ('analysis = "t_test"\ncolumn = "x"\nby = "y"', lambda result: result.difference),
    "proportions": ('analysis = "proportion_test"\ncolumn = "y"\nby = "arm"', lambda result: result.p_value),
    "mann_whitney": ('analysis = "mann_whitney"\ncolumn = "x"\nby = "y"', lambda result: result.superiority),
    "treatment_effect": (
        'analysis = "treatment_effect"\noutcome = "y"\ntreatment = "arm"',
        lambda result: result.overall["odds_ratio"],
    ),
    "survival": (
        'analysis = "survival"\ntime = "months"\nevent = "y"',
        lambda result: result.rows[9]["survival"],
    ),
    "logistic": (f'model = "logistic"\n{TRAINING_KEYS}', lambda result: result.coef_[0, 0]),
    "linear": (
        'model = "linear"\ntarget = "x"\nfeatures = ["y"]',
        lambda result: result.rows[1]["coefficient"],
    ),
    "poisson": ('model = "poisson"\ntarget = "x"\nfeatures = ["y"]', lambda result: result.coef_[0]),
    "ordinal": (f'model = "ordinal"\n{TRAINING_KEYS}', lambda result: result.coef_[0]),
    "cox": ('model = "cox"\ntime = "months"\nevent = "y"\nfeatures = ["x"]', lambda result: result.coef_[0]),
    "evaluation": ('analysis = "evaluation"\nmodel = "first"', lambda result: result.metrics["auc"]),
    "torch": (
        f'model = "torch"\nnetwork = "net"\nsample_rate = 1\nsteps = 3\n{TRAINING_KEYS}',
        lambda result: result.predict_proba({"x": [9]})[0, 1],
    ),
    "fedavg": (
        f'model = "fedavg"\nnetwork = "net"\nrounds = 2\n{TRAINING_KEYS}',
        lambda result: len(result.classes_),
    ),
}
EXPECTED_ERRORS = {("fedavg", "central"): "Federated averaging protects whole clients"}


def write_release_study(directory, name, trust):
    """Write a study under `trust` that declares `RELEASES[name]` as the release "tested"."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 600).round(1)
    rows = {
        "x": x,
        "months": rng.uniform(0, 60, 600),
        "y": (x + rng.logistic(size=600) > 5).astype(int),
    }
    rows |= {"arm": rng.choice(["a", "b"], 600), "city": ["Lima"] * 600}
    releases = {"first": RELEASES["logistic"][0]} if name == "evaluation" else {}
    releases["tested"] = RELEASES[name][0]
    extra = "".join(
        f"[releases.{release_name}]\n{text}\nepsilon = 1e6\ndelta = 1e-6\n"
        for release_name, text in releases.items()
    )
    options = {
        "budget": "epsilon = 1e12\ndelta = 0.1",
        "extra": extra + NETWORK,
        **studies.TRUST_MODELS[trust],
    }
    path = studies.write_study(directory, rows=rows, columns=COLUMNS, **options)
    path.with_name("net.py").write_bytes(FACTORY_SOURCE)
    return path


def test_releases_cover_every_request_type(tmp_path):
    request_types = {
        type(
            registry.load_study_config(write_release_study(tmp_path, name, "central"))
            .releases["tested"]
            .request
        )
        for name in RELEASES
    }
    assert request_types == set(get_args(registry.AnyRequest))


@pytest.fixture(scope="module")
def get_reference(tmp_path_factory):
    """Return a function that makes a release once, under the trust model with the least noise."""

    @functools.cache
    def make_release(name):
        trust = "local" if name == "fedavg" else "central"
        path = write_release_study(tmp_path_factory.mktemp("reference"), name, trust)
        return veilsum.Study.load(path).run()["tested"]

    return make_release


@pytest.mark.parametrize("trust", studies.TRUST_MODELS)
@pytest.mark.parametrize("name", RELEASES)
def test_release_matches_reference_or_is_rejected_without_charge(tmp_path, get_reference, name, trust):
    require_torch("network" in RELEASES[name][0])
    study = veilsum.Study.load(write_release_study(tmp_path, name, trust))
    _, get_value = RELEASES[name]
    if message := EXPECTED_ERRORS.get((name, trust)):
        with pytest.raises(veilsum.InputError, match=message):
            study.run()
        assert study.spent.epsilon == 0
        return
    actual = study.run()["tested"]
    assert get_value(actual) == pytest.approx(get_value(get_reference(name)), rel=0.02)
    assert (actual.to_dict()["trust"], actual.epsilon) == (trust, 1e6)
    assert study.run()["tested"].rows == actual.rows
