"""Small PyTorch modules that cover each type of layer, and synthetic examples for them."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn

VOCABULARY_SIZE = 7
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
]


class CustomModule(nn.Module):
    """A module with the attributes `layers`, whose forward pass is `forward_function(module, x)`."""

    def __init__(self, forward_function, **layers):
        super().__init__()
        self.forward_function = forward_function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.forward_function(self, x)


def build_mlp(input_size=6, output_size=3):
    return nn.Sequential(nn.Linear(input_size, 9), nn.ReLU(inplace=True), nn.Linear(9, output_size))


def build_convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.GroupNorm(2, 4),
        nn.SiLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Linear(16, 3),
    )


def build_transformer():
    return CustomModule(
        lambda module, x: module.output(
            module.encoder(module.tokens(x) + module.positions(torch.arange(5, device=x.device))).mean(1)
        ),
        tokens=nn.Embedding(VOCABULARY_SIZE, 8, padding_idx=5),
        positions=nn.Embedding(5, 8),
        encoder=nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
        output=nn.Linear(8, 3),
    )


def build_tied():
    """Return a module whose output layer shares its embedding's weight."""
    tied = CustomModule(
        lambda module, x: module.output(module.norm(module.tokens(x)).mean(1)),
        tokens=nn.Embedding(VOCABULARY_SIZE, 4),
        norm=nn.LayerNorm(4),
        output=nn.Linear(4, VOCABULARY_SIZE),
    )
    tied.output.weight = tied.tokens.weight
    return tied


def build_reused():
    """Return a module with a layer called twice, a weight also used directly, an unused layer and a frozen one."""

    def compute_output(module, x):
        hidden = module.repeated(module.repeated(x).tanh())
        return module.frozen(module.projection(hidden) @ module.projection.weight) * module.gain

    return CustomModule(
        compute_output,
        repeated=nn.Linear(6, 6),
        projection=nn.Linear(6, 4, bias=False),
        unused=nn.Linear(2, 2),
        frozen=nn.Linear(6, 3).requires_grad_(False),
        gain=nn.Parameter(torch.tensor(1.5)),
    )


def build_recurrent():
    def compute_output(module, x):
        sequence, (hidden, cell) = module.lstm(x)
        sequence, _ = module.gru(sequence.transpose(0, 1))
        return module.output(module.rnn(sequence)[0][-1] + cell[0]) + hidden[-1]

    return CustomModule(
        compute_output,
        lstm=nn.LSTM(2, 4, 2, batch_first=True, bidirectional=True, proj_size=3),
        gru=nn.GRU(6, 32),
        rnn=nn.RNN(32, 4, bias=False),
        output=nn.Linear(4, 3),
    )


def build_wide_convolutional():
    """Return a module whose convolutions are grouped, dense and factored, with frozen BatchNorm statistics."""
    batch_norm = nn.BatchNorm2d(4).eval()
    batch_norm.running_mean.normal_()
    return nn.Sequential(
        nn.Conv2d(1, 4, (2, 3), padding="same"),
        batch_norm,
        nn.Conv2d(4, 16, 3, stride=8, groups=2, bias=False),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 32, 2, stride=2, padding=1, dilation=2),
        nn.Flatten(2),
        nn.Conv1d(32, 16, 3, padding=1, padding_mode="circular"),
        nn.Unflatten(1, (2, 2, 4)),
        nn.Conv3d(2, 3, (2, 4, 4)),
        nn.Flatten(),
    )


def build_sequence():
    """Return a module with factored layers over a sequence: a LoRA pair, a transposed weight and a shared one."""

    def compute_output(module, x):
        hidden = module.norm(module.tokens(x))
        hidden = module.frozen(hidden) + module.up(module.down(hidden))
        hidden = torch.addmm(module.shift, hidden.flatten(0, 1), module.transposed).view_as(hidden)
        hidden = module.shared(module.shared(hidden).tanh())
        heads = hidden.unflatten(2, (4, 16)).transpose(1, 2)
        attended = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return module.output(attended.transpose(1, 2).flatten(2)[:, -1])

    return CustomModule(
        compute_output,
        tokens=nn.Embedding(VOCABULARY_SIZE, 64, padding_idx=5),
        norm=nn.LayerNorm(64),
        frozen=nn.Linear(64, 64).requires_grad_(False),
        down=nn.Linear(64, 2, bias=False),
        up=nn.Linear(2, 64, bias=False),
        shift=nn.Parameter(torch.zeros(64)),
        transposed=nn.Parameter(torch.randn(64, 64) / 8),
        shared=nn.Linear(64, 64),
        output=nn.Linear(64, 3),
    )


def build_branching():
    """Return a module that branches on values, as Hugging Face's do on attention masks. Both paths agree."""

    def compute_output(module, x):
        hidden = module.hidden(x)
        if (x[:, 0] > 0).all():
            return module.output(hidden * 3) / 3 + module.output.bias * 2 / 3
        return module.output(hidden)

    return CustomModule(compute_output, hidden=nn.Linear(6, 8), output=nn.Linear(8, 3))


def build_unbatchable():
    """Return a module that vmap cannot run, because it converts a tensor to a number."""
    return CustomModule(
        lambda module, x: module.output(x + 0 * torch.zeros(x[:, 0].argmax().item() + 1).sum()),
        output=nn.Linear(6, 3),
    )


class ModuleCase(NamedTuple):
    build_module: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    takes_tokens: bool = False


MODULE_CASES = {
    "mlp": ModuleCase(build_mlp, (6,)),
    "convolutional": ModuleCase(build_convolutional, (2, 4, 4)),
    "transformer": ModuleCase(build_transformer, (5,), takes_tokens=True),
    "tied": ModuleCase(build_tied, (5,), takes_tokens=True),
    "reused": ModuleCase(build_reused, (6,)),
    "recurrent": ModuleCase(build_recurrent, (3, 2)),
    "wide convolutional": ModuleCase(build_wide_convolutional, (1, 32, 32)),
    "sequence": ModuleCase(build_sequence, (5,), takes_tokens=True),
    "branching": ModuleCase(build_branching, (6,)),
    "unbatchable": ModuleCase(build_unbatchable, (6,)),
}


def generate_examples(case_name, example_count):
    """Return a seeded module, inputs and labels."""
    case = MODULE_CASES[case_name]
    torch.manual_seed(1)
    shape = (example_count, *case.input_shape)
    inputs = torch.randint(VOCABULARY_SIZE, shape) if case.takes_tokens else torch.randn(shape)
    return case.build_module(), inputs, torch.randint(3, (example_count,))


def flatten_weights(module):
    trainable = [weight.detach().flatten() for weight in module.parameters() if weight.requires_grad]
    return torch.cat(trainable).cpu().double().numpy()


def compute_reference_gradients(module, inputs, targets, loss=nn.functional.cross_entropy):
    """Return each example's flattened gradient from ordinary autograd, one example at a time."""
    trainable = [weight for weight in module.eval().parameters() if weight.requires_grad]
    rows = []
    for example, target in zip(inputs, targets, strict=True):
        example_loss = loss(module(example[None]), target[None])
        gradients = torch.autograd.grad(example_loss, trainable, materialize_grads=True)
        rows.append(torch.cat([gradient.flatten() for gradient in gradients]))
    return torch.stack(rows).double().numpy()
