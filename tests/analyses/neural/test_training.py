"""The coordinator's side of a training: optimizers, checkpoints, files of weights and the size of messages."""

import copy
import functools
import math

import numpy as np
import pytest
from scipy import stats
lazy import torch
lazy from safetensors.numpy import load_file
lazy from torch import nn

from tests import studies
from veilsum.analyses import registry
from veilsum.analyses.neural import storage
from veilsum.errors import InputError, LedgerError, ProtocolError
from veilsum.study.backends import create_backend
from veilsum.study.study import get_config
lazy import veilsum.torch
lazy from tests import torch_modules

pytest.importorskip("torch")

BUDGET = "epsilon = 1e12\ndelta = 0.1"
NOISELESS = {"epsilon": 1e11, "delta": 1e-6, "sample_rate": 1, "steps": 6, "clip": 8}


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def create_optimizer(weights):
    return torch.optim.NAdam(weights, lr=0.05, eps=0.01)


def create_scheduler(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)


def train_oracle(module, inputs, targets, create=create_optimizer, averaged_count=1):
    """Return the mean of the last weights of ordinary training."""
    optimizer = create(module.parameters())
    scheduler = create_scheduler(optimizer)
    history = []
    for _ in range(6):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
        history.append(torch_modules.flatten_weights(module))
    return np.mean(history[-averaged_count:], axis=0)


def build_task():
    _, inputs, targets = torch_modules.generate_examples("mlp", 12)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)), inputs, targets


def test_optimizer_with_groups_of_the_callers_weights_and_a_scheduler(device, capsys):
    def create_grouped_optimizer(module, weights):
        groups = [{"params": module[0].parameters(), "weight_decay": 0.5}, {"params": module[2].parameters()}]
        return torch.optim.SGD(groups, lr=0.1, momentum=0.5)

    module, *data = build_task()
    oracle = copy.deepcopy(module)
    optimizer = functools.partial(create_grouped_optimizer, module)
    options = {"scheduler": create_scheduler, "average": 0, "device": device, "progress": True}
    veilsum.torch.train(module, data, optimizer=optimizer, **NOISELESS | options)
    expected = train_oracle(oracle, *data, functools.partial(create_grouped_optimizer, oracle))
    assert torch_modules.flatten_weights(module) == pytest.approx(expected, abs=0.003)
    assert "6/6" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("site_count", "is_on_disk"),
    [(None, False), (0, False), (0, True), (3, True)],
    ids=["no study", "in-memory study", "one table", "sites"],
)
def test_interrupted_training_resumes_without_second_charge_or_repeated_step(
    tmp_path, device, site_count, is_on_disk, monkeypatch
):
    from veilsum.aggregates.neural.batches import GradientSampler

    compute_sums = GradientSampler.compute_sums
    holder_count = site_count or 1
    calls = []

    def count_and_interrupt(*arguments):
        calls.append(None)
        if len(calls) == 4 * holder_count + 1:
            raise KeyboardInterrupt
        return compute_sums(*arguments)

    monkeypatch.setattr(GradientSampler, "compute_sums", count_and_interrupt)
    module, inputs, targets = build_task()
    expected = train_oracle(copy.deepcopy(module), inputs, targets, averaged_count=3)
    options = NOISELESS | {"optimizer": create_optimizer, "scheduler": create_scheduler, "average": 0.5}
    options |= {"device": device, "checkpoint": tmp_path / "run.checkpoint"}
    data = inputs, targets
    if site_count:
        data = {f"s{index}": (inputs[index::3], targets[index::3]) for index in range(3)}
    if is_on_disk:
        options["study"] = studies.load_study(tmp_path, budget=BUDGET, sites=site_count)
    elif site_count is not None:
        settings = {"name": "study", "unit": "row", "budget": {"epsilon": 1e12, "delta": 0.1}}
        options["study"] = veilsum.Study.from_dict(settings, directory=None)
    with pytest.raises(KeyboardInterrupt):
        veilsum.torch.train(module, data, **options)
    module[0].reset_parameters()  # as in a new process
    veilsum.torch.train(module, data, **options)
    assert torch_modules.flatten_weights(module) == pytest.approx(expected, abs=0.003)
    assert len(calls) == 6 * holder_count + 1
    if site_count is not None:
        assert len(options["study"].charges) == 1
        return
    final_weights = torch_modules.flatten_weights(module)
    veilsum.torch.train(module, data, **options)
    assert np.array_equal(torch_modules.flatten_weights(module), final_weights)
    with pytest.raises(InputError, match="another module or other arguments"):
        veilsum.torch.train(module, data, **options | {"clip": 1})
    options["checkpoint"].write_text("notes")
    with pytest.raises(InputError, match="not a checkpoint"):
        veilsum.torch.train(module, data, **options)
    assert options["checkpoint"].read_text() == "notes"


def test_large_weights_are_noisy_and_stored_in_a_verified_file(tmp_path, device, monkeypatch):
    module = nn.Linear(2**14 + 1, 8, bias=False)
    module.weight.detach().zero_()
    study = studies.load_study(tmp_path, budget=BUDGET)
    data = torch.zeros(2, 2**14 + 1), torch.arange(2)
    options = {
        "sample_rate": 1,
        "rows": 1,
        "steps": 1,
        "optimizer": "sgd",
        "learning_rate": 1,
        "device": device,
    }
    result = veilsum.torch.train(module, data, study=study, epsilon=1, delta=1e-6, **options)
    noise = torch_modules.flatten_weights(module) / result.noise_multiplier / 1.002
    assert noise.std() == pytest.approx(1, abs=0.012)
    assert stats.kstest(noise, "norm").pvalue > 1e-8

    config = get_config(study)
    (path,) = storage.get_weights_directory(config).iterdir()
    assert np.array_equal(load_file(path)["weight"], module.weight.detach())
    assert len(result._entry.answer) < 1000
    assert np.array_equal(study.result(1).weights["weight"], module.weight.detach())

    monkeypatch.setattr(storage, "PAGE_BYTES", 100_000)
    answer = registry.decode_answer(result._entry.answer)
    analyst_config = get_config(studies.load_study(tmp_path, budget=BUDGET))
    fetch_page = functools.partial(storage.read_weights_page, config)
    with pytest.raises(ProtocolError, match="other weights"):
        storage.download_weights(analyst_config, answer, lambda *arguments: fetch_page(*arguments)[::-1])
    storage.download_weights(analyst_config, answer, fetch_page)
    assert np.array_equal(storage.load_weights(analyst_config, answer)["weight"], module.weight.detach())
    with pytest.raises(ProtocolError, match="invalid hash"):
        fetch_page("../" * 21 + "a", 0)

    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(LedgerError, match="does not hold the weights"):
        _ = study.result(1).weights


@pytest.mark.parametrize(("options", "reply_bytes"), [({"rows": 30}, 4), ({"rows": 10**9}, 8), ({}, 8)])
def test_sums_take_four_bytes_where_public_bounds_allow(tmp_path, options, reply_bytes, monkeypatch):
    sizes = []

    def record_sizes(name, handle_message):
        def handle_and_record(message):
            reply = handle_message(message)
            sizes.append((len(message), len(reply)))
            return reply

        return handle_and_record

    monkeypatch.setattr(
        "veilsum.study.study.create_backend", functools.partial(create_backend, interceptor=record_sizes)
    )
    module = nn.Linear(5000, 2, bias=False)
    module.weight.detach().zero_()
    data = dict.fromkeys(("s0", "s1", "s2"), (torch.zeros(1, 5000), torch.zeros(1).long()))
    study = studies.load_study(tmp_path, budget=BUDGET, sites=3)
    options |= {"sample_rate": 0.5, "steps": 1, "optimizer": "sgd", "learning_rate": 1}
    result = veilsum.torch.train(module, data, study=study, epsilon=1, delta=1e-6, **options)
    del sizes[-3:]  # the messages that carry the answer
    assert (np.max(sizes, axis=0) // 10_000).tolist() == [4, reply_bytes]
    if reply_bytes == 4:
        noise = torch_modules.flatten_weights(module) * 15 / result.noise_multiplier / math.sqrt(3 / 2)
        assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.06)


def test_frozen_batch_norm_trains_and_keeps_its_statistics():
    module = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))
    _, *data = build_task()
    veilsum.torch.train(veilsum.torch.freeze_batch_norm(module), data, **NOISELESS)
    assert module[1].running_mean.tolist() == [0] * 4
    assert module[1].weight.tolist() != [1] * 4
    assert module[2].training


def test_converted_batch_norm_keeps_its_scale_sharing_and_activation():
    shared = nn.BatchNorm2d(48)
    nn.init.normal_(shared.weight)
    shared.activation = nn.ReLU()  # as in timm's subclass
    module = veilsum.torch.convert_batch_norm(nn.Sequential(shared, nn.Sequential(shared)))
    images = torch.randn(2, 48, 3, 3)
    assert module[0] is module[1][0]
    assert torch.equal(
        module[0](images), nn.functional.group_norm(images, 16, shared.weight, shared.bias).relu()
    )
