"""The loss of a module, which is the caller's own or a default, and the targets that it accepts."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from veilsum.aggregates.neural.factories import LossFunction
from veilsum.errors import DataError, mark_private

IGNORED_LABEL = -100  # as in PyTorch and Hugging Face

_LABEL_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss, functional.cross_entropy, functional.nll_loss)
_BINARY_LOSSES = (
    nn.BCELoss,
    nn.BCEWithLogitsLoss,
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
)


class TargetRange(NamedTuple):
    """The targets that a loss accepts: those from 0 to `maximum`, and `ignored`."""

    maximum: int
    ignored: int = IGNORED_LABEL

    def check_values(self, values: NDArray[Any], subject: str) -> None:
        """Raise `DataError` if any of `values` is outside the range. `subject` names the module.

        The outcome depends on the examples. So this may run only when their owner loads them, against a module of
        the owner's own choice: a check against each request's module would let analysts search the labels for free.
        """
        outside = values[((values < 0) | (values > self.maximum)) & (values != self.ignored)]
        if outside.size:
            raise DataError(
                f"The targets include {mark_private(', '.join(f'{value:g}' for value in outside[:5].tolist()))}, but "
                f"the outputs and loss of {subject} need labels from 0 to {self.maximum}. Recode the labels to start "
                f"at 0, or give the module an output for each class. {self.ignored} marks a position to ignore."
            )


def iterate_tensors(output: object) -> Iterator[Tensor]:
    """Yield the tensors in a module's `output`, except a loss that it reports."""
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping):
        yield from iterate_tensors([item for key, item in output.items() if key != "loss"])
    elif isinstance(output, tuple | list):
        for item in output:
            yield from iterate_tensors(item)


def select_scores(output: Any) -> Tensor:
    """Return the logits of a Hugging Face `output`, or else its first tensor."""
    return next(iterate_tensors(output.get("logits", output) if isinstance(output, Mapping) else output))


def prepare_loss(loss: LossFunction, device: torch.device) -> LossFunction:
    """Return `loss` for use on `device`, with batches of one."""
    if isinstance(loss, nn.Module):
        loss = copy.deepcopy(loss).to(device).float().requires_grad_(False)
    if getattr(loss, "reduction", None) == "mean" and getattr(loss, "weight", None) is not None:
        # In a batch of one, a class-weighted mean would cancel its own weight.
        loss = copy.copy(loss)
        loss.reduction = "none"  # type: ignore[attr-defined]
    return loss


def is_torch_loss(loss: object) -> bool:
    """Return whether `loss` is one of PyTorch's, which take a tensor and not a structured output."""
    return str(getattr(loss, "__module__", "")).startswith("torch.")


def compute_default_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """Return squared error for float targets, and cross-entropy for labels (logistic loss if there is one score).

    Labels outside the range of classes are ignored. If all are, the loss and its gradient are NaN.
    """
    if targets.is_floating_point():
        return (scores.reshape(targets.shape) - targets) ** 2
    if scores.numel() == targets.numel():
        scores = scores.reshape(targets.shape)
        is_valid = targets == targets.clamp(0, 1)
        losses = functional.softplus(torch.where(targets == 1, -scores, scores))
    else:
        scores = scores.movedim(_find_class_axis(scores, targets), -1)
        labels = targets.reshape(*scores.shape[:-1], 1)
        clamped_labels = labels.clamp(0, scores.shape[-1] - 1)
        is_valid = labels == clamped_labels
        losses = -scores.log_softmax(-1).gather(-1, clamped_labels)
    return (losses * is_valid).sum() / is_valid.sum()


def describe_loss(
    loss: LossFunction | None, scores: Tensor, targets: Tensor
) -> tuple[str, TargetRange | None]:
    """Return the name of `loss`, or of the default loss, for a synthetic batch, and its targets' range if known."""
    if loss is None:
        if targets.is_floating_point():
            return "squared error", None
        if scores.numel() == targets.numel():
            return "logistic", TargetRange(1)
        return "cross-entropy", TargetRange(scores.shape[_find_class_axis(scores, targets)] - 1)
    name = str(getattr(loss, "__name__", type(loss).__name__))
    if loss in _BINARY_LOSSES or type(loss) in _BINARY_LOSSES:
        return name, TargetRange(1)
    if (loss in _LABEL_LOSSES or type(loss) in _LABEL_LOSSES) and not targets.is_floating_point():
        return name, TargetRange(scores.shape[1] - 1, getattr(loss, "ignore_index", IGNORED_LABEL))
    return "custom" if name in ("<lambda>", "loss") else name[:100], None


def _find_class_axis(scores: Tensor, targets: Tensor) -> int:
    """Return 1, as in PyTorch's losses, unless only the last axis fits the shape of `targets`."""
    is_last = scores.shape[:-1] == targets.shape and scores.shape[2:] != targets.shape[1:]
    return -1 if is_last else 1
