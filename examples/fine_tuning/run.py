"""Fine-tune the network across the five sites, or replay the stored result, and test it on held-out images."""

from pathlib import Path

import torch
from images import Digits

import veilsum

study = veilsum.Study.load(Path(__file__).with_name("study.toml"))
network = study.run()["classifier"]
print(network)

test_set = Digits(5, augments=False)
images, labels = next(iter(torch.utils.data.DataLoader(test_set, batch_size=len(test_set))))
with torch.no_grad():
    print(f"Accuracy: {(network.module(images).argmax(1) == labels).float().mean():.3f}")
