"""Modules and arguments that cannot be trained privately are rejected before any charge."""

import random
import subprocess
import sys

import pytest
import torch
from torch import nn

import veilsum.torch
from tests import studies
from tests.torch_modules import CustomModule, build_mlp
from veilsum.errors import InputError

INPUTS = torch.rand(8, 6)
LABELS = torch.arange(8) % 3
COST = {"epsilon": 1, "delta": 1e-6}
BUDGET = "epsilon = 9\ndelta = 1e-3"


def get_training_error(tmp_path, module, data=(INPUTS, LABELS), study=None, error_type=InputError, **options):
    """Return the message with which training is rejected, after asserting that nothing was charged."""
    study = study or studies.load_study(tmp_path, budget=BUDGET)
    with pytest.raises(error_type) as caught:
        veilsum.torch.train(module, data, study=study, **COST | options)
    assert not study.charges
    return str(caught.value)


def test_all_unsupported_layers_are_reported_together(tmp_path):
    module = CustomModule(
        None,
        first=nn.BatchNorm1d(6),
        nested=nn.Sequential(nn.InstanceNorm1d(2, track_running_stats=True)),
        tokens=nn.Embedding(3, 3, max_norm=1, scale_grad_by_freq=True, sparse=True),
        uninitialized=nn.LazyLinear(3),
    )
    message = get_training_error(tmp_path, module)
    violations = [
        "first (BatchNorm1d) mixes",
        "nested.0",
        "max_norm",
        "scale_grad_by_freq",
        "sparse",
        "uninitialized",
    ]
    for violation in violations:
        assert violation in message


def run_stateful_forward(module, x):
    previous_mean = getattr(module, "previous_mean", 0)
    module.previous_mean = x.mean()
    return module.output(x + previous_mean)


@pytest.mark.parametrize(
    ("forward_function", "expected_message"),
    [
        pytest.param(lambda module, x: module.output(x - x.mean(0)), "mixes examples", id="mean"),
        pytest.param(lambda module, x: module.output(x).softmax(0), "mixes examples", id="softmax"),
        pytest.param(lambda module, x: module.output(x.cumsum(0)), "mixes examples", id="cumsum"),
        pytest.param(lambda module, x: module.output(x / x.max()), "mixes examples", id="max"),
        pytest.param(
            lambda module, x: module.output(x + module.total.add_(x.sum())), "changes a buffer", id="buffer"
        ),
        pytest.param(lambda module, x: module.output(x + random.random()), "is random", id="random"),
        pytest.param(run_stateful_forward, "depends on earlier examples", id="stateful"),
        pytest.param(lambda module, x: module.output(x).T, "first axis", id="transposed"),
        pytest.param(lambda module, x: module.output(x[:, :5]), "of shape [6]", id="shape"),
    ],
)
def test_invalid_forward_pass_is_rejected(tmp_path, forward_function, expected_message):
    module = CustomModule(forward_function, output=nn.Linear(6, 3), total=nn.Buffer(torch.zeros(())))
    assert expected_message in get_training_error(tmp_path, module)
    assert module.total == 0


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"delta": 0}, "give a delta"),
        ({"batch_size": 4}, "batch_size needs rows"),
        ({"batch_size": 4, "rows": 8, "sample_rate": 0.5}, "not both"),
        ({"epochs": 1, "steps": 1}, "not both"),
        ({"epochs": 1e6}, "steps, over"),
        ({"clip": float("nan")}, "clip"),
        ({"sample_rate": 2}, "sample_rate"),
        ({"momentum": 0.9}, "momentum"),
        ({"epoch": 3, "error_type": TypeError}, "unexpected keyword argument 'epoch'. Did you mean 'epochs'"),
        ({"target": "kind"}, "not arrays"),
        ({"data": (INPUTS, LABELS[:3])}, "differ in length"),
        ({"data": (INPUTS, LABELS, LABELS)}, "the privacy unit is a row"),
        ({"data": (INPUTS, LABELS.float())}, "labels as integers"),
        (
            {"data": (INPUTS, LABELS + 1)},
            "include 3, but the outputs and loss of the module need labels from 0 to 2",
        ),
        ({"data": (INPUTS, LABELS % 2 * 2 - 1)}, "include -1, but"),
        ({"data": (INPUTS, LABELS + 1), "loss": nn.CrossEntropyLoss()}, "include 3, but"),
        ({"data": (INPUTS, -INPUTS[:, :3].ceil()), "loss": nn.BCEWithLogitsLoss()}, "labels from 0 to 1"),
        ({"data": (INPUTS.index_fill(0, torch.tensor(5), torch.nan), LABELS)}, "Example 5 has NaN"),
        ({"device": "tpu"}, 'expected "cpu", "cuda"'),
        ({"device": "cuda:99"}, "PyTorch finds"),
        ({"optimizer": torch.optim.SGD(build_mlp().parameters())}, "optimizer must be a function"),
        ({"optimizer": torch.optim.LBFGS}, "no closure"),
        ({"optimizer": torch.optim.Adam, "learning_rate": 0.1}, "Set them in your own"),
        (
            {"scheduler": lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 9)},
            "trial of 300 steps",
        ),
        ({"checkpoint": "/nonexistent/run.checkpoint"}, "checkpoint cannot be written"),
        ({"data": None}, "a target and features"),
        ({"data": None, "target": "grade", "features": ["age"]}, "The features make 1 inputs"),
        ({"data": None, "target": "kind", "features": ["age", "gain", "grade"]}, "has 2 classes"),
        ({"module": "absent"}, "lists no network"),
        ({"module": build_mlp().requires_grad_(False)}, "0 trainable weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_argument_is_rejected(tmp_path, options, expected_message):
    assert expected_message in get_training_error(tmp_path, **{"module": build_mlp()} | options)


def test_person_level_study_requires_ids(tmp_path):
    study = studies.load_study(tmp_path, budget=BUDGET, unit='{ column = "id", max_rows = 2 }')
    assert "must include each example's id" in get_training_error(tmp_path, build_mlp(), study=study)


def test_every_site_requires_data(tmp_path):
    study = studies.load_study(tmp_path, budget=BUDGET, sites=3)
    assert "give each its data" in get_training_error(
        tmp_path, build_mlp(), {"s0": (INPUTS, LABELS)}, study=study
    )


@pytest.mark.parametrize("module_name", ["veilsum.torch", "veilsum.aggregates.neural.modules"])
def test_missing_extra_names_its_install_command(module_name):
    code = f"import sys; sys.modules['torch'] = None; import {module_name}"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[torch]"' in process.stderr
