"""Training the caller's own module through `veilsum.torch`."""

import copy
import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.datasets import load_digits
lazy import torch
lazy from torch import nn

from tests import studies
from veilsum.accounting import gaussian_sigma, sgd_epsilon
from veilsum.errors import DataError, InputError, QueryError
from veilsum.study.study import get_config
lazy import veilsum.torch
lazy from tests import torch_modules

pytest.importorskip("torch")

BUDGET = "epsilon = 1e12\ndelta = 0.1"
NOISELESS = {"epsilon": 1e11, "delta": 1e-6, "sample_rate": 1}
PERSON_UNIT = '{ column = "id", max_rows = 3 }'


def split_by_site(site_count, *arrays):
    """Return `arrays` as the `data` argument of a study with `site_count` sites, assigning rows round-robin."""
    if not site_count:
        return arrays
    return {f"s{index}": tuple(array[index::site_count] for array in arrays) for index in range(site_count)}


@pytest.mark.parametrize(
    ("options", "create_optimizer"),
    [
        (
            {"optimizer": "sgd", "momentum": 0.9, "rows": 30},
            lambda parameters: torch.optim.SGD(parameters, 0.05, 0.9, weight_decay=0.1),
        ),
        ({"optimizer": "sgd"}, lambda parameters: torch.optim.SGD(parameters, 0.05, weight_decay=0.1)),
        ({}, lambda parameters: torch.optim.AdamW(parameters, 0.05, weight_decay=0.1)),
    ],
    ids=["momentum", "noisy batch size", "adam"],
)
@pytest.mark.parametrize("site_count", [0, 3])
def test_matches_torch_optimizer_without_noise_or_clipping(tmp_path, options, create_optimizer, site_count):
    _, inputs, targets = torch_modules.generate_examples("mlp", 30)
    module = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3))
    oracle = copy.deepcopy(module)
    study = studies.load_study(tmp_path, budget=BUDGET, sites=site_count)
    options = (
        options
        | NOISELESS
        | {"steps": 8, "clip": 8, "learning_rate": 0.05, "weight_decay": 0.1, "average": 0}
    )
    assert (
        veilsum.torch.train(module, split_by_site(site_count, inputs, targets), study=study, **options).module
        is module
    )
    optimizer = create_optimizer(oracle.parameters())
    for _ in range(8):
        optimizer.zero_grad()
        nn.functional.cross_entropy(oracle(inputs), targets).backward()
        optimizer.step()
    assert torch_modules.flatten_weights(module) == pytest.approx(
        torch_modules.flatten_weights(oracle), abs=0.005
    )


def test_default_options_learn_digits():
    pixels, labels = load_digits(return_X_y=True)
    is_test = np.arange(len(labels)) % 4 == 0
    module = nn.Linear(64, 10)
    veilsum.torch.train(module, (pixels[~is_test] / 16, labels[~is_test]), epsilon=4, delta=1e-5)
    predictions = module(torch.tensor(pixels[is_test] / 16).float()).argmax(1).numpy()
    assert np.mean(predictions == labels[is_test]) > 0.84


def train_on_zero_inputs(train, study, site_count, **options):
    """Return the result, and the weights in units of the clipping norm. They are pure noise, as the gradient is 0."""
    module = nn.Linear(2000, 10, bias=False)
    module.weight.detach().zero_()
    arrays = [torch.zeros(6, 2000), torch.arange(6)]
    if get_config(study).privacy_unit is not None:
        arrays.append(np.arange(6))
    result = train(
        module, split_by_site(site_count, *arrays), study=study, clip=3, learning_rate=1, **options
    )
    return result, torch_modules.flatten_weights(module) / 3


def assert_normally_distributed(values, stddev):
    """Assert that `values` are normal with `stddev`, plus the 0.2% that the contributor count adds."""
    assert values.std() / stddev == pytest.approx(1.002, abs=0.028)
    assert stats.kstest(values / values.std(), "norm").pvalue > 1e-8


@pytest.mark.parametrize(
    ("study_options", "contributions", "variance_factor"),
    [
        ({}, 1, 1),
        ({"unit": PERSON_UNIT}, 3, 1),
        ({"sites": 3}, 1, 3 / 2),
        ({"sites": 3, "trust": 'model = "local"'}, 1, 3),
        ({"sites": 3, "trust": "sites_per_person = 2", "unit": PERSON_UNIT}, 6, 3 / 2),
    ],
    ids=["central", "people", "distributed", "local", "people at two sites"],
)
def test_noise_matches_plan_and_charge(tmp_path, study_options, contributions, variance_factor):
    study = studies.load_study(tmp_path, budget=BUDGET, **study_options)
    options = {"optimizer": "sgd", "rows": 1000, "batch_size": 100, "steps": 4, "average": 0}
    result, weights = train_on_zero_inputs(
        veilsum.torch.train, study, study_options.get("sites"), epsilon=1, delta=1e-6, **options
    )
    assert 0.995 < sgd_epsilon(result.noise_multiplier, 0.1, 4, 1e-6, contributions) <= 1
    assert_normally_distributed(weights * 100, result.noise_multiplier * math.sqrt(4 * variance_factor))
    assert (float(study.spent.epsilon), float(study.spent.delta)) == (1, 1e-6)
    assert "4 steps of discrete Gaussian on a Poisson sample at rate 0.1" in result.mechanism


def test_site_clients_have_twice_the_sensitivity(tmp_path):
    study = studies.load_study(tmp_path, budget=BUDGET, sites=3)
    result, weights = train_on_zero_inputs(
        veilsum.torch.federated_averaging, study, 3, epsilon=1, delta=1e-6, rounds=4, momentum=0
    )
    assert_normally_distributed(weights * 3, 2 * gaussian_sigma(1, 1e-6) * 4 * math.sqrt(3 / 2))
    assert "all of one site's data" in result.guarantee
    assert study.charges[0]["guarantee"] == result.guarantee
    assert "mostly noise" in repr(result)


@pytest.mark.parametrize("cost", [{"rho": 0.5}, {"epsilon": 1, "delta": 1e-6}])
def test_rho_budget_gets_no_subsampling_amplification(tmp_path, cost):
    study = studies.load_study(tmp_path, budget="rho = 100\ndelta = 1e-6", unit=PERSON_UNIT)
    result, _ = train_on_zero_inputs(veilsum.torch.train, study, 0, sample_rate=0.1, steps=4, **cost)
    assert 1 - 1e-9 < 4 * 3**2 / (2 * result.noise_multiplier**2) / float(study.spent.rho) <= 1


def test_replay_restores_only_trainable_weights_without_charge(tmp_path):
    def build_module_and_data():
        module, *data = torch_modules.generate_examples("reused", 20)
        module.secret = nn.Buffer(torch.ones(3))
        module.repeated.weight.detach().add_(np.random.default_rng().random())
        return module, data

    path = studies.write_study(tmp_path, budget=BUDGET)
    options = {"epsilon": 1, "delta": 1e-6, "steps": 3, "name": "net"}
    first, data = build_module_and_data()
    second, _ = build_module_and_data()
    third, _ = build_module_and_data()
    network = veilsum.torch.train(first, data, study=veilsum.Study.load(path), **options)
    study = veilsum.Study.load(path)
    assert veilsum.torch.train(second, data, study=study, **options).replayed
    assert np.array_equal(torch_modules.flatten_weights(first), torch_modules.flatten_weights(second))
    assert np.array_equal(
        torch_modules.flatten_weights(first), torch_modules.flatten_weights(study.result(1).load_into(third))
    )
    assert study.spent.epsilon == 1
    assert not {"secret", "frozen.weight"} & network.weights.keys()
    with pytest.raises(InputError, match="load_into"):
        _ = study.result(1).module
    with pytest.raises(InputError, match="differ in name or shape"):
        network.load_into(torch_modules.build_mlp())
    third.frozen.weight.add_(1)
    with pytest.raises(QueryError, match="different module"):
        veilsum.torch.train(third, data, study=study, **options)


def generate_rows(row_count=240):
    rng = np.random.default_rng(0)
    age = rng.uniform(20, 100, row_count)
    grade = rng.integers(1, 4, row_count)
    kind = np.where(age + 20 * (grade == 2) > 65, "b", "a")
    columns = {
        "age": age,
        "gain": age / 2 - 50,
        "kind": kind,
        "grade": grade,
        "free": age,
        "id": np.arange(row_count) // 8,
    }
    return {name: values.tolist() for name, values in columns.items()}


@pytest.mark.parametrize("output_count", [1, 2])
def test_declared_columns_train_and_predict(tmp_path, output_count):
    rows = generate_rows()
    study = studies.load_study(tmp_path, budget=BUDGET, rows=rows)
    options = NOISELESS | {"steps": 60, "learning_rate": 0.2}
    result = veilsum.torch.train(
        nn.Linear(5, output_count), study=study, target="kind", features=["age", "grade"], **options
    )
    feature_rows = {"age": rows["age"], "grade": rows["grade"]}
    assert np.mean(result.predict(feature_rows) == rows["kind"]) > 0.93
    assert result.encode({"age": [None, 200], "grade": [9, 1]}).tolist() == [[0, 0, 0, 0, 1], [1, 1, 0, 0, 0]]
    assert "age clipped to [20, 100]" in result.bounds


def test_person_clients_fit_numeric_target(tmp_path):
    rows = generate_rows()
    study = studies.load_study(tmp_path, budget=BUDGET, rows=rows, unit=PERSON_UNIT)
    options = NOISELESS | {"sample_rate": 0.5, "rounds": 12, "momentum": 0, "local_learning_rate": 0.5}
    result = veilsum.torch.federated_averaging(
        nn.Linear(1, 1), study=study, target="gain", features=["age"], **options
    )
    assert result.predict({"age": [30, 90]}) == pytest.approx([-35, -5], abs=2)
    assert "all the rows of one id" in result.guarantee


def test_global_torch_settings_are_ignored_and_preserved():
    torch.set_default_dtype(torch.float64)
    try:
        module, *data = torch_modules.generate_examples("convolutional", 20)
        initial_weights = torch_modules.flatten_weights(module)
        with torch.inference_mode(), torch.autocast("cpu"):
            veilsum.torch.train(module, data, steps=1, optimizer="sgd", **NOISELESS)
    finally:
        torch.set_default_dtype(torch.float32)
    assert np.linalg.norm(torch_modules.flatten_weights(module) - initial_weights) > 0.01
    assert module.training and module[0].weight.dtype == torch.float64
    assert torch.backends.mkldnn.enabled and torch.backends.mha.get_fastpath_enabled()


def test_custom_loss_is_minimized():
    module = nn.Linear(1, 1, bias=False)
    inputs = torch.ones(5, 1)
    targets = torch.tensor([[0.0], [1.0], [2.0], [30.0], [40.0]])
    options = NOISELESS | {"steps": 100, "learning_rate": 0.1, "clip": 100}
    veilsum.torch.train(module, (inputs, targets), loss=nn.L1Loss(), **options)
    assert module.weight.item() == pytest.approx(2, abs=0.2)


def test_federated_averaging_rejects_invalid_clients(tmp_path):
    module, *data = torch_modules.generate_examples("mlp", 6)
    with pytest.raises(QueryError, match="whole clients"):
        veilsum.torch.federated_averaging(
            module, data, study=studies.load_study(tmp_path, budget=BUDGET), **NOISELESS
        )
    multisite_study = studies.load_study(tmp_path, budget=BUDGET, sites=3)
    options = NOISELESS | {"sample_rate": 0.5}
    with pytest.raises(QueryError, match="Every site takes part"):
        veilsum.torch.federated_averaging(module, split_by_site(3, *data), study=multisite_study, **options)


def test_pandas_series_is_rejected():
    with pytest.raises(DataError, match="one null turns integers into floats"):
        veilsum.torch.train(
            torch_modules.build_mlp(2, 2), (np.zeros((2, 2)), pd.Series([0, 1])), epsilon=1, delta=1e-6
        )


def test_module_digest_depends_on_loss():
    module = torch_modules.build_mlp(2, 2)
    losses = [
        None,
        torch.nn.HuberLoss(delta=1),
        torch.nn.HuberLoss(delta=0.1),
        lambda outputs, targets: outputs,
        lambda outputs, targets: targets,
    ]
    assert len({veilsum.torch._compute_module_digest(module, loss) for loss in losses}) == len(losses)
    assert veilsum.torch._compute_module_digest(
        module, lambda outputs, targets: outputs
    ) == veilsum.torch._compute_module_digest(module, losses[3])


def test_module_digest_depends_on_optimizer_settings_but_not_on_changing_objects():
    module = torch_modules.build_mlp(2, 2)

    def compute_digest(learning_rate, log):
        return veilsum.torch._compute_module_digest(
            module, None, lambda weights: log.append(None) or torch.optim.SGD(weights, learning_rate)
        )

    assert compute_digest(0.1, []) == compute_digest(0.1, [None]) != compute_digest(0.2, [])


def test_class_weights_are_applied():
    def fit_probability(class_weight):
        module = torch.nn.Linear(1, 2)
        data = (np.zeros((200, 1), "f4"), np.arange(200) % 2)
        loss = torch.nn.CrossEntropyLoss(weight=torch.tensor([1.0, class_weight]))
        options = {"sample_rate": 1, "steps": 100, "clip": 20, "learning_rate": 0.05}
        veilsum.torch.train(module, data, loss=loss, epsilon=1e6, delta=1e-6, **options)
        return module.bias.softmax(0)[1].item()

    assert (fit_probability(1), fit_probability(4)) == pytest.approx((0.5, 0.8), abs=0.03)
