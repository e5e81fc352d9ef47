"""The two ways to make a module with BatchNorm trainable, since batch statistics would mix examples."""

import math

from torch import nn

from veilsum.aggregates.neural.modules import BATCH_NORMS

MAX_GROUP_COUNT = 32


def freeze_layers(module: nn.Module) -> None:
    """Put each BatchNorm layer in `module` in evaluation mode."""
    for layer in module.modules():
        if isinstance(layer, BATCH_NORMS):
            layer.eval()


def replace_layers(module: nn.Module, replacements: dict[nn.Module, nn.Module]) -> nn.Module:
    """Return `module` with GroupNorm for each BatchNorm layer. `replacements` keeps shared layers shared."""
    if isinstance(module, BATCH_NORMS):
        return replacements.setdefault(module, _build_group_norm(module))
    for name, child in list(module.named_modules(remove_duplicate=False)):
        if isinstance(child, BATCH_NORMS):
            module.set_submodule(name, replace_layers(child, replacements))
    return module


def _build_group_norm(
    layer: nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm,
) -> nn.Module:
    # The input of BatchNorm1d may have one value for each channel, which a small group would normalize away.
    group_count = 1 if isinstance(layer, nn.BatchNorm1d) else math.gcd(MAX_GROUP_COUNT, layer.num_features)
    group_norm = nn.GroupNorm(group_count, layer.num_features, layer.eps, layer.affine)
    if layer.affine:
        group_norm.weight = layer.weight
        group_norm.bias = layer.bias
    children = list(layer.children())  # timm's subclass applies its dropout and activation afterwards
    return (nn.Sequential(group_norm, *children) if children else group_norm).train(layer.training)
