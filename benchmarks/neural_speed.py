"""The speed and peak memory of one way of training one architecture on random data, printed as JSON.

usage: python -m benchmarks.neural_speed ARCHITECTURE plain|hooks|ghost|veilsum [cpu|cuda] [STEPS]

`hooks` and `ghost` are Opacus's two modes, with its default, insecure noise. The first steps are not timed. A CPU is
timed in CPU seconds on one thread, and a GPU in wall-clock seconds. `resnet18` needs timm, and `distilbert` and
`distilbert-lora` need transformers and peft.
"""

import itertools
import json
import resource
import sys
import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

SIDES = ("plain", "hooks", "ghost", "veilsum")
WARMUP_STEP_COUNT = 2
BATCHES_PER_EPOCH = 10


class Recurrent(nn.Module):
    def __init__(self, lstm_type: type[nn.Module]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(2000, 32)
        self.lstm = lstm_type(32, 64, batch_first=True)
        self.head = nn.Linear(64, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0][:, -1])


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).chunk(3, dim=-1)
        x = x + self.output((query @ key.mT / 16).softmax(-1) @ value)
        return x + self.mlp(x)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1),
            nn.GroupNorm(16, outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, 1, 1),
            nn.GroupNorm(16, outputs),
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


class TextClassifier(nn.Module):
    """DistilBERT, with positions for each example, which Opacus needs. The token 0 is padding."""

    def __init__(self, *, uses_lora: bool) -> None:
        super().__init__()
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        self.model = DistilBertForSequenceClassification(DistilBertConfig(num_labels=10))
        if uses_lora:
            from peft import LoraConfig, get_peft_model

            config = LoraConfig(r=8, target_modules=["q_lin", "v_lin"], modules_to_save=["classifier"])
            self.model = get_peft_model(self.model, config)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return self.model(
            input_ids=tokens, attention_mask=(tokens != 0).long(), position_ids=positions
        ).logits


def build_resnet18() -> nn.Module:
    import timm

    def build_norm(channel_count: int, **options: object) -> nn.Module:
        return nn.GroupNorm(32, channel_count)

    def build_activation(**options: object) -> nn.Module:
        return nn.ReLU()  # Opacus's hooks cannot follow an in-place activation

    return timm.create_model("resnet18", num_classes=10, norm_layer=build_norm, act_layer=build_activation)


def build_task(architecture: str, side: str, device: str) -> tuple[nn.Module, Tensor, int]:
    """Return the module, the inputs of one epoch, and the batch size."""

    def build_images(batch_size: int, size: int = 32) -> tuple[Tensor, int]:
        return torch.rand(BATCHES_PER_EPOCH * batch_size, 3, size, size), batch_size

    def build_tokens(batch_size: int, length: int = 32) -> tuple[Tensor, int]:
        return torch.randint(1, 2000, (BATCHES_PER_EPOCH * batch_size, length)), batch_size

    match architecture:
        case "cnn":
            sizes = itertools.pairwise((3, 16, 32, 64))
            stages = [(nn.Conv2d(*size, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)) for size in sizes]
            return nn.Sequential(*itertools.chain(*stages), nn.Flatten(), nn.Linear(1024, 10)), *build_images(
                256
            )
        case "lstm" if side in ("hooks", "ghost"):
            from opacus.layers import DPLSTM

            return Recurrent(DPLSTM), *build_tokens(256)
        case "lstm":
            return Recurrent(nn.LSTM), *build_tokens(256)
        case "transformer":
            layers = (
                nn.Embedding(2000, 256),
                Attention(256),
                Attention(256),
                nn.Flatten(),
                nn.Linear(8192, 10),
            )
            return nn.Sequential(*layers), *build_tokens(128)
        case "resnet":
            blocks = itertools.starmap(Residual, ((64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)))
            return nn.Sequential(
                nn.Conv2d(3, 64, 4, 4), *blocks, nn.Flatten(), nn.Linear(512, 10)
            ), *build_images(128)
        case "resnet18":
            return build_resnet18(), *(build_images(256, 224) if device == "cuda" else build_images(32, 64))
        case "distilbert" | "distilbert-lora":
            tokens, batch_size = build_tokens(256, 128) if device == "cuda" else build_tokens(32, 32)
            tokens[:, -4:] = 0
            return TextClassifier(uses_lora=architecture != "distilbert"), tokens, batch_size
    raise SystemExit(__doc__)


def train_with_veilsum(
    module: nn.Module, dataset: TensorDataset, device: str, step_count: int, finish_step: Callable[[], None]
) -> None:
    import veilsum.torch

    study = veilsum.Study.from_dict(
        {"name": "speed", "unit": "row", "budget": {"epsilon": 3, "delta": 1e-5}},
        directory=None,
        progress=lambda _, completed_count, __: finish_step() if completed_count else None,
    )
    options = {"sample_rate": 1 / BATCHES_PER_EPOCH, "rows": len(dataset), "steps": step_count}
    veilsum.torch.train(module, dataset, study=study, epsilon=3, delta=1e-5, device=device, **options)


def train_with_loop(
    side: str,
    module: nn.Module,
    dataset: TensorDataset,
    device: str,
    step_count: int,
    finish_step: Callable[[], None],
) -> None:
    module.to(device)
    optimizer = torch.optim.Adam(weight for weight in module.parameters() if weight.requires_grad)
    criterion = nn.CrossEntropyLoss()
    loader = DataLoader(dataset, batch_size=len(dataset) // BATCHES_PER_EPOCH)
    if side != "plain":
        from opacus import PrivacyEngine

        module, optimizer, *criteria, loader = PrivacyEngine().make_private(
            module=module,
            optimizer=optimizer,
            criterion=criterion,
            data_loader=loader,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            grad_sample_mode=side,
        )
        criterion = criteria[0] if criteria else criterion
    for inputs, targets in itertools.islice(
        itertools.chain.from_iterable(itertools.repeat(loader)), step_count
    ):
        optimizer.zero_grad()
        criterion(module(inputs.to(device)), targets.to(device)).backward()
        optimizer.step()
        finish_step()


def measure_training(
    architecture: str, side: str, device: str = "cpu", step_count: str = "8"
) -> dict[str, float]:
    if device == "cpu":
        torch.set_num_threads(1)
    module, inputs, batch_size = build_task(architecture, side, device)
    dataset = TensorDataset(inputs, torch.randint(10, (len(inputs),)))
    times = []

    def finish_step() -> None:
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() if device == "cuda" else time.process_time())

    arguments = (module, dataset, device, WARMUP_STEP_COUNT + int(step_count), finish_step)
    train_with_veilsum(*arguments) if side == "veilsum" else train_with_loop(side, *arguments)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "examples_per_second": round(
            int(step_count) * batch_size / (times[-1] - times[WARMUP_STEP_COUNT - 1]), 1
        ),
        "peak_megabytes": round(
            (torch.cuda.max_memory_allocated() if device == "cuda" else peak_bytes) / 1e6
        ),
    }


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        print(json.dumps(measure_training(*sys.argv[1:])))
