"""Each site's own code, which returns its `Dataset`. Handwritten digits stand in for scans."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import Dataset

IMAGE_SIZE = 48
PART_COUNT = 6  # one for each site, and a public test set


class Digits(Dataset):
    def __init__(self, part_index: int, *, augments: bool = True) -> None:
        digits = load_digits()
        self.images = torch.tensor(digits.images[part_index::PART_COUNT] / 8 - 1).float()
        self.labels = digits.target[part_index::PART_COUNT]
        self.augments = augments

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = torch.nn.functional.interpolate(self.images[index][None, None], IMAGE_SIZE, mode="bilinear")[
            0
        ]
        if self.augments:
            image = image * (0.9 + 0.2 * torch.rand(()))
        return image.expand(3, -1, -1), self.labels[index]


def load_north() -> Dataset:
    return Digits(0)


def load_south() -> Dataset:
    return Digits(1)


def load_east() -> Dataset:
    return Digits(2)


def load_west() -> Dataset:
    return Digits(3)


def load_centre() -> Dataset:
    return Digits(4)
