"""The agreed network. Every party installs this file, and the study pins its hash."""

import timm
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from torch import nn

import veilsum.torch

WEIGHTS_FILE = ("timm/resnet18.a1_in1k", "model.safetensors")


def build() -> nn.Module:
    """Return a pretrained ResNet-18 in which the head and the last stage's scales and shifts are trainable."""
    path = try_to_load_from_cache(*WEIGHTS_FILE) or hf_hub_download(
        *WEIGHTS_FILE
    )  # only the first call is online
    module = timm.create_model(
        "resnet18", pretrained=True, pretrained_cfg_overlay={"file": path}, num_classes=10
    )
    for name, weight in module.named_parameters():
        weight.requires_grad_(name.startswith("fc.") or (name.startswith("layer4.") and weight.ndim == 1))
    return veilsum.torch.freeze_batch_norm(module)
