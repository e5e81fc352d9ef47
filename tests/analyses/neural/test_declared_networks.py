"""Networks that a study lists: only the code with the pinned hash runs, in a dry run and in a deployment."""

import hashlib
import json

import msgspec
import numpy as np
import pytest
lazy import torch

from tests import deployments, studies
from veilsum import trust
from veilsum.aggregates.features import MatrixQuery
from veilsum.analyses import registry
from veilsum.analyses.neural.storage import load_weights
from veilsum.config import identity
from veilsum.errors import DataError, InputError, QueryError, StudyError
from veilsum.protocol.enclave import Enclave
lazy import veilsum.torch
lazy from tests import torch_modules

pytest.importorskip("torch")

BUDGET = "epsilon = 1e12\ndelta = 0.1"
FACTORY_SOURCE = b"""
import pathlib
from torch import nn

pathlib.Path(__file__).with_name("ran").touch()

def build():
    return nn.Sequential(nn.Linear(2, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 2))
"""
FACTORY_HASH = hashlib.sha256(FACTORY_SOURCE).hexdigest()
NETWORK_TABLE = f'[networks.small]\nfactory = "net.py:build"\nsha256 = "{FACTORY_HASH}"\n'
RELEASE_TABLE = """
[releases.net]
model = "torch"
network = "small"
epsilon = 1e11
delta = 1e-6
sample_rate = 1
steps = 3
"""
COLUMN_KEYS = 'target = "kind"\nfeatures = ["age", "gain"]\n'


def write_network_study(
    directory, write_study=studies.write_study, extra=NETWORK_TABLE + RELEASE_TABLE + COLUMN_KEYS, **options
):
    path = write_study(directory, budget=BUDGET, extra=extra, **options)
    path.with_name("net.py").write_bytes(FACTORY_SOURCE)
    return path


def test_single_table_dry_run_and_deployment_agree(tmp_path):
    single_table = veilsum.Study.load(write_network_study(tmp_path)).run()["net"]
    dry_run = veilsum.Study.load(write_network_study(tmp_path, sites=3)).run()["net"]
    path = write_network_study(tmp_path, deployments.write_deployment, sites=2, trust="colluders = 0")
    with deployments.LocalDeployment(path) as deployment:
        study = deployment.start_all().load_study()
        deployed = study.run()["net"]
        assert deployment.get_spent_epsilons() == [10**11] * 3
        with pytest.raises(InputError, match="no code is sent"):
            veilsum.torch.train(torch_modules.build_mlp(2, 2), study=study, epsilon=1, delta=1e-6)
    for network in (dry_run, deployed):
        assert torch_modules.flatten_weights(network.module) == pytest.approx(
            torch_modules.flatten_weights(single_table.module), abs=0.002
        )
        assert torch.equal(network.module[0].weight, single_table.module[0].weight)


def test_replay_runs_factory_only_on_module_access(tmp_path):
    path = write_network_study(tmp_path)
    original = veilsum.Study.load(path).run()["net"]
    path.with_name("ran").unlink()
    replayed = veilsum.Study.load(path).run()["net"]
    assert json.loads(json.dumps(replayed.to_dict()))["replayed"]
    assert not path.with_name("ran").exists()
    assert np.array_equal(replayed.predict_proba(studies.ROWS), original.predict_proba(studies.ROWS))
    old_digests = identity.compute_config_digests(registry.load_study_config(path))
    studies.replace_in_file(path, FACTORY_HASH, "0" * 64)
    new_digests = identity.compute_config_digests(registry.load_study_config(path))
    assert identity.find_differing_keys(old_digests, new_digests) == ["[networks.small]"]
    with pytest.raises(InputError, match="different factory"):
        veilsum.Study.load(path).run()


def test_factory_with_wrong_hash_is_not_run(tmp_path):
    path = write_network_study(tmp_path)
    path.with_name("net.py").write_bytes(FACTORY_SOURCE + b"\n")
    study = veilsum.Study.load(path)
    with pytest.raises(StudyError, match="was not run"):
        study.run()
    assert not path.with_name("ran").exists()
    assert not study.charges


@pytest.mark.parametrize(
    "module_keys", [{"network": "net.py:build"}, {"network": "small"}, {"module": FACTORY_HASH}, {}]
)
def test_request_cannot_name_unlisted_code(tmp_path, module_keys):
    path = write_network_study(tmp_path, extra="")
    keys = {"model": "torch", "target": "kind", "features": ["age", "gain"], "epsilon": 1, "delta": 1e-6}
    with pytest.raises(QueryError, match=r"\[networks\]"):
        registry.plan_release(
            registry.load_study_config(path), registry.build_release(None, keys | module_keys).request
        )
    assert not path.with_name("ran").exists()


@pytest.mark.parametrize(
    ("old", "new"), [("net.py:build", "os:system"), (":build", ""), (FACTORY_HASH, "abc")]
)
def test_invalid_network_table_is_rejected(tmp_path, old, new):
    with pytest.raises(StudyError, match=r"\[networks.small\]"):
        registry.load_study_config(write_network_study(tmp_path, extra=NETWORK_TABLE.replace(old, new)))


def test_npz_file_is_validated_and_trained_on(tmp_path):
    path = write_network_study(
        tmp_path, columns="", extra=NETWORK_TABLE + RELEASE_TABLE + "input_shape = [2]\n"
    )
    studies.replace_in_file(path, "[columns]", "")
    studies.replace_in_file(path, "data.csv", "data.npz")
    for inputs, message in (
        (np.ones((5, 3)), "has float inputs of shape"),
        (np.full(5, None), "cannot be read"),
    ):
        np.savez(path.with_name("data.npz"), x=inputs, y=np.ones(5, int))
        with pytest.raises(DataError, match=message):
            veilsum.Study.load(path).run()
    np.savez(path.with_name("data.npz"), x=np.ones((5, 2)), y=np.ones(5, int))
    study = veilsum.Study.load(path)
    with pytest.raises(DataError, match="only a neural network"):
        study.count(epsilon=1)
    assert not study.charges
    options = {"input_shape": [2], "epsilon": 1e11, "delta": 1e-6, "sample_rate": 1, "steps": 30}
    network = veilsum.torch.train("small", study=study, **options)
    assert network.module(torch.ones(1, 2)).softmax(1)[0, 1] > 0.7


DATASET_SOURCE = """
import torch

class Examples(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.randn(2), index % 2 + {first_label}

def load():
    return Examples()
"""


def write_datasets(study_path, first_label):
    for table_path in study_path.parent.glob("*.csv"):
        table_path.with_suffix(".py").write_text(DATASET_SOURCE.format(first_label=first_label))


def write_dataset_study(directory, first_label, extra="", **options):
    """Write a study whose data is a function that returns a `Dataset`, with labels from `first_label`."""
    path = write_network_study(directory, columns="", extra=NETWORK_TABLE + extra, **options)
    path.write_text(path.read_text().replace("[columns]", "").replace(".csv", ".py:load"))
    write_datasets(path, first_label)
    return path


@pytest.mark.parametrize("site_count", [0, 3])
def test_owners_dataset_is_checked_against_its_study_file(tmp_path, site_count):
    path = write_dataset_study(tmp_path, 1, RELEASE_TABLE + "input_shape = [2]\n", sites=site_count)
    study = veilsum.Study.load(path)
    with pytest.raises(DataError, match=r"\[networks.small\] need labels from 0 to 1") as caught:
        study.run()
    assert ("include 2," in str(caught.value)) == (not site_count)  # an analyst sees no label
    assert not study.charges
    write_datasets(path, 0)
    assert veilsum.Study.load(path).run()["net"].loss == "cross-entropy"


def test_request_is_no_free_oracle_on_labels(tmp_path):
    """The labels 1 and 2 suit one listed network. A request for the other is charged, and only noisy counts tell."""
    source = b"from torch import nn\ndef build():\n    return nn.Linear(2, 3)\n"
    table = f'[networks.wide]\nfactory = "wide.py:build"\nsha256 = "{hashlib.sha256(source).hexdigest()}"\n'
    path = write_dataset_study(tmp_path, 1, table)
    path.with_name("wide.py").write_bytes(source)
    study = veilsum.Study.load(path)
    options = {
        "study": study,
        "input_shape": [2],
        "epsilon": 1e11,
        "delta": 1e-6,
        "sample_rate": 1,
        "steps": 1,
    }
    assert veilsum.torch.train("wide", **options).notes == ()
    assert "About 50% of the sampled examples" in veilsum.torch.train("small", **options).notes[0]
    assert len(study.charges) == 2


STORED_NETWORK = {
    "analysis": "network",
    "shapes": {"weight": [1, 2], "bias": []},
    "weights": "AACAPwAAAEAAAEBA",
    "steps": 3,
    "sample_rate": 0.5,
    "noise_multiplier": 1.5,
    "version": 1,
}


def test_stored_network_decodes():
    arrays = load_weights(None, msgspec.json.decode(json.dumps(STORED_NETWORK), type=registry.StoredAnswer))
    assert {name: array.tolist() for name, array in arrays.items()} == {"weight": [[1, 2]], "bias": 3}


@pytest.mark.parametrize(
    "overrides",
    [{"version": 3}, {"shapes": {"w": [2**32, 2**32]}}, {"shapes": {"w": [-1, -3]}}, {"weights": "/" * 16}],
)
def test_malformed_stored_network_is_rejected(overrides):
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(json.dumps(STORED_NETWORK | overrides), type=registry.StoredAnswer)


def test_enclave_does_not_run_factory(tmp_path, monkeypatch):
    """The enclave's host supplies its study file, and could otherwise run any code under the attested measurement."""
    path = write_network_study(tmp_path, **studies.TRUST_MODELS["enclave"])
    handle_message = Enclave.handle_message

    def handle_and_check(self, message):
        path.with_name("ran").unlink(missing_ok=True)
        reply = handle_message(self, message)
        assert not path.with_name("ran").exists()
        return reply

    monkeypatch.setattr(Enclave, "handle_message", handle_and_check)
    assert veilsum.Study.load(path).run()["net"].simulated


def test_fallback_noise_uses_subsampled_accounting(tmp_path):
    layered = 'model = "layered"\nfallback_epsilon = 4\nsites_per_person = 1\n' + studies.SIMULATED
    release = RELEASE_TABLE.replace("1e11", "0.5").replace("rate = 1", "rate = 0.01").replace("= 3", "= 500")
    options = {"sites": 3, "trust": layered, "extra": NETWORK_TABLE + release + COLUMN_KEYS}
    path = studies.write_study(tmp_path, budget="epsilon = 1\ndelta = 1e-6", **options)
    path.with_name("net.py").write_bytes(FACTORY_SOURCE)
    config = registry.load_study_config(path)
    plan, _ = registry.plan_release(config, config.releases["net"].request)
    step = plan.steps[0]
    site_noise = trust.get_site_noise(config, plan, step.noise)
    multiplier = (site_noise.variance / step.aggregate.l2_sensitivity_squared) ** 0.5
    assert 1.99 < veilsum.accounting.sgd_epsilon(multiplier, 0.01, 500, 1e-6) <= 2


def test_rows_are_read_only_after_charge(tmp_path, monkeypatch):
    study = veilsum.Study.load(write_network_study(tmp_path))
    fetch_matrix = MatrixQuery.fetch_matrix
    epsilon_at_each_read = []

    def record_and_fetch(*arguments, **keywords):
        epsilon_at_each_read.append(study.spent.epsilon)
        return fetch_matrix(*arguments, **keywords)

    monkeypatch.setattr(MatrixQuery, "fetch_matrix", record_and_fetch)
    study.run()
    assert epsilon_at_each_read == [10**11]


def test_npz_file_with_ids_is_rejected_for_row_unit(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((3, 2), "f4"), y=np.zeros(3, int), person=np.arange(3))
    path = tmp_path / "s.toml"
    path.write_text(f'name = "a"\nunit = "row"\ndata = "a.npz"\n[budget]\n{BUDGET}')
    with pytest.raises(DataError, match="has ids of people"):
        veilsum.torch.train(
            torch_modules.build_mlp(2, 2),
            study=veilsum.Study.load(path),
            epsilon=1,
            delta=1e-6,
            input_shape=[2],
        )
