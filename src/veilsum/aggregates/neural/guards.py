"""Checks of the indices that a module takes from its examples, before a kernel reads them.

On a GPU, an index that is out of range raises no exception that could be caught: it ends the process's use of the
device. One example could then stop a release. So each index is checked first, and its example is rejected.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

type Arguments = dict[str, Any]

# The leading parameters of each guarded function.
_PARAMETER_NAMES: dict[Callable[..., Any], tuple[str, ...]] = {
    functional.embedding: ("input", "weight"),
    functional.embedding_bag: ("input", "weight"),
    torch.embedding: ("weight", "indices"),
    functional.cross_entropy: ("input", "target", "weight", "size_average", "ignore_index"),
    functional.nll_loss: ("input", "target", "weight", "size_average", "ignore_index"),
    functional.binary_cross_entropy: ("input", "target"),
    functional.one_hot: ("input", "num_classes"),
    **dict.fromkeys(
        (
            *(torch.gather, torch.index_select, torch.scatter, torch.scatter_add, torch.index_add),
            *(Tensor.gather, Tensor.index_select, Tensor.scatter, Tensor.scatter_add, Tensor.index_add),
            *(Tensor.scatter_, Tensor.scatter_add_, Tensor.index_add_),
        ),
        ("input", "dim", "index"),
    ),
}


class IndexGuard(TorchFunctionMode):
    """Raises `IndexError` in place of a call whose indices are out of range."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self.guard_arguments(func, args, kwargs or {})
        return func(*args, **kwargs)

    def require_valid(self, is_valid: Tensor) -> None:
        """Reject the current example unless the scalar `is_valid` is true."""
        if not is_valid:
            raise IndexError("An index is out of range.")

    def guard_arguments(
        self, func: Any, args: tuple[Any, ...], kwargs: Arguments
    ) -> tuple[tuple[Any, ...], Arguments]:
        """Return the arguments of `func`, with zero for each value that is out of range."""
        if func is Tensor.__getitem__ or func is Tensor.__setitem__:
            return (args[0], self._guard_subscript(args[0], args[1]), *args[2:]), kwargs
        names = _PARAMETER_NAMES.get(func)
        if names is None:
            return args, kwargs
        guarded = self._guard_named_arguments(func, dict(zip(names, args, strict=False)) | kwargs)
        leading = [guarded.get(name, value) for name, value in zip(names, args, strict=False)]
        return (*leading, *args[len(names) :]), {
            name: guarded.get(name, value) for name, value in kwargs.items()
        }

    def _guard_named_arguments(self, func: Any, arguments: Arguments) -> Arguments:
        if func is functional.binary_cross_entropy:
            return {name: self._guard_range(arguments[name], 0, 1) for name in ("input", "target")}
        if func is functional.cross_entropy or func is functional.nll_loss:
            scores = arguments["input"]
            if arguments["target"].is_floating_point():
                return {}
            max_label = scores.shape[min(scores.ndim - 1, 1)] - 1
            ignored = arguments.get("ignore_index", -100)
            return {"target": self._guard_range(arguments["target"], 0, max_label, ignored)}
        if func is functional.one_hot:
            class_count = arguments.get("num_classes", -1)
            return {
                "input": self._guard_range(
                    arguments["input"], 0, class_count - 1 if class_count > 0 else 2**24
                )
            }
        if "index" in arguments:
            size = arguments["input"].shape[arguments["dim"]] if arguments["input"].ndim else 1
            return {"index": self._guard_range(arguments["index"], 0, size - 1)}
        name = "indices" if func is torch.embedding else "input"
        return {name: self._guard_range(arguments[name], 0, len(arguments["weight"]) - 1)}

    def _guard_subscript(self, tensor: Tensor, subscript: Any) -> Any:
        items = list(subscript) if isinstance(subscript, tuple) else [subscript]
        if not any(map(_is_index_tensor, items)):
            return subscript
        axis_counts = list(map(_count_indexed_axes, items))
        axis = 0
        for position, item in enumerate(items):
            if _is_index_tensor(item):
                items[position] = self._guard_range(item, -tensor.shape[axis], tensor.shape[axis] - 1)
            axis += tensor.ndim - sum(axis_counts) if item is Ellipsis else axis_counts[position]
        return tuple(items)

    def _guard_range(self, values: Tensor, low: int, high: int, ignored: int | None = None) -> Tensor:
        is_valid = (values >= low) & (values <= high)
        if ignored is not None:
            is_valid = is_valid | (values == ignored)
        self.require_valid(is_valid.all())
        return torch.where(is_valid, values, 0)


def _is_index_tensor(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.int64, torch.int32)


def _count_indexed_axes(item: object) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.ndim if isinstance(item, Tensor) and not _is_index_tensor(item) else 1
