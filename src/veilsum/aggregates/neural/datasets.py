"""Loads a data owner's examples from arrays, from a map-style dataset, or from the file that its study names.

Loading is the owner's act. It reads every example once, before any charge, and stops at the first that is invalid.

Claim: after loading, reading an example raises no error and no warning, and affects no other example. One that fails
is skipped. Its augmentation draws from global generators that are seeded for that example alone: with one shared
sequence, one more example would change the augmentation of all the later ones. Assumption: the dataset's code is
trusted, reads one example for each index, and keeps no generator or other state of its own.
"""

import contextlib
import dataclasses
import random
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from veilsum.aggregates.neural.arrays import (
    MAX_EXAMPLE_SIZE,
    VARIABLE_SIZE,
    ArrayDataset,
    ExampleArrays,
    ExampleDataset,
    InputSpec,
    TensorSpec,
    convert_example_arrays,
    convert_unit_ids,
    summarize_targets,
)
from veilsum.aggregates.neural.factories import PACKAGE_PREFIXES, call_source_function, require_torch_extra
from veilsum.errors import DataError, mark_private
from veilsum.noise import csprng
from veilsum.plan import Int64Array

TARGET_KEYS = ("labels", "label", "target", "targets", "y")

_FINITE_CHECK_SIZE = 2**22  # elements at a time, which limits the temporary memory
_DATASET_FACTORY = re.compile(r"(.+\.py):(\w+)")

# Returns the example at an index, as a batch of one.
type ExampleReader = Callable[[int], object]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LazyDataset(ExampleDataset):
    """Examples that are read from a map-style dataset each time that they are sampled."""

    read_example: ExampleReader
    source_indices: Int64Array
    target_values: NDArray[Any]  # as they were at loading

    @property
    def example_count(self) -> int:
        return len(self.source_indices)

    def read_examples(self, indices: Int64Array) -> Iterator[ExampleArrays]:
        examples = []
        with _preserve_generators(), warnings.catch_warnings(action="ignore"):
            for index in self.source_indices[indices].tolist():
                _seed_generators()
                # A dataset may also raise SystemExit or StopIteration. The message could quote the data.
                with contextlib.suppress(Exception, SystemExit):
                    input_spec, arrays = _convert_example(self.read_example(index))
                    if self.input_spec.accepts(input_spec):
                        examples.append(arrays)
        if self.input_spec.has_variable_shape:
            yield from examples
        elif examples:
            yield tuple(map(np.concatenate, zip(*examples, strict=True)))

    def select_examples(self, indices: Int64Array) -> Self:
        unit_ids = None if self.unit_ids is None else self.unit_ids[indices]
        return dataclasses.replace(self, unit_ids=unit_ids, source_indices=self.source_indices[indices])

    def list_target_values(self) -> NDArray[Any]:
        return self.target_values


def is_example_file(path: Path | None) -> bool:
    """Return whether `path` names examples for a neural network: an .npz file, or a function as in images.py:load."""
    return path is not None and (path.suffix == ".npz" or bool(_DATASET_FACTORY.fullmatch(path.name)))


def load_example_file(path: Path | None) -> ExampleDataset:
    """Load and check the examples at `path`, for which `is_example_file` is true, or raise `DataError`."""
    match = path and _DATASET_FACTORY.fullmatch(path.name)
    if not path or not match:
        return _check_finite_arrays(ArrayDataset.from_file(path))
    require_torch_extra()
    source_path = path.with_name(match[1])
    try:
        data = call_source_function(source_path.read_bytes(), source_path, match[2])
    except Exception as error:
        raise DataError(f"{path.name} failed with {_describe_error(error)}.") from error
    return load_examples_from(data, has_unit_ids=False)


def load_examples_from(data: Any, *, has_unit_ids: bool) -> ExampleDataset:
    """Load and check the `data` of `veilsum.torch.train`, or raise `DataError`.

    `has_unit_ids` says that the third tensor of a `TensorDataset` holds ids, and not targets.
    """
    from torch.utils.data import TensorDataset

    if type(data) is TensorDataset and len(data.tensors) > 1:
        *inputs, targets = data.tensors
        data = data.tensors if has_unit_ids and len(inputs) == 2 else (inputs, targets)
    if isinstance(data, tuple | list) and len(data) == 2 and _is_dataset(data[0]):
        dataset = _scan_dataset(data[0])
        unit_ids = convert_unit_ids(data[1])
        if len(unit_ids) != dataset.example_count:
            raise DataError("The dataset and the ids differ in length. Give one id for every example.")
        return dataclasses.replace(dataset, unit_ids=unit_ids)
    if isinstance(data, Mapping):
        return _check_finite_arrays(ArrayDataset.from_arrays(*_split_example(data)))
    if isinstance(data, tuple | list) and len(data) in (2, 3):
        return _check_finite_arrays(ArrayDataset.from_arrays(*data))
    if not _is_dataset(data) and not isinstance(data, list):
        raise DataError(
            "data must be (inputs, targets) as tensors or arrays, or a Dataset with __len__ and __getitem__. "
            "For declared columns or for sites, pass study."
        )
    return _scan_dataset(data)


def _is_dataset(data: object) -> bool:
    from torch.utils.data import DataLoader

    if isinstance(data, tuple | list | str | Mapping) or hasattr(data, "__array__"):
        return False
    return isinstance(data, DataLoader) or (hasattr(data, "__len__") and hasattr(data, "__getitem__"))


def _create_reader(data: Any) -> tuple[ExampleReader, list[int]]:
    """Return the reader of a dataset or a `DataLoader`, and the indices of its examples."""
    from torch.utils.data import DataLoader, IterableDataset

    dataset = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise DataError("Poisson sampling needs a Dataset with __len__ and __getitem__, not an iterable one.")
    indices = list(range(len(dataset)))
    if not isinstance(data, DataLoader):
        return lambda index: _add_batch_axis(dataset[index]), indices
    if data.batch_sampler is None:
        raise DataError(
            "The DataLoader has batch_size=None. Its dataset must return one example for each index."
        )
    warnings.warn(
        "veilsum draws the batches by Poisson sampling, on which the guarantee depends. Of the DataLoader it uses the "
        "dataset and collate_fn, but not batch_size, shuffle or num_workers. See sample_rate.",
        skip_file_prefixes=PACKAGE_PREFIXES,
    )
    # A sampler of a subset often keeps a validation set apart.
    subset = (
        data.sampler if isinstance(data.sampler, list | range) else getattr(data.sampler, "indices", None)
    )
    if subset is not None:
        indices = sorted({indices[int(index)] for index in subset})
    return lambda index: data.collate_fn([dataset[index]]), indices


def _scan_dataset(data: Any) -> LazyDataset:
    """Read every example once, and return the dataset with their common shapes and types."""
    read_example, indices = _create_reader(data)
    input_spec: InputSpec | None = None
    target_values: set[Any] = set()
    with _preserve_generators():
        for index in indices:
            location = f"Example {mark_private(str(index))}"
            try:
                example_spec, arrays = _convert_example(read_example(index))
            except DataError as error:
                raise DataError(f"{location} is invalid. {error}") from None
            except Exception as error:
                raise DataError(f"{location} cannot be read: {_describe_error(error)}.") from error
            _check_finite(example_spec, arrays, index)
            input_spec = _merge_specs(input_spec or example_spec, example_spec, location)
            target_values.update(summarize_targets(arrays[-1]).tolist())
    if input_spec is None:
        raise DataError("The dataset has no examples. Check its length and the location of its files.")
    return LazyDataset(
        input_spec=input_spec,
        read_example=read_example,
        source_indices=np.array(indices, np.int64),
        target_values=np.array(sorted(target_values)),
    )


def _merge_specs(previous: InputSpec, example: InputSpec, location: str) -> InputSpec:
    """Return a specification that accepts both arguments, in which axes of different sizes are variable."""
    if previous.accepts(example):
        return previous

    def merge_shapes(first: TensorSpec, second: TensorSpec) -> TensorSpec:
        pairs = zip(first.shape, second.shape, strict=False)
        return replace(first, shape=tuple(size if size == other else VARIABLE_SIZE for size, other in pairs))

    merged = InputSpec(
        tuple(map(merge_shapes, previous.inputs, example.inputs)),
        merge_shapes(previous.targets, example.targets),
    )
    if not merged.accepts(previous) or not merged.accepts(example):
        raise DataError(
            f"{location} has {mark_private(example.describe())}, but earlier examples have {previous.describe()}. "
            "Give every example the same inputs, types and number of axes."
        )
    return merged


def _split_example(example: object) -> tuple[object, object]:
    """Return the inputs and the targets of a tuple that ends in the targets, or of a dict with one of TARGET_KEYS."""
    if isinstance(example, Mapping):
        if target_key := next((key for key in TARGET_KEYS if key in example), None):
            return {key: value for key, value in example.items() if key != target_key}, example[target_key]
    elif isinstance(example, tuple | list) and len(example) > 1:
        return example[0] if len(example) == 2 else example[:-1], example[-1]
    raise DataError(
        'An example must be (inputs, target), or a dict of inputs with the target under "labels".'
    )


def _add_batch_axis(example: object) -> tuple[object, object]:
    """Return `example` as a batch of one. A list of numbers is one array, and a list of arrays is several inputs."""

    def convert(value: Any) -> object:
        if isinstance(value, Mapping):
            return {key: convert(item) for key, item in value.items()}
        if isinstance(value, tuple | list) and any(getattr(item, "ndim", 0) for item in value):
            return tuple(map(convert, value))
        return (value if hasattr(value, "to_dense") else np.asarray(value))[None]

    inputs, target = _split_example(example)
    return convert(inputs), convert(target)


def _convert_example(batch: object) -> tuple[InputSpec, ExampleArrays]:
    """Return a batch of one as arrays that share no memory with the dataset, which may reuse its buffers."""
    input_spec, arrays = convert_example_arrays(*_split_example(batch))
    if any(len(array) != 1 for array in arrays):
        raise DataError("collate_fn must return tensors whose first axis has one entry for each example.")
    if any(array.size > MAX_EXAMPLE_SIZE for array in arrays):
        raise DataError(f"It has more than {MAX_EXAMPLE_SIZE:,} values. Crop or downsample it.")
    return input_spec, tuple(array.copy() for array in arrays)


def _check_finite_arrays(dataset: ArrayDataset) -> ArrayDataset:
    example_size = max(array[:1].size for array in dataset.arrays)
    chunk_size = max(_FINITE_CHECK_SIZE // max(example_size, 1), 1)
    for start in range(0, dataset.example_count, chunk_size):
        _check_finite(
            dataset.input_spec, tuple(array[start : start + chunk_size] for array in dataset.arrays), start
        )
    return dataset


def _check_finite(input_spec: InputSpec, arrays: ExampleArrays, first_index: int) -> None:
    names = [tensor.name or "input" for tensor in input_spec.inputs]
    for name, array in zip([*names, "target"], arrays, strict=True):
        if array.dtype != np.int64 and not (is_finite := np.isfinite(array)).all():
            index = first_index + int(is_finite.reshape(len(array), -1).all(axis=1).argmin())
            raise DataError(
                f"Example {mark_private(str(index))} has NaN or infinity in its {name}, so it would have no "
                "gradient. Replace such values, for instance with nan_to_num, or remove those examples."
            )


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {mark_private(f'{error!s:.300}')}"


@contextlib.contextmanager
def _preserve_generators() -> Iterator[None]:
    """Restore the global generators afterwards. Their states would show which examples were read."""
    import torch

    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def _seed_generators() -> None:
    import torch

    python_seed, numpy_seed, torch_seed = csprng.draw_uint32(3).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)
