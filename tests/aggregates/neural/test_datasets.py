"""Examples from datasets and loaders, with several inputs, and from modules whose outputs are structured."""

import math
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset

import veilsum.torch
from tests import studies
from tests.torch_modules import CustomModule, compute_reference_gradients, flatten_weights
from veilsum.aggregates.neural.datasets import load_examples_from
from veilsum.errors import DataError

# One step of this subtracts the sum of the examples' gradients from the weights.
ONE_STEP = {
    "epsilon": 1e11,
    "delta": 1e-6,
    "sample_rate": 1,
    "steps": 1,
    "rows": 1,
    "clip": 20,
    "optimizer": "sgd",
    "learning_rate": 1,
}
INPUTS = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(6) % 3


class FunctionDataset(Dataset):
    def __init__(self, read_example, example_count=6):
        self.read_example = read_example
        self.example_count = example_count

    def __len__(self):
        return self.example_count

    def __getitem__(self, index):
        return self.read_example(index)


class TwoInputs(nn.Linear):
    def forward(self, first, second):
        return super().forward(torch.cat([first, second], dim=1))


class PackedInputs(nn.Linear):
    def forward(self, inputs):
        return super().forward(torch.cat([inputs["first"], inputs["second"]], dim=1))


class OwnLoss(nn.Linear):
    """Has the interface of a Hugging Face model. Its first output is not the one that its loss uses."""

    def forward(self, first, second, labels=None):
        scores = super().forward(torch.cat([first, second], dim=1))
        return {"loss": nn.functional.cross_entropy(scores, labels), "logits": -scores}


class StructuredOutput(nn.Linear):
    def forward(self, x):
        return {"hidden": x, "logits": super().forward(x)}


def read_named_example(index):
    return {"second": INPUTS[index, 2:].tolist(), "first": INPUTS[index, :2].numpy(), "label": index % 3}


def assert_one_step_matches_autograd(module, data, rows=slice(None), **options):
    oracle = nn.Linear(4, 3)
    oracle.load_state_dict(module.state_dict())
    expected = flatten_weights(oracle) - compute_reference_gradients(oracle, INPUTS[rows], LABELS[rows]).sum(
        0
    )
    result = veilsum.torch.train(module, data, **ONE_STEP | options)
    assert flatten_weights(module) == pytest.approx(expected, abs=0.03)
    return result


@pytest.mark.parametrize(
    ("module_type", "data"),
    [
        (nn.Linear, FunctionDataset(lambda index: (INPUTS[index], index % 3))),
        (nn.Linear, list(zip(INPUTS, LABELS, strict=True))),
        (TwoInputs, ((INPUTS[:, :2], INPUTS[:, 2:]), LABELS)),
        (TwoInputs, TensorDataset(INPUTS[:, :2], INPUTS[:, 2:], LABELS)),
        (TwoInputs, FunctionDataset(lambda index: (INPUTS[index, :2], INPUTS[index, 2:], LABELS[index]))),
        (TwoInputs, FunctionDataset(read_named_example)),
        (PackedInputs, ({"second": INPUTS[:, 2:], "first": INPUTS[:, :2]}, LABELS)),
        (OwnLoss, {"second": INPUTS[:, 2:], "first": INPUTS[:, :2], "labels": LABELS}),
        (StructuredOutput, (INPUTS, LABELS)),
    ],
)
def test_form_of_examples_and_outputs_does_not_change_the_gradient(module_type, data):
    result = assert_one_step_matches_autograd(module_type(4, 3), data)
    assert result.loss == ("the model's own" if module_type is OwnLoss else "cross-entropy")
    assert result.notes == ()


def test_loader_supplies_its_collate_function_and_subset():
    def collate(indices):
        assert len(indices) == 1
        return INPUTS[indices], LABELS[indices]

    loader = DataLoader(range(6), batch_size=2, sampler=SubsetRandomSampler([4, 1, 1, 2]), collate_fn=collate)
    with pytest.warns(UserWarning, match="veilsum draws the batches") as caught:
        assert_one_step_matches_autograd(nn.Linear(4, 3), loader, [1, 2, 4])
    assert caught[0].filename == __file__


def test_person_keeps_at_most_max_rows_examples_of_a_dataset(tmp_path):
    study = studies.load_study(
        tmp_path, budget="epsilon = 1e12\ndelta = 0.1", unit='{ column = "id", max_rows = 2 }'
    )
    data = FunctionDataset(lambda index: (INPUTS[index], index % 3)), list("abaaba")
    assert_one_step_matches_autograd(nn.Linear(4, 3), data, [0, 1, 2, 4], study=study)


def test_examples_of_different_lengths_are_processed_one_at_a_time():
    class MeanPooling(nn.Linear):
        def forward(self, x):
            return super().forward(x.mean(1))

    dataset = FunctionDataset(lambda index: (INPUTS[index].expand(index + 1, 4), index % 3))
    with pytest.warns(UserWarning, match="Their shapes differ"):
        assert_one_step_matches_autograd(MeanPooling(4, 3), dataset)


def test_squeezed_output_matches_its_target():
    module = CustomModule(lambda module, x: module.output(x).squeeze(), output=nn.Linear(4, 1))
    targets = (LABELS == 0).float()
    loss = nn.BCEWithLogitsLoss()
    expected = flatten_weights(module) - compute_reference_gradients(
        module.output, INPUTS, targets[:, None], loss
    ).sum(0)
    assert veilsum.torch.train(module, (INPUTS, targets), loss=loss, **ONE_STEP).loss == "BCEWithLogitsLoss"
    assert flatten_weights(module) == pytest.approx(expected, abs=0.03)


def warn_and_fail():
    warnings.warn("secret", stacklevel=1)
    raise SystemExit("secret")


@pytest.mark.parametrize(
    "read_broken_example",
    [
        warn_and_fail,
        lambda: next(iter(())),
        lambda: None,
        lambda: (torch.zeros(5), 0),
        lambda: (torch.zeros(4), 0.5),
        lambda: (torch.full((4,), math.nan), 0),
        lambda: (torch.zeros(4), 99),
    ],
    ids=["exit", "stop iteration", "none", "shape", "type", "NaN", "label"],
)
def test_example_that_breaks_after_loading_is_skipped_silently(read_broken_example, recwarn, capsys):
    read_indices = []

    def read_example(index):
        read_indices.append(index)
        return read_broken_example() if index == 5 and len(read_indices) > 6 else (INPUTS[index], index % 3)

    assert_one_step_matches_autograd(nn.Linear(4, 3), FunctionDataset(read_example), slice(5))
    assert not any("secret" in str(warning.message) for warning in recwarn)
    assert capsys.readouterr() == ("", "")


def test_augmentation_ignores_and_preserves_global_seeds():
    def draw_values(index=None):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(())]), 0

    def set_seeds():
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(0)

    dataset = load_examples_from(FunctionDataset(draw_values), has_unit_ids=False)
    set_seeds()
    expected = draw_values()[0]
    draws = []
    for _ in range(2):
        set_seeds()
        draws.append(next(dataset.read_examples(np.arange(2)))[0])
    assert len(np.unique(draws)) == 12
    assert torch.equal(draw_values()[0], expected)


@pytest.mark.parametrize(
    ("read_example", "expected_message"),
    [
        (lambda index: (INPUTS[index] / (index - 4), 0), "Example 4 has NaN or infinity in its input"),
        (lambda index: (INPUTS[index], 1 // (index - 2) * 0), "Example 2 cannot be read: ZeroDivisionError"),
        (lambda index: (INPUTS[index], index or 0.5), "Example 1 has .* but earlier examples have"),
        (lambda index: {"text": "a", "labels": 0}, "Example 0 is invalid. The text must be a tensor"),
        (lambda index: INPUTS[index], "An example must be"),
        (lambda index: (INPUTS[index], index), "include 3, 4, 5, but"),
    ],
)
def test_invalid_example_stops_the_load(read_example, expected_message):
    with pytest.raises(DataError, match=expected_message):
        veilsum.torch.train(nn.Linear(4, 3), FunctionDataset(read_example), **ONE_STEP)


def test_iterable_dataset_is_rejected():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(())

    with pytest.raises(DataError, match="not an iterable one"):
        veilsum.torch.train(nn.Linear(4, 3), DataLoader(Stream()), **ONE_STEP)
