"""A data owner's exact sums for DP-SGD and federated averaging, before noise is added."""

import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from tests import neighbours, studies
from tests.torch_modules import (
    DEVICES,
    MODULE_CASES,
    CustomModule,
    build_mlp,
    compute_reference_gradients,
    flatten_weights,
    generate_examples,
)
from veilsum.aggregates.neural import batches
from veilsum.aggregates.neural.arrays import VARIABLE_SIZE, ArrayDataset, InputSpec, TensorSpec, load_examples
from veilsum.aggregates.neural.clipping import ClippingBound
from veilsum.aggregates.neural.datasets import load_examples_from
from veilsum.aggregates.neural.factories import LocalOptions, use_local_options
from veilsum.aggregates.neural.modules import isolate_module
from veilsum.aggregates.neural.updates import ClientUpdates, SampledGradients, choose_max_contribution
from veilsum.analyses import registry
from veilsum.config.schema import PrivacyUnit
from veilsum.data.loader import load_dataset
from veilsum.protocol.executor import AggregateEvaluator

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

UNIT_ID = PrivacyUnit("id", 1, 1).id_expression
THREE_ROWS_PER_PERSON = '{ column = "id", max_rows = 3 }'


def create_trainer(aggregate_type, module, examples, noise_multiplier, device="cpu", **fields):
    """Return an aggregate of `aggregate_type`, and the function that computes its sums from the weights."""
    isolated = isolate_module(module, None, examples.input_spec, device)
    weight_count = len(flatten_weights(module))
    aggregate = aggregate_type(
        network="",
        examples=examples.input_spec,
        weight_count=weight_count,
        max_contribution=choose_max_contribution(weight_count, noise_multiplier),
        **fields,
    )
    trainer = aggregate.prepare_trainer(isolated)(examples)
    return aggregate, lambda weights: trainer(weights).cpu().numpy()


def create_sgd_trainer(
    module, inputs, targets, clip_norm=1.0, sampling_rate=1.0, noise_multiplier=1.0, device="cpu"
):
    return create_trainer(
        SampledGradients,
        module,
        ArrayDataset.from_arrays(inputs, targets),
        noise_multiplier,
        device,
        clip_norm=clip_norm,
        sampling_rate=sampling_rate,
        expected_batch_size=20,
    )


def create_fedavg_trainer(module, inputs, targets, clip_norm=1.0, sampling_rate=1.0, unit_ids=None):
    """Each of `unit_ids` is a client. Without them, all the examples are one client."""
    return create_trainer(
        ClientUpdates,
        module,
        ArrayDataset.from_arrays(inputs, targets, unit_ids),
        0,
        clip_norm=clip_norm,
        sampling_rate=sampling_rate,
        privacy_unit_id=None if unit_ids is None else UNIT_ID,
        epochs=2,
        batch_size=100,
        learning_rate=0.5,
    )


@functools.cache
def prepare_case(case_name, device):
    """Return a case's module in training mode, its isolated copy, a bound and the layout that is chosen for them."""
    module, inputs, targets = generate_examples(case_name, 1)
    isolated = isolate_module(module, None, ArrayDataset.from_arrays(inputs, targets).input_spec, device)
    max_norm = choose_max_contribution(len(flatten_weights(module)), 1)
    bound = ClippingBound(0.01, max_norm, 1, max_norm / math.sqrt(len(flatten_weights(module))))
    return module, isolated, bound, batches.choose_batch_layout(isolated, bound, 20)


def sum_case(case_name, device, inputs, targets, weights):
    _, isolated, bound, layout = prepare_case(case_name, device)
    sampler = batches.GradientSampler(isolated, ArrayDataset.from_arrays(inputs, targets), bound, layout, 1.0)
    return sampler.compute_sums(weights).cpu().numpy()


@pytest.fixture
def seeds_from_examples(monkeypatch):
    """Make each example's dropout seed a function of the example, which couples the runs on neighbouring datasets."""
    read_batches = batches._read_batches

    def read_with_fixed_seeds(*arguments):
        for batch in read_batches(*arguments):
            bits = batch.inputs[0].float().nan_to_num().flatten(1).view(torch.int32).long()
            yield batch._replace(seeds=(bits.sum(1) * 2_654_435_761) % 2**62)

    monkeypatch.setattr(batches, "_read_batches", read_with_fixed_seeds)


def list_edge_case_weights(module):
    """Return weight vectors that are ordinary, huge (which magnifies rounding differences), tiny or not finite."""
    weights = flatten_weights(module)
    rng = np.random.default_rng(0)
    corrupted = [
        np.where(rng.random(len(weights)) < 0.02, value, weights) for value in (math.nan, math.inf, 1e300)
    ]
    return [weights, weights * 1e4, weights * 1e-30, weights * 0, *corrupted]


def sum_clipped_to_median_norm(vectors):
    """Return the median norm of `vectors`, and their sum after clipping to it."""
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    clip_norm = float(np.median(norms))
    return clip_norm, (vectors * np.minimum(1, clip_norm / norms)).sum(axis=0)


def compute_squared_norm(integers):
    return sum(element**2 for element in integers.tolist())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case_name", MODULE_CASES)
@pytest.mark.parametrize(("noise_multiplier", "tolerance"), [(1, 0.02), (0, 0.004)])
def test_gradient_sum_matches_autograd(case_name, noise_multiplier, tolerance, device):
    module, inputs, targets = generate_examples(case_name, 30)
    clip_norm, expected = sum_clipped_to_median_norm(compute_reference_gradients(module, inputs, targets))
    aggregate, compute_sums = create_sgd_trainer(
        module, inputs, targets, clip_norm, noise_multiplier=noise_multiplier, device=device
    )
    sums = compute_sums(flatten_weights(module))
    assert sums[-2:].tolist() == [0, 30 * aggregate.count_weight]
    actual = sums[:-2] * clip_norm / aggregate.max_update_norm
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.usefixtures("seeds_from_examples")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case_name", MODULE_CASES)
def test_added_example_contributes_its_own_bounded_gradient_and_changes_no_other(case_name, device):
    """The other examples fill one pass exactly, so the added one shifts them all and starts a second pass."""
    module, _, bound, layout = prepare_case(case_name, device)
    _, inputs, targets = generate_examples(case_name, max(layout.width, 3) + 2)
    inputs[1] = math.nan if inputs.is_floating_point() else 10**6
    for weights in list_edge_case_weights(module):
        sum_others = sum_case(case_name, device, inputs[2:], targets[2:], weights)
        for added in (0, 1):
            rows = [added, *range(2, len(inputs))]
            contribution = sum_case(case_name, device, inputs[rows[:1]], targets[rows[:1]], weights)
            assert np.array_equal(
                sum_case(case_name, device, inputs[rows], targets[rows], weights) - sum_others, contribution
            )
            assert compute_squared_norm(contribution[:-1]) <= bound.max_norm**2
    contribution = sum_case(case_name, device, inputs[:1], targets[:1], flatten_weights(module))
    assert np.linalg.norm(contribution[:-2]) > 0.95 * bound.max_norm


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("case_name", "input_value", "label"),
    [
        ("mlp", math.nan, 0),
        ("mlp", math.inf, 0),
        ("mlp", 0, 3),
        ("mlp", 0, -100),
        ("tied", 7, 0),
        ("tied", -1, 0),
    ],
)
def test_invalid_example_is_counted_but_adds_no_gradient(case_name, input_value, label, device):
    module, inputs, targets = generate_examples(case_name, 9)
    weights = flatten_weights(module)
    expected = sum_case(case_name, device, inputs[:8], targets[:8], weights)
    expected[-2] = prepare_case(case_name, device)[2].max_norm
    inputs[8, 0] = input_value
    targets[8] = label
    assert np.array_equal(sum_case(case_name, device, inputs.roll(3, 0), targets.roll(3), weights), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_batched", [True, False])
@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, x: table[x],
        lambda table, x: table.T[..., x].T,
        lambda table, x: table.index_select(0, x),
        lambda table, x: torch.gather(table, 0, index=x[:, None].expand(-1, 3)),
        lambda table, x: nn.functional.one_hot(x, 4).float() @ table,
        lambda table, x: nn.functional.embedding(x, table * 2),
        lambda table, x: (
            table[0] * nn.functional.nll_loss(table.T[:1].expand(len(x), 4), x, reduction="none")[:, None]
        ),
    ],
    ids=["subscript", "ellipsis", "index_select", "gather", "one_hot", "computed embedding", "nll_loss"],
)
def test_index_out_of_range_rejects_only_its_example(look_up, is_batched, device):
    """On a GPU, an index that reached a kernel would make every later call fail."""
    module = CustomModule(lambda module, x: look_up(module.table, x), table=nn.Parameter(torch.randn(4, 3)))
    examples = ArrayDataset.from_arrays(np.array([1, 4, 3, -9]), np.zeros(4, int))
    isolated = isolate_module(module, None, examples.input_spec, device)
    bound = ClippingBound(1, 2**20, 1, 2**11)
    layout = batches.choose_batch_layout(isolated, bound, 4)
    assert layout.width > 1
    if not is_batched:
        layout = batches.BatchLayout(functools.partial(batches.compute_single_gradient, isolated), 1, None)
    sums = batches.GradientSampler(isolated, examples, bound, layout, 1.0).compute_sums(
        flatten_weights(module)
    )
    assert sums[-2:].tolist() == [2 * bound.max_norm, 2]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("uses_own_generator", [False, True])
def test_dropout_masks_are_fresh_for_each_example_and_step(uses_own_generator, device):
    """The gradient of each weight is its mask. `rand_like` makes the module run one example at a time."""

    def compute_output(module, x):
        kept = x * (torch.rand_like(x) < 0.75) / 0.75 if uses_own_generator else module.dropout(x)
        return module.output(kept)

    module = CustomModule(compute_output, dropout=nn.Dropout(0.25), output=nn.Linear(4000, 1, bias=False))
    aggregate, compute_sums = create_sgd_trainer(
        module, torch.ones(2, 4000), -torch.ones(2) / 2, clip_norm=100, noise_multiplier=0, device=device
    )
    kept_counts = []
    for _ in range(2):
        torch.manual_seed(0)
        kept_counts.append(
            np.rint(compute_sums(np.zeros(4000))[:-2] * 75 / aggregate.max_update_norm).astype(int)
        )
    assert (
        stats.chisquare(np.bincount(kept_counts[0]), 4000 * stats.binom(2, 0.75).pmf([0, 1, 2])).pvalue > 1e-7
    )
    assert abs(np.corrcoef(*kept_counts)[0, 1]) < 0.1


@pytest.mark.parametrize("create", [create_sgd_trainer, create_fedavg_trainer])
def test_no_examples_give_zero_gradient(create):
    module, inputs, targets = generate_examples("mlp", 0)
    aggregate, compute_sums = create(module, inputs, targets)
    assert compute_sums(flatten_weights(module))[:-2].tolist() == [0] * aggregate.weight_count


def test_batches_are_poisson_samples_that_ignore_global_seeds():
    module = nn.Linear(50, 2, bias=False)
    _, compute_sums = create_sgd_trainer(
        module, torch.eye(50), torch.zeros(50, dtype=torch.long), sampling_rate=0.2
    )
    is_sampled = np.empty((300, 50), bool)
    for step_index in range(300):
        torch.manual_seed(0)
        np.random.seed(0)
        is_sampled[step_index] = compute_sums(np.zeros(100))[:50] != 0
    assert stats.binomtest(int(is_sampled.sum()), is_sampled.size, 0.2).pvalue > 1e-7
    assert is_sampled.sum(axis=0).min() > 20
    assert 0.55 < is_sampled.sum(axis=1).var() / (50 * 0.2 * 0.8) < 1.6


def test_position_dependent_kernel_falls_back_to_single_examples(monkeypatch):
    _, isolated, bound, _ = prepare_case("mlp", "cpu")
    compute_gradients = batches.compute_batched_gradients

    def perturb_last_row(*arguments):
        result = compute_gradients(*arguments)
        result.gradients[0].values[-1] *= 1 + 2**-23
        return result

    monkeypatch.setattr(batches, "compute_batched_gradients", perturb_last_row)
    assert batches.choose_batch_layout(isolated, bound, 20).width == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case_name", MODULE_CASES)
def test_common_layers_are_batched(case_name, device):
    assert (prepare_case(case_name, device)[3].width == 1) == (case_name == "unbatchable")


def test_large_layers_have_no_per_example_gradients():
    for case_name, expected_names in {
        "sequence": {"tokens.weight", "transposed", "shared.weight"},
        "wide convolutional": {"4.weight", "6.weight"},
    }.items():
        _, isolated, _, layout = prepare_case(case_name, "cpu")
        gradients = layout.compute_gradients(isolated.generate_synthetic_batch(2)).gradients
        assert expected_names <= {getattr(gradient, "name", None) for gradient in gradients}


def test_client_updates_match_local_sgd():
    module, inputs, targets = generate_examples("mlp", 30)
    initial_weights = flatten_weights(module)
    unit_ids = np.arange(30) % 4
    updates = []
    for unit_id in range(4):
        client_module, _, _ = generate_examples("mlp", 30)
        optimizer = torch.optim.SGD(client_module.parameters(), 0.5)
        is_client = unit_ids == unit_id
        for _ in range(2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(client_module(inputs[is_client]), targets[is_client]).backward()
            optimizer.step()
        updates.append(initial_weights - flatten_weights(client_module))
    clip_norm, expected = sum_clipped_to_median_norm(np.array(updates))
    aggregate, compute_sums = create_fedavg_trainer(module, inputs, targets, clip_norm, unit_ids=unit_ids)
    actual = compute_sums(initial_weights)[:-2] * clip_norm / aggregate.max_update_norm
    assert actual == pytest.approx(expected, abs=0.003 * np.abs(expected).max())


def test_sensitivity_covers_one_row_reversing_a_sites_update():
    module = nn.Linear(1, 1, bias=False)
    weights = np.zeros(1)
    inputs = torch.ones(2, 1) / 2
    targets = torch.tensor([1.0, -100.0])
    aggregate, sum_both = create_fedavg_trainer(module, inputs, targets, clip_norm=0.1)
    _, sum_first = create_fedavg_trainer(module, inputs[:1], targets[:1], clip_norm=0.1)
    squared_change = compute_squared_norm(sum_both(weights) - sum_first(weights))
    assert 3.9 * aggregate.max_contribution**2 < squared_change <= aggregate.l2_sensitivity_squared


def test_clients_are_sampled_at_the_accounted_rate():
    client_count = 1000
    sampling_rate = 0.05
    module = nn.Linear(1, 2)
    aggregate, compute_sums = create_fedavg_trainer(
        module,
        np.ones((client_count, 1)),
        np.zeros(client_count, int),
        sampling_rate=sampling_rate,
        unit_ids=np.arange(client_count),
    )
    sampled_count = sum(compute_sums(flatten_weights(module))[-1] for _ in range(2)) / aggregate.count_weight
    low, high = stats.binom(2 * client_count, sampling_rate).interval(1 - 1e-9)
    assert low <= sampled_count <= high


@pytest.mark.parametrize("data_format", ["table", "arrays"])
def test_person_contributes_at_most_max_rows_examples(tmp_path, data_format):
    unit_ids = [1] * 9 + [2] * 4 + [3] * 2
    ones = [1] * len(unit_ids)
    path = studies.write_study(
        tmp_path,
        rows={"id": unit_ids, "x": ones, "y": ones},
        columns="x = { min = 0, max = 1 }\ny = { values = [0, 1] }",
        unit=THREE_ROWS_PER_PERSON,
    )
    config = registry.load_study_config(path)
    arguments = {"model": "torch", "module": "m", "epsilon": 1, "delta": 1e-6, "sample_rate": 1, "steps": 1}
    if data_format == "table":
        dataset = load_dataset(config.source)
        arguments |= {"target": "y", "features": ["x"]}
    else:
        dataset = ArrayDataset.from_arrays(
            np.ones((len(ones), 1), np.float32), np.array(ones), np.array(unit_ids)
        )
        arguments |= {"input_shape": [1]}
    with use_local_options(LocalOptions("m", nn.Linear(1, 2))):
        plan, _ = registry.plan_release(config, registry.build_release(None, arguments).request)
        aggregate = plan.steps[0].aggregate
        sums = AggregateEvaluator(dataset).compute_sums(aggregate, np.zeros(aggregate.parameter_count))
    assert sums[-1] == (3 + 3 + 2) * aggregate.count_weight


@pytest.mark.parametrize(
    ("unit", "options"),
    [
        pytest.param(None, {"model": "torch", "target": "kind", "steps": 2}, id="rows"),
        pytest.param(THREE_ROWS_PER_PERSON, {"model": "torch", "target": "gain", "steps": 2}, id="people"),
        pytest.param(THREE_ROWS_PER_PERSON, {"model": "fedavg", "target": "kind", "rounds": 2}, id="clients"),
    ],
)
def test_one_unit_stays_within_planned_sensitivity(tmp_path, unit, options):
    config = registry.load_study_config(
        studies.write_study(tmp_path, unit=unit, budget="epsilon = 9\ndelta = 1e-3")
    )
    arguments = {"module": "m", "features": ["age", "grade"], "epsilon": 1, "delta": 1e-6, "sample_rate": 1}
    request = registry.build_release(None, arguments | options | {"clip": 0.01}).request

    @settings(max_examples=6)
    @given(st.data())
    def check_sensitivity(data):
        neighbours.check_sensitivity(config, request, data)

    with use_local_options(LocalOptions("m", build_mlp(5, 1))):
        check_sensitivity()


def record_longest_length(module, x):
    """Keep state that synthetic examples do not change, as a rotary embedding with dynamic scaling does."""
    if x.shape[1] > module.max_length:
        module.max_length = x.shape[1]
        module.offset.data += 1
    return module.output(x[:, :2] * module.max_length / 32 + module.offset)


@pytest.mark.parametrize("aggregate_type", [SampledGradients, ClientUpdates])
def test_module_state_does_not_carry_over_to_later_examples(aggregate_type):
    module = CustomModule(record_longest_length, output=nn.Linear(2, 2), max_length=32)
    module.register_buffer("offset", torch.zeros(()))
    examples = [(torch.ones(length), 0) for length in (64, 65, 2, 3)]
    fields = {"expected_batch_size": 2}
    if aggregate_type is ClientUpdates:
        fields = {"privacy_unit_id": UNIT_ID, "epochs": 1, "batch_size": 1, "learning_rate": 0.5}

    def compute_sums(subset):
        indices = range(len(subset))
        dataset = load_examples_from((torch.utils.data.Subset(subset, indices), indices), has_unit_ids=True)
        _, compute = create_trainer(
            aggregate_type, module, dataset, 1, clip_norm=1, sampling_rate=1, **fields
        )
        return compute(np.zeros(6))

    assert np.array_equal(compute_sums(examples), compute_sums(examples[:2]) + compute_sums(examples[2:]))


def test_release_determines_whether_examples_are_read_one_at_a_time():
    """Otherwise one example of another length would change how every other client's batches are computed."""
    dataset = load_examples_from([(torch.ones(3), 0)] * 4, has_unit_ids=False)
    input_spec = InputSpec((TensorSpec((VARIABLE_SIZE,)),), dataset.input_spec.targets)
    assert len(list(load_examples(dataset, input_spec).read_examples(np.arange(4)))) == 4


def test_bound_holds_for_a_module_that_enables_autocast():
    def compute_output(module, x):
        with torch.autocast("cpu", torch.bfloat16):
            return module.output(x.bfloat16()).float()

    torch.manual_seed(0)
    module = CustomModule(compute_output, output=nn.Linear(3, 3))
    examples = ArrayDataset.from_arrays(torch.randn(1, 3), np.zeros(1, int))
    isolated = isolate_module(module, None, examples.input_spec)
    gradients = batches.compute_batched_gradients(
        isolated, batches.DropoutMasks(), isolated.generate_synthetic_batch(512)
    ).gradients
    clipped = batches.clip_gradients(
        gradients, 512, ClippingBound(0.01, 1_100_000, 1, 2**11), isolated.device
    )
    (gradient,) = clipped.gradients
    assert (gradient.values.double().norm(dim=1) <= clipped.norms).all()
