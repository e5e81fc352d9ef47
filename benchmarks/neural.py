"""DP-SGD compared with Opacus, and its accounting with dp-accounting. It needs opacus, timm, transformers and peft."""

import copy
import itertools
import json
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from opacus import PrivacyEngine
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import veilsum.torch
from benchmarks.harness import BENCHMARK_DIRECTORY, Row, measure_cpu_seconds, run_peer
from benchmarks.neural_speed import SIDES
from veilsum.accounting import sgd_epsilon

ROW_COUNT = 20_000
DELTA = 1e-5
GHOST_CLIPPING_MODES = ("ghost clipping, hardened noise", "ghost clipping", "ghost clipping, its loader")

type Trainer = Callable[[nn.Module, TensorDataset], object]


def build_mlp(input_size: int, hidden_size: int) -> nn.Module:
    return nn.Sequential(nn.Linear(input_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, 10))


def compare_accounting() -> Row:
    peer = run_peer(
        "dp-accounting", ["dp-accounting==0.7.*"], BENCHMARK_DIRECTORY / "peers" / "dp_accounting_sgd.py"
    )
    arguments = (1.1, 0.01, 10_000, DELTA)
    seconds = measure_cpu_seconds(lambda: sgd_epsilon(*arguments))
    return Row(
        "ε of 10,000 steps, q = 0.01, σ = 1.1",
        f"{sgd_epsilon(*arguments):.4f} in {seconds:.3f} s",
        f"dp-accounting {peer['epsilon']:.4f} in {peer['seconds']:.3f} s",
        f"{peer['seconds'] / seconds:.0f}x",
    )


def measure_opacus_throughput(
    inputs: torch.Tensor, labels: torch.Tensor, batch_size: int, step_count: int, mode: str
) -> float:
    """Return examples per second, excluding set-up. Unless `mode` names the loader, one fixed batch is reused."""
    module = build_mlp(784, 256)
    uses_ghost_clipping = "ghost" in mode
    # With ghost clipping, Opacus also returns a loss function.
    module, optimizer, *loss_functions, loader = PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters(), 0.1),
        data_loader=DataLoader(TensorDataset(inputs, labels), batch_size),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode="ghost" if uses_ghost_clipping else "hooks",
    )
    # Its secure generator, torchcsprng, cannot be installed, so even the hardened noise uses a Mersenne Twister.
    optimizer.secure_mode = "hardened" in mode
    compute_loss = loss_functions[0] if uses_ghost_clipping else nn.CrossEntropyLoss()
    epochs = itertools.repeat(loader if "loader" in mode else [(inputs[:batch_size], labels[:batch_size])])
    example_count = 0
    start = time.process_time()
    for batch_inputs, batch_labels in itertools.islice(itertools.chain.from_iterable(epochs), step_count):
        optimizer.zero_grad()
        compute_loss(module(batch_inputs), batch_labels).backward()
        optimizer.step()
        example_count += len(batch_inputs)
    return example_count / (time.process_time() - start)


def measure_veilsum_throughput(
    inputs: torch.Tensor, labels: torch.Tensor, batch_size: int, step_count: int
) -> float:
    """Return examples per second."""
    start = time.process_time()
    veilsum.torch.train(
        build_mlp(784, 256),
        (inputs, labels),
        epsilon=1,
        delta=DELTA,
        rows=ROW_COUNT,
        batch_size=batch_size,
        steps=step_count,
        optimizer="sgd",
        learning_rate=0.1,
    )
    return batch_size * step_count / (time.process_time() - start)


def compare_throughput() -> Iterator[Row]:
    inputs = torch.randn(ROW_COUNT, 784)
    labels = torch.randint(10, (ROW_COUNT,))
    for batch_size, step_count in ((256, 300), (2048, 100)):
        repetitions = []
        for _ in range(3):
            throughputs = [measure_veilsum_throughput(inputs, labels, batch_size, step_count)]
            for mode in GHOST_CLIPPING_MODES:
                throughputs.append(
                    measure_opacus_throughput(inputs, labels, batch_size, step_count // 5, mode)
                )
            repetitions.append(throughputs)
        throughput, *opacus_throughputs = np.max(repetitions, axis=0)
        opacus_throughputs.append(
            measure_opacus_throughput(inputs, labels, batch_size, 2048 // batch_size + 1, "default clipping")
        )
        modes = [*GHOST_CLIPPING_MODES, "default clipping"]
        for mode, opacus_throughput in zip(modes, opacus_throughputs, strict=True):
            yield Row(
                f"MLP 784-256-10, batch {batch_size}, examples/s",
                f"{throughput:,.0f}",
                f"Opacus, {mode}: {opacus_throughput:,.0f}",
                f"{throughput / opacus_throughput:.2f}x",
            )


def compare_architectures(architectures: Sequence[str], device: str, step_count: int) -> Iterator[Row]:
    """Compare with the faster of Opacus's modes. Each side runs in a process of its own, for its peak memory."""
    for architecture in architectures:
        results = {}
        for side in SIDES:
            command = [
                sys.executable,
                "-m",
                "benchmarks.neural_speed",
                architecture,
                side,
                device,
                str(step_count),
            ]
            process = subprocess.run(
                command, capture_output=True, text=True, check=side in ("plain", "veilsum")
            )
            if not process.returncode:  # one of Opacus's modes may run out of memory
                results[side] = json.loads(process.stdout)
        speeds = {side: result["examples_per_second"] for side, result in results.items()}
        mode = max(speeds.keys() & {"hooks", "ghost"}, key=speeds.__getitem__)
        yield Row(
            f"{architecture} on {device}, examples/s and peak MB",
            f"{speeds['veilsum']:,.0f}; {results['veilsum']['peak_megabytes']:,}",
            f"Opacus, {mode}: {speeds[mode]:,.0f}; {results[mode]['peak_megabytes']:,}. Plain: {speeds['plain']:,.0f}",
            f"{speeds['veilsum'] / speeds[mode]:.2f}x",
        )


def train_with_opacus(
    module: nn.Module, dataset: TensorDataset, epsilon: float, learning_rate: float, epochs: int = 30
) -> None:
    private_module, optimizer, loader = PrivacyEngine().make_private_with_epsilon(
        module=module,
        optimizer=torch.optim.SGD(
            [weight for weight in module.parameters() if weight.requires_grad], learning_rate
        ),
        data_loader=DataLoader(dataset, len(dataset) // 10 + 1),
        target_epsilon=epsilon,
        target_delta=DELTA,
        epochs=epochs,
        max_grad_norm=1.0,
    )
    for _ in range(epochs):
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(private_module(inputs), labels).backward()
            optimizer.step()


def measure_accuracies(
    inputs: torch.Tensor, build_module: Callable[[], nn.Module], trainers: Sequence[Trainer], split_count: int
) -> np.ndarray:
    """Return each trainer's mean accuracy on held-out digits, of which `inputs` is a representation."""
    labels = torch.tensor(load_digits().target)
    accuracies = np.zeros(len(trainers))
    for seed in range(split_count):
        train, test = train_test_split(np.arange(len(labels)), test_size=0.2, random_state=seed)
        for index, train_module in enumerate(trainers):
            torch.manual_seed(seed)
            module = build_module()
            train_module(module, TensorDataset(inputs[train], labels[train]))
            accuracies[index] += (module.eval()(inputs[test]).argmax(1) == labels[test]).float().mean().item()
    return accuracies / split_count


def compare_default_accuracy(epsilon: float, learning_rates: tuple[float, ...]) -> Row:
    """Compare veilsum's defaults with Opacus on the same schedule, at the best of `learning_rates`."""
    trainers = [
        partial(veilsum.torch.train, epsilon=epsilon, delta=DELTA),
        *(partial(train_with_opacus, epsilon=epsilon, learning_rate=rate) for rate in learning_rates),
    ]
    pixels = torch.tensor(load_digits().data / 16).float()
    accuracy, *opacus_accuracies = measure_accuracies(pixels, partial(build_mlp, 64, 64), trainers, 4)
    best_index = np.argmax(opacus_accuracies)
    return Row(
        f"digits, MLP 64-64-10, ε = {epsilon}, accuracy",
        f"{accuracy:.3f}",
        f"Opacus {opacus_accuracies[best_index]:.3f} at rate {learning_rates[best_index]}",
        f"{accuracy - opacus_accuracies[best_index]:+.3f}",
    )


def compare_accuracy(
    name: str, inputs: torch.Tensor, build_module: Callable[[], nn.Module], rate: float
) -> Row:
    """Compare at ε = 3 with the same optimizer and schedule, and without veilsum's averaging of weights."""
    options = {"epsilon": 3, "learning_rate": rate, "epochs": 8}
    trainers = [
        partial(veilsum.torch.train, delta=DELTA, rows=1437, optimizer="sgd", average=0, **options),
        partial(train_with_opacus, **options),
    ]
    accuracy, opacus_accuracy = measure_accuracies(inputs, build_module, trainers, 3)
    return Row(
        f"digits, {name}, ε = 3, accuracy",
        f"{accuracy:.3f}",
        f"Opacus {opacus_accuracy:.3f}",
        f"{accuracy - opacus_accuracy:+.3f}",
    )


def compare_cnn_accuracy() -> Row:
    def build_module() -> nn.Module:
        stages = [
            nn.Conv2d(1, 16, 3, padding=1),
            nn.Tanh(),
            nn.Conv2d(16, 32, 4, 2),
            nn.GroupNorm(4, 32),
            nn.Tanh(),
        ]
        return nn.Sequential(*stages, nn.Flatten(), nn.Linear(288, 10))

    return compare_accuracy(
        "CNN", torch.tensor(load_digits().images[:, None] / 8 - 1).float(), build_module, 0.5
    )


def compare_fine_tuning_accuracy() -> Row:
    """Fine-tune the shortcut convolution of a pretrained ResNet-18's last stage, and a new head."""
    import timm

    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True).requires_grad_(False).eval()
    images = torch.tensor(load_digits().images[:, None] / 8 - 1).float()
    images = nn.functional.interpolate(images, 32, mode="bilinear").expand(-1, 3, -1, -1)
    features = nn.Sequential(*list(resnet.children())[:7])(images)  # the frozen stages, computed once

    def build_module() -> nn.Module:
        block = copy.deepcopy(resnet.layer4[0])
        block.downsample[0].requires_grad_().train()
        block.act1 = block.act2 = nn.ReLU()  # Opacus's hooks cannot follow an in-place activation
        return nn.Sequential(block, nn.Flatten(), nn.Linear(512, 10))

    return compare_accuracy("fine-tuned ResNet-18", features, build_module, 0.5)


def run() -> Iterator[Row]:
    yield compare_accounting()
    yield from compare_architectures(["cnn", "lstm", "transformer", "resnet"], "cpu", 8)
    large_architectures = ["resnet18", "distilbert", "distilbert-lora"]
    yield from compare_architectures(large_architectures, "cuda" if torch.cuda.is_available() else "cpu", 6)
    with warnings.catch_warnings(action="ignore"):
        yield from compare_throughput()
        yield compare_default_accuracy(1, (0.2, 0.4, 0.8))
        yield compare_default_accuracy(4, (0.5, 1.0, 2.0))
        yield compare_cnn_accuracy()
        yield compare_fine_tuning_accuracy()
